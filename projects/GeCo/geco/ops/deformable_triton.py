"""Deformable sampling on a GPU: one fused kernel, for the forward or the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from geco.utils.sizes import Size

_BAGS_PER_PROGRAM = 32  # a bag is one head of one token


@triton.jit
def _sample_kernel(  # type: ignore[no-untyped-def]
    values, positions, weights, output, grad_values, grad_positions, grad_weights,
    num_bags, num_tokens, heights, widths,
    LEVELS: tl.constexpr, POINTS: tl.constexpr, HEADS: tl.constexpr, DEPTH: tl.constexpr,
    BAGS: tl.constexpr, CHANNELS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Write `output` in the forward pass. With BACKWARD, `output` holds the incoming gradient."""
    bag = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    channel = tl.arange(0, CHANNELS)[None, :]
    is_bag = bag < num_bags
    is_element = is_bag[:, None] & (channel < DEPTH)
    output_element = bag[:, None] * DEPTH + channel
    level_start = bag // (num_tokens * HEADS) * num_tokens
    if BACKWARD:
        grad = tl.load(output + output_element, is_element, 0.0).to(tl.float32)
    total = tl.zeros((BAGS, CHANNELS), tl.float32)

    for level in tl.static_range(LEVELS):
        height, width = heights[level], widths[level]
        for point in range(POINTS):
            index = (bag * LEVELS + level) * POINTS + point
            x = tl.load(positions + 2 * index, is_bag, 0.0)
            y = tl.load(positions + 2 * index + 1, is_bag, 0.0)
            weight = tl.load(weights + index, is_bag, 0.0)
            left, upper = tl.floor(x), tl.floor(y)
            grad_weight, slope_x, slope_y = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
            for corner in tl.static_range(4):
                column, row = left + corner % 2, upper + corner // 2
                weight_x, weight_y = 1 - tl.abs(x - column), 1 - tl.abs(y - row)
                is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
                token = level_start + row.to(tl.int32) * width + column.to(tl.int32)
                element = (token * HEADS + bag % HEADS)[:, None] * DEPTH + channel
                is_read = is_element & is_inside[:, None]
                value = tl.load(values + element, is_read, 0.0).to(tl.float32)
                corner_weight = (weight * weight_x * weight_y)[:, None]
                if BACKWARD:
                    tl.atomic_add(grad_values + element, corner_weight * grad, is_read, sem="relaxed")
                    dot = tl.sum(value * grad, 1)
                    grad_weight += dot * weight_x * weight_y
                    slope_x += dot * weight_y * (corner % 2 * 2 - 1)
                    slope_y += dot * weight_x * (corner // 2 * 2 - 1)
                else:
                    total += corner_weight * value
            if BACKWARD:
                tl.store(grad_weights + index, grad_weight, is_bag)
                tl.store(grad_positions + 2 * index, weight * slope_x, is_bag)
                tl.store(grad_positions + 2 * index + 1, weight * slope_y, is_bag)
        level_start += height * width
    if not BACKWARD:
        tl.store(output + output_element, total, is_element)


def _launch_kernel(
    inputs: Sequence[Tensor], output: Tensor, sizes: Sequence[Size], grads: Sequence[Tensor] = ()
) -> None:
    batch, num_tokens, heads, depth = output.shape
    num_bags = batch * num_tokens * heads
    heights, widths = zip(*sizes, strict=True)
    with torch.cuda.device_of(output):
        _sample_kernel[(triton.cdiv(num_bags, _BAGS_PER_PROGRAM),)](
            *inputs, output, *(grads or (None, None, None)), num_bags, num_tokens, heights, widths,
            LEVELS=len(sizes), POINTS=inputs[2].shape[-1] // len(sizes), HEADS=heads, DEPTH=depth,
            BAGS=_BAGS_PER_PROGRAM, CHANNELS=triton.next_power_of_2(depth), BACKWARD=bool(grads),
        )  # fmt: skip


class TritonSampling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, positions: Tensor, weights: Tensor, sizes: Sequence[Size]
    ) -> Tensor:
        inputs = values.contiguous(), positions.contiguous(), weights.contiguous()
        ctx.save_for_backward(*inputs)
        ctx.sizes = sizes
        output = torch.empty_like(inputs[0])
        _launch_kernel(inputs, output, sizes)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        values, positions, weights = ctx.saved_tensors
        grads = (
            torch.zeros_like(values, dtype=torch.float32),
            torch.empty_like(positions),
            torch.empty_like(weights),
        )
        _launch_kernel((values, positions, weights), grad.contiguous(), ctx.sizes, grads)
        return grads[0].to(values.dtype), grads[1], grads[2], None
