"""The result for one image: its labels, anomaly scores and unknown regions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import Image

from geco.errors import GeCoError
from geco.visualization.overlays import Palette, draw_overlay, find_label_values

MIN_REGION_AREA = 64  # pixels at the working size: a third of a patch


@dataclass(frozen=True)
class Region:
    box: tuple[int, int, int, int]  # left, top, right and bottom; the last two are exclusive
    area: int  # in pixels
    score: float  # the mean anomaly score


def find_regions(
    anomaly: np.ndarray, unknown: np.ndarray, min_area: float
) -> tuple[list[Region], np.ndarray]:
    """Return the 8-connected components of `unknown` by descending score, and their H×W mask."""
    count, components, stats, _ = cv2.connectedComponentsWithStats(unknown.view(np.uint8), connectivity=8)
    is_kept = (stats[:, cv2.CC_STAT_AREA] >= min_area) & (np.arange(count) > 0)
    totals = np.bincount(components[unknown], anomaly[unknown], count)
    rows = zip(stats[is_kept].tolist(), totals[is_kept].tolist(), strict=True)
    regions = [Region((x, y, x + w, y + h), area, total / area) for (x, y, w, h, area), total in rows]
    return sorted(regions, key=lambda region: -region.score), is_kept[np.asarray(components, np.int32)]


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Labels and anomaly scores at the size of the input image."""

    labels: np.ndarray  # H×W uint8 indices into `Segmenter.classes`
    anomaly: np.ndarray  # H×W float32; higher is more anomalous
    threshold: float | None  # the anomaly score above which a pixel counts as unknown
    image: np.ndarray = field(repr=False)  # H×W×3 uint8 RGB, as it was read
    _min_region_area: float = field(repr=False)
    _palette: Palette = field(repr=False)
    _probabilities: Callable[[], np.ndarray] | None = field(repr=False)

    @property
    def unknown(self) -> np.ndarray:
        """H×W bool. All false for a checkpoint without a threshold, such as a converted one."""
        return self.anomaly > (np.inf if self.threshold is None else self.threshold)

    @property
    def regions(self) -> list[Region]:
        """The unknown objects of at least MIN_REGION_AREA, by descending score."""
        return self._regions[0]

    @property
    def region_mask(self) -> np.ndarray:
        return self._regions[1]

    @cached_property
    def _regions(self) -> tuple[list[Region], np.ndarray]:
        return find_regions(self.anomaly, self.unknown, self._min_region_area)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """C×H×W float32, summing to 1. The model runs again if it has processed another image since."""
        if self._probabilities is None:
            raise GeCoError("A pickled result has no model. Read `probabilities` before pickling it.")
        return self._probabilities()

    def overlay(self, unknown: bool = False) -> Image.Image:
        """Return the image tinted by class, with a legend. `unknown` also outlines the regions."""
        mask = self.region_mask if unknown else None
        values = find_label_values(self.labels, mask)
        return Image.fromarray(draw_overlay(self.image, self.labels, self._palette, values, mask))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probabilities": None}
