"""Fine-tuning chooses the scale from the new labels, unless an option or the config sets it."""

from dataclasses import replace

import numpy as np
import pytest

from dataset_builders import write_dataset
from geco import load_config, train
from geco.checkpoint import Checkpoint
from geco.config import KEYS, Role, flatten_config
from geco.data.loading.augmentation import Augmentation
from geco.data.scale import WorkingScale
from geco.engine.plan import TrainingPlan
from geco.engine.request import TrainingRequest
from run_builders import skip_plot_and_calibration

IMAGE_SIZE = (120, 160)


def write_stripes(root, width, size=IMAGE_SIZE):
    label = np.broadcast_to(np.arange(size[1]) % 80 < width, size).astype(np.uint8)
    return str(write_dataset(root, label=label))


def make_plan(config, dataset_path, weights, output_directory, overrides=(), resume=False):
    values = {"DATASETS.TRAIN": [dataset_path], "MODEL.WEIGHTS": str(weights), **dict(overrides)}
    request = TrainingRequest(
        config, values | {"OUTPUT_DIR": str(output_directory)}, resume, False, drop_test_sets=True
    )
    return TrainingPlan(request, "cpu")


def get_scale_values(cfg):
    return {key: value for key, value in flatten_config(cfg) if Role.SCALE in KEYS[key].role}


def train_one_step(config, dataset_path, output_directory, **options):
    with skip_plot_and_calibration():
        train(
            config, train=dataset_path, output=output_directory, overrides={"SOLVER.MAX_ITER": 1}, **options
        )
    return output_directory / "model_final.pth"


@pytest.fixture(scope="module")
def automatic_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "automatic.yaml"
    backbone = "PRETRAINED: false, WIDTH: 32, DEPTH: 2, HEADS: 2, TAPS: [1, 1, 1, 1], LORA: {FIRST_BLOCK: 0}"
    path.write_text(
        f"_BASE_: light\nMODEL: {{DEVICE: cpu, VIT: {{{backbone}}}, GECO: {{ENABLED: false}}}}\n"
        "SOLVER: {IMS_PER_BATCH: 1, AMP: {ENABLED: false}}"
    )
    return path


@pytest.fixture(scope="module")
def thin_dataset(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("thin"), 1)


@pytest.fixture(scope="module")
def wide_checkpoint(tmp_path_factory, automatic_config):
    """Train on wide stripes in images that are smaller than the config's crop."""
    root = tmp_path_factory.mktemp("wide")
    return train_one_step(automatic_config, write_stripes(root / "data", 24, (32, 48)), root / "run")


@pytest.fixture(scope="module")
def thin_checkpoint(tmp_path_factory, thin_dataset, wide_checkpoint):
    return train_one_step(None, thin_dataset, tmp_path_factory.mktemp("tuned"), weights=wide_checkpoint)


@pytest.mark.parametrize("config", ["light", None])
@pytest.mark.parametrize(("overrides", "expected_size"), [({}, (240, 320)), ({"INPUT.SCALE": 0.5}, (60, 80))])
def test_the_scale_follows_the_new_labels_or_the_option(
    thin_dataset, wide_checkpoint, tmp_path, config, overrides, expected_size
):
    cfg = make_plan(config, thin_dataset, wide_checkpoint, tmp_path, overrides).cfg
    assert WorkingScale.from_config(cfg)(IMAGE_SIZE) == expected_size


@pytest.mark.parametrize("stripe_width", [1, 40])
@pytest.mark.parametrize("source", ["wide_checkpoint", "thin_checkpoint"])
def test_without_a_config_the_sizes_are_those_of_a_new_run(
    automatic_config, tmp_path, request, source, stripe_width
):
    dataset_path = write_stripes(tmp_path / "data", stripe_width)
    actual = make_plan(None, dataset_path, request.getfixturevalue(source), tmp_path / "run").cfg
    expected = make_plan(automatic_config, dataset_path, "", tmp_path / "run").cfg
    assert get_scale_values(actual) == get_scale_values(expected)
    assert actual.TEST.ONE_PASS_PIXELS == expected.TEST.ONE_PASS_PIXELS


@pytest.mark.parametrize("config", ["gta5/geco_dinov2_l_1024", "open_set/cityscapes_dinov2_b"])
def test_a_config_with_explicit_sizes_keeps_them(thin_dataset, thin_checkpoint, tmp_path, config):
    cfg = make_plan(config, thin_dataset, thin_checkpoint, tmp_path, {"DATASETS.OUTLIERS": "scenes"}).cfg
    assert get_scale_values(cfg) == get_scale_values(load_config(config))


@pytest.mark.parametrize("config", ["light", None])
def test_a_size_override_is_kept(thin_dataset, wide_checkpoint, tmp_path, config):
    cfg = make_plan(config, thin_dataset, wide_checkpoint, tmp_path, {"INPUT.MIN_SIZE_TEST": 90}).cfg
    assert (cfg.INPUT.SCALE, cfg.INPUT.MIN_SIZE_TEST) == (1, 90)


def test_training_sizes_follow_the_scale_after_a_checkpoint_with_the_papers_protocol(
    thin_dataset, wide_checkpoint, tmp_path
):
    checkpoint = Checkpoint.load(wide_checkpoint)
    checkpoint.config["INPUT"] |= load_config("gta5/geco_dinov2_l").INPUT.copy() | {
        key: checkpoint.config["INPUT"][key] for key in ("CROP", "OUTLIERS")
    }
    replace(checkpoint, overridden={}).save(tmp_path / "paper.pth")
    augmentation = Augmentation.from_config(
        make_plan(None, thin_dataset, tmp_path / "paper.pth", tmp_path).cfg
    )
    heights = [augmentation.sample_size(IMAGE_SIZE, np.random.default_rng(seed))[0] for seed in range(100)]
    assert max(heights) == 2 * IMAGE_SIZE[0]


def test_resuming_keeps_the_chosen_scale(thin_dataset, wide_checkpoint, thin_checkpoint):
    plan = make_plan(None, thin_dataset, wide_checkpoint, thin_checkpoint.parent, resume=True)
    assert plan.resumed_checkpoint and WorkingScale.from_config(plan.cfg)(IMAGE_SIZE) == (240, 320)
