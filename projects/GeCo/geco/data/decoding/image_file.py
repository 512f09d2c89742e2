"""The interface of an open image file, and the raster that every format is decoded to."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from geco.utils.sizes import Size

GDAL_NODATA_TAG = 42113


@dataclass(frozen=True)
class Raster:
    """The samples of an image in their stored orientation, with the metadata that interprets them."""

    values: np.ndarray  # (H, W, bands)
    is_rgb: bool = False  # the file declares the first three bands as red, green and blue
    has_alpha: bool = False  # the last band is opacity
    palette: np.ndarray | None = None  # (n, 4) uint8 RGBA, which the first band indexes
    is_inverted: bool = False  # 0 is displayed as white
    bits: int | None = None  # per sample, if the file uses fewer than the dtype has
    max_value: int | None = None  # displayed as white, such as a PNM file's maxval; set by `decode_stored`
    nodata_value: float | tuple[int, ...] | None = None  # marks a pixel without data; a tuple is a color
    valid_mask: np.ndarray | None = None  # (H, W) bool, false without data, if the file stores such a mask
    bands: tuple[int, ...] = ()  # 1-based indices of the bands to read; empty selects the color bands

    @cached_property
    def selected_values(self) -> np.ndarray:
        """The samples of those `bands` that exist, or else of up to three color bands."""
        band_count = self.values.shape[2]
        if self.bands and self.palette is None:
            return self.values[..., [band - 1 for band in self.bands if band <= band_count]]
        return self.values[..., : min(3, band_count - self.has_alpha)]

    @cached_property
    def nodata(self) -> np.ndarray | None:
        """The (H, W) mask of the pixels without data, or None if there is no such pixel."""
        values = self.selected_values
        masks = [] if self.valid_mask is None else [~self.valid_mask]
        if self.nodata_value is not None:  # in every band: with the value 0, pure red is still data
            masks.append((values == self.nodata_value).all(-1))
        if values.dtype.kind == "f":
            masks.append(np.isnan(values).any(-1))
        # Writers tag a fourth band as alpha by default. If `bands` selects it, it is data, such as infrared.
        alphas = [self.values[..., -1]] if self.has_alpha and self.values.shape[2] not in self.bands else []
        if self.palette is not None:
            alphas.append(self.palette[:, 3].take(values[..., 0], mode="clip"))
        # Alpha 0 throughout, over varying colors, is an unused channel, as renderers and screenshots have.
        masks += [alpha == 0 for alpha in alphas if alpha.any() or (values == values[0, 0]).all()]
        nodata = np.logical_or.reduce(masks)
        return nodata if nodata.any() else None


class ImageFile:
    """An open file, of which only the header has been read."""

    path: Path | str  # for messages
    stored_size: Size
    orientation: int  # EXIF; 1 is upright
    is_high_bit_depth: bool  # more than 8 bits per sample
    lossy_format: str  # the name of the format, or "" if it is lossless
    num_pages: int
    may_have_nodata: bool  # false if the header rules out pixels without data

    @property
    def size(self) -> Size:
        """The size after EXIF orientation."""
        return get_oriented_size(self.stored_size, self.orientation)

    def decode(self, bands: tuple[int, ...] = ()) -> Raster:
        """Decode the first page. `bands` applies only to TIFF, where it may also select pages."""
        raise NotImplementedError

    def decode_stored(self) -> Raster:
        """Decode without the scaling to the dtype's range that some formats prescribe for display."""
        return self.decode()

    def require_complete(self) -> None:
        """Raise if the file is truncated, without decoding it if possible."""
        raise NotImplementedError


def parse_nodata_value(text: str | None) -> float | None:
    """Parse a GDAL_NODATA tag, which some locales write with a decimal comma."""
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        return None


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Flip and transpose stored (H, W, ...) `pixels` as the EXIF `orientation` prescribes."""
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels.swapaxes(0, 1) if orientation >= 5 else pixels)


def get_oriented_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size
