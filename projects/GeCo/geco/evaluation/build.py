"""Building the evaluators that a dataset requires."""

from collections.abc import Sequence
from typing import Any

from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from geco.data import Dataset
from geco.errors import GeCoError
from geco.evaluation.anomaly import AnomalyEvaluator, ThresholdEvaluator
from geco.evaluation.components import ComponentEvaluator
from geco.evaluation.iou import IoUEvaluator
from geco.evaluation.results import MEAN
from geco.evaluation.submission import SubmissionWriter
from geco.utils.io import OutputManifest

_OBSTACLE_SETS = ("smiyc_obstacle", "fishyscapes_lost_and_found")  # whose protocol counts smaller objects


class _AllRanksEvaluators(DatasetEvaluators):
    """`DatasetEvaluators` that returns the metrics on every rank, and not only on rank 0."""

    def evaluate(self) -> dict[str, Any]:
        return {name: value for evaluator in self._evaluators for name, value in evaluator.evaluate().items()}


def build_evaluator(
    dataset: Dataset,
    model_class_names: Sequence[str],
    manifest: OutputManifest | None = None,
    per_image: bool = False,
    threshold: float | None = None,
) -> DatasetEvaluator:
    """Build an evaluator whose `evaluate()` returns the dataset's entry of `results.json`.

    Its `process` takes inputs with `file_name` and an (H, W) `sem_seg` label, and outputs with (H, W)
    `labels` in the model's class indices. With anomalies or a `threshold`, it also needs (H, W) `anomaly`.
    """
    if dataset.name == MEAN:
        raise GeCoError(f"The name {MEAN} is reserved in results.json. Pass this dataset as ./{MEAN}.")
    if dataset.server:
        return SubmissionWriter(dataset, model_class_names, manifest)
    if not dataset.has_labels:
        raise GeCoError(f"{dataset.name} has no labels to evaluate against. `geco predict` needs none.")
    evaluators: list[DatasetEvaluator] = []
    if dataset.classes:
        evaluators.append(IoUEvaluator(dataset.name, dataset.classes, model_class_names, per_image))
    if dataset.has_anomalies:
        min_areas = (50, 10) if dataset.name in _OBSTACLE_SETS else (500, 100)
        evaluators += [AnomalyEvaluator(dataset.name), ComponentEvaluator(min_areas)]
    if threshold is not None:
        evaluators.append(ThresholdEvaluator(threshold))
    return _AllRanksEvaluators(evaluators)
