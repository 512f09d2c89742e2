"""Detecting the format of a user's dataset, and opening it with the matching reader."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from geco.data.formats import coco, labelme, voc, yolo
from geco.data.formats.image_index import ImageIndex
from geco.data.formats.shape_dataset import make_boxes_only_error
from geco.data.sources.description import ReadOptions, parse_read_options, read_description
from geco.data.sources.directories import (
    find_description,
    make_multiple_datasets_error,
    open_directory_dataset,
)
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import find_directories, list_subdirectories, walk_files
from geco.data.sources.splits import add_training_split, get_split_role
from geco.data.sources.suggest_config import suggest_description
from geco.errors import GeCoError
from geco.utils.io import read_json

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")  # of COCO


def open_user_dataset(name: str, path: Path) -> FileDataset:
    """Open `path`: a directory with a dataset.yaml or an annotation export, or a JSON or YAML file in it."""
    root = path if path.is_dir() else path.parent
    json_file = path if path.suffix.lower() == ".json" and not path.is_dir() else None
    if json_file and root.name == "annotations":
        root = root.parent
    description = None if json_file else find_description(root)
    # A dataset.yaml with only read options configures an export, and any other describes images and masks.
    options = parse_read_options(description) if description else None
    dataset = open_directory_dataset(name, root, description) if description and not options else None
    options = options if options and description and description.parent == root else ReadOptions()
    dataset = dataset or _open_export(name, root, json_file, options)
    if dataset is None:
        raise _make_unknown_format_error(root, description)
    if not dataset.records and not dataset.problems:
        raise GeCoError(f"{root} contains no labeled image.")
    return replace(dataset, splits=add_training_split(dataset.splits, dataset.records))


def has_description(directory: Path) -> bool:
    return (directory / "dataset.yaml").is_file() or yolo.find_description(directory) is not None


def _make_unknown_format_error(root: Path, description: Path | None) -> GeCoError:
    if description:
        return GeCoError(
            f"{root} has no {read_description(description).read_options.images or 'images'}/ directory. Use "
            f"images/ and labels/, or name others in {description}, as in `images: photos`, `labels: masks`."
        )
    if suggestion := suggest_description(root):
        return GeCoError(f"There is no dataset.yaml in {root} or its parent. Start with:\n\n{suggestion}")
    if any(walk_files(root, (".xml",))) and find_directories(root, ["JPEGImages", "Annotations"], depth=2):
        return make_boxes_only_error(root)
    return GeCoError(
        f"{root} has no images/ and labels/ with a dataset.yaml, and is not a Pascal VOC, LabelMe, COCO or "
        "YOLO export. None of its images looks like a mask of another."
    )


def _open_export(name: str, root: Path, json_file: Path | None, options: ReadOptions) -> FileDataset | None:
    image_directories = [root / options.images] if options.images else []
    image_index = ImageIndex([root, *image_directories])
    if json_file:
        dataset = _open_json(name, [json_file], image_index)
    elif mask_directories := find_directories(root, voc.MASK_DIRECTORIES, depth=2):
        if len(mask_directories) > 1:
            raise make_multiple_datasets_error(root, [directory.parent for directory in mask_directories])
        dataset = voc.open_voc(name, mask_directories[0], *image_directories)
    else:
        paths = (path for _, path in walk_files(root, (".json",)) if not path.name.startswith(_OTHER_TASKS))
        dataset = _open_yolo(name, root, image_index) or _open_json(name, paths, image_index)
    if dataset is None:
        return None
    orientation = options.orientation or dataset.orientation
    return replace(dataset, declared_mapping=options.intensity_mapping, orientation=orientation)


def _open_yolo(name: str, root: Path, image_index: ImageIndex) -> FileDataset | None:
    """Look for a description in `root`, in a subdirectory, and in the parent if `root` is one split."""
    if description := yolo.find_description(root):
        return yolo.open_yolo(name, *description, image_index)
    if nested := list(filter(yolo.find_description, list_subdirectories(root))):
        if len(nested) > 1:
            raise make_multiple_datasets_error(root, nested)
        return _open_yolo(name, nested[0], ImageIndex(nested))
    root = Path(os.path.abspath(root))
    if not (get_split_role(root.name) and (description := yolo.find_description(root.parent))):
        return None
    dataset = yolo.open_yolo(name, *description, ImageIndex([root.parent]))
    records = [record for record in dataset.records if root in record.image.parents]
    return replace(dataset, records=records, splits={})


def _open_json(name: str, paths: Iterable[Path], image_index: ImageIndex) -> FileDataset | None:
    coco_documents, labelme_summaries = {}, {}
    for path in paths:
        document = read_json(path, coco.compact_annotation)
        if labelme.is_labelme(document):
            labelme_summaries[path] = labelme.summarize_document(path, document)
        elif coco.is_coco(document):
            coco_documents[path] = document
    if labelme_summaries:
        return labelme.open_labelme(name, labelme_summaries, image_index)
    return coco.open_coco(name, coco_documents, image_index) if coco_documents else None
