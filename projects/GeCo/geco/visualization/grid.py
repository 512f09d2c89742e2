"""Image grids with column titles and a legend."""

from collections.abc import Sequence

import numpy as np

from geco.utils.resampling import resize_image
from geco.utils.sizes import scale_size
from geco.visualization.text import LegendEntry, draw_caption, draw_legend, make_canvas

_PANEL_SIDE, _GAP, _FONT_SIZE = 384, 6, 15


def resize_panel(image: np.ndarray, side: int = _PANEL_SIDE) -> np.ndarray:
    return resize_image(image, scale_size((image.shape[0], image.shape[1]), side / max(image.shape[:2])))


def draw_grid(
    titles: Sequence[str],
    rows: Sequence[Sequence[np.ndarray]],
    legend_entries: Sequence[LegendEntry],
    names: Sequence[str] = (),
) -> np.ndarray:
    """Draw `rows` of panels (one size per row) with `titles` above columns and `names` above rows."""
    width = max(row[0].shape[1] for row in rows)
    grid_width = _GAP + len(titles) * (width + _GAP)
    bands: list[np.ndarray] = []
    for row_index, panels in enumerate([[draw_caption(title, _FONT_SIZE, width) for title in titles], *rows]):
        if row_index and names:
            bands.append(draw_caption(names[row_index - 1], _FONT_SIZE - 3, grid_width))
        height, panel_width = panels[0].shape[:2]
        bands.append(band := make_canvas(height + _GAP * bool(row_index), grid_width))
        for index, panel in enumerate(panels):
            left = _GAP + index * (width + _GAP) + (width - panel_width) // 2
            band[:height, left : left + panel_width] = panel
    legend = draw_legend(legend_entries, _FONT_SIZE - 1, grid_width)
    return np.vstack([*bands, legend, make_canvas(_GAP, grid_width)])
