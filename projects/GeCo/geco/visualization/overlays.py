"""Overlays of labels and heatmaps of anomaly scores. Lookup tables take a few milliseconds per megapixel."""

from collections.abc import Iterable, Mapping, Sequence

import cv2
import numpy as np

from geco.utils.label_values import IGNORE, OUTLIER
from geco.visualization.text import LegendEntry, draw_legend

UNKNOWN_ENTRY: LegendEntry = ("unknown", (0, 255, 255))  # unlike every street benchmark's colors

Palette = Mapping[int, LegendEntry]  # by label value


def make_ignore_entry(classes: Iterable[LegendEntry]) -> LegendEntry:
    """Return the legend entry for IGNORE: black, unless one of `classes` is black."""
    return "not labeled", (224, 224, 192) if (0, 0, 0) in (color for _, color in classes) else (0, 0, 0)


def make_palette(classes: Sequence[LegendEntry], default_name: str) -> dict[int, LegendEntry]:
    """Return an entry for all 256 label values. Those beyond `classes` are gray and named `default_name`."""
    palette = dict.fromkeys(range(OUTLIER), (default_name, (88, 92, 100))) | dict(enumerate(classes))
    return palette | {OUTLIER: UNKNOWN_ENTRY, IGNORE: make_ignore_entry(classes)}


def colorize_labels(labels: np.ndarray, palette: Palette) -> np.ndarray:
    """Map (H, W) uint8 `labels` to (H, W, 3) RGB. Values that are not in `palette` are black."""
    table = np.zeros((256, 1, 3), np.uint8)
    for value, (_, color) in palette.items():
        table[value] = color
    return cv2.applyColorMap(labels, table)


def find_label_values(labels: np.ndarray, unknown: np.ndarray | None = None) -> set[int]:
    """Return the values in `labels`, and OUTLIER if the mask `unknown` has any pixel."""
    values = set(np.flatnonzero(cv2.calcHist([labels], [0], None, [256], [0, 256])).tolist())
    return values | {OUTLIER} if unknown is not None and unknown.any() else values


def draw_overlay(
    image: np.ndarray,
    labels: np.ndarray,
    palette: Palette,
    legend_values: Iterable[int],
    unknown: np.ndarray | None = None,
) -> np.ndarray:
    """Blend `image` with the colors of `labels`, and draw a legend of `legend_values` along the bottom edge.

    The regions of the (H, W) bool mask `unknown` are outlined, and keep the color of their labels.
    A legend that would cover more than a third of the image is omitted.
    """
    overlay = colorize_labels(labels, palette)
    cv2.addWeighted(image, 0.5, overlay, 0.5, 0, dst=overlay)
    height, width = labels.shape
    font_size = max(10, min(width // 80, height // 24))
    if unknown is not None:
        outlines, _ = cv2.findContours(unknown.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.polylines(overlay, outlines, True, palette[OUTLIER][1], max(2, font_size // 8))
    legend = draw_legend([palette[value] for value in sorted(legend_values)], font_size, width)
    if 0 < len(legend) <= height / 3:
        footer = overlay[-len(legend) :]
        cv2.addWeighted(footer, 0.15, legend, 0.85, 0, dst=footer)
    return overlay


def draw_heatmap(anomaly: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map (H, W) `anomaly` scores to (H, W, 3) RGB, from black at `low` through red to yellow at `high`."""
    gain = 255 / max(high - low, 1e-6)  # with one class, the softmax scores are constant
    indices = cv2.addWeighted(anomaly, gain, anomaly, 0, -low * gain, dtype=cv2.CV_8U)  # saturates
    colors = cv2.applyColorMap(indices, cv2.COLORMAP_INFERNO)
    return cv2.cvtColor(colors, cv2.COLOR_BGR2RGB, dst=colors)
