"""The figures of `geco tokens`, with one column per model."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from geco.data import SemanticClass
from geco.research.tokens.analysis import TokenProjections
from geco.research.tokens.sampling import TokenSample
from geco.utils.label_values import OUTLIER
from geco.visualization.encoding import encode_figure
from geco.visualization.overlays import UNKNOWN_ENTRY

FIGURE_FILES = ("tsne.png", "pca.png", "clusters.png", "curvature.png")
_STYLE: Any = {"text.parse_math": False, "axes.titlesize": "medium"}  # a $ in a name is literal
_PANEL_INCHES = 3.4

type Columns[T] = Sequence[tuple[str, T]]  # each column's title and content


def draw_figures(
    columns: Columns[TokenProjections], sample: TokenSample, classes: Sequence[SemanticClass]
) -> dict[str, bytes]:
    """Return the contents of FIGURE_FILES. `sample` gives the images and labels, which all columns share."""
    classes_by_value = {**dict(enumerate(classes)), OUTLIER: SemanticClass(*UNKNOWN_ENTRY)}
    palette = np.zeros((256, 3))
    palette[list(classes_by_value)] = [np.divide(entry.color, 255) for entry in classes_by_value.values()]
    legend = {classes_by_value[value].name: palette[value] for value in np.unique(sample.labels)}
    images = [example.image for example in sample.examples]
    ground_truth = ("labels", [palette[example.label] for example in sample.examples])
    clusters = [(title, [palette[labels] for labels in column.clusters]) for title, column in columns]
    curvature = [(title, column.curvature) for title, column in columns]
    with matplotlib.rc_context(_STYLE):
        figures = {
            "tsne.png": _add_legend(_draw_scatter(columns, palette[sample.labels]), legend),
            "pca.png": _draw_maps(images, [(title, column.components) for title, column in columns]),
            "clusters.png": _add_legend(_draw_maps(images, [ground_truth, *clusters]), legend),
            "curvature.png": _draw_curvature(images, curvature),
        }
        return {name: encode_figure(figure, dpi=130, bbox_inches="tight") for name, figure in figures.items()}


def _draw_scatter(columns: Columns[TokenProjections], colors: np.ndarray) -> Figure:
    figure = Figure(figsize=(_PANEL_INCHES * len(columns), _PANEL_INCHES), layout="constrained")
    for index, (title, column) in enumerate(columns, start=1):
        axes = figure.add_subplot(1, len(columns), index, title=title, xticks=[], yticks=[])
        axes.scatter(column.tsne[:, 0], column.tsne[:, 1], c=colors, s=5, linewidths=0)
    return figure


def _draw_maps(images: list[np.ndarray], columns: Columns[list[np.ndarray]], **imshow_options: Any) -> Figure:
    """Draw one row per image: the image, then its map in each of `columns`."""
    columns = [("image", images), *columns]
    heights = [min(2, image.shape[0] / image.shape[1]) for image in images]
    size = _PANEL_INCHES * len(columns), _PANEL_INCHES * sum(heights) + 0.5
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(images), len(columns), squeeze=False, height_ratios=heights)
    for column, (title, maps) in zip(grid.T, columns, strict=True):
        column[0].set_title(title)
        for axes, values in zip(column, maps, strict=True):
            axes.imshow(values, **imshow_options)
            axes.set_axis_off()
    return figure


def _draw_curvature(images: list[np.ndarray], columns: Columns[list[np.ndarray]]) -> Figure:
    all_values = np.concatenate([values.ravel() for _, maps in columns for values in maps])
    low, high = np.percentile(all_values, [1, 99])
    figure = _draw_maps(images, columns, cmap="magma", vmin=low, vmax=high)
    figure.colorbar(figure.axes[-1].images[0], ax=figure.axes, label="curvature K", shrink=0.8, pad=0.01)
    return figure


def _add_legend(figure: Figure, colors: Mapping[str, np.ndarray]) -> Figure:
    figure.legend(
        [Patch(color=tuple(color)) for color in colors.values()],
        list(colors),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),  # below the panels, for any number of classes
        ncols=int(figure.get_figwidth() / 1.1),
        frameon=False,
        fontsize="small",
    )
    return figure
