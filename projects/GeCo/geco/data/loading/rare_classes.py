"""Rare class sampling, so that a short run trains on every class often enough."""

from collections.abc import Sequence

import numpy as np

from geco.data.dataset import Dataset, Record
from geco.data.validation.class_statistics import measure_datasets


class RareClassSampler:
    """Samples a class with weight total_area**-0.5, then an image with weight class_area**0.5."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        statistics = measure_datasets(datasets, exhaustive=True)
        self._images, self._areas_by_class = statistics.images, statistics.compute_area_fractions()
        self._total_areas = np.array([fractions.sum() for _, fractions in self._areas_by_class.values()])

    def sample_record(self, rng: np.random.Generator) -> tuple[Dataset, Record, int] | None:
        """Return (dataset, record, target_class), or None if no label contains any class."""
        if not self._areas_by_class:
            return None
        target_class = list(self._areas_by_class)[_sample_index(self._total_areas**-0.5, rng)]
        image_indices, fractions = self._areas_by_class[target_class]
        dataset, record = self._images[int(image_indices[_sample_index(fractions**0.5, rng)])]
        return dataset, record, target_class


def _sample_index(weights: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))
