"""Opening any dataset in Detectron2's `DatasetCatalog` that has label files."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager

from geco.data.dataset import MAX_CLASSES, Dataset, Record, SemanticClass, normalize_class_name
from geco.data.decoding.image_file import ImageFile
from geco.data.decoding.images import decode_masked_image, decode_nodata, open_image
from geco.data.decoding.intensity import IntensityMapping
from geco.data.decoding.labels import LabelTable
from geco.data.sources.file_dataset import FileDataset, make_size_error
from geco.data.taxonomy.label_spaces import generate_unused_colors
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE


@dataclass(eq=False, repr=False, kw_only=True)
class UriDataset(Dataset):
    """Entries that name their files by `PathManager` URIs, such as a subset of a built-in dataset."""

    table: LabelTable
    intensity_mapping: IntensityMapping = field(default_factory=IntensityMapping)

    def with_intensity_mapping(self, mapping: IntensityMapping) -> Self:
        return replace(self, intensity_mapping=mapping)

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        with self._open_image_file(record) as file:
            image = decode_masked_image(file, self.intensity_mapping)
        label = self.table.read(Path(str(record.label_file)), _read_uri(str(record.label_file)))[0]
        if label.shape != file.size:
            raise make_size_error(record, file.size, label.shape)
        return image.pixels, label if image.nodata is None else np.where(image.nodata, IGNORE, label)

    def read_nodata(self, record: Record) -> np.ndarray | None:
        with self._open_image_file(record) as file:
            return decode_nodata(file, self.intensity_mapping)

    def _open_image_file(self, record: Record) -> AbstractContextManager[ImageFile]:
        return open_image(record.image, _read_uri(str(record.image_file)))


def _read_uri(uri: str) -> bytes:
    try:
        with PathManager.open(uri, "rb") as file:
            return file.read()
    except OSError as error:
        raise GeCoError(f"Cannot read {uri}: {error}. Check the catalog entry that names it.") from error


def open_catalog_dataset(name: str) -> Dataset:
    """Open a dataset whose labels hold indices into its `stuff_classes`, or its `ignore_label`."""
    metadata = MetadataCatalog.get(name)
    names = list(map(str, metadata.get("stuff_classes") or ()))
    if not 0 < len(names) <= MAX_CLASSES or len(set(map(normalize_class_name, names))) < len(names):
        raise GeCoError(
            f"{name} needs from 1 to {MAX_CLASSES} different class names in its metadata, and has {names}. "
            f'Call `MetadataCatalog.get("{name}").set(stuff_classes=[...], ignore_label=255)`.'
        )
    declared_colors = list(metadata.get("stuff_colors") or ())
    colors = declared_colors if len(declared_colors) >= len(names) else generate_unused_colors([])
    classes = tuple(
        SemanticClass(class_name, (int(red), int(green), int(blue)))
        for class_name, (red, green, blue) in zip(names, colors, strict=False)
    )
    values = {index: index for index in range(len(names))} | {metadata.get("ignore_label", IGNORE): IGNORE}
    # This text is hashed by `compute_content_fingerprint`.
    remedy = f"The labels of {name} hold positions in its `stuff_classes`, or its `ignore_label`."

    entries = list(DatasetCatalog.get(name))
    for key in ("file_name", "sem_seg_file_name"):
        if not entries or not all(entry.get(key) for entry in entries):
            raise GeCoError(f"Every entry of {name} must be a dict with `{key}`. Correct its registration.")
    has_uris = any("://" in f"{entry['file_name']} {entry['sem_seg_file_name']}" for entry in entries)
    images = [Path(os.path.abspath(entry["file_name"])) for entry in entries]
    root = os.path.commonpath([image.parent for image in images])
    records = [
        Record(
            image.relative_to(root).with_suffix("").as_posix(),
            entry["file_name"] if has_uris else image,
            entry["sem_seg_file_name"],
        )
        for image, entry in zip(images, entries, strict=True)
    ]
    dataset_type = UriDataset if has_uris else FileDataset
    return dataset_type(name, classes, records, table=LabelTable(values, remedy=remedy))
