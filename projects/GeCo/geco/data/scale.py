"""The working size: the resolution at which a model processes an image, in training and at test time."""

import math
from dataclasses import dataclass
from typing import Self

from detectron2.config import CfgNode

from geco.utils.sizes import Size, compute_fit_scale, scale_size

_MAX_UPSCALE = 1.5  # an image that is smaller still may be a crop rather than a low-resolution scene
_TOLERANCE = 1.1  # factors within this ratio count as equal


@dataclass(frozen=True)
class WorkingScale:
    """Maps an image size to its working size.

    Args:
        max_short_side, max_long_side: limits on the working size.
        typical_size: the size of the training images, if they have one. A smaller image probably shows a
            similar scene at a lower resolution, and is upscaled towards it.
        aspect: an image with a lower aspect ratio gets as many pixels as one of this ratio would.
    """

    max_short_side: float
    max_long_side: float
    factor: float = 1.0
    typical_size: Size | None = None
    aspect: float = 1.0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        keys = cfg.INPUT
        limits = keys.MIN_SIZE_TEST or math.inf, keys.MAX_SIZE_TEST or math.inf
        return cls(*limits, keys.SCALE or 1.0, tuple(keys.TYPICAL_SIZE) or None, keys.TEST_ASPECT)

    def __call__(self, size: Size) -> Size:
        return scale_size(size, self.compute_factor(size))

    def compute_factor(self, size: Size) -> float:
        factor = self.factor
        if self.typical_size:
            side_ratio = math.sqrt(math.prod(self.typical_size) / math.prod(size))
            matching_factor = min(factor, self.compute_max_factor(self.typical_size)) * side_ratio
            if matching_factor > _TOLERANCE * factor:
                factor = min(matching_factor, _MAX_UPSCALE * factor)
        return min(factor, self.compute_max_factor(size))

    def compute_max_factor(self, size: Size) -> float:
        allowance = math.sqrt(max(1, self.aspect * min(size) / max(size)))
        return compute_fit_scale(size, allowance * self.max_short_side, self.max_long_side)

    def get_rescale_warning(self, size: Size) -> tuple[str, str] | None:
        """Return a deduplication key and a message if `size` is not processed at the training scale."""
        factor, (height, width) = self.compute_factor(size), self(size)
        training_factor = self.compute_factor(self.typical_size) if self.typical_size else self.factor
        if factor < training_factor / _TOLERANCE:
            change, example = "shrunk to the model's largest working size", "a mosaic"
        elif factor > _TOLERANCE * self.factor:
            change, example = "enlarged towards the size of the training images", "a crop"
        else:
            return None
        return change, (
            f"An image of {size[1]}×{size[0]} is {change}, and processed at {width}×{height}. "
            f"For {example} at the resolution of the training images, use --scale {training_factor:.2g}."
        )
