"""Intersection over union of the known classes, as MMSegmentation computes it."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch import Tensor

from geco.data import SemanticClass
from geco.evaluation.predictions import Sample, get_ground_truth, get_predicted_labels, match_classes
from geco.evaluation.results import to_percent
from geco.evaluation.tables import PER_IMAGE
from geco.utils.distributed import sum_over_ranks

logger = logging.getLogger(__name__)

_LABEL_VALUE_COUNT = 256


class ImageMetrics(NamedTuple):
    """One image's metrics in percent. The mean is over the classes in its label."""

    mean_iou: float
    accuracy: float
    file: str
    iou: dict[str, float]


class IoUEvaluator(DatasetEvaluator):
    """Per-class IoU, Dice, precision and recall, from pixel counts summed over the dataset.

    A class that is predicted but never labeled scores 0 and enters the mean; Detectron2's evaluator
    omits it. A class that is neither is `None`. Ignored and outlier pixels are void.
    """

    def __init__(
        self,
        dataset_name: str,
        classes: Sequence[SemanticClass],
        model_class_names: Sequence[str],
        per_image: bool = False,
    ) -> None:
        self._dataset_name, self._model_names, self._per_image = dataset_name, model_class_names, per_image
        self._names = [entry.name for entry in classes]
        self._matches = match_classes(dataset_name, classes, model_class_names)
        self.reset()

    def reset(self) -> None:
        self._counts = torch.zeros(len(self._matches), len(self._names), dtype=torch.int64)  # model by true
        self._images: list[ImageMetrics] = []

    def process(self, inputs: Sequence[Sample], outputs: Sequence[Sample]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            predicted = get_predicted_labels(output)
            pairs = predicted.int() * _LABEL_VALUE_COUNT + get_ground_truth(predicted, sample)
            # Slicing the counts drops void labels and IGNORE predictions (no data) at no cost per pixel.
            size = len(self._matches) * _LABEL_VALUE_COUNT
            counts = torch.bincount(pairs.flatten(), minlength=size)[:size].cpu()
            counts = counts.view(-1, _LABEL_VALUE_COUNT)[:, : len(self._names)]
            self._counts += counts
            if self._per_image and counts.any():
                self._images.append(self._compute_image_metrics(sample["file_name"], counts))

    def evaluate(self) -> dict[str, Any]:
        """Return the metrics in percent on every rank. `confusion` has pixels by true and predicted class."""
        counts = sum_over_ranks(self._counts)
        images = sorted(row for rows in comm.all_gather(self._images) for row in rows)
        correct, predicted, true = self._count_by_class(counts)
        if not true.any():
            logger.warning("%s has no pixel of any class, so no mIoU. Check its labels.", self._dataset_name)
            return {}
        ratios = {
            "IoU": correct / (predicted + true - correct),
            "Dice": 2 * correct / (predicted + true),
            "precision": correct / predicted,
            "recall": correct / true,
        }
        metrics: dict[str, Any] = {
            f"m{key}": to_percent(ratios[key].nanmean().item()) for key in ("IoU", "Dice")
        }
        for key, values in ratios.items():
            metrics[key] = dict(zip(self._names, map(to_percent, values.tolist()), strict=True))
        metrics["confusion"] = self._compute_confusion(counts)
        return metrics | ({PER_IMAGE: images} if self._per_image else {})

    def _count_by_class(self, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the correct, the predicted and the true pixel count of each dataset class."""
        size = len(self._names)
        # The last row holds the model's classes that the dataset lacks.
        matrix = counts.new_zeros(size + 1, size).index_add_(0, self._matches, counts).double()
        return matrix.diagonal(), matrix[:size].sum(1), matrix.sum(0)

    def _compute_confusion(self, counts: Tensor) -> dict[str, dict[str, int]]:
        """Key `counts` by class names. A model class that the dataset lacks keeps the model's name."""
        matches = zip(self._matches.tolist(), self._model_names, strict=True)
        names = [self._names[match] if match < len(self._names) else name for match, name in matches]
        confusion = {truth: dict.fromkeys([*self._names, *names], 0) for truth in self._names}
        for name, row in zip(names, counts.tolist(), strict=True):
            for truth, pixels in zip(self._names, row, strict=True):
                confusion[truth][name] += pixels
        return confusion

    def _compute_image_metrics(self, file: str, counts: Tensor) -> ImageMetrics:
        correct, predicted, true = self._count_by_class(counts)
        ious = (100 * correct / (predicted + true - correct)).round(decimals=2)
        mean_iou, accuracy = float(ious[true > 0].mean()), float(100 * correct.sum() / true.sum())
        pairs = zip(self._names, ious.tolist(), strict=True)
        by_name = {name: iou for name, iou in pairs if not math.isnan(iou)}
        return ImageMetrics(round(mean_iou, 2), round(accuracy, 2), file, by_name)
