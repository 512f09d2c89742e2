"""One pass over a dataset's records that measures the labels and collects every error."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, starmap
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from geco.data.dataset import Dataset, Record, raise_problems
from geco.data.decoding.labels import LabelFileStats, encode_runs
from geco.data.sources.cache import MIN_CACHED_RECORDS
from geco.data.sources.file_dataset import FileDataset
from geco.data.validation.label_measures import LabelMeasures, measure_label
from geco.errors import GeCoError
from geco.utils.console import track_progress
from geco.utils.devices import count_available_cores
from geco.utils.prefetch import prefetch

logger = logging.getLogger(__name__)

BENCHMARK_SAMPLE_SIZE = 256  # labels that are decoded of a benchmark; of a user's dataset, all are
_CHUNK_SIZE = 16  # records per task
_MIN_LOGGED_RECORDS = 1000

# Filled by every scan, so that validation, sampling, scale selection and calibration decode a label once.
_MEASURES: WeakKeyDictionary[Dataset, dict[Record, LabelMeasures]] = WeakKeyDictionary()


@dataclass
class ScanResult:
    counts: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))  # pixels per label value
    problems: dict[str, None] = field(default_factory=dict)  # an ordered set: a file may fail several steps
    label_stats: dict[LabelFileStats, Path] = field(default_factory=dict)  # with the first such label
    ambiguous_images: list[Path] = field(default_factory=list)  # masks may not follow their EXIF orientation
    measures: dict[Record, LabelMeasures] = field(default_factory=dict)  # in record order

    def merge(self, other: ScanResult) -> None:
        self.counts += other.counts
        self.problems |= other.problems
        self.measures |= other.measures
        self.ambiguous_images += other.ambiguous_images
        for stats, path in other.label_stats.items():
            self.label_stats.setdefault(stats, path)

    def to_json(self) -> list[Any] | None:
        """Return a cache entry, or None if there are problems, which must be reported again."""
        label_stats = [
            [sorted(stats.values), stats.palette, stats.has_minimal_palette, str(path)]
            for stats, path in self.label_stats.items()
        ]
        images = list(map(str, self.ambiguous_images))
        measures = [measures.to_json() for measures in self.measures.values()]
        return None if self.problems else [self.counts.tolist(), label_stats, images, measures]

    @classmethod
    def from_json(cls, records: Sequence[Record], entry: list[Any]) -> ScanResult:
        counts, label_stats, images, measures = entry
        result = cls(np.array(counts, np.int64).reshape(256), ambiguous_images=list(map(Path, images)))
        if measures:
            result.measures = dict(zip(records, starmap(LabelMeasures.from_json, measures), strict=True))
        for values, palette, is_minimal, path in label_stats:
            colors = tuple((value, tuple(color)) for value, color in palette)
            result.label_stats[LabelFileStats(frozenset(values), colors, is_minimal)] = Path(path)
        return result


Step = Callable[[Dataset, Record, ScanResult], None]  # may raise a GeCoError


def read_headers(dataset: Dataset, record: Record, result: ScanResult) -> None:
    if isinstance(dataset, FileDataset) and dataset.check_headers(record):
        result.ambiguous_images.append(record.image)


def count_label(dataset: Dataset, record: Record, result: ScanResult) -> None:
    """Add the label's pixel counts and measures to `result`, without decoding the image where possible."""
    if not dataset.has_labels:
        return
    if isinstance(dataset, FileDataset):
        label, stats = dataset.decode_label(record)
        label = dataset.ignore_nodata(record, label)
        result.label_stats.setdefault(stats, record.label or record.image)
    else:
        label = dataset.read_label(record)
    pixel_counts = np.bincount(*encode_runs(label), minlength=256).astype(np.int64)
    result.counts += pixel_counts
    result.measures[record] = measure_label(label, pixel_counts, len(dataset.classes))


def _measure_label_once(dataset: Dataset, record: Record, result: ScanResult) -> None:
    if measures := _MEASURES.get(dataset, {}).get(record):
        result.measures[record] = measures
    else:
        count_label(dataset, record, result)


def decode_image(dataset: Dataset, record: Record, result: ScanResult) -> None:
    if isinstance(dataset, FileDataset):
        dataset.read_image(record.image)


def scan_records(dataset: Dataset, records: Sequence[Record], steps: Sequence[Step]) -> ScanResult:
    """Run `steps` on each of `records`."""
    chunks = list(batched(records, _CHUNK_SIZE, strict=False))
    return _merge_results(dataset, _scan_chunks(dataset, steps, chunks))


def scan_dataset(dataset: FileDataset, steps: Sequence[Step]) -> ScanResult:
    """Run `steps` on all records, reusing the cached results of unchanged files."""
    if len(dataset.records) < MIN_CACHED_RECORDS:
        return scan_records(dataset, dataset.records, steps)
    scan_type, scan = " ".join(step.__name__ for step in steps), partial(_scan_chunks, dataset, steps)
    options = dataset.classes, dataset.table, dataset.orientation, dataset.configured_mapping.bands
    cache = dataset.make_scan_cache(reads_labels=True)
    results = cache.map_partitions(scan_type, options, scan, ScanResult.to_json, ScanResult.from_json)
    return _merge_results(dataset, results)


def get_label_measures(dataset: Dataset, records: Sequence[Record]) -> list[LabelMeasures]:
    """Return the measures of `records`, decoding only the labels that no scan of `dataset` has decoded."""
    measures = _MEASURES.setdefault(dataset, {})
    if missing := [record for record in records if record not in measures]:
        if isinstance(dataset, FileDataset) and len(records) == len(dataset.records):
            result = scan_dataset(dataset, [_measure_label_once])
        else:
            result = scan_records(dataset, missing, [count_label])
        raise_problems(dataset.name, list(result.problems))
    return [measures[record] for record in records]


def _merge_results(dataset: Dataset, results: Iterable[ScanResult]) -> ScanResult:
    total = ScanResult()
    for result in results:
        total.merge(result)
    _MEASURES.setdefault(dataset, {}).update(total.measures)
    return total


def _scan_chunks(
    dataset: Dataset, steps: Sequence[Step], chunks: Sequence[Sequence[Record]]
) -> Iterator[ScanResult]:
    def scan_chunk(records: Sequence[Record]) -> ScanResult:
        result = ScanResult()
        for record in records:
            for step in steps:
                try:
                    step(dataset, record, result)
                except GeCoError as error:
                    result.problems[str(error)] = None
        return result

    if (record_count := sum(map(len, chunks))) >= _MIN_LOGGED_RECORDS:
        logger.info("Checking %d images of %s.", record_count, dataset.name)
    # Threads suffice: decoding and disk access both release the GIL.
    results = prefetch(scan_chunk, chunks, min(8, count_available_cores()))
    return track_progress(results, f"Reading {dataset.name}", len(chunks))
