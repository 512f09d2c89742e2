"""What a segmenter gives for pixels without data."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from dataset_builders import make_random_image, save_image
from geco.anomaly.scores import Score
from geco.config import load_config
from geco.data import SemanticClass
from geco.evaluation.iou import IoUEvaluator
from geco.inference.segmenter import Segmenter

NODATA = np.arange(48 * 64).reshape(48, 64) < 2048  # two thirds of the image
PIXELS = make_random_image(48, 64).clip(1) * ~NODATA[..., None]


class BrightestChannelModel:
    """The class is the brightest channel. Only black is anomalous."""

    device = torch.device("cpu")

    def __call__(self, images, names):
        maps = {"class_map": images.float(), "novelty": 10.0 * (images == 0).all(1, keepdim=True)}
        return {name: maps[name] for name in names}


def build_segmenter(threshold):
    cfg = load_config("light", {"INPUT.SCALE": 1.0})
    colors = 255 * np.eye(3, dtype=int)
    return Segmenter(BrightestChannelModel(), cfg, "rgb", colors.tolist(), Score("novelty"), threshold, -2.0)


def write_image(directory, suffix):
    path = directory / f"a{suffix}"
    if suffix == ".tif":
        tifffile.imwrite(path, PIXELS, extratags=[(42113, "s", 0, "0")])
        return path
    return save_image(path, np.dstack([PIXELS, ~NODATA * np.uint8(255)]))


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("source", ["path", "opened", "loaded"])
def test_nodata_is_labeled_255_and_makes_no_pixel_anomalous(tmp_path, suffix, source):
    segmenter, path = build_segmenter(threshold=1.0), write_image(tmp_path, suffix)
    with Image.open(path) as image:
        if source == "loaded":
            image.load()
        result = segmenter(path if source == "path" else image)
    np.testing.assert_array_equal(result.labels, np.where(NODATA, 255, PIXELS.argmax(-1)))
    np.testing.assert_array_equal(segmenter.labels(path), result.labels)
    assert not result.unknown.any()
    assert np.isfinite(result.anomaly).all()
    assert result.overlay(unknown=True).size == (64, 48)


def test_nodata_stays_below_a_threshold_that_all_data_exceeds(tmp_path):
    result = build_segmenter(threshold=-1.0)(write_image(tmp_path, ".png"))
    np.testing.assert_array_equal(result.unknown, ~NODATA)


def test_an_image_without_any_data():
    result = build_segmenter(threshold=1.0)(Image.new("RGBA", (64, 48)))
    assert (result.labels == 255).all()
    assert not result.regions


def test_predictions_of_255_are_not_scored():
    names = ["ground", "crack"]
    evaluator = IoUEvaluator("data", [SemanticClass(name, (0, 0, 0)) for name in names], names)
    label, prediction = torch.tensor([[[0, 1, 1, 255]], [[0, 0, 1, 255]]], dtype=torch.uint8)
    evaluator.process([{"sem_seg": label}], [{"labels": prediction}])
    assert evaluator.evaluate()["IoU"] == {"ground": 50, "crack": 50}
