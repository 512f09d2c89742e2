"""Generated outliers. The shape families for training and for testing are disjoint."""

from collections.abc import Callable

import cv2
import numpy as np

# An outline is a list of polygons (N, 2) in x and y, within the square from -1 to 1. y points down.
Outline = list[np.ndarray]
Family = Callable[[np.random.Generator], Outline]

_IMAGE_SIDE = 192
_ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)


def _from_polar(radius: np.ndarray | float, angle: np.ndarray = _ANGLES) -> np.ndarray:
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)


def make_box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def _sample_blob(rng: np.random.Generator) -> Outline:
    waves = sum(rng.uniform(0, 0.1) * np.cos(k * _ANGLES + rng.uniform(0, 7)) for k in (2, 3, 5))
    return [_from_polar(0.7 + waves)]


def _sample_star(rng: np.random.Generator) -> Outline:
    tips = int(rng.integers(4, 9))
    return [_from_polar(np.tile([1, rng.uniform(0.45, 0.7)], tips), np.arange(2 * tips) * np.pi / tips)]


def _sample_shard(rng: np.random.Generator) -> Outline:
    corners = int(rng.integers(4, 8))
    angles = (np.arange(corners) + rng.uniform(0, 0.6, corners)) * 2 * np.pi / corners
    return [_from_polar(rng.uniform(0.7, 1, corners), angles)]


def _sample_cross(rng: np.random.Generator) -> Outline:
    half = rng.uniform(0.25, 0.4)
    return [make_box(-0.9, -half, 0.9, half), make_box(-half, -0.9, half, 0.9)]


def _sample_cluster(rng: np.random.Generator) -> Outline:
    count = rng.integers(3, 6)
    return [_from_polar(rng.uniform(0.3, 0.5)) + rng.uniform(-0.35, 0.35, 2) for _ in range(count)]


def _sample_cone(rng: np.random.Generator) -> Outline:
    foot = rng.uniform(0.5, 0.65)
    body = np.array([(-0.12, -1), (0.12, -1), (foot, 0.85), (-foot, 0.85)])
    return [body, make_box(-0.85, 0.78, 0.85, 1)]


def _sample_barrel(rng: np.random.Generator) -> Outline:
    heights = np.linspace(-0.85, 1, 9)
    side = np.stack([rng.uniform(0.65, 0.8) - 0.18 * (heights - 0.07) ** 2, heights], axis=1)
    return [np.concatenate([side, side[::-1] * (-1, 1)])]


def _sample_crates(rng: np.random.Generator) -> Outline:
    left = rng.uniform(-0.8, -0.2)
    return [make_box(-0.95, -0.05, 0.95, 1), make_box(left, -0.85, left + 1, 0)]


def _sample_animal(rng: np.random.Generator) -> Outline:
    body = _from_polar(1) * (0.75, 0.42) + (-0.2, 0.1)
    head = _from_polar(1) * (0.3, 0.22) + (0.68, -0.45)
    neck = np.array([(0.1, -0.1), (0.48, -0.6), (0.75, -0.35), (0.5, 0.25)])
    ear = np.array([(0.45, -0.5), (0.42, -0.88), (0.68, -0.6)])
    legs = [make_box(x, 0.2, x + 0.18, 1) for x in (-0.8, -0.55, 0, 0.25)]
    facing = rng.choice([-1, 1])
    return [part * (facing, 1) for part in (body, head, neck, ear, *legs)]


TRAINING_FAMILIES = _sample_blob, _sample_star, _sample_shard, _sample_cross, _sample_cluster
TEST_FAMILIES = _sample_cone, _sample_animal, _sample_barrel, _sample_crates


def draw_shape(outline: Outline, side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw `outline` with shading and a pattern. Return (side, side, 3) RGB and a (side, side) 0/1 mask."""
    mask = np.zeros((side, side), np.uint8)
    for polygon in outline:
        cv2.fillPoly(mask, [np.rint((polygon + 1) / 2 * (side - 1)).astype(np.int32)], 1)
    hsv = rng.integers((0, 110, 150), (180, 256, 256), (1, 2, 3), dtype=np.uint8)
    hsv[0, 1, 1] //= 3
    body, marking = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0]
    x = np.linspace(-1, 1, side, dtype=np.float32)
    y = x[:, None]
    period = rng.uniform(5, 10)
    patterns = np.sin(period * y) + 0 * x, np.sin(period * x) * np.sin(period * y), np.sin(period * (x + y))
    marked = patterns[rng.integers(len(patterns))] > rng.uniform(0.2, 1.1)
    inside = cv2.blur(mask.astype(np.float32), (side // 6 + 1,) * 2, borderType=cv2.BORDER_CONSTANT)
    light = (0.45 + 0.5 * inside) * (1 - 0.12 * x - 0.1 * y)
    image = np.stack([body, marking]).take(marked.astype(np.uint8), axis=0) * light[..., None]
    return cv2.convertScaleAbs(image), mask


def draw_training_shape(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the image and mask of a randomly rotated training shape on a noisy background."""
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    family = TRAINING_FAMILIES[rng.integers(len(TRAINING_FAMILIES))]
    scale = rng.uniform(0.6, 0.9, 2)
    image, mask = draw_shape([part @ rotation * scale for part in family(rng)], _IMAGE_SIDE, rng)
    noise = rng.integers(40, 150, 3) + rng.integers(0, 70, (6, 6, 1))
    background = cv2.resize(noise.astype(np.uint8), mask.shape, interpolation=cv2.INTER_CUBIC)
    return cv2.copyTo(image, mask, background), mask
