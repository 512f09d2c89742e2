"""Copying a GeoTIFF's georeferencing to its label map."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from geco.data.decoding.image_file import GDAL_NODATA_TAG, apply_orientation
from geco.data.decoding.images import TIFF_SUFFIXES, open_image
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE, Color

# ModelPixelScale, ModelTiepoint, ModelTransformation, the three GeoKey tags and RPCCoefficient.
_GEO_TAG_CODES = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION_TAG = 274
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # the others are self-inverse


@dataclass(frozen=True)
class Georeference:
    tags: list[Any]  # tifffile's `extratags`, encoded in `byte_order`
    byte_order: Any
    orientation: int


def read_georeference(path: Path) -> Georeference | None:
    """Return the geo tags of the full-resolution page, or None if the file has none or is unreadable."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return None
    from geco.data.decoding.tiff_file import TiffFile  # slow to import, and most jobs have no TIFF

    with suppress(GeCoError), open_image(path) as file:  # `read_image` reports the cause of an error
        if isinstance(file, TiffFile):
            tags = [tag.astuple() for tag in file.first_page.tags if tag.code in _GEO_TAG_CODES]
            return Georeference(tags, file.tiff.byteorder, file.orientation) if tags else None
    return None


def encode_geotiff_labels(labels: np.ndarray, colors: Sequence[Color], georeference: Georeference) -> bytes:
    """Encode upright (H, W) uint8 labels as a palette GeoTIFF whose no-data value is IGNORE.

    Geo tags refer to stored pixels, so the labels are stored in the source's orientation, with its tag.
    """
    import tifffile

    colormap = np.zeros((3, 256), np.uint16)
    colormap[:, : len(colors)] = 257 * np.transpose(colors)
    orientation, buffer = georeference.orientation, io.BytesIO()
    tifffile.imwrite(
        buffer,
        apply_orientation(labels, _INVERSE_ORIENTATIONS.get(orientation, orientation)),
        byteorder=georeference.byte_order,
        photometric="palette",
        colormap=colormap,
        compression="zlib",
        metadata=None,
        extratags=[
            *georeference.tags,
            (_ORIENTATION_TAG, "H", 1, orientation, True),
            (GDAL_NODATA_TAG, "s", 0, str(IGNORE), True),
        ],
    )
    return buffer.getvalue()
