"""Per-class statistics of a dataset's labels: frequency, width and object size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from geco.data.dataset import Dataset, Record, normalize_class_name, sample_evenly
from geco.data.sources.file_dataset import FileDataset
from geco.data.taxonomy.merging import get_source_dataset
from geco.data.validation.label_measures import CLASS_ROW
from geco.data.validation.scan import BENCHMARK_SAMPLE_SIZE, get_label_measures
from geco.utils.sizes import Size

_MIN_RARE_CLASS_PERIMETER = 200  # over all images; a rare class with less is probably stray pixels


@dataclass(frozen=True)
class ClassStatistics:
    """A sparse table in label pixels, with a row for each class that an image contains."""

    images: list[tuple[Dataset, Record]]
    sizes: list[Size]  # of each image
    class_count: int
    image_indices: np.ndarray  # of each row
    rows: np.ndarray  # of dtype CLASS_ROW

    def compute_area_fractions(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each present class, return the indices of its images and its area fraction in each."""
        fractions = self.rows["area"] / np.prod(self.sizes, axis=1)[self.image_indices]
        class_indices = self.rows["class_index"].copy()
        masks = ((index, class_indices == index) for index in np.unique(class_indices).tolist())
        return {index: (self.image_indices[mask], fractions[mask]) for index, mask in masks}

    def compute_widths(self, factors: np.ndarray) -> np.ndarray:
        """Return 2 * area / perimeter per class, with labels scaled by `factors`; NaN for a rare class.

        That is the width of a line, and half the side of a square.
        """
        areas, perimeters = self._sum_by_class("area", factors**2), self._sum_by_class("perimeter", factors)
        return np.where(self._is_measurable, 2 * areas / np.maximum(perimeters, 1e-9), np.nan)

    def compute_object_sizes(self, factors: np.ndarray) -> np.ndarray:
        """Return the mean extent of an image's largest object per class, scaled by `factors`, or NaN."""
        means = self._sum_by_class("extent", factors) / np.maximum(self._count_images(), 1)
        return np.where(self._is_measurable, means, np.nan)

    @property
    def _is_measurable(self) -> np.ndarray:
        """A class is rare if it is in under a quarter as many images as the second most frequent class."""
        image_counts = self._count_images()
        is_common = image_counts >= max(1, np.sort(image_counts)[-2:][0] / 4)
        perimeters = self._sum_by_class("perimeter", np.ones(len(self.images)))
        return is_common | (perimeters >= _MIN_RARE_CLASS_PERIMETER)

    def _count_images(self) -> np.ndarray:
        return np.bincount(self.rows["class_index"], minlength=self.class_count)

    def _sum_by_class(self, column: str, image_weights: np.ndarray) -> np.ndarray:
        weights = self.rows[column] * image_weights[self.image_indices]
        return np.bincount(self.rows["class_index"], weights, self.class_count)


def measure_datasets(datasets: Sequence[Dataset], exhaustive: bool) -> ClassStatistics:
    """Measure all labels, or only a sample of a benchmark or generated dataset unless `exhaustive`."""
    selections = []
    for dataset in datasets:
        source = get_source_dataset(dataset)
        is_complete = exhaustive or (isinstance(source, FileDataset) and not source.is_benchmark)
        records = dataset.records if is_complete else sample_evenly(dataset.records, BENCHMARK_SAMPLE_SIZE)
        selections.append((dataset, records))
    return measure_records(selections)


def measure_records(selections: Sequence[tuple[Dataset, Sequence[Record]]]) -> ClassStatistics:
    """Measure the selected records of datasets that have the same `classes`."""
    classes = selections[0][0].classes
    class_indices = {normalize_class_name(entry.name): index for index, entry in enumerate(classes)}
    images, measures, tables = [], [], []
    for dataset, records in selections:
        source = get_source_dataset(dataset)
        dataset_measures = get_label_measures(source, records)
        rows = np.frombuffer(bytearray().join(label.class_rows for label in dataset_measures), CLASS_ROW)
        lookup = np.array([class_indices[normalize_class_name(entry.name)] for entry in source.classes])
        rows["class_index"] = lookup[rows["class_index"]]
        images += [(dataset, record) for record in records]
        measures += dataset_measures
        tables.append(rows)
    row_counts = [len(label.class_rows) // CLASS_ROW.itemsize for label in measures]
    image_indices = np.repeat(np.arange(len(images)), row_counts)
    sizes = [label.size for label in measures]
    return ClassStatistics(images, sizes, len(classes), image_indices, np.concatenate(tables))
