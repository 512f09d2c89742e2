"""COCO's instance JSON, including the variants of Roboflow, CVAT and Label Studio."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from geco.data.dataset import MAX_CLASSES, Record
from geco.data.decoding.image_file import ImageFile
from geco.data.formats.image_index import ImageIndex
from geco.data.formats.rasterization import Runs, Shape, decode_counts, rasterize_box, rasterize_polygons
from geco.data.formats.shape_dataset import (
    ShapeDataset,
    build_classes,
    get_box_warnings,
    make_boxes_only_error,
)
from geco.data.sources.splits import get_split_role
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE
from geco.utils.sizes import Size

Document = dict[str, Any]


class Annotation(NamedTuple):
    id: Any
    image_id: Any
    category_id: Any
    segmentation: Any  # a list of polygons, or a run-length mask; may be empty
    box: Any  # None if there is a segmentation

    def rasterize(self, size: Size, polygon_size: Size) -> Runs:
        """Return the mask at `size`. Polygon coordinates refer to an image of `polygon_size`."""
        if not (segmentation := self.segmentation):
            return rasterize_box(self.box, size)
        if isinstance(segmentation, dict):
            if tuple(segmentation["size"]) != size:
                raise ValueError(f"its mask has the size {segmentation['size']}, but its image {list(size)}")
            return decode_counts(segmentation["counts"], size)
        if any(np.ndim(points) != 1 or len(points) % 2 for points in segmentation):
            raise ValueError("a polygon is not a flat list of x, y pairs")
        scale = np.divide(size, polygon_size)[::-1]
        return rasterize_polygons([points.reshape(-1, 2) * scale for points in segmentation], size)


def compact_annotation(entry: Document) -> Any:
    """Convert annotations as an `object_hook` of `json`: as Python floats, COCO's polygons take gigabytes."""
    if isinstance(entry.get("counts"), list):
        return entry | {"counts": np.array(entry["counts"], np.int64)}
    if "image_id" not in entry or "category_id" not in entry:
        return entry
    segmentation, box = entry.get("segmentation"), entry.get("bbox")
    if segmentation and isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # Some converters repeat `bbox` as the segmentation, where it would be read as two vertices.
        segmentation = [np.array(points, np.float64) for points in polygons if points and points != box]
    box = None if segmentation else box
    return Annotation(entry.get("id"), entry["image_id"], entry["category_id"], segmentation, box)


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()


def is_from_label_studio(document: Document) -> bool:
    """Return whether Label Studio wrote `document`: a COCO file, or the notes.json of a YOLO export."""
    return isinstance(info := document.get("info"), dict) and info.get("contributor") == "Label Studio"


class CocoFile:
    """A validated instance file. `document` must have been parsed with `compact_annotation`."""

    def __init__(self, path: Path, document: Document) -> None:
        self.path = path
        try:
            self.images: list[Document] = document["images"]
            self.annotations: list[Annotation] = document["annotations"]
            if not all(isinstance(annotation, Annotation) for annotation in self.annotations):
                raise KeyError("image_id and category_id")
            if not all(isinstance(image, dict) for image in self.images):
                raise KeyError("file_name")
            categories = sorted(document["categories"], key=lambda category: int(category["id"]))
            names = {category["id"]: str(category["name"]) for category in categories}
            used_ids = {annotation.category_id for annotation in self.annotations}
        except (KeyError, TypeError, ValueError) as error:
            raise GeCoError(f"{path} is not a COCO instance file: {error} is missing or invalid.") from error
        self._require_unique_ids(self.images, "images", "file_name")
        self._require_unique_ids(categories, "categories", "name")
        if not used_ids <= names.keys():
            entry = next(annotation for annotation in self.annotations if annotation.category_id not in names)
            raise GeCoError(
                f"{path}: annotation {entry.id} has the category {entry.category_id!r}, which is undefined."
            )
        self._require_pixel_coordinates()

        def is_parent(category_id: Any) -> bool:  # Roboflow adds an unused parent of all other categories
            others = (category for category in categories if category["id"] != category_id)
            return any(category.get("supercategory") == names[category_id] for category in others)

        self.category_names = {
            category_id: name
            for category_id, name in names.items()
            if category_id in used_ids or (len(names) < MAX_CLASSES and not is_parent(category_id))
        }

    def group_annotations(self) -> dict[str, list[Annotation]]:
        """Return the annotations by image id, as a string: some tools mix strings and integers."""
        groups = defaultdict(list)
        for annotation in self.annotations:
            groups[str(annotation.image_id)].append(annotation)
        return groups

    def _require_unique_ids(self, entries: Sequence[Document], section: str, name_key: str) -> None:
        """Raise if two `entries` have the same `id` and differ in `name_key`."""
        names: dict[str, Any] = {}
        for entry in entries:
            entry_id, name = str(entry.get("id")), entry.get(name_key)
            if names.setdefault(entry_id, name) != name:
                raise GeCoError(
                    f"{self.path}: {names[entry_id]!r} and {name!r} in `{section}` have the same id "
                    f"{entry_id}. Export again with unique ids. If this file was merged from several, "
                    "replace it with the originals: all COCO files in a directory are read together."
                )

    def _require_pixel_coordinates(self) -> None:
        """Raise for normalized polygons, which would all rasterize to the first pixel."""
        shapes = [annotation.segmentation for annotation in self.annotations if annotation.segmentation]
        if shapes and all(isinstance(shape, list) and max(map(np.max, shape)) <= 1 for shape in shapes):
            raise GeCoError(
                f"{self.path}: no polygon coordinate exceeds 1, but COCO coordinates are in pixels. Multiply "
                "x by the image width and y by its height."
            )


