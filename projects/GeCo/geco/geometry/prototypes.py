"""Per-class token prototypes, updated by online spherical k-means."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from geco.geometry.precision import without_autocast


class PrototypeBank(nn.Module):
    """M unit vectors per class. A slot stays zero until a token of its class fills it.

    Under `torch.distributed` every rank must call `fit` and `update`, and all get the same prototypes.
    """

    prototypes: Tensor  # (C, M, D)

    def __init__(self, num_classes: int, width: int, per_class: int = 50) -> None:
        """Allocate `per_class` prototypes for each class; 0 keeps one mean per class."""
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(num_classes, max(per_class, 1), width))

    def fit(self, tokens: Tensor, labels: Tensor, iterations: int = 8) -> None:
        """Reset the prototypes and run spherical k-means in each class, with arguments as for `update`."""
        order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
        tokens, labels = tokens[order], labels[order]
        self.prototypes.zero_()
        for iteration in range(iterations):
            # Filling more than once would duplicate the few tokens of a rare class.
            self.update(tokens, labels, momentum=0, fill=iteration == 0)

    @torch.no_grad()
    @without_autocast
    def update(self, tokens: Tensor, labels: Tensor, momentum: float = 0.9, fill: bool = True) -> None:
        """Move each prototype toward the mean of the `tokens` (N, D) of its class that are nearest to it.

        `labels` (N,) that are no class, such as 255, are skipped. With `fill`, empty slots take tokens first.
        """
        tokens = F.normalize(tokens.float(), dim=-1)
        num_classes, per_class, width = self.prototypes.shape
        is_known = (labels >= 0) & (labels < num_classes)
        classes = torch.where(is_known, labels.long(), 0)
        slots = classes * per_class + self._assign_slots(tokens, classes, is_known & fill)

        totals = tokens.new_zeros(num_classes * per_class, width + 1)  # the last column holds the count
        totals.index_add_(0, slots, F.pad(tokens, (0, 1), value=1) * is_known[:, None])
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        sums, counts = totals.view(num_classes, per_class, -1).split([width, 1], -1)
        moved = F.normalize(torch.lerp(sums / counts.clamp_min(1), self.prototypes, momentum), dim=-1)
        self.prototypes.copy_(torch.where(counts > 0, moved, self.prototypes))

    def _assign_slots(self, tokens: Tensor, classes: Tensor, may_fill: Tensor) -> Tensor:
        """Return each token's slot in its class: the next empty one if there is one, else the nearest."""
        num_classes, per_class, _ = self.prototypes.shape
        is_filled = self.prototypes.any(-1)
        similarity = (tokens @ self.prototypes.flatten(0, 1).T).view(-1, num_classes, per_class)
        class_similarity = similarity.take_along_dim(classes[:, None, None], 1)[:, 0]
        nearest = class_similarity.masked_fill(~is_filled[classes], -torch.inf).argmax(-1)

        is_member = (classes == torch.arange(num_classes, device=tokens.device)[:, None]) & may_fill
        rank_in_class = is_member.cumsum(1).gather(0, classes[None])[0] - 1
        next_empty = is_filled.sum(-1)[classes] + rank_in_class
        return torch.where(may_fill & (next_empty < per_class), next_empty, nearest)
