"""Mapping a sensor's bands and values to 8-bit RGB."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from detectron2.config import CfgNode

from geco.data.decoding.image_file import Raster
from geco.errors import GeCoError

logger = logging.getLogger(__name__)

_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32, 64)
_RANGE_HINT = "Set `range: [BLACK, WHITE]` in dataset.yaml, or --set INPUT.RANGE"
_BANDS_HINT = "`bands: [3, 2, 1]` in dataset.yaml, or --set INPUT.BANDS"
_logged_warnings: set[tuple[str, str]] = set()  # directory and message


class IntensityStats(NamedTuple):
    """Statistics of one image, excluding dead, hot and no-data pixels."""

    low: float
    high: float
    bit_depth: int  # as the file declares it, or else the smallest that holds `high`


@dataclass(frozen=True)
class IntensityMapping:
    """How to read images that are not 8-bit RGB. An empty field is determined per image."""

    range: tuple[float, ...] = ()  # the values that map to black and white
    bands: tuple[int, ...] = ()  # 1-based indices of a TIFF's red, green and blue bands, or of one gray band

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        return cls(tuple(cfg.INPUT.RANGE), tuple(cfg.INPUT.BANDS))

    def with_defaults(self, defaults: IntensityMapping) -> IntensityMapping:
        return IntensityMapping(self.range or defaults.range, self.bands or defaults.bands)

    def to_rgb(self, raster: Raster, path: object) -> np.ndarray:
        """Map `raster` to (H, W, 3) uint8. `path` names it in messages."""
        if raster.palette is None:
            pixels = self._quantize_bands(raster, path)
        else:
            pixels = raster.palette[:, :3].take(raster.values[..., 0], axis=0, mode="clip")
        if raster.is_inverted:
            pixels = 255 - pixels
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels

    def _quantize_bands(self, raster: Raster, path: object) -> np.ndarray:
        values = _select_bands(raster, path)
        if values.dtype == np.uint8:
            if raster.bits:
                return values * np.uint8(255 // (2**raster.bits - 1))
            if not self.range or self.range[0] < 0 or self.range[1] > 255:  # that range is for other images
                return values
        low, high = self.range or _infer_range(raster, path)
        stride = max(1, round((values.size / 2**16) ** 0.5))
        sample = values[::stride, ::stride]
        if raster.nodata is not None:
            sample = sample[~raster.nodata[::stride, ::stride]]
        if sample.size:
            extremes = np.quantile(np.nan_to_num(sample.astype(np.float32)), [0.001, 0.999])
            if np.ptp(_quantize_range(extremes, low, high)) < 16 < np.ptp(extremes):
                warn_once_per_directory(path, f"is nearly flat in [{low:g}, {high:g}]. {_RANGE_HINT}.")
            elif np.mean(sample > high) > 0.5:
                warn_once_per_directory(path, f"is mostly above {high:g} and clipped there. {_RANGE_HINT}.")
        return _quantize_range(values, low, high)


def _select_bands(raster: Raster, path: object) -> np.ndarray:
    """Return `raster.selected_values`, after checking that they form a gray or an RGB image."""
    band_count = raster.values.shape[2] - (raster.has_alpha and not raster.bands)
    if raster.bands and max(raster.bands) > band_count:
        raise GeCoError(f"{path} has no band {max(raster.bands)}, only {band_count}. Correct {_BANDS_HINT}.")
    if not raster.bands and band_count not in (1, 3):
        remedy = f"Select three, or one for gray, with {_BANDS_HINT}."
        if not raster.is_rgb:
            raise GeCoError(f"{path} has {band_count} bands. {remedy}")
        warn_once_per_directory(path, f"has {band_count} bands, and the first three are read. {remedy}")
    return raster.selected_values


def _infer_range(raster: Raster, path: object) -> tuple[float, float]:
    """Return the full range of the bit depth of one image."""
    if raster.values.dtype.kind == "f":
        raise GeCoError(f"{path} holds floating-point pixels, which have no fixed range. {_RANGE_HINT}.")
    stats = measure_intensity(raster, path)
    bit_depth = stats.bit_depth if stats else raster.bits or 8
    if bit_depth < 8 * raster.values.itemsize and not raster.bits:
        message = f"is read as {bit_depth}-bit, which holds all its values. {_RANGE_HINT} to change that."
        warn_once_per_directory(path, message)
    return 0, 2**bit_depth - 1


def _quantize_range(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map [low, high] to 256 equal bins, so that a full range of 2ⁿ values keeps their top eight bits."""
    if values.dtype in (np.uint8, np.uint16):
        return _quantize_range(np.arange(np.iinfo(values.dtype).max + 1.0), low, high)[values]
    bins = np.subtract(values, low, dtype=np.promote_types(values.dtype, np.float32))
    with np.errstate(over="ignore"):  # a no-data value may be the lowest float
        bins *= 256 / (high - low)
    return np.nan_to_num(bins, copy=False).clip(0, 255, out=bins).astype(np.uint8)


def measure_intensity(raster: Raster, path: object) -> IntensityStats | None:
    """Return statistics of the selected bands, or None unless they hold integers, some of which are data."""
    if raster.values.dtype.kind not in "iu" or raster.palette is not None:
        return None
    values = _select_bands(raster, path)
    stride = max(1, round((values.size / 2**22) ** 0.5))
    values, limits = values[::stride, ::stride], np.iinfo(values.dtype)
    # The dtype's limits and -9999 mean saturation or no data, even without a tag.
    is_data = (values != limits.min) & (values != limits.max) & (values != -9999)
    if isinstance(raster.nodata_value, float):  # also if only some bands have it
        is_data &= values != raster.nodata_value
    if raster.nodata is not None:
        is_data &= ~raster.nodata[::stride, ::stride, None]
    if not (data := values[is_data]).size:
        return None
    # Both exclude dead and hot pixels: a quantile keeps thin lines, and a median filter small objects.
    low, high = np.quantile(data, 0.001, method="higher"), np.quantile(data, 0.999, method="lower")
    for band in np.moveaxis(np.where(is_data, values, low).astype(np.float32), -1, 0):
        filtered = cv2.medianBlur(np.ascontiguousarray(band), 3)
        low, high = min(low, filtered.min()), max(high, filtered.max())
    return IntensityStats(float(low), float(high), raster.bits or _get_min_bit_depth(float(high)))


def _get_min_bit_depth(max_value: float) -> int:
    return next(bit_depth for bit_depth in _BIT_DEPTHS if max_value < 2**bit_depth)


def compute_depth_range(stats: Sequence[IntensityStats]) -> tuple[float, ...]:
    """Return the full range of the largest bit depth in `stats`, or () if `stats` is empty."""
    return (0.0, 2.0 ** max(entry.bit_depth for entry in stats) - 1) if stats else ()


def compute_training_range(stats: Sequence[IntensityStats]) -> tuple[float, ...]:
    """Return the range of the values if it spans at most half of their bit depth, or else the full range."""
    if not stats:
        return ()
    low, high = min(entry.low for entry in stats), max(entry.high for entry in stats)
    if low == high or (low >= 0 and high - low > 2 ** _get_min_bit_depth(high) / 2):
        return compute_depth_range(stats)
    margin = (high - low) / 16  # for new images with slightly more extreme values
    return float(np.floor(low - margin)), float(np.ceil(high + margin))


def warn_once_per_directory(path: object, message: str) -> None:
    if (key := (os.path.dirname(str(path)), message)) not in _logged_warnings:
        _logged_warnings.add(key)
        logger.warning("%s %s", path, message)
