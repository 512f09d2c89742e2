"""Fingerprints that identify a dataset wherever it is copied.

Checkpoints and studies store them, so the hashed bytes must not change.
"""

import hashlib
from contextlib import suppress
from itertools import repeat

from geco.data.dataset import Dataset, sample_evenly
from geco.data.decoding.labels import LabelTable
from geco.data.sources.file_dataset import FileDataset
from geco.errors import GeCoError
from geco.utils.devices import count_available_cores
from geco.utils.io import compute_file_digest
from geco.utils.prefetch import prefetch

_HASHED_LABEL_COUNT = 8
_HASHED_DEFAULT_REMEDY = "Restore the publisher's label file, which holds ids; GeCo needs no conversion."


def compute_fingerprint(dataset: Dataset) -> str:
    """Hash the record names, the file sizes and a few decoded labels.

    A checkpoint of format 1 stores the prefix without the labels.
    """
    file_hash, label_hash = hashlib.sha256(), hashlib.sha256()
    file_sizes = dataset.file_stats[..., 0].tolist() if isinstance(dataset, FileDataset) else repeat(())
    for record, sizes in zip(dataset.records, file_sizes, strict=False):
        file_hash.update(ascii((record.name, [size for size in sizes if size >= 0] or dataset.name)).encode())
    if isinstance(dataset, FileDataset) and dataset.has_labels:
        for record in sample_evenly(dataset.records, _HASHED_LABEL_COUNT):
            with suppress(GeCoError):  # validation reports it, together with all other errors
                label_hash.update(dataset.read_label(record).tobytes())
    return f"{len(dataset.records)} images, {file_hash.hexdigest()[:16]}, labels {label_hash.hexdigest()[:8]}"


def compute_content_fingerprint(dataset: Dataset) -> str:
    """Extend `compute_fingerprint` by the classes and, for a user's dataset, its options and file contents.

    A benchmark's files are not edited, and hashing them would take minutes.
    """
    content_hash = hashlib.sha256(ascii((compute_fingerprint(dataset), dataset.classes)).encode())
    if isinstance(dataset, FileDataset) and not dataset.is_benchmark:
        content_hash.update(_serialize_read_options(dataset).encode())
        paths = [path for record in dataset.records for path in (record.image, record.label) if path]
        for file_digest in prefetch(compute_file_digest, paths, min(8, count_available_cores())):
            content_hash.update(file_digest.encode())
    return content_hash.hexdigest()[:32]


def _serialize_read_options(dataset: FileDataset) -> str:
    """Return the stored form, whose names are fixed independently of the classes' field names."""
    table, mapping = dataset.table, dataset.declared_mapping
    remedy = _HASHED_DEFAULT_REMEDY if table.remedy == LabelTable.remedy else table.remedy
    return (
        f"(LabelTable(values={table.values}, colors={table.colors}, grey_is_value={table.gray_is_value}, "
        f"others={table.default_index}, description=None, remedy={remedy!a}, background={table.background}, "
        f"has_declared_colors={table.has_declared_colors}, states_255={table.declares_255}), "
        f"Levels(range={mapping.range}, bands={mapping.bands}), {dataset.orientation!a})"
    )
