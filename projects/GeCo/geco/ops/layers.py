"""Standard layers, with faster implementations than PyTorch's default dispatch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from geco.geometry.precision import without_autocast
from geco.ops import use_fast_paths
from geco.utils.devices import to_compute_dtype

# On AMD processors MKL leaves AVX-512 unused, and is then half as fast as oneDNN. With AVX2 it is the faster.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`. In float32 on a CPU, use oneDNN where it is faster than MKL."""
    x = to_compute_dtype(x)
    is_eligible = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if is_eligible and _PREFERS_ONEDNN and use_fast_paths():
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            _run_onednn_linear(grad, weight.T) if needs_x else None,
            rows.T @ x.flatten(0, -2) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def apply_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """Apply `norm` in the compute dtype. A GPU's autocast would run a layer norm in float32."""
    x = to_compute_dtype(x)
    if x.is_cpu or not use_fast_paths() or not isinstance(norm, nn.LayerNorm):
        return norm(x)
    weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
    return without_autocast(F.layer_norm)(x, norm.normalized_shape, weight, bias, norm.eps)


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`. PyTorch's CPU backward is slow if a pixel's group is under one vector register."""
        group_bytes = x.shape[1] // self.num_groups * x.itemsize
        if use_fast_paths() and x.is_cpu and x.requires_grad and group_bytes < 32:
            return _ChannelsLastGroupNorm.apply(x, self.weight, self.bias, self.num_groups, self.eps)
        return super().forward(x)


class _ChannelsLastGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        batch, width, rows, columns = x.shape
        sizes = batch, width, rows * columns, groups
        output, *statistics = torch.native_group_norm(x, weight, bias, *sizes, eps)
        ctx.save_for_backward(x, weight, *statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, means, inverse_stds = ctx.saved_tensors
        group_width = len(weight) // means.shape[1]

        def average_groups(sums: Tensor) -> Tensor:
            return sums.view(-1, group_width).mean(1).repeat_interleave(group_width) / x[0, 0].numel()

        grad_x = torch.empty_like(x)
        grad_weight, grad_bias = torch.zeros_like(weight), torch.zeros_like(weight)
        for image in range(len(x)):  # one at a time, so that the float32 copies fit in the cache
            mean, inverse_std = (stat[image].repeat_interleave(group_width) for stat in (means, inverse_stds))
            grad_rows = grad[image].flatten(1).T.to(weight.dtype)
            normalized = (x[image].flatten(1).T - mean).mul_(inverse_std)
            total, dot = grad_rows.sum(0), (grad_rows * normalized).sum(0)
            grad_bias += total
            grad_weight += dot
            result = normalized.mul_(-average_groups(weight * dot)).addcmul_(grad_rows, weight)
            grad_x[image].flatten(1).T.copy_(result.sub_(average_groups(weight * total)).mul_(inverse_std))
        return grad_x, grad_weight, grad_bias, None, None


def split_reduction_axis(points: Tensor) -> Tensor:
    """Reshape `points` (B, P, n) to (B, s, P / s, n). Summing a long P for a small n underuses a GPU."""
    return points.unflatten(1, (math.gcd(points.shape[1], 64 if points.is_cuda else 1), -1))
