"""MMSegmentation's default augmentation: resize, crop, flip and photometric distortion.

The crop is sampled first, so that upscaling resamples only the crop's pixels.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from detectron2.config import CfgNode

from geco.data.scale import WorkingScale
from geco.data.taxonomy.flipping import make_flip_table
from geco.utils.label_values import IGNORE
from geco.utils.resampling import resize_image
from geco.utils.sizes import Size, compute_fit_scale, scale_size

_MAX_CROP_ATTEMPTS = 11  # the last window is accepted regardless of its class fractions
_HISTOGRAM_GRID_SIZE = 64  # class fractions are counted on about this many rows and columns of a window
_LEVELS = np.arange(256, dtype=np.float32)


@dataclass(frozen=True)
class CropWindow:
    """The `rows` and `columns` of an image that is resized to `resized`."""

    resized: Size
    rows: range
    columns: range
    as_mmseg: bool = False  # no antialiasing, and labels are sampled at pixel corners

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        """Return the window of `image` (H, W, 3). Equals `resize_image` and slicing, up to rounding."""
        if not self.as_mmseg and self.resized[0] <= image.shape[0] and self.resized[1] <= image.shape[1]:
            rows, columns = (slice(span.start, span.stop) for span in (self.rows, self.columns))
            return resize_image(image, self.resized)[rows, columns].copy()
        step_y, step_x = np.divide(image.shape[:2], self.resized)
        left, top = (self.columns.start + 0.5) * step_x - 0.5, (self.rows.start + 0.5) * step_y - 0.5
        to_source = np.array([[step_x, 0, left], [0, step_y, top]])
        size, flags = (len(self.columns), len(self.rows)), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, to_source, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def crop_label(self, label: np.ndarray, stride: Size = (1, 1)) -> np.ndarray:
        """Return the window of `label` (H, W) by nearest-neighbor sampling, at every `stride`-th pixel."""
        step_y, step_x = 1 / np.divide(self.resized, label.shape)  # rounds like cv2.resize
        offset = 0 if self.as_mmseg else 0.5
        rows = (np.arange(self.rows.start, self.rows.stop, stride[0]) + offset) * step_y
        columns = (np.arange(self.columns.start, self.columns.stop, stride[1]) + offset) * step_x
        return label[rows.astype(np.intp)].take(columns.astype(np.intp), axis=1)


@dataclass(frozen=True)
class Augmentation:
    """Maps an image and its label to one unpadded training crop of at most `crop_size`."""

    short_sides: tuple[int, ...]
    max_long_side: int
    crop_size: Size
    sample_range: bool = False  # sample uniformly between the extremes of `short_sides`
    scale: WorkingScale | None = None  # scales `short_sides` down for images below its maximum size
    max_class_fraction: float = 0.75
    flip: bool = True
    mirrored_classes: tuple[int, ...] = ()
    distort: bool = True
    as_mmseg: bool = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        settings = cfg.INPUT
        return cls(
            short_sides=tuple(settings.MIN_SIZE_TRAIN),
            max_long_side=settings.MAX_SIZE_TRAIN,
            crop_size=tuple(settings.CROP.SIZE),
            sample_range=settings.MIN_SIZE_TRAIN_SAMPLING == "range",
            scale=WorkingScale.from_config(cfg) if settings.FOLLOW_SMALL_IMAGES else None,
            max_class_fraction=settings.CROP.SINGLE_CATEGORY_MAX_AREA,
            flip=settings.RANDOM_FLIP == "horizontal",
            mirrored_classes=tuple(settings.MIRRORED_CLASSES),
            distort=settings.COLOR_AUG_SSD,
            as_mmseg=settings.RESAMPLING == "mmseg",
        )

    def __call__(
        self, image: np.ndarray, label: np.ndarray, rng: np.random.Generator, target_class: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return new (h, w, 3) RGB and (h, w) arrays, which contain `target_class` unless it is None."""
        window = self.sample_window(label, rng, target_class)
        image, label = window.crop_image(image), window.crop_label(label)
        if self.flip and rng.random() < 0.5:
            image = cv2.flip(image, 1)
            label = cv2.LUT(cv2.flip(label, 1), make_flip_table(self.mirrored_classes))
        if self.distort:
            image = PhotometricDistortion.sample_random(rng)(image)
        return image, label

    def sample_size(self, size: Size, rng: np.random.Generator) -> Size:
        """Sample the size to which an image of `size` is resized before cropping."""
        if self.sample_range:
            short = float(rng.integers(min(self.short_sides), max(self.short_sides) + 1))
        else:
            short = self.short_sides[rng.integers(len(self.short_sides))]
        if self.scale:
            box = self.scale.max_short_side, self.scale.max_long_side
            short *= self.scale.compute_factor(size) / compute_fit_scale(size, *box)
        return scale_size(size, compute_fit_scale(size, short, self.max_long_side))

    def sample_window(
        self, label: np.ndarray, rng: np.random.Generator, target_class: int | None = None
    ) -> CropWindow:
        """Sample a window around a pixel of `target_class`, or else one within `max_class_fraction`."""
        resized = self.sample_size((label.shape[0], label.shape[1]), rng)
        height, width = min(self.crop_size[0], resized[0]), min(self.crop_size[1], resized[1])
        if target_class is not None:
            pixel = np.unravel_index(rng.choice(np.flatnonzero(label == target_class)), label.shape)
            corner = np.multiply(pixel, resized) // label.shape - rng.integers((height, width))
            top, left = corner.clip(0, np.subtract(resized, (height, width)))
            return CropWindow(resized, range(top, top + height), range(left, left + width), self.as_mmseg)
        stride = max(1, height // _HISTOGRAM_GRID_SIZE), max(1, width // _HISTOGRAM_GRID_SIZE)
        for _ in range(_MAX_CROP_ATTEMPTS):
            top, left = rng.integers(resized[0] - height + 1), rng.integers(resized[1] - width + 1)
            window = CropWindow(resized, range(top, top + height), range(left, left + width), self.as_mmseg)
            if self.max_class_fraction >= 1 or self._is_mixed(window.crop_label(label, stride)):
                break
        return window

    def _is_mixed(self, label: np.ndarray) -> bool:
        counts = np.bincount(label.ravel(), minlength=256)[:IGNORE]
        return bool(counts.max() < self.max_class_fraction * counts.sum())


@dataclass(frozen=True)
class PhotometricDistortion:
    """The parameters of one photometric distortion. The defaults are the identity."""

    brightness: float = 0.0
    contrast: float = 1.0
    saturation: float = 1.0
    hue: int = 0  # in OpenCV's units of two degrees
    contrast_last: bool = False  # otherwise it follows brightness

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Self:
        is_applied = rng.random(5) < 0.5
        return cls(
            brightness=rng.uniform(-32, 32) if is_applied[0] else 0.0,
            contrast=rng.uniform(0.5, 1.5) if is_applied[1] else 1.0,
            saturation=rng.uniform(0.5, 1.5) if is_applied[2] else 1.0,
            hue=int(rng.integers(-18, 18)) if is_applied[3] else 0,
            contrast_last=bool(is_applied[4]),
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Distort the RGB `image`. Every operation is a lookup table, and consecutive tables are composed."""
        brightness, contrast = _make_lut(_LEVELS + self.brightness), _make_lut(_LEVELS * self.contrast)
        if self.saturation == 1 and self.hue == 0:
            return cv2.LUT(image, contrast[brightness])
        image = cv2.LUT(image, brightness if self.contrast_last else contrast[brightness])
        hsv = _make_lut(np.dstack([(_LEVELS + self.hue) % 180, _LEVELS * self.saturation, _LEVELS]))
        image = cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), hsv), cv2.COLOR_HSV2RGB)
        return cv2.LUT(image, contrast) if self.contrast_last else image


def _make_lut(levels: np.ndarray) -> np.ndarray:
    return levels.clip(0, 255).astype(np.uint8)
