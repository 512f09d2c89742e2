"""Joint bilateral filtering and upsampling, guided by normalized (B, 3, H, W) images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Keeps noise in flat regions from being amplified. The refiner is trained with it, so it is no setting.
_VARIANCE_EPSILON = 0.001


def normalize_local_contrast(images: Tensor) -> Tensor:
    """Subtract the local mean from `images`, and divide by the local standard deviation."""
    detail = images - _compute_local_mean(images)
    return detail * _compute_inverse_std(detail)


def apply_joint_bilateral_filter(
    maps: Tensor, images: Tensor, dilations: Sequence[int], range_sigma: float
) -> Tensor:
    """Smooth `maps` (B, K, h, w) with one separable 3-tap filter for each of `dilations`.

    A neighbor's weight is exp(-color distance / (range_sigma · local standard deviation)) in `images`, so it
    does not depend on the exposure. A boundary that is a few pixels off moves onto the image's edge. Halving
    dilations reach every position within their sum.
    """
    maps, images = maps.contiguous(), images.contiguous()  # weights then multiply full rows, which vectorizes
    falloff = _compute_inverse_std(images - _compute_local_mean(images)) / -range_sigma
    guide, falloff = (F.interpolate(x, maps.shape[2:], mode="bilinear") for x in (images, falloff))
    for dilation in dilations:
        for axis in (3, 2):
            weight_before, weight_after = (
                ((neighbor - guide).abs().mean(1, keepdim=True) * falloff).exp()
                for neighbor in _get_neighbors(guide, dilation, axis)
            )
            scale = 1 / (1 + weight_before + weight_after)
            before, after = _get_neighbors(maps, dilation, axis)
            maps = (
                (scale * maps).addcmul_(scale * weight_before, before).addcmul_(scale * weight_after, after)
            )
    return maps.contiguous(memory_format=torch.channels_last)


def joint_bilateral_upsample(
    values: Tensor, images: Tensor, scale_factor: int, spatial_sigma: float
) -> Tensor:
    """Upsample `values` (B, 1, rows, columns) by `scale_factor`, averaging over the 3×3 nearest patches.

    A patch's weight is exp(-|color difference in images|² - distance² / (2 · spatial_sigma²)), with the
    distance in patches.
    """
    rows, columns = values.shape[2:]
    guide = F.interpolate(images, (rows * scale_factor, columns * scale_factor), mode="bilinear")
    patches = torch.cat([F.avg_pool2d(guide, scale_factor), values], dim=1)
    patches = F.pad(patches, (1, 1, 1, 1), mode="replicate")
    shifted = [patches[..., y : y + rows, x : x + columns] for y in range(3) for x in range(3)]
    colors, neighbors = torch.stack(shifted, dim=-1).movedim(1, -1).split([3, 1], dim=-1)  # (..., 9, K)
    pixels = guide.unflatten(3, (columns, scale_factor)).unflatten(2, (rows, scale_factor))
    pixels = pixels.permute(0, 2, 4, 1, 3, 5).flatten(4)

    centers = (torch.arange(scale_factor, device=values.device) + 0.5) / scale_factor + 0.5
    spatial = (centers - torch.arange(3, device=values.device)[:, None]).square() / (2 * spatial_sigma**2)
    spatial = (spatial[:, None, :, None] + spatial[None, :, None, :]).flatten(2).flatten(0, 1)  # (9, pixels)
    # -|pixel - color|² without |pixel|², which cancels in the softmax.
    similarity = 2 * (colors @ pixels).float() - colors.square().sum(-1, keepdim=True)
    upsampled = ((similarity - spatial).softmax(-2) * neighbors).sum(-2)
    upsampled = upsampled.unflatten(3, (scale_factor, scale_factor))
    return upsampled.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, None]


def _get_neighbors(values: Tensor, offset: int, axis: int) -> tuple[Tensor, Tensor]:
    """Return the values `offset` positions before and after each position on `axis`, with edge padding."""
    padded = F.pad(values, (offset, offset, 0, 0) if axis == 3 else (0, 0, offset, offset), mode="replicate")
    return padded.narrow(axis, 0, values.shape[axis]), padded.narrow(axis, 2 * offset, values.shape[axis])


def _compute_inverse_std(detail: Tensor) -> Tensor:
    return (_compute_local_mean(detail.square().mean(1, keepdim=True)) + _VARIANCE_EPSILON).rsqrt()


def _compute_local_mean(values: Tensor) -> Tensor:
    coarse = F.avg_pool2d(F.avg_pool2d(values, 4), 5, 1, 2, count_include_pad=False)
    return F.interpolate(coarse, values.shape[2:], mode="bilinear")
