"""A study's plots: for each metric and dataset, the values above their paired differences."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geco.evaluation.results import METRICS
from geco.research.study.definition import MetricKey
from geco.research.study.statistics import Comparison, estimate_mean, shorten_dataset_name
from geco.utils.console import escape_surrogates
from geco.visualization.encoding import encode_figure

PLOT_FILES = tuple(f"{metric}.png" for metric in METRICS)
_MEAN_COLOR, _SEED_COLOR, _PUBLISHED_COLOR = "#0072b2", "#999999", "#d55e00"
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is literal
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def draw_plots(comparison: Comparison) -> dict[str, bytes]:
    """Return the contents of `METRIC.png` for each metric that the runs have."""
    with matplotlib.rc_context(_STYLE):
        return {
            f"{metric}.png": encode_figure(_draw_metric(comparison, metric, keys), dpi=130)
            for metric in METRICS
            if (keys := comparison.list_keys(metric))
        }


def _draw_metric(comparison: Comparison, metric: str, keys: Sequence[MetricKey]) -> Figure:
    study, variants = comparison.study, list(comparison.study.configs)
    width = max(3.2, 0.45 * len(variants) + 0.8) * len(keys) + 1.2
    figure = Figure(figsize=(width, 6.5), layout="constrained")
    axes = figure.subplots(2, len(keys), sharex=True, squeeze=False)
    for (top, bottom), key in zip(axes.T, keys, strict=True):
        top.set_title(shorten_dataset_name(key[0]), fontsize="medium")
        _draw_values(top, comparison, key)
        _draw_differences(bottom, comparison, key)
        bottom.set_xticks(range(len(variants)), variants, rotation=40, ha="right", rotation_mode="anchor")
        bottom.set_xlim(-0.5, len(variants) - 0.5)
    axes[0, 0].set_ylabel(f"{metric} (%)" + (", lower is better" if metric == "FPR95" else ""))
    axes[1, 0].set_ylabel(f"minus {study.baseline}\n(paired, 95% interval)")
    lines = {str(line.get_label()): line for top in axes[0] for line in top.lines}
    handles = [line for label, line in lines.items() if not label.startswith("_")]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.suptitle(escape_surrogates(study.name))
    return figure


def _draw_values(axes: Axes, comparison: Comparison, key: MetricKey) -> None:
    variants, means = list(comparison.study.configs), []
    for x, variant in enumerate(variants):
        values = list(comparison.get_values(variant, key).values())
        axes.plot([x] * len(values), values, ".", color=_SEED_COLOR, label="one seed")
        means.append(estimate_mean(values).mean)
    published = [comparison.get_published(variant, key) for variant in variants]
    # Only a sweep's variants are ordered, so only they are joined by a line.
    sweep_indices = [variants.index(variant) for variant in comparison.study.sweep_variants]
    for series, marker, color, label in (
        (np.array(means, float), "o", _MEAN_COLOR, "mean"),  # None becomes NaN
        (np.array(published, float), "x", _PUBLISHED_COLOR, "published (quoted)"),
    ):
        if not np.isnan(series).all():
            axes.plot(series, marker, color=color, label=label)
            axes.plot(sweep_indices, series[sweep_indices], color=color, linewidth=1)


def _draw_differences(axes: Axes, comparison: Comparison, key: MetricKey) -> None:
    axes.axhline(0, color="black", linewidth=0.8)
    for x, variant in enumerate(comparison.study.configs):
        differences = comparison.compute_differences(variant, key)
        count, mean, _, low, _ = estimate_mean(differences)
        if mean is not None:
            axes.plot([x] * count, differences, ".", color=_SEED_COLOR)
            margin = None if low is None else mean - low
            axes.errorbar(x, mean, margin, fmt="o", color=_MEAN_COLOR, capsize=3, linewidth=1)
