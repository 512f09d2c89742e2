"""The scale, the crop and the steps are chosen from the data, and the finished model applies them."""

import logging

import numpy as np
import pytest
import torch

from dataset_builders import save_image
from geco import Segmenter, load_config, train
from geco.checkpoint import Checkpoint
from geco.data import open_dataset
from geco.data.scale import WorkingScale
from geco.engine.auto_config import choose_scale, choose_steps
from geco.tiling import windows
from model_builders import MICRO_LIGHT
from run_builders import skip_plot_and_calibration, write_blocks_dataset


def write_stripes(root, size, width):
    label = np.broadcast_to(np.arange(size[1]) % (4 * width + 40) < width, size).astype(np.uint8)
    for index in range(2):
        save_image(root / "images" / f"{index}.png", np.stack([200 * label] * 3, -1))
        save_image(root / "labels" / f"{index}.png", label)
    (root / "dataset.yaml").write_text("classes: [wall, crack]")
    return open_dataset(str(root))


def choose_config(root, size, width):
    return load_config(
        "light", choose_scale(load_config("light"), [write_stripes(root, size, width)], [size], True)
    )


@pytest.mark.parametrize(("size", "width"), [((960, 1000), 3), ((960, 1000), 7), ((300, 400), 3)])
def test_thin_classes_stay_a_few_pixels_wide(tmp_path, caplog, size, width):
    with caplog.at_level(logging.INFO, "geco"):
        scale = WorkingScale.from_config(choose_config(tmp_path, size, width))
    assert 4 <= width * scale.compute_factor(size) <= 6.5
    assert "crack" in caplog.text
    assert np.prod(scale((3000, 4000))) < 2 * np.prod(scale(size)) + 300_000  # a large photograph stays fast


@pytest.mark.parametrize(("width", "expected_size"), [(10, (378, 672)), (30, (269, 478))])
def test_wider_classes_get_the_default_working_size_or_a_smaller_one(tmp_path, width, expected_size):
    assert WorkingScale.from_config(choose_config(tmp_path, (720, 1280), width))((720, 1280)) == expected_size


def test_small_images_get_a_small_crop(tmp_path):
    assert choose_config(tmp_path, (64, 96), 8).INPUT.CROP.SIZE == [64, 96]


def test_a_squarer_image_gets_as_many_pixels_as_a_frame():
    scale = WorkingScale.from_config(load_config("light"))
    assert scale((3000, 3000)) == (504, 504)
    assert scale((375, 1242)) == (375, 1242)


def test_steps_follow_the_square_root_of_the_image_count():
    cfg = load_config("light")
    steps = [choose_steps(cfg, count)["SOLVER.MAX_ITER"] for count in (20, 160, 640, 16_000)]
    assert steps == [cfg.SOLVER.NOMINAL_ITER * factor for factor in (1, 1, 2, 10)]


@pytest.fixture(scope="module")
def tile_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiles")
    settings = {"INPUT.SCALE": 0, "SOLVER.MAX_ITER": 30, "SOLVER.AMP.ENABLED": False}
    with skip_plot_and_calibration():
        train(
            MICRO_LIGHT, train=write_blocks_dataset(directory / "data"), output=directory, overrides=settings
        )
    return directory / "model_final.pth"


def make_mosaic():
    label = np.kron(np.random.default_rng(0).integers(3, size=(32, 40)), np.ones((16, 16), int))
    return (50 + 150 * (label[..., None] == np.arange(3))).astype(np.uint8), label


def test_downscaling_a_mosaic_logs_a_warning(tile_checkpoint, caplog):
    assert "expected to take" in tile_checkpoint.with_name("log.txt").read_text()
    Segmenter.load(tile_checkpoint).labels(make_mosaic()[0])
    assert "--scale 1" in caplog.text


def test_a_mosaic_is_tiled_at_the_training_scale(tile_checkpoint, monkeypatch):
    (image, label), segmenter, sizes = make_mosaic(), Segmenter.load(tile_checkpoint, scale=1), []
    monkeypatch.setattr(windows, "MAX_UNTILED_PIXELS", 50_000)
    monkeypatch.setattr(windows, "_TILE_SIDE", 160)
    predict_maps = segmenter.predict_maps
    segmenter.predict_maps = lambda tile, *rest: sizes.append(tile.shape[:2]) or predict_maps(tile, *rest)
    assert np.mean(segmenter.labels(image) == label) > 0.9
    assert np.max(sizes) <= 160 + 64


def test_a_frame_is_one_pass_up_to_the_limit(tile_checkpoint):
    segmenter, shapes = Segmenter.load(tile_checkpoint, scale=1), []
    segmenter.model.network.backbone.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[2:]))
    segmenter.labels(make_mosaic()[0][:96, :192])
    segmenter.labels(make_mosaic()[0][:128, :192])
    assert shapes == [(96, 192), (64, 64)]


def test_fine_tuning_trains_the_refiner_at_the_requested_scale(tmp_path):
    data = write_blocks_dataset(tmp_path / "data")
    with skip_plot_and_calibration():
        train(MICRO_LIGHT, train=data, output=tmp_path / "a")
        tuned = train(train=data, scale=1.5, weights=tmp_path / "a/model_final.pth", output=tmp_path / "b")
    assert tuned.scale((64, 80)) == (96, 120)
    first, second = (Checkpoint.load(tmp_path / name / "model_final.pth").model for name in "ab")
    assert not torch.equal(first["refiner.stem.weight"], second["refiner.stem.weight"])
