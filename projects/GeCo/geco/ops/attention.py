"""Scaled dot-product attention, with the fastest implementation for the device."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.ops import use_fast_paths

_SCORES_PER_CHUNK = 1 << 21  # 4 MiB
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return (B, Q, A · d) for `q` (B, Q, A, d) and `k`, `v` (B, N, A, d), with A heads of width d.

    `mask` (B, Q, N) is true where a query may attend, and applies to all heads.
    """
    # PyTorch's fused CPU kernel uses bfloat16 hardware only through AMX, and is 3× slower without it.
    if use_fast_paths() and q.is_cpu and q.dtype == torch.bfloat16 and not _HAS_AMX:
        bias = None if mask is None else torch.where(mask, q.new_zeros(()), -torch.inf)
        return ChunkedAttention.apply(q * q.shape[-1] ** -0.5, k, v, bias).flatten(2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask[:, None]
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class ChunkedAttention(torch.autograd.Function):
    """Matrix products over a few heads at a time. The scores fit in the CPU cache, and are not saved."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        output = q.new_empty(q.shape)
        for weights, (_, _, values, out) in _iterate_chunks(bias, q, k, v, output):
            out.copy_(weights @ values)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bias = ctx.saved_tensors
        grads = [x.new_empty(x.shape) for x in inputs]
        chunks = _iterate_chunks(bias, *inputs, grad, *grads)
        for weights, (q, k, v, grad_out, grad_q, grad_k, grad_v) in chunks:
            grad_scores = torch._softmax_backward_data(grad_out @ v.mT, weights, -1, weights.dtype)
            grad_q.copy_(grad_scores @ k)
            grad_k.copy_(grad_scores.mT @ q)
            grad_v.copy_(weights.mT @ grad_out)
        return *grads, None


def _iterate_chunks(bias: Tensor | None, *tensors: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield each chunk's attention weights and (heads, length, d) views of `tensors`: q, k, then others."""
    batch_size, num_queries, num_heads, _ = tensors[0].shape
    chunk_size = max(2, _SCORES_PER_CHUNK // (num_queries * tensors[1].shape[1]))
    for image in range(batch_size):
        for head in range(0, num_heads, chunk_size):
            views = [tensor[image, :, head : head + chunk_size].transpose(0, 1) for tensor in tensors]
            scores = views[0] @ views[1].mT
            yield (scores if bias is None else scores.add_(bias[image])).softmax(-1), views
