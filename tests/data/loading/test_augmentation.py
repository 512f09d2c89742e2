import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geco.config import load_config
from geco.data.loading.augmentation import Augmentation, CropWindow, PhotometricDistortion
from geco.utils.label_values import IGNORE, OUTLIER

# OpenCV 4 warps in steps of 1/32 of a pixel along each axis, and noise rises by up to 255 in one.
WARP_ERROR = 9 if cv2.__version__.startswith("4.") else 1
sides = st.integers(1, 90)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.tuples(sides, sides), st.tuples(sides, sides), st.data())
def test_mmseg_window_equals_resizing_then_slicing(size, resized, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in resized)
    bottom, right = data.draw(st.integers(top + 1, resized[0])), data.draw(st.integers(left + 1, resized[1]))
    window = CropWindow(resized, range(top, bottom), range(left, right), as_mmseg=True)
    image, label = make_noise(*size, 3), make_noise(*size)

    expected = cv2.resize(image, resized[::-1], interpolation=cv2.INTER_LINEAR)[top:bottom, left:right]
    np.testing.assert_allclose(window.crop_image(image), expected.astype(int), atol=WARP_ERROR)
    expected = cv2.resize(label, resized[::-1], interpolation=cv2.INTER_NEAREST)[top:bottom, left:right]
    np.testing.assert_array_equal(window.crop_label(label), expected)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(20, 250), st.floats(0.1, 2), st.data())
def test_image_and_label_are_sampled_at_the_same_points(side, factor, data):
    """Every pixel's value is its column index."""
    columns, resized = np.tile(np.arange(side, dtype=np.uint8), (side, 1)), round(side * factor)
    left = data.draw(st.integers(0, resized - 1))
    window = CropWindow((resized, resized), range(resized), range(left, resized))
    centers = (np.arange(left, resized) + 0.5) * side / resized - 0.5
    np.testing.assert_allclose(window.crop_image(columns)[0], centers, atol=0.65)
    np.testing.assert_allclose(window.crop_label(columns)[0], centers, atol=0.501)


def test_downscaling_is_antialiased():
    augmentation = Augmentation.from_config(load_config("tiny", {"INPUT.MIN_SIZE_TRAIN": [64]}))
    image = np.full((512, 512, 3), 200, np.uint8)
    window = augmentation.sample_window(image[..., 0], np.random.default_rng(0))
    image[:, ::8] = 0
    assert (window.crop_image(image) == 175).all()


@pytest.mark.parametrize(
    ("size", "overrides", "expected"),
    [
        ((1052, 1914), {}, {(256, 466), (1024, 1863)}),
        ((1000, 4000), {}, {(256, 1024), (512, 2048)}),
        ((256, 512), {}, {(64, 128), (256, 512)}),
        ((256, 512), {"INPUT.FOLLOW_SMALL_IMAGES": False}, {(256, 512), (1024, 2048)}),
        (
            (2000, 2000),
            {"INPUT.MIN_SIZE_TRAIN": [8, 10], "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range"},
            {(8, 8), (9, 9), (10, 10)},
        ),
    ],
)
def test_sampled_sizes(size, overrides, expected):
    cfg = load_config({}, ({"INPUT.MIN_SIZE_TRAIN": [256, 1024]} | overrides).items())
    augmentation, rng = Augmentation.from_config(cfg), np.random.default_rng(0)
    assert {augmentation.sample_size(size, rng) for _ in range(40)} == expected


def test_crops_avoid_a_single_class_and_do_not_count_ignored_pixels():
    label = np.zeros((20, 60), np.uint8)
    label[:, 30:], label[:15] = 1, IGNORE

    def compute_mixed_fraction(limit):
        augmentation = Augmentation((20,), 100, (20, 20), max_class_fraction=limit)
        windows = (augmentation.sample_window(label, np.random.default_rng(seed)) for seed in range(300))
        return np.mean([15 < window.columns.start < 25 for window in windows])

    assert compute_mixed_fraction(1.0) == pytest.approx(9 / 41, abs=0.06)
    assert compute_mixed_fraction(0.75) == pytest.approx(1 - (32 / 41) ** 11, abs=0.04)


def test_image_and_label_flip_together_and_keep_reserved_values():
    label = np.tile(np.array([0, 7, OUTLIER, IGNORE], np.uint8).repeat(4), (8, 1))
    augmentation, flip_count = Augmentation((8,), 100, (32, 32), distort=False), 0
    for seed in range(100):
        image, crop = augmentation(np.dstack([label] * 3), label, np.random.default_rng(seed))
        np.testing.assert_array_equal(image[..., 0], crop)
        flipped = crop[0, 0] == IGNORE
        np.testing.assert_array_equal(crop, label[:, ::-1] if flipped else label)
        flip_count += flipped
    assert 35 < flip_count < 65


@pytest.mark.parametrize("seed", range(24))
def test_distortion_tables_equal_arithmetic_on_pixels(seed):
    def to_uint8(values):
        return np.clip(values, 0, 255).astype(np.uint8)

    image, distortion = (
        make_noise(16, 16, 3),
        PhotometricDistortion.sample_random(np.random.default_rng(seed)),
    )
    expected = to_uint8(image.astype(np.float32) + distortion.brightness)
    if not distortion.contrast_last:
        expected = to_uint8(expected.astype(np.float32) * distortion.contrast)
    if distortion.hue or distortion.saturation != 1:
        hsv = cv2.cvtColor(expected, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0].astype(int) + distortion.hue) % 180
        hsv[..., 1] = to_uint8(hsv[..., 1].astype(np.float32) * distortion.saturation)
        expected = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    if distortion.contrast_last:
        expected = to_uint8(expected.astype(np.float32) * distortion.contrast)
    np.testing.assert_array_equal(distortion(image), expected)
