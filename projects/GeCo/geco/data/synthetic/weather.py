"""Weather and lighting. Every `render_` function maps a canvas to an RGB image."""

import cv2
import numpy as np

from geco.data.synthetic.canvas import HEIGHT, WIDTH, Canvas, SceneClass
from geco.data.synthetic.street import sample_noise


def render_clear(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    image = _add_haze(canvas.image, canvas.depth, rng.uniform(250, 500), (206, 220, 236))
    return cv2.copyTo(canvas.image, np.uint8(1) * (canvas.label == SceneClass.SKY), image)


def render_fog(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    gray = rng.uniform(190, 218)
    depth = cv2.blur(canvas.depth.clip(max=90), (3, 3)) * (1 + 0.2 * sample_noise(rng, 5, 6))
    return _add_haze(_desaturate(canvas.image, 0.75), depth, rng.uniform(13, 22), (gray, gray + 3, gray + 6))


def render_night(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    lights = np.zeros((HEIGHT // 4, WIDTH // 4, 3), np.float32)
    for ground in canvas.lamps:
        cv2.fillPoly(lights, [(canvas.project(ground) / 4).astype(np.int32)], (0.75, 0.56, 0.24))
    cv2.ellipse(lights, (WIDTH // 8, HEIGHT // 4), (30, 14), 0, 0, 360, (0.42, 0.4, 0.26), -1)  # headlights
    ambient = np.array([0.24, 0.27, 0.4], np.float32) * rng.uniform(0.85, 1.2)
    light = cv2.resize(cv2.GaussianBlur(lights, (0, 0), 5, sigmaY=3) + ambient, (WIDTH, HEIGHT))
    light[canvas.label == SceneClass.SKY] = 0.08, 0.1, 0.2
    image = cv2.max(cv2.multiply(canvas.image, light, dtype=cv2.CV_8U), canvas.glow)
    image = cv2.addWeighted(image, 1, cv2.blur(cv2.blur(canvas.glow, (9, 9)), (9, 9)), 0.6, 0)
    sensor_noise = rng.integers(0, 9, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    return cv2.add(image, sensor_noise)


def render_rain(canvas: Canvas, rng: np.random.Generator) -> np.ndarray:
    image = cv2.convertScaleAbs(_desaturate(canvas.image, 0.6), alpha=rng.uniform(0.68, 0.82))
    image = _add_haze(image, canvas.depth.clip(max=80), rng.uniform(45, 70), (140, 148, 160))
    image = cv2.addWeighted(image, 1, canvas.glow, 0.25, 0)
    # Reflections on the wet road.
    rows = np.abs(2 * (canvas.horizon + 18) - np.arange(HEIGHT))
    mirrored = cv2.blur(image[rows.clip(max=HEIGHT - 1)], (3, 13))
    wet = (canvas.label <= SceneClass.SIDEWALK) * (0.3 + 0.16 * sample_noise(rng, 40, 10))
    image = cv2.blendLinear(image, mirrored, 1 - wet, wet)
    starts = rng.uniform(-20, (WIDTH + 20, HEIGHT), (420, 2))
    ends = starts + rng.uniform(7, 22, (420, 1)) * (rng.uniform(-0.35, 0.35), 1)
    streaks = np.zeros_like(image)
    segments = list(np.stack([starts, ends], axis=1).astype(np.int32))
    cv2.polylines(streaks, segments, False, (48, 50, 54), 1, cv2.LINE_AA)
    return cv2.add(cv2.GaussianBlur(image, (3, 3), 0.7), streaks)


def _add_haze(
    image: np.ndarray, depth: np.ndarray, visibility: float, airlight: tuple[float, ...]
) -> np.ndarray:
    """Blend `image` with `airlight` by Koschmieder's law: transmission = exp(-depth / visibility)."""
    transmission = np.exp(-depth / visibility)
    haze = cv2.repeat(np.full((1, WIDTH, 3), airlight).astype(np.uint8), HEIGHT, 1)
    return cv2.blendLinear(image, haze, transmission, 1 - transmission)


def _desaturate(image: np.ndarray, saturation: float) -> np.ndarray:
    return cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)
