"""Training variants: on small GPUs, from a checkpoint, with other backbone modes, and on degenerate crops."""

import signal

import numpy as np
import pytest
import timm
import torch

from geco import load_config, train
from geco.checkpoint import Checkpoint
from geco.data import open_dataset
from geco.engine.metrics import read_metrics
from geco.engine.step.micro_batch import collate_step
from geco.errors import GeCoError, Interrupted
from geco.inference.segmenter import Segmenter
from geco.modeling import network as network_module
from geco.utils.label_values import IGNORE
from model_builders import SCORE_NAMES, make_random_samples
from run_builders import (
    BACKBONE,
    assert_identical,
    make_run_config,
    raise_signal_in_step,
    run_short_training,
    skip_plot_and_calibration,
    write_blocks_dataset,
)
from run_ranks import build_trainer, compute_gradient

CLASSIFIER = "sem_seg_head.predictor.class_embed.weight"
ZERO_LEARNING_RATE = {"SOLVER__MAX_ITER": 1, "SOLVER__BASE_LR": 0, "SEED": 7}
RBA = {"TEST.ANOMALY_SCORE": "rba"}
NO_ADAPTERS = {"MODEL__GECO__ENABLED": False, "SOLVER__MAX_ITER": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blocks_dataset(tmp_path_factory.mktemp("blocks"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Return the settings of a backbone whose weights come from a file, and are omitted from checkpoints."""
    path = tmp_path_factory.mktemp("backbone") / "weights.pth"
    torch.manual_seed(0)
    torch.save(
        timm.create_model(BACKBONE, num_classes=0, embed_dim=32, depth=4, num_heads=2).state_dict(), path
    )
    return {"MODEL__VIT__PRETRAINED": True, "MODEL__VIT__WEIGHTS": path}


def select_network_weights(checkpoint):
    return {name: value for name, value in checkpoint.model.items() if not name.startswith("objective.")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_degenerate_crops_give_finite_losses_and_gradients(monkeypatch, dtype):
    monkeypatch.setattr(network_module, "select_half_dtype", lambda _: dtype)
    crops = [("sem_seg", IGNORE), ("sem_seg", 3), ("image", 0), ("image", 128), ("sem_seg", IGNORE)]
    batches = [make_random_samples(2) for _ in crops]
    for batch, (key, value) in zip(batches, crops, strict=True):
        for sample in batch:
            sample[key].fill_(value)
    trainer = build_trainer(batches, MODEL__GECO__MEASURE_PERIOD=1)
    assert trainer.model.compute_dtype == dtype
    trainer.initialize_objective([collate_step(trainer.model, batches[0])])
    for _ in batches:
        trainer.run_step()
        assert trainer.gradient.isfinite().all() and np.isfinite(list(trainer.scalars.values())).all()


def test_accumulation_gives_the_full_batch_gradient():
    # The mask losses draw new points for each micro-batch, so only the class loss can agree exactly.
    off = {"MODEL__MASK_FORMER__MASK_WEIGHT": 0, "MODEL__MASK_FORMER__DICE_WEIGHT": 0}
    off |= {"MODEL__GECO__ENABLED": False, "DATASETS__OUTLIERS": ""}
    samples = make_random_samples(2)
    samples[1]["sem_seg"] = samples[0]["sem_seg"].T
    full_batch, accumulated = (
        compute_gradient(samples, SOLVER__ACCUMULATION_STEPS=steps, **off) for steps in (1, 2)
    )
    assert (full_batch - accumulated).norm() < 1e-4 * full_batch.norm()


def test_activation_checkpointing_keeps_fewer_tensors_and_changes_no_weight(data, tmp_path):
    def run_training(is_enabled):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            final = run_short_training(
                data,
                tmp_path / str(is_enabled),
                SOLVER__MAX_ITER=2,
                MODEL__VIT__ACTIVATION_CHECKPOINTING=is_enabled,
            )
        return final.model, sum(sizes)

    (plain, plain_size), (recomputed, size) = run_training(False), run_training(True)
    assert_identical(recomputed, plain)
    assert size < plain_size


def test_frozen_mode_stores_no_backbone(data, published, tmp_path):
    final = run_short_training(data, tmp_path, MODEL__VIT__MODE="frozen", **NO_ADAPTERS, **published)
    assert [name for name in final.model if name.startswith("backbone.")] == ["backbone.checksum"]
    assert Segmenter.load(final.path)(f"{data}/images/0.png").labels.shape == (64, 80)


def test_full_mode_trains_the_backbone_and_then_needs_no_published_weights(data, published, tmp_path):
    copy = tmp_path / "copy.pth"
    copy.write_bytes(published["MODEL__VIT__WEIGHTS"].read_bytes())
    settings = {"MODEL__VIT__MODE": "full", **NO_ADAPTERS, **published, "MODEL__VIT__WEIGHTS": copy}
    final = run_short_training(data, tmp_path / "run", **settings)
    before, after = torch.load(copy)["blocks.0.norm1.weight"], final.model["backbone.blocks.0.norm1.weight"]
    assert final.backbone is None and 0 < (after - before).abs().max() < 0.01
    copy.unlink()
    run_short_training(data, tmp_path / "run", True, **settings | {"SOLVER__MAX_ITER": 3})


@pytest.mark.parametrize("holds_all_weights", [False, True])
def test_fine_tuning_starts_from_the_checkpoint(data, published, tmp_path, holds_all_weights):
    first = run_short_training(
        data, tmp_path / "first", SOLVER__MAX_ITER=2, **({} if holds_all_weights else published)
    )
    assert (first.backbone is None) == holds_all_weights
    # As in a shipped config: nothing names a file, and a download would fail the test.
    settings = {"MODEL__WEIGHTS": first.path, "MODEL__VIT__PRETRAINED": True, **ZERO_LEARNING_RATE}
    same = run_short_training(data, tmp_path / "same", **settings)
    assert_identical(select_network_weights(same), select_network_weights(first))
    assert same.backbone == first.backbone

    other_data = write_blocks_dataset(tmp_path / "data", classes=("Car", "tree", "road", "pole"))
    other = run_short_training(other_data, tmp_path / "other", **settings)
    assert other.class_names == ["Car", "tree", "road", "pole"] and len(other.model[CLASSIFIER]) == 5
    assert_identical(other.model[CLASSIFIER][[0, 2, 4]], first.model[CLASSIFIER][[2, 0, 3]])
    assert all(
        torch.equal(other.model[n], w)
        for n, w in select_network_weights(first).items()
        if "class_embed" not in n
    )

    first.path.unlink()  # a fine-tuned run is self-contained
    run_short_training(other_data, tmp_path / "other", True, **settings | {"SOLVER__MAX_ITER": 2})


def test_fine_tuning_takes_another_crop_size_but_no_other_architecture(data, tmp_path):
    first = run_short_training(data, tmp_path / "first", SOLVER__MAX_ITER=1, MODEL__VIT__POSITIONS="authors")
    wider = run_short_training(
        data, tmp_path / "wider", MODEL__WEIGHTS=first.path, INPUT__CROP__SIZE=[64, 96], **ZERO_LEARNING_RATE
    )
    assert wider.model["backbone.positions"].shape[2:] == (4, 6)
    with pytest.raises(GeCoError, match="PATCH_SIZE is 8 in the config and 16 in the checkpoint"):
        run_short_training(data, tmp_path / "rejected", MODEL__WEIGHTS=first.path, MODEL__VIT__PATCH_SIZE=8)
    assert not (tmp_path / "rejected").exists()


def test_thresholds_give_the_configured_false_alarm_rate(data, tmp_path):
    train(make_run_config(data, tmp_path, TEST__CALIBRATION_IMAGES=5, TEST__FALSE_ALARM_RATE=0.05))
    images = [record.image for record in open_dataset(data).records]
    for score in SCORE_NAMES:
        segmenter = Segmenter.load(tmp_path / "model_final.pth", overrides=[("TEST.ANOMALY_SCORE", score)])
        assert 0.045 < np.mean([segmenter(image).unknown for image in images]) <= 0.05, score


def compute_threshold(path, dataset, count):
    cfg = load_config(
        Segmenter.load(path).cfg, {"TEST.CALIBRATION_IMAGES": count, "TEST.FALSE_ALARM_RATE": 0.2}
    )
    checkpoint = Checkpoint.load(path)
    return (
        Segmenter.from_checkpoint(checkpoint, cfg).calibrate(checkpoint, [dataset]).unknown_thresholds["rba"]
    )


def test_pixels_that_are_not_known_do_not_move_the_threshold(micro_checkpoint):
    segmenter, dataset = Segmenter.load(micro_checkpoint, overrides=RBA), open_dataset("scenes_unknown")
    threshold = compute_threshold(micro_checkpoint, dataset, 1)
    image, label = dataset.read(dataset.records[0])
    assert (label >= len(dataset.classes)).mean() > 0.002
    assert (segmenter(image).anomaly[label < len(dataset.classes)] > threshold).mean() == pytest.approx(
        0.2, abs=1e-3
    )


def test_a_sample_of_many_pixels_gives_the_rate_too(micro_checkpoint, monkeypatch):
    monkeypatch.setattr("geco.anomaly.calibration._SAMPLED_PIXELS", 10_000)
    segmenter, dataset = Segmenter.load(micro_checkpoint, overrides=RBA), open_dataset("scenes_clear")
    threshold = compute_threshold(micro_checkpoint, dataset, 2)
    scores = [segmenter(dataset.read(dataset.records[index])[0]).anomaly for index in (0, -1)]
    assert np.mean(np.array(scores) > threshold) == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("adapter", ["soma", "rein"])
def test_adapter_trains_with_the_regularizer_and_resumes_exactly(
    data, published, tmp_path, monkeypatch, adapter
):
    settings = {"MODEL__VIT__ADAPTER": adapter, "SOLVER__MAX_ITER": 4, **published}
    uninterrupted = run_short_training(data, tmp_path / "uninterrupted", **settings)
    assert read_metrics(tmp_path / "uninterrupted/metrics.json")[0]["geco/token_shift"] > 0
    assert not any(key.endswith("base_layer.weight") for key in uninterrupted.model)
    with raise_signal_in_step(2, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path / "interrupted", **settings)
    monkeypatch.setattr(torch.linalg, "svd", None)  # another machine's could pick other signs
    assert_identical(
        run_short_training(data, tmp_path / "interrupted", True, **settings).model, uninterrupted.model
    )


def test_soma_weight_decay_follows_a_cosine_schedule():
    trainer = build_trainer([make_random_samples(2)] * 4, MODEL__VIT__ADAPTER="soma")
    decays = []
    for _ in range(3):
        trainer.run_step()
        decays.append(
            {
                group["is_backbone"]: group["weight_decay"]
                for group in trainer.optimizer.param_groups
                if group["weight_decay"]
            }
        )
    assert [decay[True] for decay in decays] == pytest.approx([0.05, 0.04268, 0.025005], abs=1e-5)
    assert {decay[False] for decay in decays} == {0.01}


@pytest.mark.parametrize("config", ["large", None])
def test_fine_tuning_inherits_the_architecture(data, micro_checkpoint, tmp_path, config):
    with skip_plot_and_calibration():
        train(config, train=data, weights=micro_checkpoint, output=tmp_path, overrides={"SOLVER.MAX_ITER": 1})
    first, tuned = (Checkpoint.load(path).config for path in (micro_checkpoint, tmp_path / "model_final.pth"))
    assert tuned["MODEL"]["VIT"] == first["MODEL"]["VIT"]
    assert tuned["SOLVER"]["BASE_LR"] == (1e-4 if config else 1e-3)
