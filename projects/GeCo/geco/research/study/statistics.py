"""Means over seeds, and differences from the baseline paired by seed."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean, stdev
from typing import NamedTuple

from scipy import stats

from geco.data.benchmarks.layouts import get_datasets_root
from geco.evaluation.results import MEAN, Results
from geco.research.study.definition import MetricKey, Study, iterate_metrics
from geco.utils.console import escape_surrogates


class Estimate(NamedTuple):
    """The statistics of one metric over seeds. `mean` requires one seed, and the later fields two."""

    seed_count: int
    mean: float | None = None
    std: float | None = None  # the sample standard deviation
    low: float | None = None  # the 95% Student's t interval of the mean
    high: float | None = None


def estimate_mean(values: Collection[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), fmean(values) if values else None)
    mean, std = fmean(values), stdev(values)
    margin = float(stats.t.ppf(0.975, len(values) - 1)) * std / math.sqrt(len(values))
    return Estimate(len(values), mean, std, mean - margin, mean + margin)


class Comparison:
    """The metrics of a study's finished runs, from `results` by (variant, seed)."""

    def __init__(self, study: Study, results: Mapping[tuple[str, int], Results]) -> None:
        self.study, self.finished_runs = study, set(results)
        self._values: dict[MetricKey, dict[str, dict[int, float]]] = defaultdict(dict)
        for (variant, seed), entries in results.items():
            for key, value in iterate_metrics({name: entries[name] for name in entries if name != MEAN}):
                self._values[key].setdefault(variant, {})[seed] = value
        self.mean_datasets = study.mean_datasets or tuple(dataset for dataset, _, _ in self.list_keys("mIoU"))
        if study.mean_datasets or len(self.mean_datasets) > 1:
            for variant, seed in results:
                scores = [self.get_values(variant, (name, "mIoU", "")) for name in self.mean_datasets]
                if all(seed in by_seed for by_seed in scores):  # a mean over fewer datasets is not comparable
                    mean = fmean(by_seed[seed] for by_seed in scores)
                    self._values[MEAN, "mIoU", ""].setdefault(variant, {})[seed] = mean

    def list_keys(self, *metrics: str) -> list[MetricKey]:
        """Return the keys of `metrics` that any run has. The mean over datasets follows its datasets."""
        return [key for metric in metrics for key in self._values if key[1] == metric]

    def get_values(self, variant: str, key: MetricKey) -> dict[int, float]:
        """Return the metric `key` of `variant`, by seed."""
        return self._values.get(key, {}).get(variant, {})

    def compute_differences(self, variant: str, key: MetricKey) -> list[float]:
        """Return `variant` minus the baseline, for each seed that both have finished."""
        baseline = {} if variant == self.study.baseline else self.get_values(self.study.baseline, key)
        values = self.get_values(variant, key)
        return [values[seed] - baseline[seed] for seed in values if seed in baseline]

    def get_published(self, variant: str, key: MetricKey) -> float | None:
        return self.study.published.get(variant, {}).get(key)


def shorten_dataset_name(dataset: str) -> str:
    """Remove the datasets root from `dataset`, for a heading."""
    return escape_surrogates(dataset.removeprefix(f"{get_datasets_root()}/"))
