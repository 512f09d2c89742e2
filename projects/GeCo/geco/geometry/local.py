"""The local geometry of the token manifold, estimated from nearby prototypes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.geometry.precision import without_autocast


@dataclass(frozen=True)
class LocalGeometry:
    basis: Tensor  # (N, k, D) orthonormal tangent directions; zero where the neighbors span fewer
    curvature: Tensor  # (N,) from 0, flat, to 1
    num_within_radius: Tensor  # (N,) prototypes inside the radius, counted up to J


@torch.no_grad()
@without_autocast
def local_geometry(
    tokens: Tensor,
    prototypes: Tensor,
    *,
    radius: float = 0.75,
    min_neighbors: int = 8,
    max_neighbors: int = 16,
    tangent_dim: int = 4,
) -> LocalGeometry:
    """Estimate the tangent space and curvature at each of `tokens` (N, D), which are L2-normalized first.

    `prototypes` (..., D) are unit vectors, or zeros in empty slots.
    """
    tokens = F.normalize(tokens.float(), dim=-1)
    prototypes = prototypes.float().flatten(0, -2)
    nearest, is_neighbor, num_within_radius = nearest_prototypes(
        tokens, prototypes, radius, min_neighbors, max_neighbors
    )
    offsets = F.embedding(nearest, prototypes).sub_(tokens[:, None])
    return LocalGeometry(*tangent_space(offsets, is_neighbor, tangent_dim), num_within_radius)


def nearest_prototypes(
    tokens: Tensor, prototypes: Tensor, radius: float, min_neighbors: int, max_neighbors: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Select `prototypes` (P, D) within `radius` of `tokens` (N, D), clamping their count to the bounds.

    Both are unit vectors; a zero prototype is never selected. Returns the (N, J) indices, nearest first, the
    (N, J) mask of selected ones, and the (N,) count within `radius`.
    """
    similarity = (tokens @ prototypes.T).masked_fill_(~prototypes.any(-1), -torch.inf)
    top_similarity, nearest = similarity.topk(min(max_neighbors, len(prototypes)))
    within_radius = 2 - 2 * top_similarity <= radius**2
    is_required = torch.arange(nearest.shape[1], device=tokens.device) < min_neighbors
    return nearest, (within_radius | is_required) & top_similarity.isfinite(), within_radius.sum(-1)


def tangent_space(offsets: Tensor, is_neighbor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the (N, dim, D) principal directions of `offsets` (N, J, D), and the (N,) curvature K.

    `offsets` are neighbor minus token, and count where `is_neighbor` (N, J). K is the mean fraction of an
    offset's squared length outside the basis. Deflating the Gram matrix avoids the GPU sync of `eigh`.
    """
    gram = (offsets @ offsets.mT) * (is_neighbor[:, :, None] & is_neighbor[:, None, :])
    squared_lengths = gram.diagonal(dim1=1, dim2=2)
    tolerance = 1e-5 * squared_lengths.sum(-1)[:, None, None] + 1e-12
    # `mixing @ offsets` is the offsets' residual after the directions so far; `gram` is its Gram matrix.
    mixing = torch.diag_embed(is_neighbor.to(gram.dtype))
    directions = []
    for _ in range(dim):
        weights = _compute_top_eigenvector(gram)
        coordinates = weights @ gram
        variance = (coordinates * weights).sum(-1, keepdim=True)
        inverse_length = torch.where(variance > tolerance, variance.rsqrt(), 0)
        direction, coordinates = (weights @ mixing) * inverse_length, coordinates * inverse_length
        gram = gram - coordinates.mT * coordinates
        mixing = mixing - coordinates.mT * direction
        directions.append(direction)
    # 1e-6 protects a prototype that coincides with its token.
    residual_fraction = gram.diagonal(dim1=1, dim2=2).relu() / (squared_lengths + 1e-6)
    return torch.cat(directions, 1) @ offsets, residual_fraction.sum(-1) / is_neighbor.sum(-1).clamp_min(1)


def _compute_top_eigenvector(gram: Tensor) -> Tensor:
    """Return the (N, 1, J) top eigenvector of `gram` (N, J, J): the longest row of its 512th power."""
    power = gram
    for _ in range(3):  # rescaled after every three squarings, so that float32 does not underflow
        power = power / torch.linalg.matrix_norm(power, keepdim=True).clamp_min(1e-18)
        power = torch.linalg.matrix_power(power, 8)
    longest = power.diagonal(dim1=1, dim2=2).argmax(-1)
    return F.normalize(power.take_along_dim(longest[:, None, None], 1), dim=-1, eps=1e-18)
