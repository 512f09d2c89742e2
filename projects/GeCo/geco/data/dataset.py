"""The dataset interface that training and evaluation use, for every source of pixels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from geco.data.decoding.intensity import IntensityMapping
from geco.errors import GeCoError
from geco.utils.label_values import OUTLIER, Color
from geco.utils.sizes import Size

MAX_CLASSES = OUTLIER  # class indices stop below the reserved values


def normalize_class_name(name: str) -> str:
    """Return the form in which class names are compared: `Traffic_Light` becomes `traffic light`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold().strip())


@dataclass(frozen=True)
class SemanticClass:
    name: str
    color: Color  # for display
    includes: tuple[str, ...] = ()  # a model's classes that count as this one
    mirror: str = ""  # its class after a horizontal flip, if the name does not imply it


class Record(NamedTuple):
    """One sample's files. They may be strings, since constructing half a million `Path`s takes seconds."""

    name: str  # the image's relative path without its suffix, unique in the dataset
    image_file: str | Path
    label_file: str | Path | None

    @property
    def image(self) -> Path:
        return Path(self.image_file)

    @property
    def label(self) -> Path | None:
        return None if self.label_file is None else Path(self.label_file)


@dataclass(eq=False, repr=False)
class Dataset:
    """Images with their labels. Subclasses implement `read`, which must be thread-safe."""

    name: str  # as the user typed it
    classes: tuple[SemanticClass, ...]  # empty if only anomalies are marked; inliers are then 0
    records: Sequence[Record]
    has_labels: bool = True
    has_anomalies: bool = False
    server: str | None = None  # the evaluation server of a split without labels: "cityscapes" or "acdc"

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (H, W, 3) uint8 RGB image and its (H, W) uint8 label of class indices.

        The label is OUTLIER on anomalies, and IGNORE on void pixels and where the image has no data.
        In a dataset with anomalies, any other value past the last class marks an inlier without a class.
        """
        raise NotImplementedError

    def read_label(self, record: Record) -> np.ndarray:
        """Return the label of `read`. Requires `has_labels`."""
        label = self.read(record)[1]
        assert label is not None
        return label

    def read_nodata(self, record: Record) -> np.ndarray | None:
        """Return the (H, W) mask of the image's pixels without data, or None if there is no such pixel."""
        return None

    def get_test_size(self, size: Size, window: int) -> Size | None:
        """Return the published protocol's input size for an image of `size` and a model with this `window`.

        None selects the checkpoint's rule. Metrics are always computed at the size of the label.
        """
        return None

    def with_intensity_mapping(self, mapping: IntensityMapping) -> Self:
        """Return the dataset decoded with a model's `mapping`, over which dataset.yaml takes precedence."""
        return self


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return up to `max_count` evenly spaced items, since neighbors are often frames of one video."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items)), dtype=int)]


def raise_problems(dataset_name: str, problems: Sequence[str]) -> None:
    """Raise a GeCoError with the first three `problems`, if there are any."""
    lines = list(problems[:3])
    if len(problems) > len(lines):
        lines.append(f"{dataset_name} has {len(problems):,} problems so far; `geco check` lists them all.")
    if lines:
        raise GeCoError("\n".join(lines))
