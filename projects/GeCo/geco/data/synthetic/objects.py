"""The objects of a generated street. Every `draw_` function draws one whose base is at (x, 0, z)."""

import cv2
import numpy as np

from geco.data.synthetic.canvas import (
    HEIGHT,
    WIDTH,
    Canvas,
    SceneClass,
    make_circle,
    make_xy_rect,
    make_xz_rect,
    sample_color,
    scale_color,
)
from geco.data.synthetic.shapes import Family, draw_shape, make_box
from geco.utils.label_values import OUTLIER

_WALLS = (
    *((226, 205, 170), (188, 106, 82), (232, 224, 208), (160, 174, 188)),
    *((218, 172, 116), (150, 112, 96), (204, 156, 142), (178, 188, 168)),
)
_PAINTS = ((196, 44, 44), (40, 86, 170), (232, 232, 236), (52, 56, 64), (164, 170, 180), (232, 182, 50))
_CLOTHES = ((206, 62, 58), (52, 104, 186), (236, 196, 72), (236, 236, 230), (126, 72, 152), (40, 140, 130))
_PANTS = ((44, 58, 96), (48, 46, 50), (116, 94, 70))
_SKINS = ((238, 196, 164), (198, 146, 108), (126, 86, 62))
_LEAVES = ((62, 122, 54), (84, 136, 52), (48, 104, 62), (112, 138, 52))
_GLASS, _TIRE, _WHITE, _RED, _BLUE = (54, 76, 98), (26, 26, 28), (244, 244, 240), (212, 36, 40), (28, 88, 196)
_WARM_LIGHT = (255, 206, 120)


def draw_building(canvas: Canvas, rng: np.random.Generator, x: float, z: float, length: float) -> None:
    """Draw a box whose facade extends `length` along the street."""
    floors, outward = int(rng.integers(2, 6)), np.sign(x)
    height, wall = 2.8 * floors + 0.7, sample_color(_WALLS, rng)
    lit_fraction = rng.uniform(0.3, 0.7)
    for direction, light in (((9 * outward, 0, 0), 1.0), ((0, 0, length), 0.8 + 0.08 * outward)):
        # `axes` maps (fraction of the wall's length, height) to an offset from `origin`.
        origin, axes = np.array([x, 0, z]), np.array([direction, (0, 1, 0)])
        color = scale_color(wall, light)
        canvas.fill(origin + make_box(0, 0, 1, height) @ axes, color, SceneClass.BUILDING)
        band_heights = (0, 0.35), (2.85, 3.05), (height - 0.45, height)
        bands = [make_box(0, low, 1, high) for low, high in band_heights]
        canvas.fill(origin + np.array(bands) @ axes, scale_color(color, 0.72))
        bays = max(2, int(np.abs(direction).sum() / 2.3))
        offsets = np.array([(bay, 2.8 * floor) for bay in range(bays) for floor in range(floors)])[:, None]
        if z < 45:
            frames = (offsets + make_box(0.2, 0.8, 0.8, 2.5)) / (bays, 1)
            canvas.fill(origin + frames @ axes, scale_color(_WHITE, 0.95 * light))
        panes = origin + (offsets + make_box(0.27, 0.95, 0.73, 2.35)) / (bays, 1) @ axes
        lit = rng.random(len(panes)) < lit_fraction
        canvas.fill(panes[lit], scale_color(_GLASS, 1.45 * light), glow=scale_color(_WARM_LIGHT, 0.68))
        canvas.fill(panes[~lit], scale_color(_GLASS, light))
        if direction[2]:
            door = (make_box(0.2, 0, 0.8, 2.5) + np.array([rng.integers(bays), 0])) / (bays, 1)
            canvas.fill(origin + door @ axes, scale_color(sample_color(_CLOTHES, rng), 0.45))


