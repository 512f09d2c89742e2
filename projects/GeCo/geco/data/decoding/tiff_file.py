"""Decoding the stored samples of a TIFF, of any bit depth, planar configuration and compression."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT

from geco.data.decoding.image_file import GDAL_NODATA_TAG, ImageFile, Raster, parse_nodata_value
from geco.errors import GeCoError

_MAX_BYTES = 2**32
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


class TiffFile(ImageFile):
    def __init__(self, tiff: tifffile.TiffFile, path: Path) -> None:
        self.tiff, self.path = tiff, path
        pages = [page.aspage() for page in tiff.pages]
        # Overviews, thumbnails and no-data masks are pages too.
        first: Any = next((page for page in pages if not page.is_reduced), pages[0])
        self._pages: list[Any] = [
            page for page in pages if page is first or (page.shape == first.shape and not page.is_mask)
        ]
        self.first_page = first
        self.stored_size, self.num_pages = (first.imagelength, first.imagewidth), len(self._pages)
        # `tifffile.imwrite` stores an (H, W, bands) array as H pages, unless it takes the bands for RGB(A).
        self._pages_are_rows = (
            tiff.is_shaped and first.ndim == 2 and first.imagewidth < min(self.num_pages, first.imagelength)
        )
        if self._pages_are_rows:
            self.stored_size, self.num_pages = (len(self._pages), first.imagelength), 1
        tag = first.tags.valueof("Orientation")
        self.orientation = int(tag) if tag in range(1, 9) else 1
        self.is_high_bit_depth = first.bitspersample > 8 or first.dtype == np.int8
        self.lossy_format = "JPEG" if first.compression in _JPEG_COMPRESSIONS else ""
        self._has_alpha = bool(first.extrasamples) and first.extrasamples[-1] in _ALPHA_SAMPLES
        self._nodata_value = parse_nodata_value(first.tags.valueof(GDAL_NODATA_TAG))
        self._mask_pages = [page for page in pages if page.is_mask and page.shape == self.stored_size]
        has_mask = self._has_alpha or self._nodata_value is not None or bool(self._mask_pages)
        self.may_have_nodata = has_mask or first.sampleformat == SAMPLEFORMAT.IEEEFP

    def decode(self, bands: tuple[int, ...] = ()) -> Raster:
        self.require_complete()
        first = self.first_page
        pages = self._pages if self._pages_are_rows or (bands and first.ndim == 2) else [first]
        if len(pages) * first.nbytes > _MAX_BYTES:
            raise GeCoError(f"{self.path} decodes to more than the limit of 4 GiB. Split it into tiles.")
        if len(pages) > 1:
            values = np.stack([page.asarray() for page in pages], 0 if self._pages_are_rows else -1)
        else:
            planes = first.asarray(squeeze=False)[:, 0]  # (planes, H, W, interleaved bands)
            values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        if values.dtype == bool:
            values = values.astype(np.uint8)

        valid_mask = self._mask_pages[0].asarray() != 0 if self._mask_pages else None
        photometric = first.photometric
        if photometric == PHOTOMETRIC.YCBCR and self.lossy_format:  # the JPEG decoder has converted it
            photometric = PHOTOMETRIC.RGB
        if mode := _PILLOW_MODES.get(photometric):
            samples = (values[..., : Image.getmodebands(mode)] >> 8 * (values.itemsize - 1)).astype(np.uint8)
            image = Image.frombytes(mode, self.stored_size[::-1], samples.tobytes())
            return Raster(np.array(image.convert("RGB")), is_rgb=True, valid_mask=valid_mask, bands=bands)
        if photometric == PHOTOMETRIC.RGB and first.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
            values = _unpremultiply_alpha(values)
        return Raster(
            values,
            is_rgb=photometric == PHOTOMETRIC.RGB,
            has_alpha=self._has_alpha,
            palette=_convert_colormap(first.colormap) if photometric == PHOTOMETRIC.PALETTE else None,
            is_inverted=photometric == PHOTOMETRIC.MINISWHITE,
            bits=first.bitspersample if first.bitspersample < 8 * values.itemsize else None,
            nodata_value=self._nodata_value,
            valid_mask=valid_mask,
            bands=bands,
        )

    def require_complete(self) -> None:
        for page in self._pages:
            end_offsets = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
            if max(end_offsets) > self.tiff.filehandle.size:
                raise OSError("the pixel data extends past the end of the file")


def _convert_colormap(colormap: np.ndarray) -> np.ndarray:
    """Convert a (3, n) uint16 `colormap` to an opaque (n, 4) uint8 palette."""
    colors = colormap.T >> 8 if colormap.max() > 255 else colormap.T  # some writers store 8 bits
    return np.pad(colors, [(0, 0), (0, 1)], constant_values=255).astype(np.uint8)


def _unpremultiply_alpha(values: np.ndarray) -> np.ndarray:
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    factors = np.float32(opaque) / np.where(values[..., 3:], values[..., 3:], opaque)
    return np.dstack([np.minimum(values[..., :3] * factors, opaque).astype(values.dtype), values[..., 3]])
