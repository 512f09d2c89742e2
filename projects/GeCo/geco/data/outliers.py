"""Sources of outliers, which are objects of no known class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from geco.data.benchmarks.layouts import get_datasets_root
from geco.data.dataset import Dataset, Record, SemanticClass
from geco.data.decoding.images import read_image
from geco.data.loading.coco import CocoMasks
from geco.data.loading.pasting import Outlier, OutlierSource
from geco.data.synthetic.shapes import draw_training_shape
from geco.errors import GeCoError
from geco.utils.sizes import Size


class ShapeOutliers:
    """Generated shapes, of other families than those in `scenes_unknown`."""

    def sample_outlier(self, rng: np.random.Generator) -> Outlier:
        return Outlier(*draw_training_shape(rng))


class CocoOutliers:
    """The objects of the COCO images without a `known` category and without a side below `min_image_size`.

    `directory` holds `annotations/instances_<split>.json` and `<split>/`. `split` defaults to train2017, or
    to val2017 if that is absent.
    """

    def __init__(self, directory: Path, split: str | None, known: Sequence[str], min_image_size: int) -> None:
        self._masks = CocoMasks(directory.expanduser(), split, known, min_image_size)

    def __len__(self) -> int:
        return len(self._masks)

    def __getitem__(self, index: int) -> Outlier:
        path, mask = self._masks[index]
        image = read_image(path)
        if image.shape[:2] != mask.shape:
            raise GeCoError(
                f"{path} is {image.shape[1]}×{image.shape[0]} pixels, but {self._masks.annotation_file} "
                f"lists {mask.shape[1]}×{mask.shape[0]}. Use the images as COCO publishes them."
            )
        return Outlier(image, mask)

    def sample_outlier(self, rng: np.random.Generator) -> Outlier:
        return self[int(rng.integers(len(self)))]


def open_outliers(cfg: CfgNode, classes: Sequence[SemanticClass], split: str | None = None) -> OutlierSource:
    """Open DATASETS.OUTLIERS, excluding images that contain one of `classes`. `split` is a COCO split."""
    name, settings = cfg.DATASETS.OUTLIERS, cfg.INPUT.OUTLIERS
    if name == "scenes":
        return ShapeOutliers()
    aliases = [alias for entry in classes for alias in (entry.name, *entry.includes)]
    directory = Path(name)
    if name == "coco" and ((get_datasets_root() / name).is_dir() or not directory.is_dir()):
        directory = get_datasets_root() / name  # like a registered dataset name
    return CocoOutliers(directory, split, [*settings.KNOWN_CATEGORIES, *aliases], settings.MIN_IMAGE_SIZE)


class PastedDataset(Dataset):
    """A labeled `dataset` with an outlier from `source` in every image, determined by `seed`.

    Use it on source-domain validation images to choose open-set settings.
    """

    def __init__(self, dataset: Dataset, source: OutlierSource, seed: int, scales: Sequence[float]) -> None:
        if not dataset.has_labels:
            raise GeCoError(f"{dataset.name} has no labels. Paste outliers into a dataset that has them.")
        super().__init__(f"{dataset.name}+outliers", dataset.classes, dataset.records, has_anomalies=True)
        self._dataset, self._source, self._seed, self._scales = dataset, source, seed, tuple(scales)

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        image, label = self._dataset.read(record)
        assert label is not None
        rng = np.random.default_rng([self._seed, *map(ord, record.name)])
        return self._source.sample_outlier(rng).paste(image, label, self._scales, rng)

    def get_test_size(self, size: Size, window: int) -> Size | None:
        return self._dataset.get_test_size(size, window)
