"""Datasets whose images and labels are files."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path
from typing import Self

import numpy as np

from geco.data.dataset import Dataset, Record, sample_evenly
from geco.data.decoding import intensity
from geco.data.decoding.image_file import ImageFile, apply_orientation, get_oriented_size
from geco.data.decoding.images import decode_nodata, open_image, read_image
from geco.data.decoding.intensity import IntensityMapping, IntensityStats
from geco.data.decoding.intensity_range import measure_file_intensities
from geco.data.decoding.labels import LabelFileStats, LabelTable, require_label_format
from geco.data.sources.cache import ScanCache
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE
from geco.utils.sizes import Size, compute_fit_scale, scale_size

_PROBED_IMAGE_COUNT = 64

TestSizes = dict[int, tuple[int, int]]  # by window side, the short and long side that a test image must fit


@dataclass(eq=False, repr=False, kw_only=True)
class FileDataset(Dataset):
    table: LabelTable
    splits: Mapping[str, Sequence[Record]] = field(default_factory=dict)
    split: str = ""  # the key of `splits` that `open_dataset` selected by default
    problems: tuple[str, ...] = ()  # unpaired files, for which `open_dataset` raises
    warnings: tuple[str, ...] = ()  # about skipped files
    test_sizes: TestSizes | None = None
    is_benchmark: bool = False  # its files are assumed not to be edited
    declared_mapping: IntensityMapping = field(default_factory=IntensityMapping)  # from dataset.yaml
    model_mapping: IntensityMapping | None = None  # defaults for it; without a model, the range is measured
    orientation: str = ""  # `stored` if masks are aligned with the pixels before the EXIF rotation

    @property
    def configured_mapping(self) -> IntensityMapping:
        """The intensity mapping before an empty range is measured."""
        return self.declared_mapping.with_defaults(self.model_mapping or IntensityMapping())

    @cached_property
    def intensity_mapping(self) -> IntensityMapping:
        if self.model_mapping is None:
            return resolve_shared_mapping([self], IntensityMapping())
        mapping = self.configured_mapping
        value_range = mapping.range or intensity.compute_depth_range(self.measure_intensities(mapping))
        return replace(mapping, range=value_range)

    @cached_property
    def _records_without_nodata(self) -> set[Record]:
        """Filled while reading, so that an opaque RGBA image is not decoded twice for each sample."""
        return set()

    @cached_property
    def file_stats(self) -> np.ndarray:
        """(records, 2, 3): the size, mtime and ctime of each image and label, or -1 without a file."""
        paths = (path for record in self.records for path in (record.image_file, record.label_file))
        return np.array(list(map(_stat_file, paths)), np.int64).reshape(-1, 2, 3)

    def make_scan_cache(self, reads_labels: bool) -> ScanCache:
        dataset_id = os.path.abspath(self.name), self.split, str(self.records[0].image.parent)
        return ScanCache(dataset_id, self.records, self.file_stats if reads_labels else self.file_stats[:, 0])

    def with_intensity_mapping(self, mapping: IntensityMapping) -> Self:
        return replace(self, model_mapping=mapping)

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
        image = self.read_image(record.image)
        if record.label is None:
            return image, None
        label = self.read_label(record)
        self._require_same_size(record, image.shape[:2], label.shape)
        return image, label

    def read_label(self, record: Record) -> np.ndarray:
        return self.ignore_nodata(record, self.decode_label(record)[0])

    def ignore_nodata(self, record: Record, label: np.ndarray) -> np.ndarray:
        """Return `label`, a result of `decode_label`, with IGNORE where the record's image has no data."""
        nodata = self.read_nodata(record)
        if nodata is None or nodata.shape != label.shape:  # `check_headers` and `read` report a mismatch
            return label
        return np.where(nodata, np.uint8(IGNORE), label)

    def read_nodata(self, record: Record) -> np.ndarray | None:
        if record in self._records_without_nodata:
            return None
        with self.open_image_file(record) as file:
            nodata = decode_nodata(file, self.configured_mapping)
        if nodata is None and file.may_have_nodata:
            self._records_without_nodata.add(record)
        return nodata

    def open_image_file(self, record: Record) -> AbstractContextManager[ImageFile]:
        return open_image(self.resolve_image_path(record.image))

    def resolve_image_path(self, path: Path) -> Path:
        """Return the image file from which the record image `path` is derived."""
        return path

    def measure_intensities(self, mapping: IntensityMapping) -> list[IntensityStats]:
        """Measure every high-bit-depth image, if a sample of the records contains one."""

        def measure_images(records: Sequence[Record]) -> list[IntensityStats]:
            return measure_file_intensities(mapping, records, self.open_image_file)

        stats = measure_images(sample_evenly(self.records, _PROBED_IMAGE_COUNT))
        if not stats or len(self.records) <= _PROBED_IMAGE_COUNT:
            return stats
        results = self.make_scan_cache(reads_labels=False).map_partitions(
            "intensities",
            mapping.bands,
            compute=lambda partitions: map(measure_images, partitions),
            encode=lambda result: list(set(result)),
            decode=lambda _, entry: list(starmap(IntensityStats, entry)),
        )
        return list(chain(*results))

    def read_image(self, path: Path) -> np.ndarray:
        return read_image(path, self.intensity_mapping)

    def decode_label(self, record: Record) -> tuple[np.ndarray, LabelFileStats]:
        """Return the (H, W) uint8 label before no-data masking, and the statistics of its file."""
        assert record.label is not None
        label, stats = self.table.read(record.label)
        if self.orientation == "stored":
            with open_image(record.image) as image, open_image(record.label) as mask:
                label = apply_orientation(label, self._get_inherited_orientation(image, mask))
        return label, stats

    def get_test_size(self, size: Size, window: int) -> Size | None:
        sides = (self.test_sizes or {}).get(window)
        return None if sides is None else scale_size(size, compute_fit_scale(size, *sides))

    def check_headers(self, record: Record) -> bool:
        """Raise for errors that show without decoding: sizes, limits, truncation, a lossy label.

        Return whether the image has an EXIF orientation that its mask may or may not follow.
        """
        with self.open_image_file(record) as image:
            image.require_complete()
        if record.label is None:
            return False
        with open_image(record.label) as label:
            require_label_format(label)
            label_size = get_oriented_size(label.size, self._get_inherited_orientation(image, label))
            self._require_same_size(record, image.size, label_size)
            label.require_complete()
        is_only_image_tagged = image.orientation != 1 and label.orientation == 1
        return is_only_image_tagged and image.size == image.stored_size and not self.orientation

    def _get_inherited_orientation(self, image: ImageFile, mask: ImageFile) -> int:
        """Return the EXIF orientation that `mask` takes from `image`."""
        return image.orientation if self.orientation == "stored" and mask.orientation == 1 else 1

    def _require_same_size(self, record: Record, image_size: Size, label_size: Size) -> None:
        if image_size == label_size:
            return
        remedy = ""
        with self.open_image_file(record) as image:
            if image_size == label_size[::-1] and image.orientation != 1:
                alternative = "shown" if self.orientation == "stored" else "stored"
                remedy = (
                    "The image has an EXIF orientation. If the masks are aligned with the images as "
                    f"{alternative}, write `orientation: {alternative}` in dataset.yaml."
                )
        raise make_size_error(record, image_size, label_size, remedy)


