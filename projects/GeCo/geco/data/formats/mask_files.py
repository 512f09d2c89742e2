"""Distinguishing the masks of datasets from their images, in any directory tree."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from geco.data.dataset import Record
from geco.data.decoding.images import IMAGE_SUFFIXES
from geco.data.formats.format_detection import has_description, open_user_dataset
from geco.data.sources.listing import list_subdirectories
from geco.errors import GeCoError

# The layouts that need no description file: Pascal VOC and the benchmarks. All names are in lower case.
_MASK_PATH = re.compile(
    r"(^|/)(segmentation(class|object)\w*|gtfine|gtcoarse|leftlabel|labels_masks|color_labels|ss_colour)/"
    r"|\.labels/"
    r"|(^|/)\d{4}_[^/]+_labels\.png$"
)
_MASK_DIRECTORY_NAME = re.compile(
    r"(annotations|gt|labels?|masks?)([-_].*)?|instances|panoptic|ss|\w+_manual"
)
_IMAGE_DIRECTORY_NAMES = {"10k", "images", "img", "imgs", "jpegimages", "photos", "rgb", "rgb_anon"}
_SEPARATOR = re.compile(r"[_.\s-]")


def find_mask_files(directory: Path, names: Collection[str]) -> set[str]:
    """Return those of `names`, the relative paths of all image files in `directory`, that are masks."""
    subdirectories = {
        subdirectory
        for parent in {name.rpartition("/")[0] for name in names}
        for subdirectory in (PurePosixPath(parent), *PurePosixPath(parent).parents)
    }
    root = Path(os.path.abspath(directory))
    candidates = [root.parent, *(root / subdirectory for subdirectory in subdirectories)]
    records = [record for candidate in candidates for record in _read_described_records(candidate)]
    images = {os.path.abspath(record.image_file) for record in records}
    labels = {
        os.path.abspath(str(record.label_file))
        for record in records
        if str(record.label_file).lower().endswith(IMAGE_SUFFIXES)
    }
    label_directories, image_directories = (set(map(os.path.dirname, paths)) for paths in (labels, images))
    image_stems = {os.path.splitext(path)[0] for path in images}
    conventional_directories = _find_conventional_mask_directories(subdirectories)

    def is_mask(name: str) -> bool:
        path = os.path.normpath(root / name)
        if path in images or path in labels:
            return path not in images
        if (parent := os.path.dirname(path)) in label_directories:
            # An unpaired mask or, among the images, a second annotator's: `a_2nd.png` beside `a.jpg`.
            stems = (path[: match.start()] for match in _SEPARATOR.finditer(path, len(parent)))
            return parent not in image_directories or not image_stems.isdisjoint(stems)
        return bool(
            _MASK_PATH.search(name.lower())
            or (name.startswith(conventional_directories) and not name.lower().endswith((".jpg", ".jpeg")))
        )

    return set(filter(is_mask, names))


def _read_described_records(directory: Path) -> Iterator[Record]:
    """Yield the records that a description file in `directory` defines, there or in its subdirectories.

    An invalid dataset yields none: its images can be segmented regardless.
    """
    with suppress(GeCoError, OSError):
        if has_description(directory):
            try:
                yield from open_user_dataset(str(directory), directory).records
            except GeCoError:
                for subdirectory in list_subdirectories(directory):
                    with suppress(GeCoError):
                        yield from open_user_dataset(str(subdirectory), subdirectory).records


def _find_conventional_mask_directories(directories: Collection[PurePosixPath]) -> tuple[str, ...]:
    """Return prefixes such as `val/labels/`. Such a name counts only if the tree has an image directory.

    The two need not be siblings, as archives unzip separately, except inside an image directory:
    `images/masks/` may hold photographs of masks.
    """
    image_directories = {path for path in directories if path.name.lower() in _IMAGE_DIRECTORY_NAMES}
    image_parents = {path.parent for path in image_directories}
    return tuple(
        f"{path}/"
        for path in directories
        if image_directories
        and _MASK_DIRECTORY_NAME.fullmatch(path.name.lower())
        and (path.parent in image_parents or image_directories.isdisjoint(path.parents))
    )
