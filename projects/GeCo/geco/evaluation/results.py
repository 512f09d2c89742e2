"""Writing the metrics of several datasets to `results.json`, and printing them."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from geco.evaluation.tables import list_written_tables
from geco.utils.io import OutputManifest

Results = Mapping[str, Mapping[str, Any]]  # dataset name -> metric name -> percent, or percent by class

RESULTS_FILE_NAME = "results.json"
MEAN = "mean"
METRICS = ("mIoU", "AP", "FPR95", "AUROC")
_THRESHOLD_METRICS = ("sIoU", "PPV", "F1", "false_alarms", "detected")
_CLASS_METRICS = ("IoU", "Dice", "precision", "recall")
_CLASS_WIDTH, _DATASET_WIDTH = 20, 15  # of columns, in characters


def to_percent(fraction: float) -> float | None:
    """Return `fraction` in percent to two decimals, or None for NaN."""
    return None if math.isnan(fraction) else round(100 * fraction, 2)


def add_mean(results: Results) -> dict[str, Mapping[str, Any]]:
    """Return `results` with `"mean": {"mIoU": unweighted mean}` if several datasets have an mIoU."""
    values = [metrics["mIoU"] for metrics in results.values() if "mIoU" in metrics]
    return {**results, MEAN: {"mIoU": round(fmean(values), 2)}} if len(values) > 1 else dict(results)


def write_results(results: Results, manifest: OutputManifest, tables: Mapping[str, bytes]) -> Path:
    """Replace `results.json` and its `tables`, by file name, together. Earlier files are backed up.

    `results.json` appears last, since it marks a run as finished.
    """
    path = manifest.directory / RESULTS_FILE_NAME
    text = json.dumps(results, indent=2, ensure_ascii=False, allow_nan=False)
    contents = {manifest.directory / name: content for name, content in tables.items()}
    contents[path] = f"{text}\n".encode("utf-8", "backslashreplace")  # JSON decodes an escaped surrogate
    manifest.write_files(contents, "", [] if tables else list_written_tables(manifest), backup=True)
    return path


def is_results_file(path: Path) -> bool:
    """Return whether `path` has the structure that `write_results` writes."""
    try:
        results = json.loads(path.read_bytes()) if os.path.isfile(path) else {}
        entries = [entry.keys() - {"checkpoint"} for name, entry in results.items() if name != MEAN]
    except OSError, ValueError, AttributeError:
        return False
    marker_keys = {"IoU", "AUROC", "false_alarms", "detected"}
    return bool(entries) and all(not keys or keys & marker_keys for keys in entries)


def print_results(results: Results, console: Console | None = None) -> None:
    """Print the per-class metrics, and then one row for each dataset and for their mean."""
    console = console or Console()
    ious = {name: metrics["IoU"] for name, metrics in results.items() if "IoU" in metrics}
    if len(ious) == 1:
        metrics = results[next(iter(ious))]
        rows = {name: [metrics[key][name] for key in _CLASS_METRICS] for name in metrics["IoU"]}
        console.print(_make_table("Class (%)", _CLASS_METRICS, rows))
    else:
        for datasets in batched(ious, max(1, (console.width - _CLASS_WIDTH) // _DATASET_WIDTH), strict=False):
            classes = dict.fromkeys(name for dataset in datasets for name in ious[dataset])
            rows = {name: [ious[dataset].get(name) for dataset in datasets] for name in classes}
            console.print(_make_table("IoU (%)", datasets, rows))
    for title, candidates, entries in (
        ("Dataset", METRICS, results),
        ("Unknown objects", _THRESHOLD_METRICS, {name: results[name] for name in results if name != MEAN}),
    ):
        if keys := [key for key in candidates if any(key in metrics for metrics in results.values())]:
            rows = {name: [metrics.get(key) for key in keys] for name, metrics in entries.items()}
            console.print(_make_table(title, [key.replace("_", " ") for key in keys], rows))


def _make_table(title: str, columns: Sequence[str], rows: Mapping[str, Iterable[float | None]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(Text(title), overflow="fold")
    for column in columns:  # as Text, so that brackets in a name are not parsed as markup
        table.add_column(Text(column), justify="right", overflow="fold", min_width=6)
    for name, values in rows.items():
        table.add_row(Text(name), *("-" if value is None else f"{value:.2f}" for value in values))
    return table
