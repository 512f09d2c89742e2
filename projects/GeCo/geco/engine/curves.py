"""The plot of a run's losses and diagnostics."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from geco.utils.console import escape_surrogates
from geco.visualization.encoding import encode_figure

_COLUMNS = 4


def plot_curves(metrics: Sequence[Mapping[str, float]]) -> bytes | None:
    """Return a PNG with one subplot per scalar in `metrics`, the lines of `metrics.json`; None if empty."""
    names = {name for line in metrics for name in line} - {"iteration"}
    ordered = sorted(names, key=lambda name: (name != "total_loss", "loss" not in name, "/" in name, name))
    if not ordered:
        return None
    rows = -(-len(ordered) // _COLUMNS)
    height = 2.2 * rows + 0.5
    figure = Figure(figsize=(3.2 * _COLUMNS, height))
    # Fixed margins, since a layout engine takes several times as long as the drawing.
    figure.subplots_adjust(0.06, 0.6 / height, 0.985, 1 - 0.35 / height, wspace=0.33, hspace=0.42)
    for index, name in enumerate(ordered, 1):
        lines = [line for line in metrics if name in line]
        steps, values = [line["iteration"] + 1 for line in lines], [line[name] for line in lines]
        axes = figure.add_subplot(rows, _COLUMNS, index)
        axes.plot(steps, values, marker="." if len(steps) < 20 else None)
        axes.set_title(escape_surrogates(name), fontsize=10, parse_math=False)
        axes.set_xlim(0, 1.02 * (metrics[-1]["iteration"] + 1))
        axes.locator_params(axis="x", nbins=4, integer=True)
        axes.grid(alpha=0.3)
    figure.supxlabel("step")
    return encode_figure(figure, dpi=90)
