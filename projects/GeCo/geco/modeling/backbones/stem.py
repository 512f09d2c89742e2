"""The patch embedding, prefix tokens and position embeddings of a vision transformer."""

import torch
import torch.nn.functional as F
from timm.layers import build_rotary_pos_embed, resample_abs_pos_embed
from torch import Tensor, nn

from geco.modeling.backbones.pretrained import TimmViT
from geco.utils.sizes import Size


class Stem(nn.Module):
    """The layers of `vit` before its first block, resampled to `patch_size`.

    With `authors_grid`, position embeddings are stored for that grid and resized as in DINOv2, following the
    paper's release. With None, timm's position code for the model applies.
    """

    def __init__(self, vit: TimmViT, patch_size: int, authors_grid: Size | None) -> None:
        super().__init__()
        self.patch_size, self.uses_timm_positions = patch_size, authors_grid is None
        self.head_width: int = vit.embed_dim // vit.blocks[0].attn.num_heads
        conv = vit.patch_embed.proj
        self.patch_embed = nn.Conv2d(3, vit.embed_dim, patch_size, patch_size, device="meta")
        kernel = F.interpolate(
            conv.weight.detach(), patch_size, mode="bicubic"
        )  # as the authors: no antialiasing
        self.patch_embed.weight, self.patch_embed.bias = nn.Parameter(kernel), conv.bias

        prefix_parts = [tokens.detach() for tokens in (vit.cls_token, vit.reg_token) if tokens is not None]
        prefix = torch.cat(prefix_parts, dim=1) if prefix_parts else torch.zeros(1, 0, vit.embed_dim)
        self.positions: nn.Parameter | None = None
        if vit.pos_embed is not None:
            positions = vit.pos_embed.detach()
            if not vit.no_embed_class:
                prefix, positions = prefix + positions[:, : prefix.shape[1]], positions[:, prefix.shape[1] :]
            positions = positions.mT.unflatten(2, vit.patch_embed.grid_size)
            positions = F.interpolate(positions, authors_grid or positions.shape[2:], mode="bicubic")
            self.positions = nn.Parameter(positions)
        self.prefix_tokens = nn.Parameter(prefix)  # class and register tokens plus their position embeddings
        self.norm_pre, self.rope = vit.norm_pre, getattr(vit, "rope", None)
        self._rope_grid = getattr(self.rope, "ref_feat_shape", None) or vit.patch_embed.grid_size

    def embed_patches(self, images: Tensor) -> tuple[Tensor, Size]:
        """Return the tokens (B, prefix + N, D) and the patch grid of `images` (B, 3, H, W)."""
        grid = (images.shape[2] // self.patch_size, images.shape[3] // self.patch_size)
        # The patch convolution as one matrix product: with three channels, cuDNN's is ten times slower.
        pixels = images.unflatten(3, (grid[1], -1)).unflatten(2, (grid[0], -1))
        pixels = pixels.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        patches = F.linear(pixels, self.patch_embed.weight.flatten(1), self.patch_embed.bias)
        if self.positions is not None:
            patches = patches + self._resize_positions(self.positions, grid)
        tokens = torch.cat([self.prefix_tokens.expand(images.shape[0], -1, -1), patches], dim=1)
        return self.norm_pre(tokens), grid

    def compute_rotary_embedding(self, grid: Size) -> Tensor | None:
        """Return (N, 2 · head_width) sines, then cosines, or None if the model has no rotary embedding."""
        if self.rope is None:
            return None
        device = self.prefix_tokens.device
        # timm builds DINOv3's grid on the default device, and a CUDA graph cannot copy it from the host.
        with torch.autocast(device.type, enabled=False), device:
            if self.uses_timm_positions:
                return self.rope.get_embed(shape=grid)
            sin_cos = build_rotary_pos_embed(
                list(grid),
                dim=self.head_width,
                in_pixels=False,
                ref_feat_shape=self._rope_grid,
                device=device,
            )
        return torch.cat(sin_cos, dim=-1)

    def _resize_positions(self, stored: Tensor, grid: Size) -> Tensor:
        stored_grid = list(stored.shape[2:])
        if torch.compiler.is_exporting() and self.uses_timm_positions:  # ONNX runtimes antialias differently
            rows, columns = map(make_bicubic_matrix, stored_grid, grid, strict=True)
            resized_rows = (rows @ stored[0].movedim(0, -1).flatten(1)).unflatten(1, (stored_grid[1], -1))
            return (columns @ resized_rows).flatten(0, 1)
        if list(grid) == stored_grid:
            return stored.flatten(2).mT
        if self.uses_timm_positions:
            return resample_abs_pos_embed(stored.flatten(2).mT, list(grid), stored_grid, num_prefix_tokens=0)
        # DINOv2 resizes by these factors, which differs from resizing to a size.
        factors = [(new + 0.1) / old for new, old in zip(grid, stored_grid, strict=True)]
        return F.interpolate(stored, scale_factor=factors, mode="bicubic").flatten(2).mT


def make_bicubic_matrix(old_size: int, new_size: int) -> Tensor:
    """Return the (new_size, old_size) matrix of timm's antialiased bicubic resizing along one axis."""
    step = old_size / torch.ones(new_size).sum()  # a tensor, so that `new_size` stays dynamic in an export
    offsets = torch.arange(old_size) + 0.5 - (torch.arange(new_size)[:, None] + 0.5) * step
    x = offsets.abs() / step.clamp_min(1)
    near, far = (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2))
    return weights / weights.sum(1, keepdim=True)
