"""`geco check`."""

import logging
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from geco.commands.arguments import PathLike, command, get_dataset_id, parse_names, parse_path
from geco.data import Dataset, sample_evenly
from geco.data.catalog import find_dataset
from geco.data.validation.report import CheckReport, build_report
from geco.errors import GeCoError
from geco.utils.io import open_manifest
from geco.visualization.encoding import encode_image
from geco.visualization.grid import draw_grid, resize_panel
from geco.visualization.overlays import colorize_labels, find_label_values, make_palette

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 8


@command
def check(data: PathLike, output: PathLike | None = None, *, overwrite: bool = False) -> dict[str, Any]:
    """Decode the entire dataset `data`, and return what `geco check --json` prints.

    `problems` is empty if the dataset is usable. Only one that cannot be opened at all raises GeCoError.
    The directory `output` gets `samples.png`, which shows some images with their decoded labels.
    """
    return _run_check(find_dataset(parse_names(data, "The dataset's name")[0]), output, overwrite).to_json()


@command
def check_dataset(data: PathLike, output: PathLike | None = None, overwrite: bool = False) -> CheckReport:
    """Return the result of `check` as a report, also for a dataset that cannot be opened."""
    try:
        dataset = find_dataset(parse_names(data, "The dataset's name")[0])
    except GeCoError as error:
        return CheckReport(str(data), problems=[str(error)])
    return _run_check(dataset, output, overwrite)


def _run_check(dataset: Dataset, output: PathLike | None, overwrite: bool) -> CheckReport:
    if output is None:
        return build_report(dataset)
    input_id = get_dataset_id(dataset.name)
    with open_manifest(parse_path(output, "--output"), "check", overwrite) as manifest:
        path = manifest.directory / "samples.png"
        manifest.check_writable({path: input_id}, [record.image for record in dataset.records])
        report = build_report(dataset)
        if (grid := _draw_samples(dataset)) is not None:
            manifest.write_files({path: encode_image(grid, ".png")}, input_id)
            logger.info("Drew samples in %s", path)
    return report


def _draw_samples(dataset: Dataset) -> np.ndarray | None:
    palette = make_palette([(entry.name, entry.color) for entry in dataset.classes], "inlier")
    rows, titles, values = [], [], set()
    for record in sample_evenly(dataset.records, _SAMPLE_COUNT) if dataset.has_labels else ():
        with suppress(GeCoError):  # the report lists it
            image, label = dataset.read(record)
            assert label is not None
            image, colors = resize_panel(image, 512), resize_panel(colorize_labels(label, palette), 512)
            rows.append([image, colors, cv2.addWeighted(image, 0.55, colors, 0.45, 0)])
            titles.append(record.name)
            values |= find_label_values(label)
    entries = list(dict.fromkeys(palette[value] for value in sorted(values)))
    return draw_grid(["Image", "Label", "Both"], rows, entries, titles) if rows else None
