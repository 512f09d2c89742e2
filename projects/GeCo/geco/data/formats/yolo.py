"""YOLO's segmentation format: one text file per image, with a class id and a polygon on each line."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from geco.data.dataset import Record
from geco.data.formats.coco import is_from_label_studio
from geco.data.formats.image_index import ImageIndex, get_unpaired_warnings, remove_directory
from geco.data.formats.rasterization import Shape, rasterize_box, rasterize_contour, rasterize_polygons
from geco.data.formats.shape_dataset import (
    ShapeDataset,
    build_classes,
    get_box_warnings,
    make_boxes_only_error,
)
from geco.data.formats.yolo_semantic import open_yolo_semantic
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import walk_files
from geco.data.sources.splits import Splits, get_split_role, read_split_list, read_split_lists
from geco.errors import GeCoError, format_truncated_list
from geco.utils.io import read_json, read_lines
from geco.utils.io.plain_yaml import is_blank, read_yaml
from geco.utils.label_values import IGNORE
from geco.utils.sizes import Size

_BOX_LENGTH = 4  # the center and the size
_MAX_SAMPLED_FILES = 1000  # to estimate the number of boxes
# Added before truncation, so that a pixel index that was normalized and rounded maps to the same pixel.
_ROUNDING_TOLERANCE = 1e-5


def find_description(directory: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the path and content of a YAML file with `names`, or else of notes.json or classes.txt."""
    for path in sorted(directory.glob("*.y*ml"), key=lambda path: (path.stem != "data", path)):
        with suppress(*(() if path.stem == "data" else (GeCoError,))):  # other YAML files may be unrelated
            if isinstance(document := read_yaml(path), dict) and "names" in document:
                return path, document
    if not ((directory / "labels").is_dir() and any(walk_files(directory / "labels", (".txt",)))):
        return None
    # With `category` attributes in Label Studio, classes.txt is not in the order of the ids.
    if "categories" in (metadata := _read_label_studio_metadata(directory)):
        path = directory / "notes.json"
        return path, {"names": _parse_categories(path, metadata["categories"])}
    path = directory / "classes.txt"
    return (path, {"names": [line for _, line in read_lines(path)]}) if path.is_file() else None


def _read_label_studio_metadata(directory: Path) -> dict[str, Any]:
    document = read_json(directory / "notes.json") if (directory / "notes.json").is_file() else {}
    return document if isinstance(document, dict) else {}


def _parse_categories(path: Path, categories: Any) -> dict[str, str]:
    names: dict[str, str] = {}
    try:
        for category in categories:
            class_id, name = str(category["id"]), category["name"]
            if names.setdefault(class_id, name) != name:
                raise GeCoError(
                    f"{path}: {names[class_id]!r} and {name!r} have the same id {class_id}. Give each label "
                    "a unique `category` in Label Studio and export again, or one name here to merge them."
                )
    except (KeyError, TypeError) as error:
        raise GeCoError(f"{path}: each of `categories` needs an `id` and a `name`. Export again.") from error
    return names


@dataclass(eq=False, repr=False, kw_only=True)
class YoloDataset(ShapeDataset):
    class_indices: dict[int, int]  # by class id
    has_continuous_coordinates: bool  # as in COCO; otherwise vertices are pixels, as Ultralytics reads them

    def rasterize_shapes(self, record: Record, size: Size) -> list[Shape]:
        shapes = []
        for number, line in read_lines(record.label) if record.label else ():
            try:
                shapes.append(self._rasterize_line(np.array(line.split(), np.float64), size))
            except ValueError as error:
                raise GeCoError(f"{record.label}, line {number}: {error}. Correct or delete it.") from error
        return shapes

    def _rasterize_line(self, numbers: np.ndarray, size: Size) -> Shape:
        class_id, coordinates = numbers[0], numbers[1:]
        if class_id not in self.class_indices:
            class_ids = format_truncated_list(list(self.class_indices))
            raise ValueError(f"the class {class_id:g} has no name; `names` has {class_ids}")
        if len(coordinates) % 2 or len(coordinates) < _BOX_LENGTH:
            raise ValueError(f"{len(coordinates)} numbers follow the class id; expected three or more pairs")
        if not ((coordinates >= -0.5) & (coordinates <= 1.5)).all():
            raise ValueError("its coordinates must be fractions of the image size, from 0 to 1")
        class_index, points = self.class_indices[int(class_id)], coordinates.reshape(-1, 2)
        if len(coordinates) == _BOX_LENGTH:
            center, extent = points * size[::-1]
            return IGNORE, rasterize_box([*(center - extent / 2), *extent], size)
        if self.has_continuous_coordinates:
            return class_index, rasterize_polygons([points * size[::-1]], size)
        return class_index, rasterize_contour((points + _ROUNDING_TOLERANCE) * size[::-1], size)


