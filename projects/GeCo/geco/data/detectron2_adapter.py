"""GeCo's datasets in the form that Detectron2's `DatasetMapper` and `SemSegEvaluator` read.

Both open their files through `PathManager`, and expect class indices. So a catalog entry names its label by a
URI, `geco://DATASET/label/RECORD.png`, which is converted in memory when it is opened.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from detectron2.evaluation import sem_seg_evaluation
from detectron2.utils.file_io import PathHandler
from PIL import Image

from geco.data.benchmarks.readers import HalfSizeDataset
from geco.data.dataset import Dataset, Record, SemanticClass
from geco.data.sources.file_dataset import FileDataset
from geco.utils.label_values import IGNORE, OUTLIER

URI_PREFIX = "geco://"
# For `MetadataCatalog`, of a dataset that marks only anomalies.
ANOMALY_CLASSES = (SemanticClass("inlier", (0, 0, 0)), SemanticClass("anomaly", (255, 0, 0)))


class CatalogUri(str):
    """A URI whose unpickling imports `geco.data`, which registers the handler in a worker process."""


class CatalogPathHandler(PathHandler):
    """Serves images and labels as PNG streams. `find_dataset` opens a dataset in a worker process."""

    def __init__(self, find_dataset: Callable[[str], Dataset]) -> None:
        super().__init__()
        self._find_dataset = find_dataset
        self._indices: dict[str, tuple[Dataset, dict[str, Record]]] = {}

    def list_entries(self, dataset: Dataset) -> list[dict[str, str]]:
        """Return the entries for `DatasetCatalog`. An image that Detectron2 can read keeps its file path."""
        self._index_records(dataset)
        entries = []
        for record in dataset.records:
            image_uri, label_uri = (
                CatalogUri(f"{URI_PREFIX}{dataset.name}/{role}/{record.name}.png")
                for role in ("image", "label")
            )
            file_name = str(record.image) if _is_image_file(dataset, record) else image_uri
            entry = {"image_id": record.name, "file_name": file_name}
            entries.append(entry | {"sem_seg_file_name": label_uri} if dataset.has_labels else entry)
        return entries

    def _index_records(self, dataset: Dataset) -> None:
        self._indices[dataset.name] = dataset, {record.name: record for record in dataset.records}

    def _get_supported_prefixes(self) -> list[str]:
        return [URI_PREFIX]

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> io.BytesIO:
        if mode != "rb":
            raise io.UnsupportedOperation(f"Cannot open {path} with mode={mode!r}. Use mode='rb'.")
        dataset_name, role, record_name = path.removeprefix(URI_PREFIX).removesuffix(".png").split("/", 2)
        if dataset_name not in self._indices:
            self._index_records(self._find_dataset(dataset_name))
        dataset, records = self._indices[dataset_name]
        record = records[record_name]
        pixels = dataset.read(record)[0] if role == "image" else _read_catalog_label(dataset, record)
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "PNG", compress_level=0)
        stream.seek(0)
        return stream


def _is_image_file(dataset: Dataset, record: Record) -> bool:
    """Return whether `dataset.read` returns the pixels of the file `record.image`, at their stored size."""
    is_stored = isinstance(dataset, FileDataset) and dataset.resolve_image_path(record.image) == record.image
    return is_stored and not isinstance(dataset, HalfSizeDataset)


def _read_catalog_label(dataset: Dataset, record: Record) -> np.ndarray:
    """Return class indices with anomalies as IGNORE or, without classes, indices into ANOMALY_CLASSES."""
    label = dataset.read_label(record) if _is_image_file(dataset, record) else dataset.read(record)[1]
    assert label is not None
    if dataset.classes:
        return np.where(label < len(dataset.classes), label, IGNORE)
    return np.where(label == IGNORE, label, label == OUTLIER)


class _NumpyWithAliases:
    int, float = int, float

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def restore_numpy_aliases() -> None:
    """Restore `np.int` and `np.float`, which Detectron2 0.6 uses, only in `SemSegEvaluator`'s module."""
    sem_seg_evaluation.np = _NumpyWithAliases()
