"""Decoding the formats that Pillow reads."""

import os
import re
import struct
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from geco.data.decoding.image_file import GDAL_NODATA_TAG, ImageFile, Raster, parse_nodata_value

FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_LOSSY_FORMATS = {"JPEG": "JPEG", "MPO": "JPEG", "AVIF": "AVIF", "HEIF": "HEIC"}

# Pillow warns from 89 megapixels on, which is within GeCo's limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class PillowFile(ImageFile):
    def __init__(self, image: Image.Image, path: Path | None = None) -> None:
        """Wrap `image`. `path` is None if it was not opened from a file."""
        self._image, self._file_path, self.path = image, path, path or "The image"
        self.stored_size, self.orientation = (image.height, image.width), _read_orientation(image)
        self._raw_mode = str(tiles[0][3]) if path and (tiles := getattr(image, "tile", None)) else ""
        # The largest sample that the file can store, if Pillow scales it: a PNM raw mode ends in it.
        self._max_value = {"L;2": 3, "L;4": 15}.get(self._raw_mode) if image.format == "PNG" else None
        if image.format == "PPM" and image.mode != "F" and (match := re.search(r" (\d+)\)$", self._raw_mode)):
            self._max_value = int(match[1])
        self._is_16_bit_color = (image.mode == "RGB" and (self._max_value or 0) > 255) or (
            image.format == "PNG" and self._raw_mode.endswith(";16B") and image.mode[0] != "I"
        )
        self.is_high_bit_depth = image.mode.startswith(("I", "F")) or self._is_16_bit_color
        self._nodata_value = parse_nodata_value(getattr(image, "tag_v2", {}).get(GDAL_NODATA_TAG))
        if image.mode not in ("P", "PA"):  # a PNG's transparent color, which is how GDAL stores no data there
            self._nodata_value = image.info.get("transparency", self._nodata_value)
        self.may_have_nodata = image.has_transparency_data or image.mode == "F"

    @cached_property
    def lossy_format(self) -> str:  # type: ignore[override]
        if self._image.format == "WEBP" and self._file_path and b"VP8L" not in self._file_path.read_bytes():
            return "lossy WebP"
        return _LOSSY_FORMATS.get(self._image.format or "", "")

    @cached_property
    def num_pages(self) -> int:  # type: ignore[override]
        return 1 if self._image.format in ("MPO", "HEIF") else getattr(self._image, "n_frames", 1)

    def decode(self, bands: tuple[int, ...] = ()) -> Raster:
        image, nodata_value = self._image, self._nodata_value
        if (pixels := self._decode_with_opencv()) is not None:
            return Raster(pixels, is_rgb=True, has_alpha=pixels.shape[2] == 4, nodata_value=nodata_value)
        if image.mode not in ("1", "L", "LA", "P", "PA", "RGB", "RGBA") and not self.is_high_bit_depth:
            image = image.convert("RGB")
        values = np.atleast_3d(np.array(image))
        if image.mode == "1":  # Pillow stores true as 255
            return Raster((values.view(np.uint8) > 0).view(np.uint8), bits=1)
        palette = _read_palette(image) if image.mode in ("P", "PA") else None
        is_rgb, has_alpha = image.mode.startswith("RGB"), image.mode.endswith("A")
        return Raster(values, is_rgb, has_alpha, palette, nodata_value=nodata_value)

    def decode_stored(self) -> Raster:
        raster, max_value = self.decode(), self._max_value
        values = raster.values
        if max_value and not self._is_16_bit_color:  # Pillow has scaled them up, which is exactly invertible
            factor = np.float32(max_value / (255 if max_value <= 255 else 65535))
            values = np.rint(values * factor).astype(values.dtype)
        return replace(raster, values=values, max_value=max_value)

    def _decode_with_opencv(self) -> np.ndarray | None:
        """Decode 16-bit color, whose low byte Pillow drops, and 8-bit RGB PNG, where Pillow is 20% slower."""
        image = self._image
        # OpenCV would print a warning for many color profiles.
        is_rgb_png = image.format == "PNG" and self._raw_mode == "RGB" and "icc_profile" not in image.info
        if not self._file_path or not (is_rgb_png or self._is_16_bit_color):
            return None
        content = np.fromfile(self._file_path, np.uint8)
        if is_rgb_png:  # if this returns None, Pillow reports the cause
            return cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if (pixels := cv2.imdecode(content, cv2.IMREAD_UNCHANGED)) is None:
            raise OSError("its 16-bit channels cannot be decoded")
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]

    def require_complete(self) -> None:
        if self._file_path is None or not _has_valid_end(self._file_path, self._image.format):
            self._image.load()


def _has_valid_end(path: Path, image_format: str | None) -> bool:
    """Return whether the file has the length or the trailer that `image_format` prescribes."""
    with path.open("rb") as file:
        header, length = file.read(8), file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 8))
        trailer = file.read()
    if image_format == "BMP":
        return int.from_bytes(header[2:6], "little") == length
    if image_format == "WEBP":
        return int.from_bytes(header[4:8], "little") + 8 == length
    if image_format in ("HEIF", "AVIF"):  # too slow to decode, and opening has read their index
        return True
    return trailer.endswith(b"IEND\xaeB`\x82" if image_format == "PNG" else b"\xff\xd9")


def _read_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies the orientation itself
        return 1
    try:
        # The override of getexif for PNG would decode the entire file in search of a tag.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except struct.error, SyntaxError, ValueError, TypeError, OSError:  # viewers ignore corrupt EXIF data
        return 1
    return int(tag) if tag in range(1, 9) else 1


def _read_palette(image: Image.Image) -> np.ndarray:
    """Return the (256, 4) RGBA palette. Entries that the file lacks are opaque black."""
    entries = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
    palette = np.full((256, 4), (0, 0, 0, 255), np.uint8)
    palette[: len(entries)] = entries
    transparency = image.info.get("transparency", b"")  # one index, or the alpha of each entry
    if isinstance(transparency, int):
        palette[transparency % 256, 3] = 0
    elif isinstance(transparency, bytes):
        palette[: len(transparency), 3] = list(transparency)
    return palette
