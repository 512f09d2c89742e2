"""The inference pipeline, from an image to its class map, labels and anomaly maps."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from geco.data.scale import WorkingScale
from geco.ops.labels import upsample_argmax
from geco.tiling.windows import Maps, Pixels, SlidingWindows, iterate_tiles, resize_maps
from geco.utils.sizes import Size

logger = logging.getLogger(__name__)

# (B, 3, h, w) RGB pixels and map names -> (B, K, h, w) by name, valid until the next call
WindowModel = Callable[[Tensor, tuple[str, ...]], Maps]


class MapScore(Protocol):
    map_names: tuple[str, ...]
    tapered_maps: Collection[str]

    def __call__(self, maps: Maps) -> Tensor: ...


class InferencePipeline:
    """Runs `model` on images of any size, for `Segmenter`, the exported graphs and the meta-architecture."""

    def __init__(self, model: WindowModel, device: torch.device, cfg: CfgNode, class_count: int) -> None:
        self.model, self.device, self.cfg = model, device, cfg
        self.windows = SlidingWindows.from_config(cfg, class_count)
        self.scale = WorkingScale.from_config(cfg)
        self._warning_keys: set[str] = set()

    def predict_image(
        self, image: np.ndarray, scores: Sequence[MapScore], working_size: Size | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return (H, W) labels, (len(scores), H, W) anomaly maps and, for one tile, the class map."""
        size = get_size(image)
        if not working_size and (warning := self.scale.get_rescale_warning(size)):
            self.warn_once(*warning)
        working_size = working_size or self.scale(size)
        labels = torch.empty(size, dtype=torch.uint8, device=self.device)
        anomalies = labels.new_empty(len(scores), *size, dtype=torch.float32)
        class_map: Tensor | None = None
        for input_box, valid_box, output_box in iterate_tiles(size, working_size, self.windows):
            tile = image[input_box]
            height, width = (
                max(1, round(tile.shape[axis] * working_size[axis] / size[axis])) for axis in (0, 1)
            )
            tile_labels, tile_anomalies, class_map = self.predict_tile(tile, scores, (height, width))
            labels[output_box] = tile_labels[valid_box]
            for index, tile_anomaly in enumerate(tile_anomalies):
                anomalies[index][output_box] = tile_anomaly[valid_box]
            if tile.shape != image.shape:
                class_map = None  # or two tiles' maps would be in memory at once
        return labels, anomalies, class_map

    def predict_tile(
        self, tile: Pixels, scores: Sequence[MapScore], working_size: Size
    ) -> tuple[Tensor, Iterator[Tensor], Tensor]:
        """Return (H, W) labels, a lazy (H, W) anomaly map per score, and the (C, *working_size) class map."""
        maps, size = self.predict_maps(tile, scores, working_size), get_size(tile)
        anomalies = (self.smooth_scores(resize_maps(score(maps)[None], size))[0] for score in scores)
        return upsample_argmax(maps["class_map"], size), anomalies, maps["class_map"]

    def predict_maps(
        self, image: Pixels, scores: Sequence[MapScore] = (), working_size: Size | None = None
    ) -> Maps:
        """Return the class map and the maps that `scores` read, each (K, *working_size)."""
        names = list_required_maps(scores)
        windows = replace(self.windows, tapered_maps={name for s in scores for name in s.tapered_maps})
        working_size = working_size or self.scale(get_size(image))
        return windows(lambda pixels: self.model(pixels, names), image, working_size, self.device)

    def smooth_scores(self, anomaly: Tensor) -> Tensor:
        """Apply RPL's Gaussian filter to `anomaly` (B, H, W), if TEST.ANOMALY_SMOOTHING is set."""
        if not self.cfg.TEST.ANOMALY_SMOOTHING or min(anomaly.shape[1:]) <= 3:  # it reflects three pixels
            return anomaly
        return gaussian_blur(anomaly[:, None], [7, 7], [1.0, 1.0])[:, 0]

    def warn_once(self, key: str, message: str) -> None:
        if key not in self._warning_keys:
            self._warning_keys.add(key)
            logger.warning("%s", message)


def list_required_maps(scores: Sequence[MapScore]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(["class_map", *(name for score in scores for name in score.map_names)]))


def get_size(image: Pixels) -> Size:
    return image.shape[0], image.shape[1]
