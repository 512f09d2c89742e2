"""Pixel-level evaluators of an anomaly score."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.evaluation import DatasetEvaluator

from geco.evaluation.histogram import ScoreHistogram
from geco.evaluation.predictions import Sample, get_ground_truth
from geco.evaluation.results import to_percent
from geco.utils.distributed import sum_over_ranks
from geco.utils.label_values import OUTLIER

logger = logging.getLogger(__name__)


class AnomalyEvaluator(DatasetEvaluator):
    """AP, FPR95 and AUROC over the pooled pixels of a dataset, in constant memory."""

    def __init__(self, dataset_name: str) -> None:
        self._dataset_name = dataset_name
        self.reset()

    def reset(self) -> None:
        self._histogram = ScoreHistogram()

    def process(self, inputs: Sequence[Sample], outputs: Sequence[Sample]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            scores = output["anomaly"]
            self._histogram.add(scores, get_ground_truth(scores, sample), source=sample["file_name"])

    def evaluate(self) -> dict[str, Any]:
        """Return the metrics in percent on every rank, or none if they are undefined."""
        histogram = self._histogram.all_reduce()
        inliers, outliers = histogram.count_pixels()
        if inliers and outliers:
            return {name: to_percent(value) for name, value in histogram.compute_metrics().items()}
        # An error here would discard the mIoU of the same pass, and the other datasets' metrics.
        logger.warning(
            "%s has no %s pixel, so it gets no AP, FPR95 or AUROC. Check which label values mark unknown "
            "objects (`anomaly` in dataset.yaml).",
            self._dataset_name,
            "inlier" if outliers else "anomalous",
        )
        return {}


class ThresholdEvaluator(DatasetEvaluator):
    """The percentages of inlier and of outlier pixels whose score exceeds `threshold`."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self.reset()

    def reset(self) -> None:
        self._counts = torch.zeros(2, 2, dtype=torch.int64)  # (inliers, outliers) by (flagged, total)

    def process(self, inputs: Sequence[Sample], outputs: Sequence[Sample]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            flagged, label = output["anomaly"] > self._threshold, get_ground_truth(output["anomaly"], sample)
            for counts, mask in zip(self._counts, (label < OUTLIER, label == OUTLIER), strict=True):
                counts += torch.stack([(flagged & mask).count_nonzero(), mask.count_nonzero()]).cpu()

    def evaluate(self) -> dict[str, Any]:
        counts = zip(("false_alarms", "detected"), sum_over_ranks(self._counts).tolist(), strict=True)
        return {name: to_percent(flagged / total) for name, (flagged, total) in counts if total}
