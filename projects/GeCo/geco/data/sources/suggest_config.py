"""Suggesting a `dataset.yaml` for a directory of images and masks that has none."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geco.data.dataset import MAX_CLASSES, Record, sample_evenly
from geco.data.decoding.labels import encode_runs, read_label_raster
from geco.data.sources.listing import list_files, list_subdirectories, pair_files
from geco.data.sources.splits import find_split, get_split_role
from geco.data.sources.suffixes import (
    find_best_suffixes,
    format_suffix_lines,
    format_yaml_scalar,
    strip_suffixes,
)
from geco.errors import GeCoError

_MAX_DIRECTORIES, _MAX_LABELS = 8, 64  # that are inspected

PixelValues = set[tuple[int, ...]]  # of one band or of three


class _Pairing(NamedTuple):
    score: tuple[int, int]
    images: str  # directory names
    labels: str
    suffixes: tuple[str, str]
    records: list[Record]


def suggest_description(directory: Path) -> str | None:
    """Return the text of a `dataset.yaml`, or None if no images look like the masks of others."""
    children = {child.name: child for child in list_subdirectories(directory)}
    root = children[split] if (split := find_split(children, "train")) else directory
    pairings = sorted(_find_pairings(root), key=lambda pairing: pairing.score, reverse=True)
    if not pairings:
        return suggest_description(*children.values()) if len(children) == 1 else None
    (_, images, labels, suffixes, records), *others = pairings
    lines = [f"images: {format_yaml_scalar(images)}"] if images != "images" else []
    if labels != "labels":
        alternatives = ", ".join(other.labels for other in others if other.images == images)
        lines.append(f"labels: {format_yaml_scalar(labels)}{alternatives and f'  # or {alternatives}'}")
    lines += format_suffix_lines(*suffixes).splitlines()
    values = _collect_label_values(records, _MAX_LABELS) or _collect_label_values(records, 2)
    return "\n".join([*lines, "classes:  # rename them", *_format_class_lines(values)])


def _find_pairings(root: Path) -> Iterator[_Pairing]:
    """Yield each way to pair the files of two directories, or of one, so that the second files are masks."""
    children = [child for child in list_subdirectories(root) if not get_split_role(child.name)]
    listings = {child.name: list_files(child) for child in children[:_MAX_DIRECTORIES]}
    listings["."] = {
        key: paths for key, paths in list_files(root).items() if key.partition("/")[0] not in listings
    }
    for images, labels in product(listings, repeat=2):
        suffixes = find_best_suffixes(listings[images], listings[labels])
        records = pair_files(*strip_suffixes(listings[images], listings[labels], *suffixes)[:2], root)[0]
        if _collect_label_values(records, 2):
            images_as_labels = [record._replace(label_file=record.image_file) for record in records]
            likelihood = (
                8 * (images == "images")
                + 4 * (not _collect_label_values(images_as_labels, 2))
                + 2 * bool(re.search("label|manual|gt|truth|ann", labels.lower()))
                + ("mask" in labels.lower())  # the weakest evidence: DRIVE's `mask` is the field of view
            )
            yield _Pairing((len(records), likelihood), images, labels, suffixes, records)


def _collect_label_values(records: Sequence[Record], max_labels: int) -> PixelValues:
    """Return the distinct pixel values in a sample of the labels, or none if too many to be classes."""
    values: PixelValues = set()
    for record in sample_evenly(records, max_labels):
        with suppress(GeCoError):
            assert record.label is not None
            bands = read_label_raster(record.label).values[..., :3].astype(np.int64)
            if bands.shape[2] == 3 and (bands != bands[..., :1]).any():
                packed = np.unique(encode_runs(bands @ [1 << 32, 1 << 16, 1])[0])[: MAX_CLASSES + 2].tolist()
                values |= {(color >> 32, color >> 16 & 0xFFFF, color & 0xFFFF) for color in packed}
            else:
                values |= {(value,) for value in np.unique(encode_runs(bands[..., 0])[0]).tolist()}
    return values if len(values) <= MAX_CLASSES * 3 // 4 else set()


def _format_class_lines(values: PixelValues) -> list[str]:
    if any(len(value) == 3 for value in values):
        return [
            f"  - {{name: {f'class_{index}' if any(color) else 'background'}, color: {list(color)}}}"
            for index, color in enumerate(sorted({value * (3 // len(value)) for value in values}))
        ]
    numbers = sorted(number for (number,) in values)
    # Beside several classes with low values, 255 nearly always marks unlabeled pixels.
    is_255_void = len(numbers) > 2 and numbers[-2] < 64
    ignored = [number for number in numbers if number < 0 or (number == 255 and is_255_void)]
    return [
        f"  - {{name: {f'class_{number}' if number else 'background'}, value: {number}}}"
        for number in numbers
        if number not in ignored
    ] + ([f"ignore: {ignored}"] if ignored else [])
