"""Local contrast normalization, and joint bilateral filtering and upsampling."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import convolve1d

from geco.modeling.bilateral import (
    apply_joint_bilateral_filter,
    joint_bilateral_upsample,
    normalize_local_contrast,
)

DILATIONS, RANGE_SIGMA = (8, 4, 2, 1), 0.2


def render_image(labels, contrast=2.0):
    noise = torch.randn(1, 3, *labels.shape, generator=torch.Generator().manual_seed(0))
    return contrast * (labels + 0.05 * noise)


def encode_one_hot(labels):
    return F.one_hot(labels.long(), 2).movedim(-1, 0)[None].float()


def test_local_contrast_is_invariant_to_color_offset_and_gain():
    images = torch.randn(1, 3, 40, 56)
    recolored = 3 * images + torch.tensor([2.0, -1.0, 0.5]).view(3, 1, 1)
    torch.testing.assert_close(
        normalize_local_contrast(recolored), normalize_local_contrast(images), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("contrast", [2.0, 0.1], ids=["day", "night"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("offset", [-2, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_filter_moves_an_offset_boundary_onto_the_image_edge(contrast, stride, offset, axis):
    indices = torch.arange(96).expand(96, 96).movedim(1, axis)
    expected, predicted = indices >= 40, (indices >= 40 + offset * stride)[::stride, ::stride]
    filtered = apply_joint_bilateral_filter(
        encode_one_hot(predicted), render_image(expected, contrast), DILATIONS, RANGE_SIGMA
    )
    assert torch.equal(filtered[0].argmax(0) == 1, expected[::stride, ::stride])


def test_filter_preserves_thin_lines():
    expected = torch.eye(64).bool() | (torch.arange(64) == 20)
    filtered = apply_joint_bilateral_filter(
        encode_one_hot(expected), render_image(expected), DILATIONS, RANGE_SIGMA
    )
    assert torch.equal(filtered[0].argmax(0) == 1, expected)


@pytest.mark.parametrize("size", [(40, 56), (5, 7)])
def test_filter_equals_box_filters_on_a_constant_image(size):
    maps = torch.rand(2, 3, *size)
    expected = maps.numpy()
    for dilation in DILATIONS:
        for axis in (3, 2):
            kernel = (np.arange(2 * dilation + 1) % dilation == 0) / 3
            expected = convolve1d(expected, kernel, axis, mode="nearest")
    actual = apply_joint_bilateral_filter(maps, torch.ones(2, 3, *size), DILATIONS, RANGE_SIGMA)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_upsampling_follows_the_image_edge_instead_of_the_patch_grid():
    images = torch.zeros(1, 3, 56, 84)
    images[..., 38:] = 2  # within the third patch
    values = (torch.arange(6) >= 3).float().expand(1, 1, 4, 6)
    upsampled = joint_bilateral_upsample(values, images, scale_factor=7, spatial_sigma=0.7)[0, 0]
    assert upsampled[:, :19].max() < 0.1 and upsampled[:, 19:].min() > 0.9