def draw_tree(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    radius = rng.uniform(1.3, 2.1)
    crown = radius + rng.uniform(1.7, 2.4)
    canvas.draw_shadow(make_circle(x, 0, z, 0.8 * radius, axes=(0, 2)))
    trunk = [(x - 0.24, 0, z), (x + 0.24, 0, z), (x + 0.13, crown, z), (x - 0.13, crown, z)]
    canvas.fill(trunk, (92, 68, 48), SceneClass.VEGETATION)
    _draw_foliage(canvas, rng, x, crown, z, radius)


def draw_bush(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    radius = rng.uniform(0.7, 1.1)
    _draw_foliage(canvas, rng, x, 0.6 * radius, z, radius)


def _draw_foliage(
    canvas: Canvas, rng: np.random.Generator, x: float, y: float, z: float, radius: float
) -> None:
    """Draw a dark, irregular crown, then leaf clusters that brighten toward the sun."""
    leaves = sample_color(_LEAVES, rng)
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    radii = radius * (0.85 + 0.16 * np.abs(np.sin(3.5 * angles + rng.random() * 3)) + 0.1 * rng.random(48))
    outline = np.stack([x + radii * np.cos(angles), y + radii * np.sin(angles), np.full(48, z)], axis=1)
    canvas.fill(outline, scale_color(leaves, 0.68), SceneClass.VEGETATION)
    for right, up in rng.uniform(-0.48, 0.48, (9 if z < 35 else 3, 2)).tolist():
        cluster = (outline - (x, y, z))[::2] * 0.33 + (x + right * radius, y + up * radius, z)
        canvas.fill(cluster, scale_color(leaves, 1 + 0.5 * up - 0.2 * right))


def draw_lamp(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    metal, head = scale_color((92, 100, 108), rng.uniform(0.7, 1.2)), x - 1.3 * np.sign(x)
    canvas.fill(make_xy_rect(x - 0.14, x + 0.14, 0, 5, z), metal, SceneClass.POLE)
    canvas.fill(make_xy_rect(x - 0.2, x + 0.2, 0, 0.8, z), scale_color(metal, 0.8), SceneClass.POLE)
    canvas.fill(make_xy_rect(x - 0.08, x - 0.03, 0.8, 5, z), scale_color(metal, 1.5))
    canvas.fill([(x, 4.75, z), (head, 5.15, z), (head, 5.35, z), (x, 5, z)], metal, SceneClass.POLE)
    canvas.fill(make_xy_rect(head - 0.38, head + 0.38, 5.05, 5.35, z), metal, SceneClass.POLE)
    canvas.fill(make_xy_rect(head - 0.3, head + 0.3, 5.05, 5.2, z), (250, 240, 200), glow=(255, 244, 200))
    canvas.lamps.append(make_circle(head, 0, z, 3, axes=(0, 2)))


def draw_sign(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    y, radius, style = rng.uniform(2.6, 3.1), rng.uniform(0.6, 0.78), rng.integers(4)
    canvas.fill(make_xy_rect(x - 0.1, x + 0.1, 0, y, z), (128, 134, 140), SceneClass.POLE)

    def make_plate(*corners: tuple[float, float]) -> list[tuple[float, ...]]:
        return [(x + radius * right, y + radius * up, z) for right, up in corners]

    if style == 0:  # no entry
        canvas.fill(make_circle(x, y, z, radius), _RED, SceneClass.TRAFFIC_SIGN)
        canvas.fill(make_plate((-0.7, -0.17), (0.7, -0.17), (0.7, 0.17), (-0.7, 0.17)), _WHITE)
    elif style == 1:  # danger
        canvas.fill(make_plate((-1.15, -0.8), (1.15, -0.8), (0, 1.15)), _RED, SceneClass.TRAFFIC_SIGN)
        canvas.fill(make_plate((-0.72, -0.55), (0.72, -0.55), (0, 0.66)), _WHITE)
        canvas.fill(make_plate((-0.04, -0.38), (0.04, -0.38), (0.07, 0.2), (-0.07, 0.2)), _TIRE)
    elif style == 2:  # straight ahead
        canvas.fill(make_circle(x, y, z, radius), _BLUE, SceneClass.TRAFFIC_SIGN)
        arrow = (0.14, -0.65), (0.14, 0.1), (0.45, 0.1), (0, 0.7), (-0.45, 0.1), (-0.14, 0.1), (-0.14, -0.65)
        canvas.fill(make_plate(*arrow), _WHITE)
    else:  # priority road
        canvas.fill(make_plate((-1.1, 0), (0, -1.1), (1.1, 0), (0, 1.1)), _WHITE, SceneClass.TRAFFIC_SIGN)
        canvas.fill(make_plate((-0.75, 0), (0, -0.75), (0.75, 0), (0, 0.75)), (248, 196, 30))


def draw_person(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    top, pants, skin = sample_color(_CLOTHES, rng), sample_color(_PANTS, rng), sample_color(_SKINS, rng)
    size, stride = rng.uniform(1.05, 1.25), rng.uniform(0, 0.16)
    canvas.draw_shadow(make_circle(x, 0, z, 0.5, axes=(0, 2)))

    def make_limb(*corners: tuple[float, float], side: int = 1) -> list[tuple[float, ...]]:
        return [(x + 1.15 * size * side * right, size * up, z) for right, up in corners]

    for side in (-1, 1):
        leg = make_limb((-0.02, 0.9), (0.19, 0.9), (0.16 + stride, 0), (0.04 + stride, 0), side=side)
        canvas.fill(leg, scale_color(pants, 1 - 0.15 * side), SceneClass.PERSON)
        canvas.fill(make_circle(x + side * size * 0.35, size * 0.8, z, 0.07), skin, SceneClass.PERSON)
        arm = make_limb((0.14, 1.44), (0.26, 1.39), (0.35, 0.86), (0.25, 0.84), side=side)
        canvas.fill(arm, scale_color(top, 0.8), SceneClass.PERSON)
    torso = make_limb((-0.19, 0.84), (0.19, 0.84), (0.21, 1.42), (0, 1.49), (-0.21, 1.42))
    canvas.fill(torso, top, SceneClass.PERSON)
    hair = scale_color((96, 64, 40), rng.uniform(0.4, 1.6))
    canvas.fill(make_circle(x, size * 1.65, z, size * 0.15), hair, SceneClass.PERSON)
    canvas.fill(make_circle(x, size * 1.59, z, size * 0.115), skin, SceneClass.PERSON)


def draw_car(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    """Draw a car from the rear if `x` >= 0, else from the front."""
    paint, roof, length = sample_color(_PAINTS, rng), rng.uniform(1.5, 1.8), rng.uniform(3.7, 4.3)
    inner = 1 if x < canvas.camera[0] else -1  # the side that the camera sees
    half_width, cabin, waist, end = 0.98, 0.72, 0.98, z + length
    left, right = x - half_width, x + half_width
    back, front = (z + 1.1, end - 0.3) if x < 0 else (z + 0.2, end - 1.0)
    flank, roof_edge = x + inner * half_width, x + inner * cabin
    canvas.draw_shadow(make_xz_rect(x - 1.2, x + 1.2, z - 0.3, end))
    for side in (-1, 1):
        canvas.fill(make_xy_rect(x + side * 0.58, x + side * 0.95, 0, 0.5, z + 0.45), _TIRE, SceneClass.CAR)
    body = [(flank, 0.28, z), (flank, 0.28, end), (flank, waist, end), (flank, waist, z)]
    canvas.fill(body, scale_color(paint, 0.74), SceneClass.CAR)
    canvas.fill(make_xz_rect(left, right, z, end, waist), scale_color(paint, 1.12), SceneClass.CAR)
    roof_back, roof_front = back + 0.5, front - 0.6
    roof_rect = make_xz_rect(x - cabin, x + cabin, roof_back, roof_front, roof)
    canvas.fill(roof_rect, scale_color(paint, 1.15), SceneClass.CAR)
    side_window = [(flank, waist, back), (flank, waist, front)]
    side_window += [(roof_edge, roof, roof_front), (roof_edge, roof, roof_back)]
    windshield = [(x + side * half_width, waist, back) for side in (-1, 1)]
    windshield += [(x + side * cabin, roof, roof_back) for side in (1, -1)]
    for frame, light in ((np.array(side_window), 0.76), (np.array(windshield), 1.0)):
        canvas.fill(frame, scale_color(paint, light), SceneClass.CAR)
        pane = 0.78 * frame + 0.22 * frame.mean(axis=0)
        canvas.fill(pane, scale_color(_GLASS, light))
        canvas.fill([pane[0], pane[2], pane[3]], scale_color(_GLASS, 1.3 * light))
    if abs(x - canvas.camera[0]) > half_width:
        for axle in (z + 0.75, end - 0.75):
            canvas.fill(make_circle(flank, 0.37, axle, 0.37, axes=(2, 1)), _TIRE, SceneClass.CAR)
            canvas.fill(make_circle(flank, 0.37, axle, 0.18, axes=(2, 1)), (176, 180, 186))
    canvas.fill(make_xy_rect(left, right, 0.28, waist, z), scale_color(paint, 0.92), SceneClass.CAR)
    canvas.fill(make_xy_rect(left, right, 0.28, 0.44, z), scale_color(paint, 0.45))
    canvas.fill(make_xy_rect(x - 0.26, x + 0.26, 0.42, 0.56, z), _WHITE)
    if x < 0:
        canvas.fill(make_xy_rect(x - 0.4, x + 0.4, 0.66, 0.84, z), _TIRE)
    lights = np.array([make_xy_rect(x + side * 0.54, x + side * 0.9, 0.68, 0.86, z) for side in (-1, 1)])
    color, glow = ((252, 248, 220), (255, 250, 225)) if x < 0 else ((170, 20, 24), (255, 44, 30))
    canvas.fill(lights, color, glow=glow)


def draw_unknown(canvas: Canvas, rng: np.random.Generator, x: float, z: float, family: Family) -> None:
    """Draw an outlier of `family`, shifted if necessary to stay inside the image."""
    size = rng.uniform(1.2, 1.6)
    (column, top), (_, bottom) = canvas.project([(x, size, z), (x, 0, z)]).astype(int)
    side = bottom - top
    left, top = np.clip(column - side // 2, 0, WIDTH - side), min(top, HEIGHT - side)
    canvas.draw_shadow(make_circle(x, 0, z, 0.5 * size, axes=(0, 2)))
    image, mask = draw_shape(family(rng), side, rng)
    box = np.s_[top : top + side, left : left + side]
    canvas.image[box] = cv2.copyTo(image, mask, canvas.image[box].copy())
    for layer, value in ((canvas.label, OUTLIER), (canvas.depth, z), (canvas.glow, 0)):
        layer[box][mask > 0] = value
