"""Multi-scale deformable attention. A is the number of heads and S = A · levels · points."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from geco.modeling.heads.mask2former.position import make_cell_centers
from geco.ops import use_fast_paths
from geco.ops.deformable import sample_deformable
from geco.ops.layers import Linear
from geco.utils.devices import to_compute_dtype
from geco.utils.sizes import Size


class DeformableAttention(nn.Module):
    def __init__(self, width: int, num_heads: int, num_levels: int, num_points: int) -> None:
        super().__init__()
        self.num_heads, self.num_points = num_heads, num_points
        num_samples = num_heads * num_levels * num_points
        self.sampling_offsets = Linear(width, 2 * num_samples)
        self.attention_weights = Linear(width, num_samples)
        self.value_proj = Linear(width, width)
        self.output_proj = Linear(width, width)

        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        # Initially each head samples along a different direction, one cell further with each point.
        angles = torch.arange(num_heads) * (2 * math.pi / num_heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf, dim=-1)
        offsets = directions[:, None, None] * torch.arange(1, num_points + 1)[:, None]
        self.sampling_offsets.bias.data.copy_(offsets.expand(-1, num_levels, -1, -1).flatten())

    def compute_reference_points(self, sizes: Sequence[Size], device: torch.device) -> Tensor:
        """Return (N, 2·S): each token's center as x, y in cells of the level of each sample."""
        x, y = torch.cat([make_cell_centers(size, device) for size in sizes]).unbind(-1)
        per_level = torch.stack([torch.stack([x * w, y * h], dim=-1) for h, w in sizes], dim=1) - 0.5
        return per_level[:, None, :, None].expand(-1, self.num_heads, -1, self.num_points, -1).flatten(1)

    def forward(
        self, query: Tensor, tokens: Tensor, reference_points: Tensor, sizes: Sequence[Size]
    ) -> Tensor:
        """Attend to `tokens` (B, N, D), the flattened and concatenated levels of `sizes`."""
        query = to_compute_dtype(query)
        values = self.value_proj(tokens).unflatten(-1, (self.num_heads, -1))
        positions = (reference_points + self.sampling_offsets(query)).unflatten(-1, (self.num_heads, -1, 2))
        weights = _apply_softmax(self.attention_weights(query).float().unflatten(-1, (self.num_heads, -1)))
        return self.output_proj(sample_deformable(values, positions, weights, sizes).flatten(2))


def _apply_softmax(logits: Tensor) -> Tensor:
    """Apply softmax on the last axis. On a CPU, moving that short axis first is several times faster."""
    if logits.is_cuda or not use_fast_paths():
        return logits.softmax(-1)
    return logits.flatten(0, -2).T.softmax(0).T.contiguous().view_as(logits)
