"""Switch off one inference step of a finished model at a time, and print a paired bootstrap over images."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from geco.checkpoint import Checkpoint, resolve_test_config
from geco.config import override_config
from geco.data import Dataset, Record, open_dataset, sample_evenly
from geco.data.outliers import CocoOutliers, PastedDataset
from geco.evaluation.predictions import match_classes
from geco.inference.segmenter import Segmenter
from geco.modeling.backbones.weights import cache_pretrained_weights
from geco.utils.label_values import OUTLIER

type Variants = Mapping[str, Mapping[str, Any]]  # config overrides by name

LABEL_VARIANTS: Variants = {
    "no centroid bias": {"MODEL.LIGHT_HEAD.CENTROID_WEIGHT": 0},
    "no edge snapping": {"TEST.SNAP_TO_EDGES": False},
}
FLOOR_VARIANTS: Variants = {"no image-level floor": {"MODEL.NOVELTY.FLOOR_SLOPE": 0}}
ANOMALY_VARIANTS: Variants = {
    "no per-image shift": {"MODEL.NOVELTY.IMAGE_SHIFT_AREA": 0},
    "no similarity smoothing": {"MODEL.NOVELTY.SMOOTHING_TEMPERATURE": 0},
    "no uncertainty sharing": {"MODEL.NOVELTY.UNCERTAINTY_SHARING": 0},
    "no guided upsampling": {"MODEL.NOVELTY.UPSAMPLE_SIGMA": 0},
    **FLOOR_VARIANTS,
}
_PASTE_SCALES = (0.125, 0.25, 0.25, 0.5)
_BIN_COUNT, _SCORE_RANGE = 3000, (-1.0, 2.0)
_RESAMPLE_COUNT = 1000


def compute_miou(confusion: np.ndarray) -> float:
    """Return the mean IoU of the labeled classes in `confusion` (C + 1, C + 1), with the truth in rows."""
    areas, overlaps = confusion.sum(1), np.diag(confusion)
    return float(np.mean(overlaps[areas > 0] / (areas + confusion.sum(0) - overlaps)[areas > 0]))


def compute_average_precision(histograms: np.ndarray) -> float:
    """Return the AP of `histograms` (2, bins): the outliers' and the inliers' counts by rising score."""
    outliers, inliers = histograms[:, ::-1]
    precision = outliers.cumsum() / np.maximum(outliers.cumsum() + inliers.cumsum(), 1)
    return float(outliers @ precision / outliers.sum())


def bootstrap_difference(
    counts: np.ndarray, baseline: np.ndarray, metric: Callable[[np.ndarray], float]
) -> list[float]:
    """Return metric(counts) - metric(baseline) and its 95% interval, resampling the images on axis 0."""
    draws = np.random.default_rng(0).integers(len(counts), size=(_RESAMPLE_COUNT, len(counts)))
    differences = [metric(counts[indices].sum(0)) - metric(baseline[indices].sum(0)) for indices in draws]
    return [metric(counts.sum(0)) - metric(baseline.sum(0)), *np.quantile(differences, [0.025, 0.975])]


def build_segmenters(
    checkpoint: Checkpoint, variants: Variants, shared_method: str, common: Mapping[str, Any]
) -> dict[str, Segmenter]:
    """Build the default model and its `variants`, which all reuse one network's `shared_method`."""
    cfg = override_config(resolve_test_config(checkpoint, {"SOLVER.CUDA_GRAPHS": False}), common)
    segmenters = {
        name: Segmenter.from_checkpoint(checkpoint, override_config(cfg, overrides))
        for name, overrides in {"default": {}, **variants}.items()
    }
    network = segmenters["default"].torch_backend.network
    method = getattr(network, shared_method)

    @lru_cache(16)  # the window batches of one image
    def compute(pixels: bytes, shape: torch.Size) -> Any:
        return method(torch.tensor(np.frombuffer(pixels, np.float32), device=network.device).view(shape))

    for segmenter in segmenters.values():
        setattr(
            segmenter.torch_backend.network,
            shared_method,
            lambda images: compute(images.float().cpu().numpy().tobytes(), images.shape),
        )
    return segmenters


