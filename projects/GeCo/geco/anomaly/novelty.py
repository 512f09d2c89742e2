"""The novelty score: each token's distance to the nearest class prototype, plus the head's uncertainty."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from geco.anomaly.settings import NoveltySettings
from geco.config import NOVELTY
from geco.modeling import Network, Prediction
from geco.modeling.bilateral import joint_bilateral_upsample
from geco.modeling.dense import get_last_tokens
from geco.ops.layers import linear

_TOKENS_PER_CHUNK = 512


class NoveltyInputs(NamedTuple):
    tokens: Tensor  # (B, rows, columns, D), L2-normalized
    probabilities: Tensor  # (B, rows, columns, C), summing to at most 1
    uncertainty: Tensor  # (B, 1, h, w): the negative max logit or, without logits, class score
    no_class: Tensor  # (B, 1, h, w): 1 minus the total class probability
    has_logits: bool

    @classmethod
    def from_prediction(cls, prediction: Prediction, images: Tensor) -> Self:
        """Extract the inputs, replacing the tokens that overlap the padding of the normalized `images`."""
        tokens = F.normalize(get_last_tokens(prediction.features).float(), dim=-1)
        unrefined = prediction.unrefined
        scores = F.interpolate(unrefined.class_map, tokens.shape[1:3], mode="bilinear").movedim(1, -1)
        probabilities = scores / scores.sum(-1, keepdim=True).clamp_min(1)
        has_logits = "logits" in unrefined.names
        uncertainty = -unrefined["logits" if has_logits else "class_map"].amax(1, keepdim=True)
        no_class = (1 - unrefined.class_map.sum(1, keepdim=True)).clamp_min(0)
        no_class = F.interpolate(no_class, uncertainty.shape[2:], mode="bilinear")
        # A partly padded token is far from every prototype, so it takes its unpadded neighbor's values.
        for axis, count in enumerate(_count_unpadded_tokens(images, tokens.shape[1:3]), start=1):
            total = tokens.shape[axis]
            tokens, probabilities = (_replicate_edge(x, axis, count, total) for x in (tokens, probabilities))
            uncertainty, no_class = (
                _replicate_edge(x, axis + 1, count, total) for x in (uncertainty, no_class)
            )
        return cls(tokens, probabilities, uncertainty, no_class, has_logits)


def _count_unpadded_tokens(images: Tensor, grid: Sequence[int]) -> list[Tensor]:
    """Count the rows and columns of `grid` that overlap no padding of the normalized `images`, at least 1.

    The padding is detected as trailing zeros, since an exported window graph is padded by its caller.
    """
    magnitude, counts = images.abs().amax((0, 1)), []
    for profile, total in zip((magnitude.amax(1), magnitude.amax(0)), grid, strict=True):
        length = profile.shape[0]
        extent = ((profile > 1e-4) * torch.arange(1, length + 1, device=images.device)).amax(0)
        counts.append((extent * total // length).clamp_min(1))
    return counts


def _replicate_edge(values: Tensor, dim: int, count: Tensor, total: int) -> Tensor:
    """Repeat the last entry within the first `count / total` of `dim` over the rest of `dim`."""
    last = (count * values.shape[dim] // total - 1).clamp_min(0)
    return values.index_select(dim, torch.arange(values.shape[dim], device=values.device).minimum(last))


def average_by_similarity(values: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return softmax(tokens @ tokens.mT / temperature) @ values, for (B, N, K) and unit tokens (B, N, D)."""
    # Chunks bound the memory if a custom backbone has a fine last level. An exported graph has a dynamic N.
    chunks = [tokens] if torch.compiler.is_exporting() else tokens.split(_TOKENS_PER_CHUNK, dim=1)
    means = [values.mT @ (chunk @ tokens.mT / temperature).softmax(-1).mT for chunk in chunks]
    return torch.cat(means, dim=2).mT.float()


