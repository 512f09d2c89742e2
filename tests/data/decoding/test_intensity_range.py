"""One intensity mapping for all high-bit-depth images of a dataset or a directory."""

import numpy as np
import pytest

from dataset_builders import save_image, write_dataset
from geco.data import IntensityMapping, open_dataset, read_image
from run_builders import run_short_training

LABEL = np.indices((16, 16))[0].astype(np.uint8) // 8


def write_tiles(root, count):
    """The first pixel of each tile is 900. Only the second tile has values beyond 10 bits."""
    write_dataset(root, label=LABEL, names=[f"{index:03}" for index in range(count)])
    for index in range(count):
        pixels = np.linspace(100, 4000 if index == 1 else 1000, 256).reshape(16, 16).astype(np.uint16)
        pixels[0, 0] = 900
        save_image(root / f"images/{index:03}.png", pixels)
    return root


@pytest.mark.parametrize("count", [3, 130])
@pytest.mark.parametrize("model_mapping", [None, IntensityMapping()])
def test_a_value_maps_to_one_intensity_throughout_a_dataset(tmp_path, count, model_mapping):
    write_tiles(tmp_path, count)
    for _ in range(2):  # the second pass reads the cached statistics
        dataset = open_dataset(tmp_path).with_intensity_mapping(model_mapping)
        assert {dataset.read(record)[0][0, 0, 0] for record in dataset.records[:3]} == {900 // 16}


def test_a_changed_image_is_measured_again(tmp_path):
    assert open_dataset(write_tiles(tmp_path, 130)).intensity_mapping.range == (0, 4095)
    save_image(tmp_path / "images/003.png", np.full((16, 16), 16_000, np.uint16))
    assert open_dataset(tmp_path).intensity_mapping.range == (0, 16_383)


def test_the_checkpoint_stores_the_range_of_the_training_set(tmp_path):
    checkpoint = run_short_training(
        str(write_tiles(tmp_path / "data", 3)), tmp_path / "run", SOLVER__MAX_ITER=1
    )
    assert checkpoint.config["INPUT"]["RANGE"] == [0, 4095]


def test_an_image_that_is_mostly_above_the_range_is_reported(tmp_path, caplog):
    read_image(write_tiles(tmp_path, 2) / "images/001.png", IntensityMapping((0, 1023)))
    assert "clipped" in caplog.text
