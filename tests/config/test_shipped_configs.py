"""Every shipped config trains and evaluates a miniature model on datasets in the publishers' layouts."""

import json
import zipfile

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

from dataset_builders import make_palette_label, make_random_image, save_image
from geco.config import flatten_config, load_config
from geco.config.loading import list_shipped_configs
from model_builders import MICRO
from run_builders import run_cli, skip_plot_and_calibration, write_blocks_dataset

POC = "fog/val/G/G_frame_1_rgb_anon_A-good-photo-of-a-cat_7.png"
# The image, the label, and that publisher's ids of two classes or of a class and an anomaly.
PAIRS = [
    ("gta5/images/00001.png", "gta5/labels/00001.png", (7, 26)),
    ("urbansyn/rgb/rgb_0001.png", "urbansyn/ss/ss_0001.png", (0, 13)),
    ("bdd100k/images/10k/val/a.jpg", "bdd100k/labels/sem_seg/masks/val/a.png", (0, 13)),
    ("mapillary/validation/images/a.jpg", "mapillary/validation/v1.2/labels/a.png", (13, 55)),
    (f"acdc_poc/rgb_anon_trainvaltest/rgb_anon/{POC}", f"acdc_poc/gt_trainval/gt/{POC}", (7, 100)),
    ("muad/test_OOD/leftImg8bit/1_leftImg8bit.png", "muad/test_OOD/leftLabel/1_leftLabel.png", (0, 19)),
    *(
        (
            f"cityscapes/leftImg8bit/{split}/ulm/ulm_0_1_leftImg8bit.png",
            f"cityscapes/gtFine/{split}/ulm/ulm_0_1_gtFine_labelIds.png",
            (7, 26),
        )
        for split in ("train", "val", "test")
    ),
    *(
        (
            f"acdc/rgb_anon/{weather}/val/G/G_frame_1_rgb_anon.png",
            f"acdc/gt/{weather}/val/G/G_frame_1_gt_labelTrainIds.png",
            (0, 13),
        )
        for weather in ("fog", "night", "rain", "snow")
    ),
]


def make_two_class_label(ids):
    return np.kron([ids], np.ones((48, 32))).astype(np.uint8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    for image, label, ids in PAIRS:
        save_image(root / image, make_random_image(48, 64))
        save_image(
            root / label,
            make_palette_label(make_two_class_label(ids))
            if label.startswith(("gta5", "mapillary"))
            else make_two_class_label(ids),
        )

    synthia = root / "synthia/RAND_CITYSCAPES"
    save_image(synthia / "RGB/0000000.png", make_random_image(48, 64))
    (synthia / "GT/LABELS").mkdir(parents=True)
    cv2.imwrite(
        str(synthia / "GT/LABELS/0000000.png"), make_two_class_label((3, 8))[..., None] * np.uint16([0, 0, 1])
    )

    save_image(root / "coco/train2017/1.jpg", make_random_image(480, 480))
    instances = {
        "images": [{"id": 1, "file_name": "1.jpg", "height": 480, "width": 480}],
        "annotations": [{"image_id": 1, "category_id": 18, "segmentation": [[90, 90, 300, 90, 300, 300]]}],
        "categories": [{"id": 18, "name": "dog"}],
    }
    (root / "coco/annotations").mkdir()
    (root / "coco/annotations/instances_train2017.json").write_text(json.dumps(instances))
    return root


@pytest.fixture(autouse=True)
def _set_datasets_root(root, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))


def make_size_options():
    """Return only the micro config's sizes, as `--set` options."""
    micro = yaml.safe_load(MICRO.read_text())
    sizes = dict(flatten_config({"MODEL": micro["MODEL"], "INPUT": micro["INPUT"]})) | {"SOLVER.MAX_ITER": 1}
    return [argument for key, value in sizes.items() for argument in ("--set", key, value)]


@pytest.mark.parametrize("name", list_shipped_configs())
def test_a_shipped_config_trains_a_step_and_evaluates(name, tmp_path):
    cfg = load_config(name)
    custom_sets = [] if cfg.DATASETS.TRAIN else [write_blocks_dataset(tmp_path / "data")]
    data = ["--train", *custom_sets, "--test", *custom_sets] if custom_sets else []
    with skip_plot_and_calibration():
        assert run_cli("train", name, *data, "--output", tmp_path / "run", *make_size_options()) == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert [test_set for test_set in results if test_set != "mean"] == (custom_sets or cfg.DATASETS.TEST)
    assert all(0 <= metrics["mIoU"] <= 100 for metrics in results.values())
    if cfg.DATASETS.OUTLIERS:
        assert any("AP" in metrics for metrics in results.values())
        assert json.loads((tmp_path / "run/metrics.json").read_text())["loss_contrastive"] > 0


def test_an_unlabeled_test_split_gives_the_submission_archive(tmp_path):
    options = ["--train", "cityscapes_train", "--set", "SOLVER.MAX_ITER", 1]
    with skip_plot_and_calibration():
        assert run_cli("train", MICRO, *options, "--output", tmp_path / "run") == 0
    assert run_cli("eval", tmp_path / "run/model_final.pth", "cityscapes_test", "--output", tmp_path) == 0
    with zipfile.ZipFile(tmp_path / "cityscapes_submission.zip") as archive:
        assert archive.namelist() == ["ulm_0_1_leftImg8bit.png"]
        label_ids = np.array(Image.open(archive.open("ulm_0_1_leftImg8bit.png")))
    assert label_ids.shape == (48, 64)
    assert set(label_ids.flat) <= {7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33}


def test_a_study_trains_its_variants(tmp_path):
    data = write_blocks_dataset(tmp_path / "data")
    variants = {"LoRA": {"MODEL.GECO.ENABLED": False}, "GeCo": {}}
    study = {"base": str(MICRO), "train": data, "test": data, "seeds": [0], "variants": variants}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    assert run_cli("study", tmp_path / "study.yaml", "--output", tmp_path, "--set", "SOLVER.MAX_ITER", 2) == 0
    for variant in ("lora", "geco"):
        run = tmp_path / "runs" / variant / "seed0"
        assert ("loss_geco" in json.loads((run / "metrics.json").read_text())) == (variant == "geco")
        score = json.loads((run / "results.json").read_text())[data]["mIoU"]
        assert f"{score:.2f}" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("name", [name for name in list_shipped_configs() if "/" in name])
def test_the_papers_configs_keep_its_values_whatever_the_defaults(name):
    regularizer = load_config(name).MODEL.GECO
    assert (regularizer.RADIUS, regularizer.ALPHA, regularizer.NUM_PROTOTYPES, regularizer.LOSS_WEIGHT) == (
        0.75,
        0.5,
        50,
        0.75,
    )
    assert (regularizer.GRADIENT_SHARE, regularizer.FIRST_BLOCK, regularizer.BATCH_FRACTION) == (0, 0, 1)