@dataclass(eq=False, repr=False, kw_only=True)
class CocoDataset(ShapeDataset):
    annotations: Mapping[Record, Sequence[Annotation]]
    class_indices: Mapping[tuple[Any, Any], int]  # by file and category id
    # Label Studio multiplies percentages of the upright image by the size before EXIF orientation.
    label_studio_files: Collection[Path]

    def rasterize_shapes(self, record: Record, size: Size) -> list[Shape]:
        shapes, path, polygon_size = [], record.label, self.annotated_sizes.get(record) or size
        for annotation in self.annotations[record]:
            try:
                index = IGNORE if annotation.box else self.class_indices[path, annotation.category_id]
                shapes.append((index, annotation.rasterize(size, polygon_size)))
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                message = f"{path}: annotation {annotation.id} of {record.image.name} is invalid: {error}."
                raise GeCoError(message) from error
        return shapes

    def _uses_stored_coordinates(self, record: Record, file: ImageFile) -> bool:
        is_upright = record.label in self.label_studio_files and self.orientation != "stored"
        return super()._uses_stored_coordinates(record, file) and not is_upright


def open_coco(name: str, documents: Mapping[Path, Document], image_index: ImageIndex) -> CocoDataset:
    files = [CocoFile(path, document) for path, document in documents.items()]
    box_count = sum(bool(annotation.box) for file in files for annotation in file.annotations)
    if box_count and not any(annotation.segmentation for file in files for annotation in file.annotations):
        raise make_boxes_only_error(files[0].path)
    names = {(file.path, key): value for file in files for key, value in file.category_names.items()}
    classes, class_indices = build_classes(names, name)
    annotations: dict[Record, Sequence[Annotation]] = {}
    sizes: dict[Record, Size] = {}
    splits: dict[str, dict[Path, Record]] = defaultdict(dict)
    problems = []
    for file in files:
        path, subset = file.path, file.path.stem.removeprefix("instances_")
        subset_directory = _find_subset_directory(path, subset, image_index)
        split = _infer_split(path) or (subset if subset_directory and len(files) > 1 else "")
        is_custom_subset = split == subset and not get_split_role(split)
        groups = {
            image_id: [annotation for annotation in group if annotation.segmentation or annotation.box]
            for image_id, group in file.group_annotations().items()
        }
        for entry in file.images:
            group, reference = groups.pop(str(entry.get("id")), []), str(entry.get("file_name"))
            try:
                image = image_index.find_image(reference, subset_directory or path.parent, split, subset)
                if is_custom_subset and subset_directory and subset_directory not in image.parents:
                    raise GeCoError(f"its image {reference} is not in {subset_directory}. Copy it there.")
                if image in splits[split]:
                    raise GeCoError(f"{image} is listed in {splits[split][image].label} too. Keep one entry.")
            except GeCoError as error:
                problems.append(f"{path}, image {entry.get('id')}: {error}")
                continue
            record = splits[split][image] = Record(image_index.names[image], image, path)
            annotations[record] = group
            if all(str(entry.get(side)).replace(".0", "").isdecimal() for side in ("height", "width")):
                sizes[record] = int(float(entry["height"])), int(float(entry["width"]))
        problems += [
            f"{path}: annotation {group[0].id} is for the image {image_id}, which `images` does not list."
            for image_id, group in groups.items()
            if group
        ]
    label_studio_files = {path for path, document in documents.items() if is_from_label_studio(document)}
    return CocoDataset(
        name,
        classes,
        list({image: record for records in splits.values() for image, record in records.items()}.values()),
        splits={split: list(records.values()) for split, records in splits.items() if split and records},
        problems=tuple(problems),
        warnings=get_box_warnings(box_count),
        orientation="shown" if len(label_studio_files) == len(files) else "",
        label_studio_files=label_studio_files,
        annotations=annotations,
        annotated_sizes=sizes,
        class_indices=class_indices,
    )


def _find_subset_directory(path: Path, subset: str, image_index: ImageIndex) -> Path | None:
    """Return `images/SUBSET`, where CVAT saves the images of `annotations/instances_SUBSET.json`."""
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    parents = (root / "images", *image_index.directories[1:])
    return next(filter(os.path.isdir, (Path(os.path.normpath(parent / subset)) for parent in parents)), None)


def _infer_split(path: Path) -> str:
    """Return the split in a `path` such as `valid/_annotations.coco.json` or `instances_val2017.json`."""
    words = [*reversed(re.split(r"[_.\s-]", path.stem)), path.parent.name]
    words += [path.parent.parent.name] if path.parent.name == "annotations" else []
    return next(filter(get_split_role, words), "")
