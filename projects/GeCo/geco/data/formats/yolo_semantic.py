"""Ultralytics' semantic format: a mask of class ids per image, in a directory that mirrors `images/`."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from geco.data.decoding.labels import LabelFileStats, LabelTable, read_label_raster
from geco.data.formats.image_index import ImageIndex, pair_masks, remove_directory
from geco.data.formats.shape_dataset import BACKGROUND, build_classes
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import Listing
from geco.errors import GeCoError
from geco.utils.io.plain_yaml import is_blank
from geco.utils.label_values import IGNORE


class ClassIdTable(LabelTable):
    """The class ids of a palette mask are its indices, or its gray levels if the palette is gray."""

    def read(self, path: Path, content: bytes | None = None) -> tuple[np.ndarray, LabelFileStats]:
        raster = read_label_raster(path, content)
        values = raster.values[..., 0] if raster.values.shape[2] < 3 else raster.values[..., :3]
        if raster.palette is not None and (raster.palette[:, :3] == raster.palette[:, :1]).all():
            gray_levels = raster.palette[np.flatnonzero(np.bincount(values.ravel())), 0]
            if len(set(gray_levels)) == len(gray_levels):  # a truncated palette would merge ids
                values = raster.palette[values, 0]
        return self.translate(values, path)[0], LabelFileStats()


def open_yolo_semantic(
    name: str, path: Path, document: dict[str, Any], names: Mapping[int, str], image_index: ImageIndex
) -> FileDataset | None:
    """Open the dataset that `document`, read from `path`, describes. Return None if it has no masks."""
    is_declared = not is_blank(document.get("masks_dir"))
    mask_directory = str(PurePosixPath(str(document["masks_dir"]))) if is_declared else "masks"
    images: Listing = {}
    masks: Listing = {}
    for file, relative_name in image_index.names.items():
        is_mask = f"/{mask_directory}/".lower() in f"/{relative_name}".lower()
        key = remove_directory(relative_name, mask_directory if is_mask else "images")
        (masks if is_mask else images).setdefault(key, []).append(str(file))
    if is_declared and not masks:
        raise GeCoError(
            f"{path}: `masks_dir` is {mask_directory!r}, but no directory of that name contains masks. "
            f"Save the mask of images/train/a.jpg as {mask_directory}/train/a.png, or correct the key."
        )
    if not masks:
        return None
    records, problems, warnings = pair_masks(images, masks, path.parent / mask_directory)
    records = [record._replace(name=image_index.names[record.image]) for record in records]

    names = {0: BACKGROUND, 1: next(iter(names.values()))} if len(names) == 1 else names  # binary masks
    names = {class_id: class_name for class_id, class_name in names.items() if class_id != IGNORE}
    classes, indices = build_classes(names, path, add_background=False)
    indices[IGNORE] = IGNORE
    remedy = f"Masks must hold class ids. In {path}, add each to `names` or to `label_mapping`."
    table = ClassIdTable(indices | _parse_label_mapping(path, document, indices), remedy=remedy)
    return FileDataset(name, classes, records, table=table, problems=problems, warnings=warnings)


def _parse_label_mapping(path: Path, document: dict[str, Any], indices: Mapping[int, int]) -> dict[int, int]:
    """Return the class index for each mask value in `label_mapping`. `indices` is keyed by class id."""
    mapping: Any = {} if is_blank(document.get("label_mapping")) else document["label_mapping"]
    try:
        return {
            int(value): IGNORE if is_blank(class_id) or class_id == "ignore_label" else indices[int(class_id)]
            for value, class_id in mapping.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GeCoError(
            f"{path}: `label_mapping` is invalid ({error!r}). Map each mask value to an id in `names` or to "
            "ignore_label, as in `label_mapping: {0: ignore_label, 7: 0}`."
        ) from error
