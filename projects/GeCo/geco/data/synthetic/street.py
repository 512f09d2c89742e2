"""The layout of a random street: sky, ground and object positions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import cv2
import numpy as np

from geco.data.synthetic import objects
from geco.data.synthetic.canvas import (
    HEIGHT,
    WIDTH,
    Canvas,
    SceneClass,
    make_xz_rect,
    sample_color,
    scale_color,
)
from geco.data.synthetic.shapes import Family

Placement = tuple[Callable[..., None], float, float]  # the draw function, x and z

_ZENITHS = ((70, 134, 220), (96, 156, 226), (128, 164, 206))
_HORIZONS = ((206, 226, 244), (226, 230, 236), (244, 226, 204))
_GRASSES = ((122, 164, 74), (146, 170, 84), (168, 166, 98))
_PAVINGS = ((186, 180, 172), (194, 174, 156), (168, 170, 176))
_MARKING = (232, 232, 224)
_NOISE_AMPLITUDES = {
    SceneClass.ROAD: 7,
    SceneClass.SIDEWALK: 6,
    SceneClass.BUILDING: 5,
    SceneClass.VEGETATION: 26,
    SceneClass.TERRAIN: 18,
}


def draw_street(rng: np.random.Generator, unknowns: Sequence[Family] = ()) -> Canvas:
    """Draw a street in daylight, with one outlier on the road per family in `unknowns`."""
    canvas = Canvas(rng)
    curb = rng.uniform(3.7, 5.0)  # |x| of the sidewalk's inner edge
    border = curb + rng.uniform(2.0, 3.0)  # |x| of its outer edge
    _draw_backdrop(canvas, rng)
    _draw_ground(canvas, rng, curb, border)
    background = [item for side in (-1, 1) for item in _sample_buildings(rng, side, border)]
    foreground = [item for side in (-1, 1) for item in _sample_sidewalk(rng, side, curb, border)]
    # Cars stay behind the outliers, so that they never occlude one.
    foreground += _sample_cars(rng, curb, min_z=11 if unknowns else 5.5)
    for family, x in zip(unknowns, rng.permutation([-1.9, 0, 1.9]), strict=False):
        foreground.append((partial(objects.draw_unknown, family=family), x, rng.uniform(7, 10)))
    for layer in (background, foreground):
        for draw, x, z in sorted(layer, key=lambda item: -item[2]):
            draw(canvas, rng, x, z)
    _add_texture(canvas, rng)
    return canvas


def sample_noise(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Return value noise (HEIGHT, WIDTH) in about [-1, 1], interpolated from a `rows` × `columns` grid."""
    grid = 2 * rng.random((rows, columns), dtype=np.float32) - 1
    return cv2.resize(grid, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


def _draw_backdrop(canvas: Canvas, rng: np.random.Generator) -> None:
    """Draw the sky with clouds, the grass, and wooded hills between them."""
    horizon, grass = canvas.horizon, sample_color(_GRASSES, rng)
    sky = np.linspace(sample_color(_ZENITHS, rng), sample_color(_HORIZONS, rng), horizon)
    ground = np.linspace(scale_color(grass, 1.1), scale_color(grass, 0.85), HEIGHT - horizon)
    canvas.image[:] = cv2.repeat(np.concatenate([sky, ground]).astype(np.uint8)[:, None], 1, WIDTH)
    clouds = (sample_noise(rng, 9, 6) + 0.35 * sample_noise(rng, 30, 24))[:horizon] - rng.uniform(0.1, 0.6)
    clouds = clouds.clip(0, 0.9)
    above = canvas.image[:horizon]
    above[:] = cv2.blendLinear(above, np.full_like(above, 250), 1 - clouds, clouds)
    canvas.label[horizon:] = SceneClass.TERRAIN
    xs = np.linspace(-200, 200, 100)
    heights = 7 + 3.5 * np.sin(xs / rng.uniform(12, 30) + rng.uniform(0, 7)) + 1.5 * rng.random(100)
    ridge = [(-200, 0, 130), *((x, y, 130) for x, y in zip(xs, heights, strict=True)), (200, 0, 130)]
    canvas.fill(ridge, (92, 130, 112), SceneClass.VEGETATION)


def _draw_ground(canvas: Canvas, rng: np.random.Generator, curb: float, border: float) -> None:
    paving, asphalt = sample_color(_PAVINGS, rng), scale_color((92, 93, 99), rng.uniform(0.8, 1.25))
    canvas.fill_strip(-border, border, paving, SceneClass.SIDEWALK)
    joints = [make_xz_rect(-border, border, z, z + 0.02) for z in np.arange(4, 17, 1.1)]
    canvas.fill(joints, scale_color(paving, 0.88))
    canvas.fill_strip(-curb - 0.3, curb + 0.3, scale_color(paving, 1.14))
    canvas.fill_strip(-curb - 0.08, curb + 0.08, scale_color(paving, 0.6))
    canvas.fill_strip(-curb, curb, asphalt, SceneClass.ROAD)
    for side in (-1, 1):
        for track in (0.3, 0.66):
            x = side * track * curb
            canvas.fill_strip(x - 0.22, x + 0.22, scale_color(asphalt, 0.95))
        canvas.fill_strip(side * (curb - 0.4), side * (curb - 0.33), scale_color(_MARKING, 0.88))
    crossing = rng.uniform(6.5, 13) if rng.random() < 0.3 else -10
    dashes = [z for z in np.arange(rng.uniform(3, 6), 60, 4.5) if not crossing - 3 < z < crossing + 3]
    canvas.fill([make_xz_rect(-0.07, 0.07, z, z + 2.2) for z in dashes], _MARKING)
    if crossing > 0:
        bars = np.linspace(0.8 - curb, curb - 1.3, 7)
        canvas.fill([make_xz_rect(x, x + 0.5, crossing, crossing + 2.4) for x in bars], _MARKING)


def _sample_buildings(rng: np.random.Generator, side: int, border: float) -> Iterator[Placement]:
    """Yield the buildings and gardens on one `side` (-1 or 1) of the street."""
    built_fraction, lawn = rng.choice([0.3, 0.7, 0.95]), rng.choice([0, 1.5, 3.5])
    z = rng.uniform(4, 9)
    while z < 70:
        length = rng.uniform(7, 11) + z / 8
        if rng.random() < built_fraction:
            yield partial(objects.draw_building, length=length), side * (border + lawn), z
            if lawn:
                yield objects.draw_bush, side * (border + lawn - 0.6), z - 0.01
        else:
            for fraction in (0.25, 0.7):
                yield objects.draw_tree, side * (border + rng.uniform(1, 7)), z + fraction * length
        z += length


def _sample_sidewalk(rng: np.random.Generator, side: int, curb: float, border: float) -> Iterator[Placement]:
    for z in np.arange(rng.uniform(8, 16), 45, 15):
        yield objects.draw_lamp, side * (curb + 0.5), z
    if rng.random() < 0.75:
        yield objects.draw_sign, side * (curb + 0.6), rng.uniform(7.5, 15)
    if rng.random() < 0.5:
        for z in np.arange(rng.uniform(12, 20), 45, 13):
            yield objects.draw_tree, side * (border - 0.5), z
    for _ in range(rng.integers(1, 3)):
        yield objects.draw_person, side * rng.uniform(curb + 0.5, border - 0.6), rng.uniform(7, 16)


def _sample_cars(rng: np.random.Generator, curb: float, min_z: float) -> Iterator[Placement]:
    for side in (-1, 1):
        z = min_z + rng.uniform(0, 10)
        for _ in range(rng.integers(1, 4) if rng.random() < 0.85 else 0):
            yield objects.draw_car, side * curb * rng.uniform(0.42, 0.62), z
            z += rng.uniform(7, 16)


def _add_texture(canvas: Canvas, rng: np.random.Generator) -> None:
    """Add noise whose amplitude depends on the class."""
    amplitudes = np.full(256, 1.5, np.float32)
    amplitudes[list(_NOISE_AMPLITUDES)] = list(_NOISE_AMPLITUDES.values())
    noise = 0.7 * sample_noise(rng, HEIGHT * 2 // 3, WIDTH // 2) + 0.4 * sample_noise(rng, 24, 24)
    grain = cv2.cvtColor(noise * cv2.LUT(canvas.label, amplitudes), cv2.COLOR_GRAY2RGB)
    canvas.image[:] = cv2.add(canvas.image, grain, dtype=cv2.CV_8U)
