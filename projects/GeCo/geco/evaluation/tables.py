"""The CSV tables of an evaluation: per-image metrics and the confusion matrix."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from geco.utils.io import OutputManifest, format_csv

PER_IMAGE = "per_image"  # a key of a dataset's metrics, omitted from results.json because of its size
TABLE_NAMES = ("per_image.csv", "confusion.csv")


def encode_tables(results: Mapping[str, Mapping[str, Any]]) -> dict[str, bytes]:
    """Return the content of each table by file name, or nothing if no dataset has class labels."""
    results = {name: metrics for name, metrics in results.items() if PER_IMAGE in metrics}
    tables = zip(TABLE_NAMES, (_make_image_rows(results), _make_confusion_rows(results)), strict=True)
    return {name: format_csv(rows).encode("utf-8", "backslashreplace") for name, rows in tables if results}


def list_written_tables(manifest: OutputManifest) -> list[Path]:
    """List the unmodified tables of an earlier evaluation in the manifest's directory."""
    paths = (manifest.directory / name for name in TABLE_NAMES)
    return [path for path in paths if path.is_file() and manifest.is_unmodified(path, "")]


def _make_image_rows(results: Mapping[str, Mapping[str, Any]]) -> Iterator[list[Any]]:
    classes = list(dict.fromkeys(name for metrics in results.values() for name in metrics["IoU"]))
    yield ["dataset", "image", "mIoU", "accuracy", *(f"IoU {name}" for name in classes)]
    for dataset, metrics in results.items():
        for row in metrics[PER_IMAGE]:
            yield [dataset, row.file, row.mean_iou, row.accuracy, *map(row.iou.get, classes)]


def _make_confusion_rows(results: Mapping[str, Mapping[str, Any]]) -> Iterator[list[Any]]:
    yield ["dataset", "true class", "predicted class", "pixels"]
    for dataset, metrics in results.items():
        for truth, row in metrics["confusion"].items():
            yield from ([dataset, truth, predicted, pixels] for predicted, pixels in row.items())
