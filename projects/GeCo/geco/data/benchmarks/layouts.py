"""Opening a benchmark from a declaration of its published directory layouts."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from geco.data.dataset import SemanticClass
from geco.data.decoding.images import IMAGE_SUFFIXES
from geco.data.decoding.labels import LabelTable
from geco.data.sources.file_dataset import FileDataset, TestSizes
from geco.data.sources.listing import Listing, find_directories, list_files, pair_files
from geco.data.taxonomy.label_spaces import CITYSCAPES_CLASSES
from geco.errors import GeCoError, format_truncated_list

# Maps the image and label listings to the names to exclude, by reason.
ExclusionFinder = Callable[[Listing, Listing], dict[str, set[str]]]


def get_datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS") or "datasets").expanduser()


@dataclass(frozen=True)
class FilePattern:
    """The images or the labels of a benchmark."""

    directories: str  # relative paths, with `|` between alternatives
    pattern: str = "(.+)"  # matches a relative path without its suffix, and captures the name to pair by
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES

    def find_files(self, root: Path) -> Listing:
        """List the files of all matching directories, since archives may have been unzipped separately."""
        listing: Listing = {}
        for directory in find_directories(root, self.directories.split("|")):
            for name, paths in list_files(directory, self.pattern, self.suffixes).items():
                listing.setdefault(name, []).extend(paths)
        return listing


@dataclass(frozen=True)
class Layout:
    images: FilePattern
    labels: FilePattern | None
    table: LabelTable
    labeled_only: bool = False  # the images belong to a larger dataset, of which the labels select some

    def __str__(self) -> str:
        parts = {"images": self.images, "labels": self.labels}
        return " and ".join(
            f"{role} in {files.directories.replace('|', '/ or ')}/" for role, files in parts.items() if files
        )


@dataclass(frozen=True)
class Benchmark:
    directories: str  # under $DETECTRON2_DATASETS, with `|` between alternatives
    url: str
    layouts: tuple[Layout, ...]  # the first that is on disk is read
    image_count: int | None = None  # of a complete copy, after the exclusions
    classes: tuple[SemanticClass, ...] = CITYSCAPES_CLASSES
    has_anomalies: bool = False
    server: str | None = None
    test_sizes: TestSizes | None = None
    find_exclusions: ExclusionFinder | None = None
    dataset_type: type[FileDataset] = FileDataset

    def open(self, name: str) -> FileDataset:
        layout, images, labels = self._find_layout(name)
        if layout.labeled_only:
            images = {key: paths for key, paths in images.items() if key in labels}
        warnings = []
        for reason, keys in (self.find_exclusions(images, labels) if self.find_exclusions else {}).items():
            if excluded := sorted(key for key in keys if key in images or key in labels):
                warnings.append(f"Excluded {len(excluded)} {reason}: {format_truncated_list(excluded)}.")
            for key in excluded:
                images.pop(key, None)
                labels.pop(key, None)
        label_directory = Path(layout.labels.directories.partition("|")[0] if layout.labels else "")
        records, problems = pair_files(images, labels if layout.labels else None, label_directory)
        if self.image_count is not None and len(records) != self.image_count:
            warnings.append(f"This copy has {len(records):,} usable images; expected {self.image_count:,}.")
        if not records and not problems:
            problems.append(f"{name} has no usable image. Download the complete dataset from {self.url}.")
        return self.dataset_type(
            name,
            self.classes,
            records,
            has_labels=layout.labels is not None,
            has_anomalies=self.has_anomalies,
            server=self.server,
            table=layout.table,
            problems=tuple(problems),
            warnings=tuple(warnings),
            test_sizes=self.test_sizes,
            is_benchmark=True,
        )

    def _find_layout(self, name: str) -> tuple[Layout, Listing, Listing]:
        roots = [get_datasets_root().absolute() / directory for directory in self.directories.split("|")]
        reason = "that directory does not exist"
        for root in filter(os.path.isdir, roots):
            reason = "found no images"
            for layout in self.layouts:
                if images := layout.images.find_files(root):
                    labels = layout.labels.find_files(root) if layout.labels else {}
                    if labels or layout.labels is None:
                        return layout, images, labels
                    reason = "found the images but no labels"
        expected = "; or ".join(dict.fromkeys(map(str, self.layouts)))
        raise GeCoError(
            f"{name} is missing. Searched {' and '.join(map(str, roots))} for {expected}, but {reason}. "
            f"Download it from {self.url} and unzip it there, or set DETECTRON2_DATASETS to the directory "
            f"that holds {roots[0].name}/."
        )
