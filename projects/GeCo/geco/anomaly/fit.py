"""Fitting the novelty score to a trained network."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from geco.anomaly.novelty import Novelty, NoveltyInputs, attach_novelty
from geco.anomaly.settings import NoveltySettings
from geco.config import NOVELTY
from geco.errors import GeCoError
from geco.geometry import PrototypeBank
from geco.modeling import Network
from geco.modeling.batch import compute_patch_labels
from geco.tiling.pipeline import InferencePipeline, get_size
from geco.utils.label_values import IGNORE, OUTLIER
from geco.utils.resampling import resize_image, resize_label

logger = logging.getLogger(__name__)

_MIN_UNCERTAINTY_STD = 0.05  # bounds the weight of a saturated head's uncertainty


class Example(NamedTuple):
    image: np.ndarray
    label: np.ndarray | None = None
    target_class: int | None = None  # the class that it was selected for
    has_classes: bool = True  # if false, `label` only marks the no-data pixels, with IGNORE
    missing_classes: Sequence[int] = ()  # that only other training sets label
    background_class: int = -1  # whose pixels may be any of `missing_classes`


@torch.no_grad()
def fit_novelty(
    network: Network, pipeline: InferencePipeline, examples: Iterable[Example], settings: NoveltySettings
) -> dict[str, Tensor]:
    """Attach the score to `network` and the class means to its head. Return the score's tensors, or {}."""
    probe, rng = torch.zeros(1, 3, 64, 64, device=network.device), np.random.default_rng(0)
    attach_novelty(network, {}, settings)
    network.sem_seg_head.class_means = None
    if not hasattr(network.predict(probe), "features"):
        return _skip_score("`predict` returns a prediction without `features`")
    windows, labels = [], []
    for example in examples:
        for image, label in _sample_windows(pipeline, example, settings, rng):
            pixels = torch.tensor(image, device=network.device).permute(2, 0, 1)[None]
            inputs = NoveltyInputs.from_prediction(network.predict(pixels), network.normalize_images(pixels))
            classes = _downsample_label(label, network, inputs)
            windows.append(inputs)
            labels.append(_select_tokens(classes, inputs, example, settings.confidence_threshold))
    if not (tensors := fit_tensors(windows, labels, settings, bool(pipeline.cfg.DATASETS.OUTLIERS))):
        return _skip_score("the sampled images have no labeled pixel")
    attach_novelty(network, tensors, settings)
    if not _gives_novelty(network, probe):
        attach_novelty(network, {}, settings)
        return _skip_score("`window_maps` does not return that map")
    network.sem_seg_head.class_means = tensors["means"]
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def fit_tensors(
    windows: Sequence[NoveltyInputs],
    labels: Sequence[Tensor],
    settings: NoveltySettings,
    has_outlier_exposure: bool = False,
) -> dict[str, Tensor]:
    """Compute the tensors of `Novelty` from each window's token `labels`, or {} if none is a class."""
    if not windows:
        return {}
    tokens = torch.cat([window.tokens.flatten(0, 2) for window in windows])
    classes = torch.cat([label.flatten() for label in labels])
    class_count = windows[0].probabilities.shape[-1]
    if not (present := classes[classes < class_count].unique().tolist()):
        return {}
    per_class = max(settings.num_prototypes // len(present), settings.min_prototypes_per_class)
    per_class = min(per_class, settings.max_prototypes_per_class)
    means, prototypes, residuals = tokens.new_zeros(class_count, tokens.shape[1]), [], []
    for index in present:
        members = tokens[classes == index]
        bank = PrototypeBank(1, members.shape[1], min(per_class, -(-len(members) // 4))).to(tokens.device)
        bank.fit(members, torch.zeros_like(members[:, 0], dtype=torch.long))
        means[index] = members.mean(0)
        prototypes.append(bank.prototypes[0])
        residuals.append((members - means[index]).norm(dim=1))
    max_norm = (settings.max_shift_ratio * torch.cat(residuals).mean()).clamp_max(settings.max_shift_norm)
    tensors = {"prototypes": torch.cat(prototypes), "means": means, "max_shift_norm": max_norm}

    novelty = Novelty(tensors, settings)
    smoothed = (novelty.smooth_by_similarity(novelty.compute_distances(window), window) for window in windows)
    distance_std = torch.cat([values.flatten() for values in smoothed])[classes < class_count].std(
        correction=0
    )
    uncertainty = torch.cat([window.uncertainty.flatten() for window in windows])
    weight = distance_std / uncertainty.std(correction=0).clamp_min(_MIN_UNCERTAINTY_STD)
    weight *= (
        settings.logit_uncertainty_weight if windows[0].has_logits else settings.class_map_uncertainty_weight
    )
    return tensors | {
        "uncertainty_weight": weight * (settings.outlier_exposure_scale if has_outlier_exposure else 1),
        "median_uncertainty": uncertainty.median(),
        "no_class_weight": weight.new_tensor(settings.no_class_weight * has_outlier_exposure),
    }


def _sample_windows(
    pipeline: InferencePipeline, example: Example, settings: NoveltySettings, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield crops at the working scale, each around a uniformly sampled class so that rare ones occur."""
    size = pipeline.scale(get_size(example.image))
    image = resize_image(example.image, size, pipeline.windows.area_resampling)
    label = np.zeros(size, np.uint8) if example.label is None else resize_label(example.label, size)
    window = np.minimum(pipeline.windows.size, size)
    count = min(round(min(settings.fit_pixels, math.prod(size)) / window.prod()), settings.fit_windows)
    present = np.flatnonzero(np.bincount(label.ravel())[:OUTLIER])
    for index in range(max(1, count) if len(present) else 0):
        uses_target = index == 0 and example.target_class in present.tolist()
        candidates = np.flatnonzero(label == (example.target_class if uses_target else rng.choice(present)))
        center = np.unravel_index(rng.choice(candidates), size)
        corner = np.clip(center - window // 2, 0, size - window)
        box = tuple(map(slice, corner, corner + window, strict=True))
        yield image[box], label[box]


def _downsample_label(label: np.ndarray, network: Network, inputs: NoveltyInputs) -> Tensor:
    """Return the most frequent value of `label` under each token as (1, N), or IGNORE if it has padding."""
    (height, width), (rows, columns) = label.shape, inputs.tokens.shape[1:3]
    padded = np.full(network.get_padded_size((height, width)), IGNORE, np.uint8)
    padded[:height, :width] = label
    resized = resize_label(padded, (4 * rows, 4 * columns))
    resized[4 * max(1, height * rows // padded.shape[0]) :] = IGNORE
    resized[:, 4 * max(1, width * columns // padded.shape[1]) :] = IGNORE
    return compute_patch_labels(torch.from_numpy(resized)[None], 4).to(network.device)


def _select_tokens(classes: Tensor, inputs: NoveltyInputs, example: Example, threshold: float) -> Tensor:
    """Return `classes` (1, N) with IGNORE on unreliable tokens, or pseudo-labels if `example` has none."""
    probabilities = inputs.probabilities.flatten(1, 2)
    if example.label is None or not example.has_classes:
        confidence, predicted = probabilities.max(-1)
        is_used = confidence >= confidence.median().clamp_max(threshold)
        return predicted.where(is_used if example.label is None else is_used & (classes != IGNORE), IGNORE)
    if not example.missing_classes:
        return classes
    background = example.background_class
    is_missing = probabilities[..., list(example.missing_classes)].sum(-1) > probabilities[..., background]
    return classes.masked_fill((classes == background) & is_missing, IGNORE)


def _gives_novelty(network: Network, images: Tensor) -> bool:
    """Return false for a meta-architecture whose `window_maps` does not pass the name on."""
    try:
        return NOVELTY in network.window_maps(images, ("class_map", NOVELTY))
    except GeCoError, KeyError:
        return False


def _skip_score(reason: str) -> dict[str, Tensor]:
    logger.warning("The model does not get the score %s, as %s.", NOVELTY, reason)
    return {}
