"""Calibration: fitting the novelty score of a trained model, and the threshold of every anomaly score."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from geco.anomaly.fit import Example, fit_novelty
from geco.anomaly.scores import list_computable_scores
from geco.anomaly.settings import NoveltySettings
from geco.checkpoint import Checkpoint
from geco.config import NOVELTY
from geco.data import Dataset, Record, sample_evenly
from geco.data.taxonomy.merging import get_background_class, get_missing_classes
from geco.data.validation.class_statistics import ClassStatistics, measure_datasets, measure_records
from geco.errors import GeCoError
from geco.modeling import Network
from geco.tiling.pipeline import InferencePipeline
from geco.utils.console import track_progress
from geco.utils.label_values import OUTLIER
from geco.utils.prefetch import prefetch

logger = logging.getLogger(__name__)

_SAMPLED_PIXELS = 2**21  # over all images; they determine a rate of 1% to within about 0.01%
_STANDARD_ERRORS = 1.64  # a one-sided 95% bound

TrainingImage = tuple[Dataset, Record, int | None]  # the last is the class that it was selected for


class CalibrationImages[Item](NamedTuple):
    read: Callable[[Item], Example]
    fitted: Sequence[Item]  # for the novelty score's tensors
    held_out: Sequence[Item]  # for every threshold
    additional: Sequence[Item] = ()  # for the thresholds of scores that are not fitted
    is_target_domain: bool = False


def select_calibration_images(cfg: CfgNode, datasets: Sequence[Dataset]) -> CalibrationImages[TrainingImage]:
    """Split the training sets. At most a third of each is held out."""
    fitted: list[TrainingImage] = []
    held_out: list[TrainingImage] = []
    additional: list[TrainingImage] = []
    scored_count = -(-cfg.TEST.CALIBRATION_IMAGES // len(datasets))
    fitted_count = NoveltySettings.from_config(cfg).fit_image_ratio * scored_count
    for dataset in datasets:
        scored = sample_evenly(dataset.records, scored_count)
        labeled = [scored[index] for index in np.unique(measure_records([(dataset, scored)]).image_indices)]
        reserved = set(sample_evenly(labeled or scored, max(1, len(dataset.records) // 3)))
        statistics = measure_datasets([dataset], exhaustive=cfg.INPUT.RARE_CLASS_PROBABILITY > 0)
        fitted += _select_fitted_images(dataset, statistics, reserved, fitted_count)
        for record in scored:
            (held_out if record in reserved else additional).append((dataset, record, None))
    if sum(len(dataset.records) for dataset in datasets) == 1:
        logger.warning("One image is too few for an anomaly threshold. Run `geco calibrate` on a few others.")
    return CalibrationImages(_read_training_image, fitted, held_out, additional)


def _select_fitted_images(
    dataset: Dataset, statistics: ClassStatistics, held_out: set[Record], count: int
) -> list[TrainingImage]:
    """Select each class's largest occurrences, or it would count as unknown, and evenly spaced images."""
    occurrences = statistics.compute_area_fractions()
    selected: list[TrainingImage] = []
    for target_class, (indices, fractions) in occurrences.items():
        records = [statistics.images[index][1] for index in indices[np.argsort(-fractions, kind="stable")]]
        records = [record for record in records if record not in held_out] or records
        per_class = max(1, count // (2 * len(occurrences)))
        selected += [(dataset, record, target_class) for record in records[:per_class]]
    used = held_out | {record for _, record, _ in selected}
    unused = [(dataset, record, None) for record in dataset.records if record not in used]
    return [*selected, *sample_evenly(unused, max(count - len(selected), count // 2))]


def _read_training_image(item: TrainingImage) -> Example:
    dataset, record, target_class = item
    missing_classes, background_class = get_missing_classes(dataset), get_background_class(dataset)
    return Example(*dataset.read(record), target_class, True, missing_classes, background_class)


def calibrate[Item](
    checkpoint: Checkpoint, network: Network, pipeline: InferencePipeline, images: CalibrationImages[Item]
) -> Checkpoint:
    """Return a calibrated copy of `checkpoint`, whose `network` `pipeline` runs. Every rank calls this."""
    settings, rate = NoveltySettings.from_config(pipeline.cfg), pipeline.cfg.TEST.FALSE_ALARM_RATE
    if fitted := images.fitted:
        examples = track_progress(prefetch(images.read, fitted), "Fitting the anomaly score", len(fitted))
        checkpoint = checkpoint.replace_novelty(fit_novelty(network, pipeline, examples, settings))
    thresholds, medians = {}, {}
    for name, samples in _sample_scores(network, pipeline, images).items():
        median, threshold = np.quantile(np.concatenate(samples), [0.5, 1 - rate], method="higher").tolist()
        if images.is_target_domain:  # later images will differ from these as these do from each other
            per_image = [np.quantile(values, 1 - rate) for values in samples]
            threshold += _STANDARD_ERRORS * float(np.std(per_image)) / math.sqrt(len(per_image))
        elif name == NOVELTY:  # scores are higher outside the training domain
            threshold += (settings.threshold_margin - 1) * abs(threshold - median)
        thresholds[name], medians[name] = threshold, median
    return replace(checkpoint, unknown_thresholds=thresholds, typical_scores=medians)


def _sample_scores[Item](
    network: Network, pipeline: InferencePipeline, images: CalibrationImages[Item]
) -> dict[str, list[np.ndarray]]:
    """Return, by score name, each image's scores at random inlier pixels, gathered from all ranks."""
    all_scores = list_computable_scores(network.list_map_names())
    unfitted_scores = [score for score in all_scores if NOVELTY not in score.map_names]
    items = [*images.held_out, *images.additional]
    shard = range(comm.get_rank(), len(items), comm.get_world_size())
    examples = zip(shard, prefetch(lambda index: images.read(items[index]), shard), strict=True)
    samples = []
    for index, (image, label, *_) in track_progress(examples, "Calibrating", len(shard)):
        pixels = np.arange(image[..., 0].size) if label is None else np.flatnonzero(label < OUTLIER)
        if len(pixels) > (max_count := -(-_SAMPLED_PIXELS // len(items))):
            pixels = np.random.default_rng(index).choice(pixels, max_count, replace=False)
        scores = all_scores if index < len(images.held_out) else unfitted_scores
        values = pipeline.predict_image(image, scores)[1].flatten(1).cpu().numpy()[:, pixels]
        if not np.isfinite(values).all():
            raise GeCoError(
                "The anomaly scores are not finite. The model's weights have probably diverged: check the "
                "losses of its training."
            )
        samples += [(score.name, row) for score, row in zip(scores, values, strict=True) if len(row)]
    by_name: dict[str, list[np.ndarray]] = {}
    for name, row in itertools.chain(*comm.all_gather(samples)):
        by_name.setdefault(name, []).append(row)
    return by_name
