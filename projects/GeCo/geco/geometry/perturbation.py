"""Curvature-guided perturbation (CGP): noise that follows the token manifold."""

import torch
from torch import Tensor

from geco.geometry.local import LocalGeometry


def perturbation_size(curvature: Tensor, alpha: float) -> Tensor:
    """Return ε = alpha / (1 + curvature), which is smaller where the manifold bends."""
    return alpha / (1 + curvature)


@torch.no_grad()
def curvature_guided_noise(
    geometry: LocalGeometry,
    *,
    alpha: float = 0.5,
    beta: float = 0.2,
    count: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw ε·v as (count, N, D) in float32: a direction for each token and each of `count` perturbed layers.

    v has length √D. It is a tangent direction where the curvature is at or above the median of all tokens,
    and tangent + beta·normal below it. An adapter's output Δt is perturbed to Δt · (1 + noise).
    """
    basis, curvature = geometry.basis, geometry.curvature
    num_tokens, _, width = basis.shape
    with torch.autocast(basis.device.type, enabled=False):
        # Token i takes row i + l for layer l. Its draws stay independent, at 1 / count of the cost.
        rows = torch.randn(num_tokens + count - 1, width, device=basis.device, generator=generator)
        gaussian = rows.unfold(0, count, 1).mT  # (N, count, D)
        coordinates = gaussian @ basis.mT
        tangent_squared = coordinates.square().sum(-1, keepdim=True)
        normal_squared = rows.square().sum(-1).unfold(0, count, 1)[..., None] - tangent_squared

        median = curvature.sort().values[(num_tokens - 1) // 2]
        normal_ratio = beta * (curvature < median)[:, None, None]
        length = perturbation_size(curvature, alpha)[:, None, None] * (width / (1 + normal_ratio**2)).sqrt()
        # The clamps protect an empty component: no neighbors, or a basis that spans the full space.
        tangent_scale = length * tangent_squared.clamp_min(1e-12).rsqrt()
        normal_scale = length * normal_ratio * normal_squared.clamp_min(1e-3).rsqrt()
        # The normal part is the Gaussian minus its tangent part, so it is never formed.
        noise = (coordinates * (tangent_scale - normal_scale)) @ basis
        return noise.addcmul_(gaussian, normal_scale).transpose(0, 1)
