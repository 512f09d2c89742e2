"""Position encodings and coordinates of a feature map's cells."""

import math

import torch
from torch import Tensor

from geco.utils.sizes import Size


def make_sine_encoding(size: Size, width: int, device: torch.device) -> Tensor:
    """Return (H·W, width): the first half of the channels encodes the row, the second half the column."""
    frequencies = 10000 ** -(torch.arange(width // 4, device=device) / (width // 4))

    def encode_axis(length: int) -> Tensor:
        positions = torch.arange(1, length + 1, device=device)[:, None]
        angles = positions * (2 * math.pi / (length + 1e-6) * frequencies)
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

    rows, columns = torch.broadcast_tensors(encode_axis(size[0])[:, None], encode_axis(size[1])[None])
    return torch.cat([rows, columns], dim=-1).flatten(0, 1)


def make_cell_centers(size: Size, device: torch.device) -> Tensor:
    """Return (H·W, 2) coordinates x, y from 0 to 1."""
    y, x = ((torch.arange(length, device=device) + 0.5) / length for length in size)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)
