"""Measuring one intensity range for several high-bit-depth files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from geco.data.decoding.image_file import ImageFile
from geco.data.decoding.images import open_image
from geco.data.decoding.intensity import (
    IntensityMapping,
    IntensityStats,
    compute_depth_range,
    measure_intensity,
)
from geco.errors import GeCoError
from geco.utils.devices import count_available_cores
from geco.utils.prefetch import prefetch


def resolve_intensity_mapping(mapping: IntensityMapping, paths: Sequence[Path]) -> IntensityMapping:
    """Fill an empty `mapping.range` with that of the smallest bit depth that holds all images in `paths`."""
    if mapping.range:
        return mapping
    return replace(mapping, range=compute_depth_range(measure_file_intensities(mapping, paths, open_image)))


def measure_file_intensities[Item](
    mapping: IntensityMapping,
    items: Sequence[Item],
    open_item: Callable[[Item], AbstractContextManager[ImageFile]],
) -> list[IntensityStats]:
    """Return statistics of the high-bit-depth images in `items`. Of the others, only the header is read."""

    def measure_file(item: Item) -> IntensityStats | None:
        # An unreadable file is reported when it is validated or segmented.
        with suppress(GeCoError), open_item(item) as file:
            if file.is_high_bit_depth:
                return measure_intensity(file.decode(mapping.bands), file.path)
        return None

    return list(filter(None, prefetch(measure_file, items, min(4, count_available_cores()))))
