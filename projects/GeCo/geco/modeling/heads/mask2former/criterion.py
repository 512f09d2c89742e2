"""Mask2Former's matching costs and losses, batched over all decoder layers.

Both use weighted cross-entropy and Dice. With weight w and target t ≤ w at a point, the BCE is
w·softplus(x) - t·x. Ignored pixels have w = 0; with w = 1 everywhere this is Mask2Former's loss.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from geco.modeling.heads.mask2former.queries import QueryPrediction
from geco.modeling.heads.mask2former.targets import Targets, sample_points
from geco.ops.layers import split_reduction_axis


@dataclass(frozen=True)
class Criterion:
    """The methods require autocast to be off.

    An image's uniform points are drawn once for all its masks and layers, so the targets are sampled once.
    Each mask still selects its most uncertain points separately.
    """

    class_weight: float = 2.0
    mask_weight: float = 5.0
    dice_weight: float = 5.0
    no_object_weight: float = 0.1
    num_points: int = 12544
    oversample_ratio: float = 3.0
    importance_ratio: float = 0.75
    ignored_as_background: bool = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Criterion:
        keys = cfg.MODEL.MASK_FORMER
        return cls(
            class_weight=keys.CLASS_WEIGHT,
            mask_weight=keys.MASK_WEIGHT,
            dice_weight=keys.DICE_WEIGHT,
            no_object_weight=keys.NO_OBJECT_WEIGHT,
            num_points=keys.TRAIN_NUM_POINTS,
            oversample_ratio=max(keys.OVERSAMPLE_RATIO, 1),
            importance_ratio=keys.IMPORTANCE_SAMPLE_RATIO,
            ignored_as_background=keys.IGNORED_AS_BACKGROUND,
        )

    @torch.no_grad()
    def compute_matching_costs(self, queries: QueryPrediction, targets: Targets) -> Tensor:
        """Return the (L, B, Q, T) cost of assigning each target to each query."""
        points = _draw_uniform_points(targets, self.num_points)
        target_values, weights = targets.sample_at(points)
        total_weight, target_area = weights.sum(-1, keepdim=True).clamp_min(1), target_values.sum(-1)[:, None]
        columns = split_reduction_axis(torch.cat([target_values.mT, weights.mT], dim=-1))

        def sum_over_points(values: Tensor) -> tuple[Tensor, Tensor]:
            """Sum `values` (B, P, n) times `target_values` to (B, n, T), and times `weights` to (B, n, 1)."""
            sums = (split_reduction_axis(values).mT @ columns).sum(1)
            return sums[..., :-1], sums[..., -1:]

        # Masks are linear in the features, so sampling these once equals sampling every query's mask.
        features = sample_points(queries.mask_features.float().contiguous(), points).mT
        features = features.to(queries.mask_features.dtype)
        target_logit_sums = queries.mask_embeddings.float() @ sum_over_points(features.float())[0]
        mask_costs = []
        for embeddings, target_logit_sum in zip(queries.mask_embeddings, target_logit_sums, strict=True):
            logits = (features @ embeddings.mT).float()
            bce = (sum_over_points(F.softplus(logits))[1] - target_logit_sum) / total_weight
            dice = _compute_dice_loss(*sum_over_points(logits.sigmoid_()), target_area)
            mask_costs.append(self.mask_weight * bce + self.dice_weight * dice)
        probabilities = queries.class_logits.float().softmax(-1)
        probabilities = probabilities.take_along_dim(targets.classes.clamp_min(0)[None, :, None], dim=-1)
        return torch.stack(mask_costs) - self.class_weight * probabilities

    def compute_losses(
        self, queries: QueryPrediction, targets: Targets, assignment: Tensor, num_masks: Tensor
    ) -> dict[str, Tensor]:
        """Return the weighted losses, each (L,), for the (L, B, T) `assignment` from `match_queries`."""
        bce, dice = self._compute_mask_losses(queries, targets, assignment)
        mask_weights = (assignment >= 0) / num_masks.clamp_min(1)
        return {
            "loss_ce": self.class_weight * self._compute_class_loss(queries, targets, assignment),
            "loss_mask": self.mask_weight * (bce * mask_weights).sum((1, 2)),
            "loss_dice": self.dice_weight * (dice * mask_weights).sum((1, 2)),
        }

    def _compute_class_loss(self, queries: QueryPrediction, targets: Targets, assignment: Tensor) -> Tensor:
        logits = queries.class_logits.float()
        num_layers, batch_size, num_queries, no_object = *logits.shape[:3], logits.shape[3] - 1
        # Targets without a query (-1) write to an extra column, which is dropped.
        target_classes = assignment.new_full((num_layers, batch_size, num_queries + 1), no_object)
        target_classes.scatter_(2, assignment % (num_queries + 1), targets.classes.expand_as(assignment))
        target_classes = target_classes[..., :-1]
        has_labels = 1 - targets.ignored.amin((1, 2, 3))[:, None]
        weights = torch.where(target_classes == no_object, self.no_object_weight, 1.0) * has_labels
        log_p = logits.log_softmax(-1)
        losses = -log_p.gather(-1, target_classes[..., None])[..., 0]
        if targets.missing_classes is not None:
            unmatched = self._compute_unmatched_log_likelihood(log_p, queries, targets)
            losses = torch.where(target_classes == no_object, -unmatched, losses)
        return (losses * weights).sum((1, 2)) / weights.sum((1, 2)).clamp_min(1e-6)  # 0 if all is ignored

    def _compute_unmatched_log_likelihood(
        self, log_p: Tensor, queries: QueryPrediction, targets: Targets
    ) -> Tensor:
        """Return (L, B, Q) log(p(no object) + f · p(any missing class)).

        An unmatched query may have detected a class that its dataset does not label. f is the fraction of its
        mask outside the fully labeled pixels, which rule that class out.
        """
        assert targets.missing_classes is not None and targets.fully_labeled is not None
        points = _draw_uniform_points(targets, self.num_points)
        features = sample_points(queries.mask_features.float().contiguous(), points)
        masks = (queries.mask_embeddings.float() @ features).sigmoid()  # (L, B, Q, P)
        overlap = (masks @ sample_points(targets.fully_labeled, points, padding_mode="border").mT)[..., 0]
        # The area is detached, or a mask could lower the loss by growing over the background.
        fraction = 1 - overlap / (masks.detach().sum(-1) + 1)
        missing = log_p[..., :-1].masked_fill(~targets.missing_classes[:, None], -1e4).logsumexp(-1)
        return torch.logaddexp(log_p[..., -1], missing + fraction.clamp_min(1e-6).log())

    def _compute_mask_losses(
        self, queries: QueryPrediction, targets: Targets, assignment: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (L, B, T) BCE and Dice loss of each matched mask, on importance-sampled points."""
        num_layers, batch_size, num_targets = assignment.shape
        matched = queries.mask_embeddings.take_along_dim(assignment.clamp_min(0)[..., None], dim=2)
        masks = queries.compute_mask_logits(matched.transpose(0, 1).flatten(1, 2)).float()  # (B, L·T, h, w)

        num_candidates = int(self.num_points * self.oversample_ratio)
        num_uncertain = int(self.num_points * self.importance_ratio)
        candidates = _draw_uniform_points(targets, num_candidates)
        points = torch.cat(
            [candidates, _draw_uniform_points(targets, self.num_points - num_uncertain)], dim=1
        )
        target_values, weights = targets.sample_at(points)
        with torch.no_grad():
            # Ignored pixels get no gradient and stay uncertain, so they would otherwise take all the points.
            penalty = torch.where(weights[..., :num_candidates] > 0, 0, 1e4)
            certainty = sample_points(masks, candidates).abs_().add_(penalty)
            uncertain = certainty.topk(num_uncertain, largest=False, sorted=False).indices
            uniform = torch.arange(num_candidates, points.shape[1], device=points.device)
            indices = torch.cat([uncertain, uniform.expand(*uncertain.shape[:2], -1)], dim=-1)

        indices = indices.unflatten(1, (num_layers, num_targets))
        x, y, target_values, weights = (
            values[:, None].expand(batch_size, num_layers, num_targets, -1).gather(-1, indices).flatten(0, 2)
            for values in (*points.mT.contiguous().split(1, dim=1), target_values, weights)
        )
        logits = sample_points(masks.flatten(0, 1)[:, None], torch.stack([x, y], dim=-1))[:, 0]
        bce = (weights * F.softplus(logits) - target_values * logits).sum(-1) / weights.sum(-1).clamp_min(1)
        p = logits.sigmoid()
        dice = _compute_dice_loss((p * target_values).sum(-1), (p * weights).sum(-1), target_values.sum(-1))
        return bce.view(indices.shape[:3]).transpose(0, 1), dice.view(indices.shape[:3]).transpose(0, 1)


def _compute_dice_loss(overlap: Tensor, area: Tensor, target_area: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (area + target_area + 1)


def _draw_uniform_points(targets: Targets, count: int) -> Tensor:
    return torch.rand(len(targets.masks), count, 2, device=targets.masks.device)
