"""Scan results cached on disk in partitions, so that only the changed files of a large dataset are read."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from geco.data.dataset import Record
from geco.errors import GeCoError
from geco.utils.io import make_directory, read_json, write_atomically

MIN_CACHED_RECORDS = 100
_MEAN_PARTITION_SIZE = 128


@dataclass(frozen=True)
class ScanCache:
    """One dataset's cache, with a JSON file per scan type. A read or write error is a cache miss."""

    dataset_id: tuple[str, ...]
    records: Sequence[Record]
    file_stats: np.ndarray  # a row per record; any change invalidates the record's partition

    def map_partitions[Result](
        self,
        scan_type: str,
        read_options: object,
        compute: Callable[[list[Sequence[Record]]], Iterable[Result]],
        encode: Callable[[Result], Any],
        decode: Callable[[Sequence[Record], Any], Result],
    ) -> list[Result]:
        """Return a result for each consecutive partition, calling `compute` on the uncached ones.

        `encode` returns a JSON value, or None to leave a result uncached.
        """
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "geco", "surveys")
        path = root / f"{_compute_digest(ascii((self.dataset_id, scan_type)).encode())}.json"
        partitions = self._partition_records(read_options)
        try:
            entries = dict(read_json(path))
            results = {key: decode(partitions[key], entries[key]) for key in entries.keys() & partitions}
        except GeCoError, TypeError, ValueError:  # a missing or corrupt file
            entries, results = {}, {}
        missing = {key: records for key, records in partitions.items() if key not in results}
        try:
            results.update(zip(missing, compute(list(missing.values())), strict=True))
        finally:  # keeps the progress of an interrupted pass
            updated = {key: entry for key in results if (entry := encode(results[key])) is not None}
            if len(self.records) >= MIN_CACHED_RECORDS and updated.keys() != entries.keys():
                with suppress(OSError, GeCoError):
                    make_directory(root)
                    write_atomically(path, json.dumps(updated).encode())
        return [results[key] for key in partitions]

    def _partition_records(self, read_options: object) -> dict[str, Sequence[Record]]:
        """Key each partition by a hash of its files, `read_options` and the package version.

        Boundaries depend on record names and not on counts, so a new file invalidates only one partition.
        """
        names = [record.name.encode(errors="backslashreplace") for record in self.records]
        starts = (index for index, name in enumerate(names) if not crc32(name) % _MEAN_PARTITION_SIZE)
        spans = [slice(*bounds) for bounds in pairwise(sorted({0, len(names), *starts}))]
        prefix = ascii((version("geco-seg"), read_options)).encode()
        return {
            _compute_digest(prefix, *names[span], self.file_stats[span].tobytes()): self.records[span]
            for span in spans
        }


def _compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
