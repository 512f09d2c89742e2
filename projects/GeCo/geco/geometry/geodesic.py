"""The distance between two class distributions on the probability simplex."""

import torch
from torch import Tensor


def geodesic_distance(p: Tensor, q: Tensor) -> Tensor:
    """Return the Bhattacharyya angle arccos Σ√(pq) of (..., C) distributions, with the gradient of Eq. 10.

    It ranges from about 1e-3, for p = q, to π/2, for disjoint supports, and is at least float32.
    """
    overlap = (_compute_sqrt(p) * _compute_sqrt(q)).sum(-1)
    # A clamped arccos has no gradient where p is close to q, which is nearly everywhere in training.
    # This form has the slope -1 / √(1 - u² + 1e-6) for all u below 1; the relu only absorbs rounding.
    return torch.atan2(((1 - overlap.square()).relu() + 1e-6).sqrt(), overlap)


def _compute_sqrt(p: Tensor) -> Tensor:
    # The clamp keeps the square root's derivative finite at an exact zero.
    return p.to(torch.promote_types(p.dtype, torch.float32)).clamp_min(1e-20).sqrt()
