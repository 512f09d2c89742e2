"""Finding test images that duplicate training images."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from geco.data.dataset import Dataset, Record
from geco.data.decoding.image_file import apply_orientation
from geco.data.decoding.images import open_image, to_rgb
from geco.data.sources.file_dataset import FileDataset
from geco.data.validation import near_duplicates
from geco.data.validation.near_duplicates import SIGNATURE, compute_signature
from geco.errors import GeCoError, format_truncated_list
from geco.utils.console import track_progress
from geco.utils.devices import count_available_cores
from geco.utils.prefetch import prefetch

_JPEG_DRAFT_SIZE = (128, 128)
_UNREADABLE = bytes(SIGNATURE.itemsize)  # matches nothing; validation reports the file


@dataclass(frozen=True)
class Overlap:
    test_set: Dataset
    duplicates: dict[Record, Record]  # the training record of each duplicated test record

    def format_warning(self) -> str:
        paths = [record.image_file for record in self.duplicates]
        return (
            f"{len(paths):,} of the {len(self.test_set.records):,} images of {self.test_set.name} are also "
            f"in the training set, so its metrics will be inflated: {format_truncated_list(paths, 3)}. "
            f"The first is {next(iter(self.duplicates.values())).image_file}."
        )

    def to_json(self) -> dict[str, Any]:
        images = {test.name: str(training.image_file) for test, training in self.duplicates.items()}
        return {"count": len(images), "images": images}


def find_overlaps(training_sets: Sequence[Dataset], test_sets: Sequence[Dataset]) -> list[Overlap]:
    """Compare images by content. Two benchmarks are compared only by path, which avoids decoding them."""
    load_signatures, overlaps = cache(_load_signatures), []
    for test_set in (dataset for dataset in test_sets if isinstance(dataset, FileDataset)):
        duplicates: dict[Record, Record] = {}
        for training_set in (dataset for dataset in training_sets if isinstance(dataset, FileDataset)):
            if test_set.is_benchmark and training_set.is_benchmark:
                by_path = {record.image_file: record for record in training_set.records}
                matches = [by_path.get(record.image_file) for record in test_set.records]
            else:
                signatures = load_signatures(test_set), load_signatures(training_set)
                matches = _match_records(test_set, training_set, *signatures)
            duplicates |= {
                record: match for record, match in zip(test_set.records, matches, strict=True) if match
            }
        if duplicates:
            overlaps.append(Overlap(test_set, duplicates))
    return overlaps


def _match_records(
    test_set: FileDataset, training_set: FileDataset, queries: np.ndarray, references: np.ndarray
) -> list[Record | None]:
    """Return the training record that each test record duplicates, if any."""
    by_digest = dict(zip(references["digest"].tolist(), training_set.records, strict=True))
    by_digest.pop(0, None)  # _UNREADABLE
    candidates = list(near_duplicates.find_candidates(queries["thumbnail"], references["thumbnail"]))

    def match_record(test_index: int) -> Record | None:
        identical = by_digest.get(int(queries["digest"][test_index]))
        if identical or not candidates[test_index]:
            return identical
        with suppress(GeCoError):
            image = test_set.read_image(test_set.records[test_index].image)
            for training_index, orientation in candidates[test_index]:
                record = training_set.records[training_index]
                reference = training_set.read_image(record.image)
                if near_duplicates.is_near_duplicate(apply_orientation(image, orientation), reference):
                    return record
        return None

    return list(prefetch(match_record, range(len(queries)), min(8, count_available_cores())))


def _load_signatures(dataset: FileDataset) -> np.ndarray:
    """Return a SIGNATURE for each record. Those of a large dataset are cached on disk."""

    def compute_rows(partitions: list[Sequence[Record]]) -> Iterator[bytes]:
        thread_count = min(8, count_available_cores())
        for records in track_progress(partitions, f"Comparing the images of {dataset.name}", len(partitions)):
            yield b"".join(prefetch(partial(_read_signature, dataset), records, thread_count))

    def decode_rows(records: Sequence[Record], entry: str) -> bytes:
        return np.frombuffer(b64decode(entry), SIGNATURE).reshape(len(records)).tobytes()  # checks the length

    options = SIGNATURE, dataset.intensity_mapping
    rows = dataset.make_scan_cache(reads_labels=False).map_partitions(
        "signatures", options, compute_rows, lambda content: b64encode(content).decode(), decode_rows
    )
    return np.frombuffer(b"".join(rows), SIGNATURE)


def _read_signature(dataset: FileDataset, record: Record) -> bytes:
    path = record.image
    with suppress(GeCoError):
        if path.suffix.lower() not in (".jpg", ".jpeg"):
            return compute_signature(dataset.read_image(path))
        with open_image(path), Image.open(path) as image:  # `open_image` converts errors to GeCoError
            image.draft("RGB", _JPEG_DRAFT_SIZE)  # decodes at a fraction of the size
            return compute_signature(to_rgb(image))
    return _UNREADABLE
