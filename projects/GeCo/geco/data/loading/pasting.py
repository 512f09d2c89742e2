"""Pasting objects of no known class into images, as RPL's AnomalyMix does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from geco.utils.label_values import OUTLIER
from geco.utils.resampling import resize_image, resize_label
from geco.utils.sizes import Size, scale_size


@dataclass(frozen=True)
class Outlier:
    """An image of one or more unknown objects."""

    image: np.ndarray  # (H, W, 3) RGB
    mask: np.ndarray  # (H, W) uint8: 1 on the objects, which cover at least one pixel

    def paste(
        self, image: np.ndarray, label: np.ndarray, scales: Sequence[float], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of `image` and `label` with the objects at one of `scales`, entirely inside."""
        left, top, width, height = cv2.boundingRect(self.mask)
        box = np.s_[top : top + height, left : left + width]
        cutout = Outlier(self.image[box], self.mask[box])
        cutout = cutout._resize(rng.choice(scales), max_size=(label.shape[0], label.shape[1]))
        height, width = cutout.mask.shape
        top, left = (int(rng.integers(slack + 1)) for slack in np.subtract(label.shape, (height, width)))
        box = np.s_[top : top + height, left : left + width]
        image, label = image.copy(), label.copy()
        image[box] = cv2.copyTo(cutout.image, cutout.mask, image[box].copy())
        label[box][cutout.mask > 0] = OUTLIER
        return image, label

    def get_context(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the image, shrunk to at most `size`, and its label: OUTLIER on the objects and 0 elsewhere.

        RPL's crops are larger than any COCO image. Cropping to a smaller `size` instead of shrinking would
        often lose all of the objects or all of the background, and the contrastive loss needs both.
        """
        resized = self._resize(1, max_size=size)
        return resized.image, resized.mask * np.uint8(OUTLIER)

    def _resize(self, factor: float, max_size: Size) -> Outlier:
        height, width = self.mask.shape
        size = scale_size((height, width), min(factor, max_size[0] / height, max_size[1] / width))
        mask = resize_label(self.mask, size)
        if not mask.any():  # nearest-neighbor sampling missed the objects
            mask.flat[resize_image(self.mask.astype(np.float32), size).argmax()] = 1
        return Outlier(resize_image(self.image, size), mask)


class OutlierSource(Protocol):
    """Must be stateless: all randomness comes from `rng`."""

    def sample_outlier(self, rng: np.random.Generator) -> Outlier: ...
