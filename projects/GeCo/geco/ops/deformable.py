"""Deformable sampling with A heads, with the fastest implementation that works on the device."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.ops import use_fast_paths
from geco.ops.deformable_cpu import BagSampling
from geco.utils.sizes import Size

logger = logging.getLogger(__name__)


def sample_deformable(values: Tensor, positions: Tensor, weights: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Sample `values` (B, N, A, d) bilinearly with zero padding, and return the weighted sum (B, N, A, d).

    `positions` (B, N, A, levels · points, 2) are x, y with cell centers at integers. `weights` is
    (B, N, A, levels · points).
    """
    if use_fast_paths():
        if values.is_cpu:
            return BagSampling.apply(values, positions, weights, sizes)
        if is_triton_available(values.device):
            from geco.ops.deformable_triton import TritonSampling

            return TritonSampling.apply(values, positions, weights, sizes)
    return sample_reference(values, positions, weights, sizes)


@cache
def is_triton_available(device: torch.device) -> bool:
    """Try the kernel once. It needs a C compiler, CUDA's headers, ptxas and a recent enough GPU."""
    try:
        from geco.ops.deformable_triton import TritonSampling

        with torch.inference_mode(False), torch.enable_grad():
            values = torch.ones(1, 4, 1, 8, device=device, requires_grad=True)
            inputs = values, torch.zeros(1, 4, 1, 1, 2, device=device), torch.ones(1, 4, 1, 1, device=device)
            TritonSampling.apply(*inputs, [(2, 2)]).sum().backward()
    except Exception as error:  # Triton and its compilers fail in many ways
        logger.warning(
            "The Triton kernel cannot be built (%s: %s), so deformable attention uses the slower reference "
            "implementation. The kernel needs Triton, with a C compiler and ptxas on PATH.",
            *(type(error).__name__, str(error).strip().partition("\n")[0]),
        )
        return False
    return True


def sample_reference(values: Tensor, positions: Tensor, weights: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Compute `sample_deformable` with `grid_sample`, which is slow but exports to ONNX."""
    levels = values.float().permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], dim=-1)
    positions = positions.transpose(1, 2).flatten(0, 1).unflatten(2, (len(sizes), -1))
    weights = weights.transpose(1, 2).flatten(0, 1).unflatten(2, (len(sizes), -1))
    sums = []
    for index, (level, (h, w)) in enumerate(zip(levels, sizes, strict=True)):
        x, y = positions[:, :, index].unbind(-1)
        grid = torch.stack([(2 * x + 1) / w - 1, (2 * y + 1) / h - 1], dim=-1)
        sampled = F.grid_sample(level.unflatten(-1, (h, w)), grid, align_corners=False)
        sums.append((sampled * weights[:, None, :, index]).sum(-1))
    return torch.stack(sums).sum(0).unflatten(0, (-1, values.shape[2])).permute(0, 3, 1, 2).to(values.dtype)