class Novelty(nn.Module):
    """`geco.anomaly.fit` computes `tensors` after training. A checkpoint stores them outside `model`."""

    prototypes: Tensor  # (P, D)
    means: Tensor  # (C, D); zero for a class without tokens
    max_shift_norm: Tensor
    uncertainty_weight: Tensor
    median_uncertainty: Tensor
    no_class_weight: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], settings: NoveltySettings) -> None:
        super().__init__()
        self.settings = settings
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, prediction: Prediction, images: Tensor) -> Tensor:
        """Return the (B, 1, h, w) score of `prediction`, given its normalized `images`."""
        inputs, sharing = NoveltyInputs.from_prediction(prediction, images), self.settings.uncertainty_sharing
        uncertainty = self.compute_uncertainty(inputs)
        # This fraction is smoothed with the distances, so that it reaches an object's textureless parts.
        shared = sharing * F.interpolate(uncertainty, inputs.tokens.shape[1:3], mode="bilinear")
        token_scores = self.smooth_by_similarity(self.compute_distances(inputs) + shared, inputs)
        scores = self.upsample_scores(token_scores, images)
        return scores + (1 - sharing) * F.interpolate(uncertainty, scores.shape[2:], mode="bilinear")

    def compute_uncertainty(self, inputs: NoveltyInputs) -> Tensor:
        """Return the weighted sum (B, 1, h, w) of the centered uncertainty and the no-class probability."""
        centered = inputs.uncertainty - self.median_uncertainty
        return self.uncertainty_weight * centered + self.no_class_weight * inputs.no_class

    def compute_distances(self, inputs: NoveltyInputs) -> Tensor:
        """Return 1 - cosine (B, 1, rows, columns) from shift-corrected tokens to the nearest prototype."""
        tokens, probabilities = inputs.tokens.flatten(1, 2), inputs.probabilities.flatten(1, 2)
        corrected = F.normalize(tokens - self.estimate_domain_shift(tokens, probabilities), dim=-1)
        distances = 1 - linear(corrected, self.prototypes, None).amax(-1, keepdim=True).float()
        return distances.mT.unflatten(2, inputs.tokens.shape[1:3])

    def estimate_domain_shift(self, tokens: Tensor, probabilities: Tensor) -> Tensor:
        """Estimate the shift (B, 1, D) of `tokens` from the confident ones' residuals to the class means.

        A change of lighting shifts all tokens alike, whereas an unknown object shifts only those on it.
        """
        if not (prior_area := self.settings.image_shift_area):
            return torch.zeros_like(tokens[:, :1])
        is_confident = (probabilities > self.settings.confidence_threshold) & (self.means.abs().sum(-1) > 0)
        weights = is_confident.float().mT / tokens.shape[1]  # (B, C, N)
        areas = weights.sum(-1, keepdim=True)
        residuals = (weights @ tokens).float() - areas * self.means
        shift = residuals.sum(1, keepdim=True) / (areas.sum(1, keepdim=True) + prior_area)
        # A longer shift decays, or an entirely unknown image would be shifted onto the classes.
        excess = (shift.norm(dim=-1, keepdim=True) / (self.max_shift_norm + 1e-6)).clamp_min(1)
        return shift / excess**3

    def smooth_by_similarity(self, scores: Tensor, inputs: NoveltyInputs) -> Tensor:
        """Average `scores` (B, 1, rows, columns) over similar tokens."""
        if not (temperature := self.settings.smoothing_temperature):
            return scores
        smoothed = average_by_similarity(scores.flatten(2).mT, inputs.tokens.flatten(1, 2), temperature)
        return smoothed.mT.unflatten(2, scores.shape[2:])

    def upsample_scores(self, scores: Tensor, images: Tensor) -> Tensor:
        """Upsample `scores` (B, 1, rows, columns), guided by the edges of `images`."""
        factor, sigma = self.settings.upsample_factor, self.settings.upsample_sigma
        if not sigma:
            return F.interpolate(scores, scale_factor=factor, mode="bilinear")
        return joint_bilateral_upsample(scores, images, factor, sigma)


def attach_novelty(network: Network, tensors: Mapping[str, Tensor], settings: NoveltySettings) -> None:
    """Make `network` give the novelty map, or remove that map if `tensors` is empty."""
    if tensors:
        network.derived_maps[NOVELTY] = Novelty(tensors, settings)
    elif NOVELTY in network.derived_maps:
        del network.derived_maps[NOVELTY]
