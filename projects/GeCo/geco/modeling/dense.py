"""Operations and losses of the per-pixel classifiers. Their tensors are channels-last: (B, h, w, K)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.modeling.backbones.vit import Pyramid
from geco.modeling.batch import Batch
from geco.utils.label_values import OUTLIER


def get_last_tokens(features: Mapping[str, Tensor]) -> Tensor:
    """Return (B, rows, columns, D): a transformer's last tokens, or another backbone's last feature map."""
    if isinstance(features, Pyramid):
        return features.tokens().unflatten(1, features.grid)
    return [level for level in features.values() if level.ndim == 4][-1].movedim(1, -1)


def pixel_shuffle_channels_last(x: Tensor) -> Tensor:
    """Rearrange `x` from (B, h, w, 4·D) to (B, 2h, 2w, D)."""
    return x.unflatten(3, (2, -1)).transpose(2, 3).flatten(1, 2).unflatten(3, (2, -1)).flatten(2, 3)


def compute_dense_losses(logits: Tensor, batch: Batch, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy of `logits` (B, h, w, K), and the Dice loss over the classes in each image.

    Neither depends on how a batch is split. If K > `num_classes`, the last logit is the target of outliers.
    With partial labels, the probability of the background is the total over the candidate classes.
    """
    labels = F.interpolate(batch.annotated_labels[:, None].float(), logits.shape[1:3], mode="nearest-exact")
    labels = labels.flatten(1).long()
    log_p = logits.flatten(1, 2).log_softmax(-1)
    if batch.has_partial_labels:
        log_p = _merge_candidate_classes(log_p, batch)
    is_known = labels < num_classes
    is_valid = is_known | (labels == OUTLIER) if logits.shape[-1] > num_classes else is_known
    targets = labels.clamp_max(logits.shape[-1] - 1)
    target_log_p = log_p.gather(2, targets[..., None])[..., 0]

    def sum_by_class(values: Tensor) -> Tensor:
        return torch.zeros_like(log_p[:, 0]).scatter_add(1, targets, values * is_known)

    areas, overlaps = sum_by_class(torch.ones_like(target_log_p)), sum_by_class(target_log_p.exp())
    predicted_areas = (is_valid[:, None].float() @ log_p.exp())[:, 0]
    dice = (1 - (2 * overlaps + 1) / (predicted_areas + areas + 1)) * (areas > 0)
    return -(target_log_p * is_valid).mean(), dice.sum() / batch.num_masks.clamp_min(1)


def _merge_candidate_classes(log_p: Tensor, batch: Batch) -> Tensor:
    """Return `log_p` (B, N, K) with the candidates' log-sum-exp in the column of each image's background."""
    is_candidate = F.pad(batch.candidate_classes, (0, log_p.shape[-1] - batch.missing_classes.shape[1]))
    merged = log_p.masked_fill(~is_candidate[:, None], -1e4).logsumexp(-1, keepdim=True)
    is_background = torch.arange(log_p.shape[-1], device=log_p.device) == batch.background_class[:, None]
    return torch.where(is_background[:, None], merged, log_p)
