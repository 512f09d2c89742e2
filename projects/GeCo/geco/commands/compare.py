"""`geco compare`: one image grid per dataset, with a row per image and a column per method."""

import json
import logging
import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from geco.commands.arguments import (
    OneOrMore,
    PathLike,
    command,
    get_dataset_id,
    merge_arguments,
    parse_names,
    parse_path,
    parse_paths,
)
from geco.config import Overrides
from geco.data import Dataset, Record, open_dataset, sample_evenly
from geco.data.decoding.images import open_image, to_rgb
from geco.errors import GeCoError, format_truncated_list
from geco.evaluation.loop import evaluate_datasets
from geco.evaluation.predictions import match_classes
from geco.evaluation.tables import PER_IMAGE
from geco.inference.segmenter import Segmenter
from geco.utils.console import track_progress
from geco.utils.io import open_manifest
from geco.utils.label_values import IGNORE, OUTLIER
from geco.visualization.encoding import CLASS_NAMES_TAG, encode_image
from geco.visualization.grid import draw_grid, resize_panel
from geco.visualization.overlays import Palette, colorize_labels, find_label_values, make_palette
from geco.visualization.text import LegendEntry
from geco.visualization.titles import make_column_titles, make_names_unique

logger = logging.getLogger(__name__)


@command
def compare(
    columns: OneOrMore,
    data: OneOrMore,
    output: PathLike,
    *,
    images: int = 4,
    worst: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Write `output/DATASET.png` for each dataset. A column is a checkpoint or a directory of label PNGs.

    With `worst`, draw the images on which the first checkpoint has the lowest mIoU.
    """
    paths, output = parse_paths(columns, "A column"), parse_path(output, "--output")
    overrides = merge_arguments(overrides, device)
    datasets = [open_dataset(name, "test") for name in dict.fromkeys(parse_names(data, "--data"))]
    names = make_names_unique([_make_short_name(dataset.name) for dataset in datasets])
    checkpoints = [path for path in paths if not os.path.isdir(path)]
    if worst and not checkpoints:
        raise GeCoError("--worst needs a checkpoint among the columns, to find its worst images.")
    if overrides and not checkpoints:
        raise GeCoError(f"{next(iter(overrides))} would have no effect, as no column is a checkpoint.")
    dataset_ids = [get_dataset_id(dataset.name) for dataset in datasets]
    targets = dict(zip((output / f"{name}.png" for name in names), dataset_ids, strict=True))
    with open_manifest(output, "compare", overwrite) as manifest:
        dataset_files = ((record.image, record.label) for dataset in datasets for record in dataset.records)
        manifest.check_writable(targets, filter(None, chain.from_iterable(dataset_files)))
        if worst:
            samples = _find_worst_records(checkpoints[0], overrides, datasets, images)
        else:
            samples = [sample_evenly(dataset.records, images) for dataset in datasets]
        grids = list(map(_ComparisonGrid, datasets, names, samples, strict=True))
        label_files = {path: _find_label_files(path, grids) for path in paths if path not in checkpoints}
        manifest.check_writable(targets, chain.from_iterable(chain(*label_files.values())))
        for column, title in zip(paths, make_column_titles(paths), strict=True):
            if column in label_files:
                for grid, files in zip(grids, label_files[column], strict=True):
                    grid.add_label_files(title, files)
            else:
                segmenter = Segmenter.load(column, overrides=overrides)
                for grid in grids:
                    grid.add_model(title, segmenter)
                del segmenter  # one model in memory at a time
        for grid, (target, dataset_id) in zip(grids, targets.items(), strict=True):
            manifest.write_files({target: encode_image(grid.draw_image(), ".png")}, dataset_id)
    logger.info("Wrote to %s: %s", output, ", ".join(target.name for target in targets))


def _find_worst_records(
    checkpoint: Path, overrides: Overrides, datasets: Sequence[Dataset], count: int
) -> list[list[Record]]:
    if unlabeled := [dataset.name for dataset in datasets if not (dataset.has_labels and dataset.classes)]:
        raise GeCoError(f"--worst cannot rank the images of {unlabeled[0]}: it has no class labels.")
    results, samples = evaluate_datasets(Segmenter.load(checkpoint, overrides=overrides), datasets), []
    for dataset in datasets:
        records = {str(record.image): record for record in dataset.records}
        samples.append([records[row.file] for row in results[dataset.name].get(PER_IMAGE, ())[:count]])
    return samples


class _ComparisonGrid:
    """The panels of one dataset, a row for each of `records`. Panels are stored at their display size."""

    def __init__(self, dataset: Dataset, name: str, records: Sequence[Record]) -> None:
        self.dataset, self.name, self.records = dataset, name, records
        self.classes: list[LegendEntry] = [(entry.name, entry.color) for entry in dataset.classes]
        self.palette = make_palette(self.classes, "no class")
        self.used_entries: set[LegendEntry] = set()
        self.titles = [name, "Ground truth"] if dataset.has_labels else [name]
        self.rows: list[list[np.ndarray]] = []
        for image, ground_truth in map(dataset.read, records):
            self.rows.append([resize_panel(image)])
            if ground_truth is not None:
                _append_panel(self.rows[-1], self._colorize_labels(ground_truth, self.palette))

    def add_model(self, title: str, segmenter: Segmenter) -> None:
        is_calibrated = segmenter.typical_score is not None
        heatmap_title = "unknown response" if is_calibrated else f"uncalibrated {segmenter.score.name}"
        self.titles += [title, f"{title}: {heatmap_title}"]
        dataset = self.dataset.with_intensity_mapping(segmenter.intensity_mapping)
        palette = self._match_palette(list(zip(segmenter.classes, segmenter.colors, strict=True)))
        if dataset.has_anomalies:
            segmenter.warn_if_fallback_score()
        rows = track_progress(self.rows, self.name, len(self.rows))
        for record, row in zip(self.records, rows, strict=True):
            image, _ = dataset.read(record)
            outputs = segmenter.run_inference(image, [segmenter.score], dataset, dataset.read_nodata(record))
            labels, (anomaly,) = (maps.cpu().numpy() for maps in outputs)
            if dataset.has_anomalies and segmenter.threshold is not None:
                labels = np.where(anomaly > segmenter.threshold, np.uint8(OUTLIER), labels)
            _append_panel(row, self._colorize_labels(labels, palette))
            _append_panel(row, segmenter.draw_heatmap(anomaly, labels))

    def add_label_files(self, title: str, paths: Sequence[Path]) -> None:
        self.titles.append(title)
        for path, row in zip(paths, self.rows, strict=True):
            _append_panel(row, self._colorize_file(path))

    def draw_image(self) -> np.ndarray:
        unmatched_entries = sorted(self.used_entries - {*self.palette.values()})
        entries = dict.fromkeys([*self.classes, *unmatched_entries, *self.palette.values()])
        return draw_grid(self.titles, self.rows, [entry for entry in entries if entry in self.used_entries])

    def _colorize_labels(self, labels: np.ndarray, palette: Palette) -> np.ndarray:
        self.used_entries |= {palette[value] for value in find_label_values(labels)}
        return colorize_labels(labels, palette)

    def _match_palette(self, model_classes: Sequence[LegendEntry]) -> Palette:
        """Map each of `model_classes` to the matching dataset class. Unmatched classes keep their entry."""
        names = [name for name, _ in model_classes]
        try:
            matches = match_classes(self.dataset.name, self.dataset.classes, names)
        except GeCoError as error:
            if self.classes:
                logger.warning("%s It is drawn in the model's colors.", error)
            return self.palette | dict(enumerate(model_classes))
        return self.palette | {
            value: self.classes[match] if match < len(self.classes) else model_classes[value]
            for value, match in enumerate(matches.tolist())
        }

    def _colorize_file(self, path: Path) -> np.ndarray:
        """Read label values as indices of the dataset's classes, unless the PNG has CLASS_NAMES_TAG."""
        with open_image(path), Image.open(path) as file:
            pixels = to_rgb(file) if len(file.getbands()) > 1 else np.asarray(file)
            tag, color_table = file.info.get(CLASS_NAMES_TAG), file.getpalette()
        if pixels.ndim == 3:
            if (pixels != pixels[..., :1]).any():
                return pixels
            pixels = pixels[..., 0]
        labels = pixels.astype(np.uint16).clip(0, IGNORE).astype(np.uint8)
        if tag and color_table:
            colors = zip(color_table[::3], color_table[1::3], color_table[2::3], strict=True)
            model_classes = list(zip(json.loads(tag), colors, strict=False))
            return self._colorize_labels(labels, self._match_palette(model_classes))
        if invalid_values := find_label_values(labels) & {*range(max(1, len(self.classes)), OUTLIER - 1)}:
            logger.warning(
                "%s has values beyond the %d classes of %s, drawn gray: %s. Values must be class indices.",
                *(path, len(self.classes), self.dataset.name, format_truncated_list(sorted(invalid_values))),
            )
        return self._colorize_labels(labels, self.palette)


def _append_panel(row: list[np.ndarray], image: np.ndarray) -> None:
    row.append(cv2.resize(image, row[0].shape[1::-1], interpolation=cv2.INTER_AREA))


def _find_label_files(directory: Path, grids: Sequence[_ComparisonGrid]) -> list[list[Path]]:
    paths = [[_find_label_file(directory, grid.name, record) for record in grid.records] for grid in grids]
    if len(set(chain(*paths))) < sum(map(len, paths)):
        raise GeCoError(
            f"Several images match the same label file in {directory}. Mirror the layout of the images, "
            f"in a subdirectory for each dataset: {', '.join(grid.name for grid in grids)}."
        )
    return paths


def _find_label_file(directory: Path, grid_name: str, record: Record) -> Path:
    for root in (directory / grid_name / "labels", directory / grid_name, directory / "labels", directory):
        for name in (record.name, record.image.stem):
            if (path := root / f"{name}.png").is_file():
                return path
    checkpoint = directory / "model_final.pth"
    remedy = f"Did you mean {checkpoint}?" if checkpoint.is_file() else "Name each label PNG like its image."
    raise GeCoError(f"{directory} has no {record.name}.png, the label for {record.image}. {remedy}")


def _make_short_name(dataset_name: str) -> str:
    """Return a file stem from a registered name or the last two parts of a path, such as `camvid_dusk`."""
    name = "/".join(part for part in Path(dataset_name).parts[-2:] if part.strip("./"))
    return re.sub(r"[^\w-]+", "_", name) or "dataset"