def print_ablation(
    segmenters: Mapping[str, Segmenter],
    dataset: Dataset,
    records: Sequence[Record],
    count_pixels: Callable[[Segmenter, np.ndarray, Any], Any],
    metrics: Mapping[str, Callable[[np.ndarray], float]],
) -> None:
    """Print the default model's `metrics` of the summed `count_pixels`, and each variant's difference."""
    per_image = [
        [count_pixels(segmenter, image, label) for segmenter in segmenters.values()]
        for image, label in map(dataset.read, records)
    ]
    baseline, *variants = np.array(per_image).swapaxes(0, 1)
    for title, metric in metrics.items():
        print(f"{title}, {len(records)} images: {100 * metric(baseline.sum(0)):.1f}", flush=True)
        for name, counts in zip(list(segmenters)[1:], variants, strict=True):
            difference, low, high = (100 * value for value in bootstrap_difference(counts, baseline, metric))
            print(f"  {name}: {difference:+.1f} ({low:+.1f} to {high:+.1f})", flush=True)


def _count_scores(segmenter: Segmenter, image: np.ndarray, label: np.ndarray) -> list[np.ndarray]:
    scores = segmenter(image).anomaly.clip(*_SCORE_RANGE)
    masks = label == OUTLIER, label < OUTLIER
    return [np.histogram(scores[mask], _BIN_COUNT, _SCORE_RANGE)[0] for mask in masks]


def _count_flagged(segmenter: Segmenter, image: np.ndarray, _label: object) -> list[int]:
    unknown = segmenter(image).unknown
    return [int(unknown.sum()), unknown.size]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("checkpoint", help="a finished light model")
    parser.add_argument("data", help="a labeled dataset, for mIoU")
    parser.add_argument("--images", type=int, default=50, help="number of evenly spaced images to use")
    parser.add_argument("--outliers", metavar="COCO", help="also the AP, with val2017's objects pasted in")
    parser.add_argument(
        "--unknown", metavar="DATA", help="also the flagged fraction of this unrelated dataset"
    )
    args = parser.parse_args(arguments)
    checkpoint, dataset = Checkpoint.load(args.checkpoint), open_dataset(args.data, "test")
    records, side = sample_evenly(dataset.records, args.images), len(dataset.classes) + 1
    matches = match_classes(dataset.name, dataset.classes, checkpoint.class_names).numpy()

    def count_confusion(segmenter: Segmenter, image: np.ndarray, label: np.ndarray) -> np.ndarray:
        pairs = (side * label.astype(int) + matches[segmenter.labels(image)])[label < side - 1]
        return np.bincount(pairs, minlength=side**2).reshape(side, side)

    no_snapping = {"TEST.SNAP_TO_EDGES": False}  # the anomaly score does not read the snapped class map
    with cache_pretrained_weights():
        segmenters = build_segmenters(checkpoint, LABEL_VARIANTS, "encode", {})
        print_ablation(segmenters, dataset, records, count_confusion, {"mIoU": compute_miou})
        if args.outliers:
            segmenters = build_segmenters(checkpoint, ANOMALY_VARIANTS, "predict", no_snapping)
            known = segmenters["default"].cfg.INPUT.OUTLIERS.KNOWN_CATEGORIES
            outliers = CocoOutliers(Path(args.outliers), "val2017", known, 0)
            pasted = PastedDataset(dataset, outliers, 0, _PASTE_SCALES)
            bin_starts = np.linspace(*_SCORE_RANGE, _BIN_COUNT + 1)[:-1]
            is_flagged = bin_starts > checkpoint.unknown_thresholds["novelty"]
            metrics = {
                "AP": compute_average_precision,
                "False alarms": lambda counts: counts[1, is_flagged].sum() / counts[1].sum(),
            }
            print_ablation(segmenters, pasted, records, _count_scores, metrics)
        if args.unknown:
            segmenters = build_segmenters(checkpoint, FLOOR_VARIANTS, "predict", no_snapping)
            unknown = open_dataset(args.unknown, "test")
            records = sample_evenly(unknown.records, 12)
            print_ablation(segmenters, unknown, records, _count_flagged, {"Flagged": lambda n: n[0] / n[1]})


if __name__ == "__main__":
    main()
