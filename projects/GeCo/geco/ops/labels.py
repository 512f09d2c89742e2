"""The argmax of a bilinearly resized class map, without allocating the resized map."""

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.ops import use_fast_paths
from geco.utils.sizes import Size

_MAX_SCORES_PER_CHUNK = 1 << 22  # the full map can take gigabytes
_MAX_BOUNDARY_FRACTION = 0.25  # of the pixels; above it, interpolating all of them is faster


def upsample_argmax(class_map: Tensor, size: Size) -> Tensor:
    """Return the uint8 argmax of `class_map` (C, h, w) after bilinear resizing to `size`."""
    if class_map.shape[1:] == size:
        return _compute_argmax(class_map)
    if class_map.is_cpu and (use_fast_paths() or torch.compiler.is_exporting()):
        interior = _compute_interior_labels(class_map)
        if torch.compiler.is_exporting() or (interior < 0).float().mean() <= _MAX_BOUNDARY_FRACTION:
            return _interpolate_boundaries(class_map, interior, size)
    (above, below, weights), strips = _compute_bilinear_taps(class_map, 0, size), []
    for rows in torch.arange(size[0]).split(max(1, _MAX_SCORES_PER_CHUNK // (len(class_map) * size[1]))):
        scores = torch.lerp(class_map[:, above[rows]], class_map[:, below[rows]], weights[rows, None])
        strips.append(_compute_argmax(F.interpolate(scores[None], (len(rows), size[1]), mode="bilinear")[0]))
    return torch.cat(strips)


def _compute_interior_labels(class_map: Tensor) -> Tensor:
    """Return the argmax where it is constant over the 2×2 block to the lower right, and -1 elsewhere."""
    labels = class_map.max(0).indices.int()
    labels = labels.where(labels == torch.cat([labels[:, 1:], labels[:, -1:]], dim=1), -1)
    return labels.where(labels == torch.cat([labels[1:], labels[-1:]]), -1)


def _interpolate_boundaries(class_map: Tensor, interior: Tensor, size: Size) -> Tensor:
    """Interpolate scores only where `interior` is -1: the argmax at four corners also holds between them."""
    above, below, y_weights = _compute_bilinear_taps(class_map, 0, size)
    left, right, x_weights = _compute_bilinear_taps(class_map, 1, size)
    labels = interior.index_select(1, left).index_select(0, above).flatten()
    scores, width = class_map.permute(1, 2, 0).flatten(0, 1), class_map.shape[2]
    boundary, chunk_size = (labels < 0).nonzero()[:, 0], _MAX_SCORES_PER_CHUNK // len(class_map)
    for pixels in [boundary] if torch.compiler.is_exporting() else boundary.split(chunk_size):
        y = pixels // size[1]
        x = pixels - y * size[1]
        rows = [(row * width).index_select(0, y) for row in (above, below)]
        columns = [
            _lerp(
                *(scores.index_select(0, row + side.index_select(0, x)) for row in rows),
                weight=y_weights[y, None],
            )
            for side in (left, right)
        ]
        labels.scatter_(0, pixels, _lerp(*columns, weight=x_weights[x, None]).argmax(1).int())
    return labels.view(size).to(torch.uint8)


def _lerp(*ends: Tensor, weight: Tensor) -> Tensor:
    """Compute `torch.lerp`, which itself would be exported as two formulas and a selection."""
    return ends[0] + (ends[1] - ends[0]) * weight


def _compute_bilinear_taps(class_map: Tensor, axis: int, size: Size) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each output index on `axis`, the two nearest input indices and the weight of the second."""
    length = class_map.shape[axis + 1]
    indices = torch.arange(size[axis], device=class_map.device)
    source = ((indices + 0.5) * (length / size[axis]) - 0.5).clamp(0, length - 1)
    before = source.long()
    return before, (before + 1).clamp_max(length - 1), source - before


def _compute_argmax(scores: Tensor) -> Tensor:
    return scores.max(0).indices.to(torch.uint8)
