"""Merging the class lists of several training sets by name, and remapping their labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from geco.data.dataset import MAX_CLASSES, Dataset, Record, SemanticClass, normalize_class_name
from geco.data.taxonomy.label_spaces import generate_unused_colors
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE, OUTLIER

logger = logging.getLogger(__name__)


def merge_classes(datasets: Sequence[Dataset]) -> tuple[SemanticClass, ...]:
    """Return the union of the datasets' classes, in the order and spelling of their first appearance."""
    if not datasets:
        raise GeCoError("There is no training set. Pass one with --train, or set DATASETS.TRAIN.")
    union: dict[str, SemanticClass] = {}
    for dataset in datasets:
        if not dataset.has_labels:
            raise GeCoError(f"{dataset.name} has no labels to learn from. Train on a labeled split.")
        if not dataset.classes:
            raise GeCoError(f"{dataset.name} marks anomalies only and has no classes. Use it as a test set.")
        for entry in dataset.classes:
            if (key := normalize_class_name(entry.name)) not in union:
                colors = [merged.color for merged in union.values()]
                color = next(generate_unused_colors(colors)) if entry.color in colors else entry.color
                union[key] = replace(entry, color=color)
    if len(union) > MAX_CLASSES:
        raise GeCoError(
            f"{' and '.join(dataset.name for dataset in datasets)} have {len(union)} classes in total; "
            f"the limit is {MAX_CLASSES}. Give equal classes equal names, or ignore some."
        )
    for dataset in datasets:
        _require_disjoint_classes(dataset, union)
    return tuple(union.values())


def _require_disjoint_classes(dataset: Dataset, union: dict[str, SemanticClass]) -> None:
    """Raise if a class of `dataset` includes a class that only another dataset in `union` labels."""
    missing_names = union.keys() - {normalize_class_name(entry.name) for entry in dataset.classes}
    for entry in dataset.classes:
        if _is_background(entry):  # a partial label, which may be any other dataset's class
            continue
        if conflicts := [name for name in entry.includes if normalize_class_name(name) in missing_names]:
            raise GeCoError(
                f"In {dataset.name} the class {entry.name!r} includes {conflicts[0]!r}, which another "
                "training set has as a separate class, so the same objects would have two labels. "
                "Declare the same classes in both dataset.yaml files, or use one dataset as a test set."
            )


class RemappedDataset(Dataset):
    """The training set `source` with its class `i` relabeled as `indices[i]`, an index into `classes`."""

    def __init__(self, source: Dataset, classes: tuple[SemanticClass, ...], indices: list[int]) -> None:
        super().__init__(source.name, classes, source.records, source.has_labels, source.has_anomalies)
        self.source, self.class_indices = source, indices
        self._lookup = np.full(256, IGNORE, np.uint8)
        self._lookup[OUTLIER] = OUTLIER
        self._lookup[: len(indices)] = indices

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
        image, label = self.source.read(record)
        return image, None if label is None else cv2.LUT(label, self._lookup)


def get_source_dataset(dataset: Dataset) -> Dataset:
    return get_source_dataset(dataset.source) if isinstance(dataset, RemappedDataset) else dataset


def get_missing_classes(dataset: Dataset) -> list[int]:
    """Return the indices in `dataset.classes` of those that only other training sets label."""
    if not isinstance(dataset, RemappedDataset):
        return []
    return sorted(set(range(len(dataset.classes))).difference(dataset.class_indices))


def get_background_class(dataset: Dataset) -> int:
    """Return the index in `dataset.classes` of the background, or -1 if the dataset does not label one."""
    missing_classes = get_missing_classes(dataset)
    indices = (index for index, entry in enumerate(dataset.classes) if _is_background(entry))
    return next((index for index in indices if index not in missing_classes), -1)


def _is_background(entry: SemanticClass) -> bool:
    return normalize_class_name(entry.name).strip() == "background"  # also `_background_`


def remap_classes(dataset: Dataset, classes: Sequence[SemanticClass]) -> Dataset:
    """Return `dataset` for training, with labels that index `classes`, which must contain its classes."""
    if tuple(classes) == dataset.classes and not dataset.has_anomalies:
        return dataset
    index_by_name = {normalize_class_name(entry.name): index for index, entry in enumerate(classes)}
    names = {normalize_class_name(entry.name): entry.name for entry in dataset.classes}
    if missing := [name for key, name in names.items() if key not in index_by_name]:
        raise GeCoError(
            f"{dataset.name} has classes that the model lacks: {', '.join(missing)}. "
            "Rename them, or list their values under `ignore`."
        )
    if len(classes) > len(dataset.classes):
        logger.info("%s labels %d of the %d classes.", dataset.name, len(dataset.classes), len(classes))
    return RemappedDataset(dataset, tuple(classes), [index_by_name[key] for key in names])
