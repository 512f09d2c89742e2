"""The component-level anomaly metrics of SegmentMeIfYouCan (Chan et al., NeurIPS 2021)."""

import io
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator

from geco.evaluation.histogram import ScoreHistogram, compute_float16_bins
from geco.evaluation.predictions import Sample, get_ground_truth
from geco.evaluation.results import to_percent
from geco.utils.distributed import sum_over_ranks
from geco.utils.label_values import IGNORE, OUTLIER

_TAUS = np.arange(5, 16) / 20  # from 0.25 to 0.75


class ComponentEvaluator(DatasetEvaluator):
    """sIoU, PPV and F1 of the predicted and true components that reach `min_areas`, in that order.

    The threshold depends on the entire dataset, so the scores' 16-bit bins are spooled to a temporary file.
    """

    def __init__(self, min_areas: tuple[int, int]) -> None:
        self._min_areas = min_areas
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as the evaluator
        weakref.finalize(self, self._file.close)
        self.reset()

    def reset(self) -> None:
        self._file.truncate(0)
        self._histogram = ScoreHistogram(compute_float16_bins)

    def process(self, inputs: Sequence[Sample], outputs: Sequence[Sample]) -> None:
        self._file.seek(0, io.SEEK_END)
        for sample, output in zip(inputs, outputs, strict=True):
            scores, label = output["anomaly"], get_ground_truth(output["anomaly"], sample)
            self._histogram.add(scores, label, source=sample["file_name"])
            np.save(self._file, compute_float16_bins(scores).cpu().numpy().astype(np.uint16))
            compressed_label = zlib.compress(label.byte().cpu().numpy().tobytes(), 1)
            np.save(self._file, np.frombuffer(compressed_label, np.uint8))

    def evaluate(self) -> dict[str, Any]:
        """Return the mean sIoU, the mean PPV and F1 averaged over τ, in percent, on every rank."""
        histogram = self._histogram.all_reduce()
        if not all(histogram.count_pixels()):
            return {}
        threshold = histogram.find_best_f1_bin()
        totals = np.zeros((2, 2 + len(_TAUS)))  # of sIoUs and of PPVs: count, sum, count that reaches each τ
        for bins, label in self._read_spooled_images():
            scores = compute_component_scores(bins >= threshold, label, *self._min_areas)
            totals += [[len(values), values.sum(), *(values[:, None] >= _TAUS).sum(0)] for values in scores]
        true, predicted = sum_over_ranks(torch.from_numpy(totals)).numpy()
        if not true[0]:
            return {}
        true_positives, false_positives = true[2:], predicted[0] - predicted[2:]
        f1 = 2 * true_positives / (true[0] + true_positives + false_positives)
        metrics = {"sIoU": true[1] / true[0], "PPV": predicted[1] / max(predicted[0], 1), "F1": f1.mean()}
        return {name: to_percent(float(value)) for name, value in metrics.items()}

    def _read_spooled_images(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        end = self._file.seek(0, io.SEEK_END)
        self._file.seek(0)
        while self._file.tell() < end:
            bins = np.load(self._file)
            yield bins, np.frombuffer(zlib.decompress(np.load(self._file)), np.uint8).reshape(bins.shape)


def compute_component_scores(
    flagged: np.ndarray, label: np.ndarray, min_predicted_area: int, min_true_area: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sIoU of each true component of one image, and the PPV of each predicted one."""
    truth, predicted = (
        cv2.connectedComponents(mask.view(np.uint8), connectivity=8)[1]
        for mask in (label == OUTLIER, flagged & (label != IGNORE))
    )
    predicted[np.bincount(predicted.ravel())[predicted] < min_predicted_area] = 0
    is_void = (truth > 0) & (np.bincount(truth.ravel())[truth] < min_true_area)
    is_used = ((truth > 0) | (predicted > 0)) & ~is_void
    width = int(predicted.max()) + 1
    pairs, areas = np.unique(truth[is_used].astype(np.int64) * width + predicted[is_used], return_counts=True)
    true_ids, predicted_ids = np.divmod(pairs, width)

    def sum_by_id(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(ids, values)[np.unique(ids[ids > 0])]

    overlaps = areas * (true_ids > 0) * (predicted_ids > 0)
    false_areas = np.bincount(predicted_ids, areas * (true_ids == 0), width)  # outside all true components
    sious = sum_by_id(true_ids, overlaps) / sum_by_id(true_ids, areas + false_areas[predicted_ids])
    return sious, sum_by_id(predicted_ids, overlaps) / sum_by_id(predicted_ids, areas)
