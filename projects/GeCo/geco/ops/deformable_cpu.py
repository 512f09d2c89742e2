"""Deformable sampling on a CPU, as weighted sums of table rows (`embedding_bag`). A bag is one token's head.

All levels are packed into one table with a border of zeros and a common row pitch. A sample's four corners
are then the same index into four shifted views of the table, and none needs a bounds check.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from geco.utils.sizes import Size

_BORDER = 2  # a position clamped to the border reads only zeros, so its gradient is zero too
_BAGS_PER_CHUNK = 1024  # so that the gathered corners fit in the CPU cache


class _Layout:
    """The position of each level in the table, which has one row per image, padded cell and head."""

    def __init__(self, values: Tensor, sizes: Sequence[Size]) -> None:
        self.sizes = sizes
        self.tops = list(accumulate((h + _BORDER for h, _ in sizes), initial=_BORDER))
        self.pitch = max(w for _, w in sizes) + 2 * _BORDER
        batch, _, heads, depth = values.shape
        self.shape = (batch, self.tops[-1], self.pitch, heads, depth)
        self.corner_shifts = [cells * heads for cells in (0, 1, self.pitch, self.pitch + 1)]

    def iterate_levels(self, table: Tensor) -> Iterator[Tensor]:
        for top, (h, w) in zip(self.tops, self.sizes, strict=False):
            yield table.view(self.shape)[:, top : top + h, _BORDER : _BORDER + w]

    def build_table(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        table = torch.zeros(self.shape, dtype=dtype)
        parts = values.split([h * w for h, w in self.sizes], dim=1)
        for level, part in zip(self.iterate_levels(table), parts, strict=True):
            level.copy_(part.unflatten(1, level.shape[1:3]))
        return table.flatten(0, -2)

    def get_corner_views(self, table: Tensor) -> list[Tensor]:
        """Return shifted views of `table`: upper left, upper right, lower left, lower right."""
        length = len(table) - self.corner_shifts[-1]
        return [table[shift : shift + length] for shift in self.corner_shifts]

    def locate_samples(self, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the table row of each sample's upper left corner, and its fractional x and y offsets."""
        batch, _, heads, per_head, _ = positions.shape
        per_level = torch.tensor([(*size, top) for size, top in zip(self.sizes, self.tops, strict=False)])
        per_sample = per_level.repeat_interleave(per_head // len(self.sizes), 0).repeat(heads, 1)
        height, width, top = per_sample.T.float().contiguous()
        x, y = (axis.contiguous().clamp_min_(-_BORDER) for axis in positions.flatten(2, 3).unbind(-1))
        left, upper = x.clamp_max_(width).floor(), y.clamp_max_(height).floor()
        # A NaN position must still index the table. It reaches the loss through the fractions.
        cell = left.add(upper, alpha=self.pitch).nan_to_num_(0).int()
        first_cell = (torch.arange(batch)[:, None, None] * self.shape[1] + top.long()) * self.pitch + _BORDER
        first_row = first_cell * heads + torch.arange(heads).repeat_interleave(per_head)
        rows = first_row.int().add(cell, alpha=heads)
        return rows.flatten(), x.sub_(left).flatten(), y.sub_(upper).flatten()


class BagSampling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, positions: Tensor, weights: Tensor, sizes: Sequence[Size]
    ) -> Tensor:
        layout = ctx.layout = _Layout(values, sizes)
        rows, dx, dy = layout.locate_samples(positions)
        ctx.save_for_backward(values, weights, rows, dx, dy)
        starts = torch.arange(0, len(rows), weights.shape[-1], dtype=torch.int32)
        corners = layout.get_corner_views(layout.build_table(values, torch.float32))
        corner_weights = _compute_corner_weights(weights.flatten(), dx, dy)
        total, *others = (
            F.embedding_bag(rows, corner, starts, mode="sum", per_sample_weights=corner_weight)
            for corner, corner_weight in zip(corners, corner_weights, strict=True)
        )
        for part in others:
            total += part
        return total.view(values.shape).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        values, weights, rows, dx, dy = ctx.saved_tensors
        grad, flat_weights = grad.reshape(-1, values.shape[-1]), weights.flatten()

        dots = _compute_corner_dots(ctx.layout, values, rows, grad)
        upper_left, upper_right, lower_left, lower_right = dots
        upper, lower = upper_left.lerp(upper_right, dx), lower_left.lerp(lower_right, dx)
        slope_x = upper_right.sub_(upper_left).lerp_(lower_right.sub_(lower_left), dy)
        # `complex` interleaves x and y much faster than `stack`.
        grad_positions = torch.complex(slope_x.mul_(flat_weights), (lower - upper).mul_(flat_weights))
        return (
            _scatter_gradient(ctx.layout, rows, (flat_weights, dx, dy), grad),
            torch.view_as_real(grad_positions).view(*weights.shape, 2),
            upper.lerp_(lower, dy).view_as(weights),
            None,
        )


def _compute_corner_weights(weights: Tensor, dx: Tensor, dy: Tensor) -> list[Tensor]:
    lower = weights * dy
    upper = weights - lower
    upper_right, lower_right = upper * dx, lower * dx
    return [upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right]


def _compute_corner_dots(layout: _Layout, values: Tensor, rows: Tensor, grad: Tensor) -> list[Tensor]:
    """Return, for each corner, the dot product of every sample's value there with its bag's gradient."""
    stacked_corners = torch.cat(layout.get_corner_views(layout.build_table(values, values.dtype)), dim=1)
    chunks = zip(rows.view(len(grad), -1).split(_BAGS_PER_CHUNK), grad.split(_BAGS_PER_CHUNK), strict=True)
    dots = [
        grads[:, None] @ F.embedding(bags, stacked_corners).view(len(bags), -1, grad.shape[1]).mT
        for bags, grads in chunks
    ]
    return [corner.float() for corner in torch.cat(dots).view(-1, 4).unbind(1)]


def _scatter_gradient(layout: _Layout, rows: Tensor, sample_terms: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Return the values' gradient. Sorted by table row, the scatter is a bag sum, and deterministic."""
    table = torch.zeros(layout.shape).flatten(0, -2)
    corners = layout.get_corner_views(table)
    # Transposing the sparse bags × rows matrix is a counting sort, and much faster than `torch.sort`.
    samples = np.arange(len(rows) + 1, dtype=np.int32)
    by_bag = samples[:-1], rows.numpy(), samples[:: len(rows) // len(grad)]
    by_row = csr_array(by_bag, shape=(len(grad), len(corners[0]))).tocsc()
    order, bags, starts = map(
        torch.from_numpy, (by_row.data.astype(np.int64), by_row.indices, by_row.indptr[:-1])
    )
    weights = _compute_corner_weights(*(part.gather(0, order) for part in sample_terms))
    float_grad = grad.float()
    for corner, corner_weight in zip(corners, weights, strict=True):
        corner += F.embedding_bag(bags, float_grad, starts, mode="sum", per_sample_weights=corner_weight)
    return torch.cat([level.to(grad.dtype).flatten(1, 2) for level in layout.iterate_levels(table)], dim=1)
