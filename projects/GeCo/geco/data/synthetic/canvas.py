"""An image with its label and depth maps, drawn back to front through a pinhole camera.

Points are (x, y, z) in meters: right of the road's center, above the ground, and ahead of the camera.
"""

from enum import IntEnum

import cv2
import numpy as np
from numpy.typing import ArrayLike

HEIGHT, WIDTH = 224, 448
_SKY_DEPTH = 400.0

_FOCAL_LENGTH = 300.0
_SUBPIXEL_BITS = 3
_CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16)

Color = tuple[float, ...]


class SceneClass(IntEnum):
    ROAD = 0
    SIDEWALK = 1
    BUILDING = 2
    POLE = 3
    TRAFFIC_SIGN = 4
    VEGETATION = 5
    TERRAIN = 6
    SKY = 7
    PERSON = 8
    CAR = 9


class Canvas:
    """Starts empty, with a random camera position on the road."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.horizon = int(rng.integers(104, 128))
        self.camera = np.array([rng.uniform(-1.5, 1.5), rng.uniform(1.9, 2.3), 0])
        self._vanishing_point = np.array([WIDTH * rng.uniform(0.36, 0.64), self.horizon])
        self._bend = rng.uniform(-0.7, 0.7)
        self.image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        self.glow = np.zeros_like(self.image)  # emitted light, visible at night
        self.lamps: list[np.ndarray] = []  # the circles that street lamps light on the ground
        self.label = np.full((HEIGHT, WIDTH), SceneClass.SKY, np.uint8)
        self.depth = np.full((HEIGHT, WIDTH), _SKY_DEPTH, np.float32)
        rows_below_horizon = np.arange(HEIGHT - self.horizon)[:, None] + 1
        self.depth[self.horizon :] = _FOCAL_LENGTH * self.camera[1] / rows_below_horizon

    def project(self, points: ArrayLike) -> np.ndarray:
        """Project `points` (N, 3) to pixel coordinates (N, 2), as (column, row)."""
        relative = np.subtract(points, self.camera)
        pixels = relative[:, :2] / relative[:, 2:] * (_FOCAL_LENGTH, -_FOCAL_LENGTH) + self._vanishing_point
        pixels[:, 0] += self._bend * relative[:, 2]
        return pixels

    def fill(
        self, points: ArrayLike, color: Color, class_index: int | None = None, glow: Color | None = None
    ) -> None:
        """Fill a polygon (N, 3) or disjoint ones (P, N, 3). With `class_index`, set label and depth too."""
        points = np.asarray(points)
        if not points.size:
            return
        polygon = self._project_subpixel(points)
        cv2.fillPoly(self.image, polygon, color, cv2.LINE_AA, _SUBPIXEL_BITS)
        if class_index is not None:
            cv2.fillPoly(self.label, polygon, int(class_index), shift=_SUBPIXEL_BITS)
            cv2.fillPoly(self.glow, polygon, (0, 0, 0), shift=_SUBPIXEL_BITS)
            cv2.fillPoly(self.depth, polygon, float(points[:, 2].min()), shift=_SUBPIXEL_BITS)
        if glow:
            cv2.fillPoly(self.glow, polygon, glow, shift=_SUBPIXEL_BITS)

    def fill_strip(self, left: float, right: float, color: Color, class_index: int | None = None) -> None:
        """Fill the ground from x = `left` to `right` along the entire street, keeping its depth."""
        depths = (3, 5, 8, 12, 18, 27, 40, 60, 90, 140)
        polygon = self._project_subpixel(
            [(left, 0, z) for z in depths] + [(right, 0, z) for z in depths[::-1]]
        )
        cv2.fillPoly(self.image, polygon, color, cv2.LINE_AA, _SUBPIXEL_BITS)
        if class_index is not None:
            cv2.fillPoly(self.label, polygon, int(class_index), shift=_SUBPIXEL_BITS)

    def draw_shadow(self, points: ArrayLike) -> None:
        """Darken the polygon `points` (N, 3), with a blurred edge."""
        pixels = self.project(points).astype(np.int32)
        left, top = np.maximum(pixels.min(axis=0) - 3, 0)
        right, bottom = np.maximum(pixels.max(axis=0) + 4, 0)
        region = self.image[top:bottom, left:right]
        if region.size:
            light = np.full_like(region, 255)
            cv2.fillPoly(light, [pixels], (140, 145, 160), offset=(-left, -top))
            region[:] = cv2.multiply(region, cv2.blur(light, (5, 3)), scale=1 / 255)

    def _project_subpixel(self, points: ArrayLike) -> list[np.ndarray]:
        points = np.asarray(points)
        pixels = self.project(points.reshape(-1, 3)) * 2**_SUBPIXEL_BITS
        return list(pixels.astype(np.int32).reshape(-1, points.shape[-2], 2))


def scale_color(color: Color, factor: float) -> Color:
    return tuple(channel * factor for channel in color)


def sample_color(colors: tuple[Color, ...], rng: np.random.Generator) -> Color:
    """Sample one of `colors`, and jitter its channels."""
    return tuple((colors[rng.integers(len(colors))] + rng.uniform(-9, 9, 3)).tolist())


def make_xy_rect(left: float, right: float, bottom: float, top: float, z: float) -> list[tuple[float, ...]]:
    return [(left, bottom, z), (right, bottom, z), (right, top, z), (left, top, z)]


def make_xz_rect(left: float, right: float, near: float, far: float, y: float = 0) -> list[tuple[float, ...]]:
    return [(left, y, near), (right, y, near), (right, y, far), (left, y, far)]


def make_circle(x: float, y: float, z: float, radius: float, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    """Return the vertices (16, 3) of a circle in the plane of `axes`."""
    points = np.full((len(_CIRCLE), 3), (x, y, z), np.float64)
    points[:, axes[0]] += radius * _CIRCLE.real
    points[:, axes[1]] += radius * _CIRCLE.imag
    return points
