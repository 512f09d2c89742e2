"""Selecting the COCO images whose objects serve as outliers."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from geco.data.dataset import normalize_class_name
from geco.data.formats.coco import Annotation, CocoFile, compact_annotation
from geco.errors import GeCoError
from geco.utils.io import read_json

logger = logging.getLogger(__name__)

_SPLITS = ("train2017", "val2017")


class CocoMasks:
    """The path of each usable image of a split, and the union of its objects, which is stored as RLE."""

    def __init__(self, root: Path, split: str | None, known: Sequence[str], min_image_size: int) -> None:
        self.annotation_file, self._image_directory = _find_split(root, split)
        self._entries: list[tuple[str, Any]] = []
        try:
            file = CocoFile(self.annotation_file, read_json(self.annotation_file, compact_annotation))
            skipped = self._add_usable_images(file, set(map(normalize_class_name, known)), min_image_size)
        except (GeCoError, KeyError, TypeError, ValueError) as error:
            if isinstance(error, GeCoError) and error.__cause__ is None:  # it was parsed, but is inconsistent
                raise
            raise GeCoError(
                f"{self.annotation_file} is not a COCO instance file ({error.__cause__ or error!r}). "
                "Unpack it again from annotations_trainval2017.zip."
            ) from error
        reasons = "; ".join(f"{count} {reason}" for reason, count in skipped.items()) or "none is skipped"
        summary = f"{len(self)} of {len(file.images)} images are usable: {reasons}"
        if not self._entries:
            raise GeCoError(f"{file.path} has no object to paste. {summary}. Relax that key or add images.")
        logger.info("Outliers from %s. %s.", self._image_directory, summary)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> tuple[Path, np.ndarray]:
        file_name, mask = self._entries[index]
        return self._image_directory / file_name, np.ascontiguousarray(rle.decode(mask))

    def _add_usable_images(self, file: CocoFile, known: set[str], min_image_size: int) -> Counter[str]:
        """Fill `_entries`, and count the skipped images by the first rule that excludes them."""
        known_ids = {key for key, name in file.category_names.items() if normalize_class_name(name) in known}
        groups, skipped = file.group_annotations(), Counter[str]()
        for image in file.images:
            size, annotations = [image["height"], image["width"]], groups.get(str(image["id"]), [])
            if any(annotation.category_id in known_ids for annotation in annotations):
                skipped["show a training class or one of INPUT.OUTLIERS.KNOWN_CATEGORIES"] += 1
            elif min(size) < min_image_size:
                skipped[f"have a side under INPUT.OUTLIERS.MIN_IMAGE_SIZE ({min_image_size})"] += 1
            elif not (self._image_directory / image["file_name"]).is_file():
                skipped[f"are missing from {self._image_directory}"] += 1
            elif (mask := _merge_masks(annotations, size)) and rle.area(mask):
                self._entries.append((image["file_name"], mask))
            else:
                skipped["have no object mask"] += 1
        return skipped


def _find_split(root: Path, split: str | None) -> tuple[Path, Path]:
    """Return the instance file and the image directory of `split`, or of the first of `_SPLITS` in `root`."""
    names = (split,) if split else _SPLITS
    for name in names:
        if (path := root / "annotations" / f"instances_{name}.json").is_file() and (root / name).is_dir():
            return path, root / name
    expected = ", or ".join(f"{name}/ and annotations/instances_{name}.json" for name in names)
    raise GeCoError(
        f"{root} is not a {'COCO ' if root.is_dir() else ''}directory. For outliers, name a directory that "
        f"contains {expected}; or `scenes` for generated shapes."
    )


def _merge_masks(annotations: Sequence[Annotation], size: list[int]) -> Any:
    """Return the union as the COCO API rasterizes it: unlike in a label, thin polygons get no outline."""
    masks = []
    for segmentation in (annotation.segmentation or [] for annotation in annotations):
        if isinstance(segmentation, dict):
            if list(segmentation["size"]) != size:
                raise ValueError(f"a mask of size {segmentation['size']} on an image of size {size}")
            is_compressed = isinstance(segmentation["counts"], str)
            masks.append(segmentation if is_compressed else rle.frPyObjects(segmentation, *size))
        # pycocotools rejects a polygon of under three points, or takes it for a box.
        elif polygons := [points for points in segmentation if len(points) >= 6]:
            masks += rle.frPyObjects(polygons, *size)
    return rle.merge(masks) if masks else None
