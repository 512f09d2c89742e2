"""The size of tiles and of window batches follows the class count."""

from unittest import mock

import numpy as np
import pytest
import torch

from geco.anomaly.scores import Score
from geco.config import load_config, remove_size_limits
from geco.inference.segmenter import Segmenter


class RecordingModel:
    """Records the shape of each batch. Its maps have one channel, so that large images cost little."""

    device = torch.device("cpu")

    def __init__(self):
        self.batch_shapes = []

    def __call__(self, images, names):
        self.batch_shapes.append(images.shape)
        return {"class_map": images[:, :1].float()}


def measure_peak_pixels(class_count, size):
    """Return the pixel counts of the largest tile and of the largest batch of windows."""
    overrides = {"INPUT.SCALE": 1.0, "TEST.WINDOW": [256, 256], "TEST.WINDOW_OVERLAP": 0.0}
    cfg = load_config("large", remove_size_limits(overrides))
    model, names = RecordingModel(), [str(index) for index in range(class_count)]
    segmenter = Segmenter(model, cfg, names, [(0, 0, 0)] * class_count, Score("rba"), None, None)
    with mock.patch.object(segmenter, "predict_maps", wraps=segmenter.predict_maps) as predict_maps:
        segmenter.labels(np.zeros((*size, 3), np.uint8))
    tile_pixels = max(call.args[0][..., 0].size for call in predict_maps.call_args_list)
    return tile_pixels, max(shape.numel() // 3 for shape in model.batch_shapes)


@pytest.mark.parametrize("size", [(2000, 2000), (3000, 4000)])
def test_maps_of_254_classes_stay_within_a_fixed_memory(size):
    tile_bytes, batch_bytes = (4 * 254 * pixels for pixels in measure_peak_pixels(254, size))
    assert tile_bytes < 2**30
    assert batch_bytes < 2**27


@pytest.mark.parametrize(
    ("class_count", "size"), [(19, (2048, 2048)), (65, (1024, 2048)), (150, (512, 2048))]
)
def test_a_benchmark_image_is_one_tile(class_count, size):
    assert measure_peak_pixels(class_count, size)[0] == size[0] * size[1]