def open_yolo(name: str, path: Path, document: dict[str, Any], image_index: ImageIndex) -> FileDataset:
    """Open the dataset of polygons or masks for the `path` and `document` of `find_description`."""
    names, root = _parse_names(path, document), path.parent
    unpaired = {_get_pairing_key(name.rpartition(".")[0]): file for name, file in walk_files(root, (".txt",))}
    records = [
        Record(image_name, image, unpaired.pop(_get_pairing_key(image_name), None))
        for image, image_name in image_index.names.items()
    ]
    labels = [record.label for record in records if record.label]
    expects_masks = not labels or not is_blank(document.get("masks_dir"))
    if expects_masks and (dataset := open_yolo_semantic(name, path, document, names, image_index)):
        splits = _read_splits(root, document, dataset.records)
        return replace(dataset, splits=_add_directory_splits(splits, dataset.records))
    orphans = list(filter(_contains_shapes, unpaired.values()))
    if not labels:
        raise GeCoError(
            f"{root} has {'no label file for any image' if records else 'no images'}. The image "
            "train/images/a.jpg pairs with train/labels/a.txt."
            + (f" Rename or move {format_truncated_list(orphans, 3)}." if records and orphans else "")
        )
    sample = labels[:: -(-len(labels) // _MAX_SAMPLED_FILES)]
    is_box = [len(line.split()) == 1 + _BOX_LENGTH for file in sample for _, line in read_lines(file)]
    if "kpt_shape" in document or (is_box and all(is_box)):
        raise make_boxes_only_error(path)
    splits = _read_splits(root, document, records)
    # Other images, such as those of a README or the plots of a training run, are not backgrounds.
    listed = {record for split in splits.values() for record in split}
    directories = {record.image.parent for record in records if record.label}
    records = [
        record
        for record in records
        if record in listed or record.image.parent in directories or "images" in record.name.split("/")
    ]
    box_warnings = get_box_warnings(sum(is_box) * len(labels) // len(sample))
    classes, class_indices = build_classes(names, path)
    is_label_studio = is_from_label_studio(_read_label_studio_metadata(root))
    return YoloDataset(
        name,
        classes,
        records,
        splits=_add_directory_splits(splits, records),
        problems=tuple(_find_pairing_errors(records, orphans)),
        warnings=box_warnings + get_unpaired_warnings(orphans, "label files without an image"),
        orientation="shown" if is_label_studio else "",
        has_continuous_coordinates=is_label_studio,
        class_indices=class_indices,
    )


def _parse_names(path: Path, document: dict[str, Any]) -> dict[int, str]:
    names = dict(enumerate(document["names"])) if isinstance(document["names"], list) else document["names"]
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise GeCoError(f"{path}: `names` must be a list of names, or a mapping from class ids to names.")
    if str(document.get("nc", len(names))) != str(len(names)):
        raise GeCoError(f"{path}: `nc` is {document['nc']}, but `names` has {len(names)}. Correct either.")
    return dict(sorted((int(key), name) for key, name in names.items()))


def _get_pairing_key(relative_name: str) -> str:
    """Return the key that an image has in common with its label file. `relative_name` has no suffix."""
    return remove_directory(relative_name, "images", "labels")


def _contains_shapes(path: Path) -> bool:
    """Return whether a text file starts with a class id and coordinates, unlike a README or a split list."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(re.match(r"\s*\d[\d.]*([ \t]+[-+\d.eE]+){4}", file.read(1024)))
    return False


def _find_pairing_errors(records: Sequence[Record], orphans: Sequence[Path]) -> Iterator[str]:
    """Yield an error wherever an image would be read as background although a label file may belong to it."""
    unlabeled = {record.image: record.name for record in records if record.label_file is None}
    if unlabeled and orphans:
        yield (
            f"{len(orphans):,} label files match no image ({format_truncated_list(orphans, 3)}), while "
            f"{len(unlabeled):,} images have no label file ({format_truncated_list(list(unlabeled), 3)}). "
            "Name each label file after its image, as labels/a.b.txt for images/a.b.jpg. If those images are "
            "background, give each an empty label file, or move the unmatched label files out of the dataset."
        )
    labeled = {_get_pairing_key(record.name): record for record in records if record.label_file}
    for image, name in unlabeled.items():
        if other := labeled.get(_get_pairing_key(name)):
            yield f"{other.image} and {image} both match {other.label}. Rename or remove the wrong image."


def _read_splits(root: Path, document: dict[str, Any], records: Sequence[Record]) -> Splits:
    """Return the splits that `document` declares, or else those of the list files in `root`."""
    splits: dict[str, list[Record]] = {"train": [], "val": [], "test": []}
    for split, members in splits.items():
        entry = document.get(split)
        for declared_path in [] if is_blank(entry) else entry if isinstance(entry, list) else [entry]:
            if (suffix := _find_existing_suffix(root, str(declared_path))).endswith(".txt"):
                members += read_split_list(root / suffix, records)
            elif suffix:
                members += [record for record in records if record.name.startswith(f"{suffix}/")]
    return {split: members for split, members in splits.items() if members} or read_split_lists(root, records)


def _find_existing_suffix(root: Path, path: str) -> str:
    """Return the longest suffix of `path`, which may be from another machine, that exists in `root`."""
    parts = [part for part in re.split(r"[\\/]", path) if part not in ("", ".", "..")]
    suffix_count = len(parts) - (len(parts) > 1 and parts[-1] == "images")  # `images` would match every split
    suffixes = ("/".join(parts[start:]) for start in range(suffix_count))
    return next((suffix for suffix in suffixes if os.path.exists(root / suffix)), "")


def _add_directory_splits(declared: Splits, records: Sequence[Record]) -> Splits:
    """Add the splits that `declared` lacks, from directories such as `train` in the paths of `records`."""
    splits: dict[str, list[Record]] = {}
    assigned = {record for split in declared.values() for record in split}
    for record in records:
        role = next(filter(None, map(get_split_role, record.name.split("/")[:-1])), None)
        if role and record not in assigned:
            splits.setdefault(role, []).append(record)
    return {**splits, **declared}
