"""Opening datasets by name or path, and registering the built-in ones in Detectron2's catalogs."""

import difflib
import logging
import os
from dataclasses import replace
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager

from geco.data.benchmarks.definitions import BENCHMARKS
from geco.data.dataset import Dataset, raise_problems
from geco.data.detectron2_adapter import ANOMALY_CLASSES, CatalogPathHandler, restore_numpy_aliases
from geco.data.formats.format_detection import open_user_dataset
from geco.data.sources.catalog_dataset import open_catalog_dataset
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.splits import ALL_RECORDS_SPLIT, find_split, select_split
from geco.data.synthetic.datasets import SCENE_DATASETS
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE

logger = logging.getLogger(__name__)

DATASET_NAMES = (*BENCHMARKS, *SCENE_DATASETS)
# Detectron2's built-in datasets are not suggested: they are many, and few have label files.
_DETECTRON2_PREFIXES = ("ade20k", "cityscapes_", "coco_", "keypoints_", "lvis_", "voc_")


def open_dataset(name_or_path: str | Path, purpose: str = "") -> Dataset:
    """Open a registered dataset, a directory or `DIRECTORY:SPLIT`, pairing its files without decoding them.

    A registered name takes precedence over a directory of that name, which `./gta5` selects.
    `purpose`, `train` or `test`, selects the default split of a directory that has several.
    """
    dataset = find_dataset(name_or_path)
    if isinstance(dataset, FileDataset):
        raise_problems(dataset.name, dataset.problems)
        for warning in dataset.warnings:
            logger.warning("%s: %s", dataset.name, warning)
        if split := select_split(dataset.splits, purpose):
            counts = len(dataset.splits[split]), len(dataset.records)
            logger.info("%s: using the split %s, with %d of its %d images.", dataset.name, split, *counts)
            return replace(dataset, records=dataset.splits[split], split=split)
    return dataset


def parse_dataset_name(name: str) -> tuple[str, str]:
    """Split a name such as `potholes:valid` into path and split. An existing path keeps its colon."""
    path, _, split = name.rpartition(":")
    has_split = path and "/" not in split and not os.path.exists(os.path.expanduser(name))
    return (path, split) if has_split else (name, "")


def find_dataset(name_or_path: str | Path) -> Dataset:
    """Open a dataset like `open_dataset`, but leave unpaired files in its `problems`."""
    name = str(name_or_path)
    if name_or_path in BENCHMARKS:
        return BENCHMARKS[name].open(name)
    if name_or_path in SCENE_DATASETS:
        return SCENE_DATASETS[name]()
    if name_or_path in DatasetCatalog:
        return open_catalog_dataset(name)
    path, split = parse_dataset_name(name)
    path = os.path.expanduser(path)
    if os.path.isdir(path) or (os.path.isfile(path) and path.lower().endswith((".json", ".yaml", ".yml"))):
        dataset = open_user_dataset(name, Path(path))
        return _restrict_to_split(dataset, split) if split else dataset
    if os.path.exists(path):
        raise GeCoError(f"{name} is a file. Pass the directory that holds the images and labels, unzipped.")
    registered = (key for key in DatasetCatalog if not key.startswith(_DETECTRON2_PREFIXES))
    names = list(dict.fromkeys([*DATASET_NAMES, *registered]))
    matches = difflib.get_close_matches(name.lower(), names)
    hint = f"Did you mean {' or '.join(matches)}?" if matches else f"The names are {', '.join(names)}."
    raise GeCoError(f"{name!r} is neither a directory nor a registered dataset. {hint}")


def _restrict_to_split(dataset: FileDataset, split: str) -> FileDataset:
    if match := find_split(dataset.splits, split):
        return replace(dataset, records=dataset.splits[match], splits={})
    if split != ALL_RECORDS_SPLIT and not dataset.problems:
        names = ", ".join([*dataset.splits, ALL_RECORDS_SPLIT])
        raise GeCoError(f"There is no split {dataset.name}. The dataset has: {names}.")
    return replace(dataset, splits={})


def register_datasets() -> None:
    """Register the built-in datasets in Detectron2's catalogs, without reading the disk."""
    handler = CatalogPathHandler(find_dataset)
    PathManager.register_handler(handler)
    restore_numpy_aliases()
    for name in DATASET_NAMES:
        classes = (BENCHMARKS.get(name) or SCENE_DATASETS[name]()).classes or ANOMALY_CLASSES
        DatasetCatalog.register(name, lambda name=name: handler.list_entries(open_dataset(name)))
        MetadataCatalog.get(name).set(
            stuff_classes=[entry.name for entry in classes],
            stuff_colors=[entry.color for entry in classes],
            ignore_label=IGNORE,
            evaluator_type="sem_seg",
        )