def make_size_error(record: Record, image_size: Size, label_size: Size, remedy: str = "") -> GeCoError:
    remedy = remedy or "Export the label at the image's size, or remove the pair."
    return GeCoError(
        f"{record.image_file} is {image_size[1]}×{image_size[0]}, but its label {record.label_file} is "
        f"{label_size[1]}×{label_size[0]}. {remedy}"
    )


def _stat_file(path: str | Path | None) -> tuple[int, int, int]:
    try:
        status = os.stat(path or "")
    except OSError:
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def resolve_shared_mapping(
    datasets: Sequence[Dataset], mapping: IntensityMapping, measure: bool = True
) -> IntensityMapping:
    """Complete a model's `mapping` from the datasets' declarations and then, if `measure`, their images."""
    file_datasets = [dataset for dataset in datasets if isinstance(dataset, FileDataset)]
    for key in ("range", "bands"):
        configured = getattr(mapping, key)
        declared = [getattr(dataset.declared_mapping, key) for dataset in file_datasets]
        if configured and declared and all(declared) and configured not in declared:
            raise GeCoError(
                f"INPUT.{key.upper()} is {list(configured)}, but {file_datasets[0].name} has "
                f"`{key}: {list(declared[0])}` in its dataset.yaml. Keep one; a resumed run keeps its value."
            )
    for dataset in file_datasets:
        mapping = mapping.with_defaults(dataset.declared_mapping)
    if mapping.range or not measure:
        return mapping
    stats = []
    for dataset in file_datasets:
        stats += dataset.measure_intensities(dataset.declared_mapping.with_defaults(mapping))
    return replace(mapping, range=intensity.compute_training_range(stats))
