"""The pixel decoder: deformable attention over three levels, then one FPN step to the finest level."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from geco.modeling.heads.mask2former.deformable import DeformableAttention
from geco.modeling.heads.mask2former.position import make_sine_encoding
from geco.ops.layers import GroupNorm, Linear, apply_norm, linear
from geco.utils.devices import to_compute_dtype
from geco.utils.sizes import Size

NUM_LEVELS = 3
NORM_GROUPS = 32


class EncoderLayer(nn.Module):
    def __init__(self, width: int, ffn_width: int, num_heads: int, num_points: int) -> None:
        super().__init__()
        self.self_attn = DeformableAttention(width, num_heads, NUM_LEVELS, num_points)
        self.linear1, self.linear2 = Linear(width, ffn_width), Linear(ffn_width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        nn.init.xavier_normal_(self.linear1.weight)
        nn.init.xavier_normal_(self.linear2.weight)

    def forward(
        self, x: Tensor, positions: Tensor, reference_points: Tensor, sizes: Sequence[Size]
    ) -> Tensor:
        x = apply_norm(self.norm1, x + self.self_attn(x + positions, x, reference_points, sizes))
        hidden = self.linear1(x.flatten(0, 1)).relu_()  # flattened, or the in-place ReLU would act on a view
        return apply_norm(self.norm2, x + self.linear2(hidden).view_as(x))


class Encoder(nn.Module):
    def __init__(self, width: int, ffn_width: int, num_layers: int, num_heads: int, num_points: int) -> None:
        super().__init__()
        self.level_embed = nn.Parameter(torch.randn(NUM_LEVELS, width))
        self.layers = [EncoderLayer(width, ffn_width, num_heads, num_points) for _ in range(num_layers)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(self.layers)})  # as in the official state dict

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Transform the (B, D, h, w) `levels`, ordered from coarse to fine."""
        sizes = [(level.shape[2], level.shape[3]) for level in levels]
        tokens = torch.cat([to_compute_dtype(level).flatten(2).mT for level in levels], dim=1)
        encodings = [
            make_sine_encoding(size, tokens.shape[-1], tokens.device) + level_embedding
            for size, level_embedding in zip(sizes, self.level_embed, strict=True)
        ]
        positions = torch.cat(encodings).to(tokens.dtype)
        reference_points = self.layers[0].self_attn.compute_reference_points(sizes, tokens.device)
        for layer in self.layers:
            tokens = layer(tokens, positions, reference_points, sizes)
        parts = tokens.split([h * w for h, w in sizes], dim=1)
        return [part.unflatten(1, size).permute(0, 3, 1, 2) for part, size in zip(parts, sizes, strict=True)]


class InputProjection(nn.Sequential):
    def __init__(self, in_width: int, width: int) -> None:
        conv = Conv2d(in_width, width, 1)
        nn.init.xavier_uniform_(conv.weight)
        nn.init.zeros_(conv.bias)
        super().__init__(conv, GroupNorm(NORM_GROUPS, width))

    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        conv, norm = self
        return norm(_project_and_resize(x, conv, scale))


class PixelDecoder(nn.Module):
    def __init__(
        self,
        in_widths: Sequence[int],
        *,
        width: int,
        mask_width: int,
        ffn_width: int,
        num_layers: int,
        num_heads: int,
        num_points: int,
    ) -> None:
        super().__init__()
        self.input_proj = nn.ModuleList(InputProjection(in_width, width) for in_width in in_widths[:0:-1])
        self.transformer = Encoder(width, ffn_width, num_layers, num_heads, num_points)
        self.adapter_1 = Conv2d(in_widths[0], width, 1, bias=False, norm=GroupNorm(NORM_GROUPS, width))
        c2_xavier_fill(self.adapter_1)
        self.layer_1 = Conv2d(width, width, 3, padding=1, bias=False, norm=GroupNorm(NORM_GROUPS, width))
        c2_xavier_fill(self.layer_1)
        self.mask_features = Conv2d(width, mask_width, 1)
        c2_xavier_fill(self.mask_features)

    def forward(self, maps: Sequence[Tensor], scales: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        """Return the mask features, and the three encoded levels from coarse to fine.

        The four (B, D, h, w) `maps`, resized by `scales`, form a pyramid from fine to coarse.
        """
        coarse_first = zip(maps[:0:-1], scales[:0:-1], self.input_proj, strict=True)
        levels = self.transformer([project(x, scale) for x, scale, project in coarse_first])
        finest = self.adapter_1.norm(_project_and_resize(maps[0], self.adapter_1, scales[0]))
        top_down = levels[-1].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels-last
        finest = finest + F.interpolate(top_down, finest.shape[2:], mode="bilinear")
        return _apply_pointwise_conv(self.layer_1(finest).relu(), self.mask_features), levels


def _project_and_resize(x: Tensor, conv: Conv2d, scale: float) -> Tensor:
    """Apply the 1×1 `conv`, then resize by `scale`. The two commute, and this order is cheaper."""
    return F.interpolate(_apply_pointwise_conv(x, conv), scale_factor=scale, mode="bilinear")


def _apply_pointwise_conv(x: Tensor, conv: Conv2d) -> Tensor:
    """Apply the 1×1 `conv` as a matrix product, which keeps the channels-last layout."""
    return linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
