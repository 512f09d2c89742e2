"""Detecting errors that show only across all labels of a dataset."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from geco.data.dataset import Dataset
from geco.data.decoding.labels import LabelFileStats, LabelTable
from geco.data.sources.file_dataset import FileDataset
from geco.data.taxonomy.label_spaces import LABEL_IDS, TRAIN_IDS
from geco.data.validation.scan import ScanResult
from geco.errors import format_truncated_list
from geco.utils.label_values import IGNORE, OUTLIER, Color

_NODATA_HINT = (
    "Pixels that an image marks as no data are ignored too: to use them, save it without transparency "
    "and without GDAL_NODATA."
)


def find_label_problems(dataset: Dataset, result: ScanResult) -> list[str]:
    """Return the first problem that the scanned labels show in combination, if any."""
    if not dataset.has_labels:
        return []
    if not result.counts[:IGNORE].any():
        return [
            f"Every pixel of {dataset.name} is ignored. The value 255 is ignored unless a class has "
            f"`value: 255`; check that, and `ignore`, in dataset.yaml. {_NODATA_HINT}"
        ]
    if not dataset.classes and not result.counts[OUTLIER]:
        return [
            f"{dataset.name} has no anomalous pixel, so there is nothing to evaluate. Check which value "
            "marks anomalies in its labels; masks of 0 and 255 need `anomaly: [255]` in dataset.yaml."
        ]
    if not (isinstance(dataset, FileDataset) and dataset.table.description_file):
        return []
    return [
        *_detect_binary_masks(dataset, result.label_stats),
        *_detect_train_ids(dataset.table, result.label_stats),
        *_detect_palette_conflicts(dataset.table, result.label_stats),
    ][:1]


def get_orientation_warnings(result: ScanResult) -> list[str]:
    warning = (
        f"{format_truncated_list(result.ambiguous_images, 20)}: the EXIF orientation does not change the "
        "size, so it is unknown whether the masks follow it. They are assumed to be aligned with the images "
        "as displayed. In dataset.yaml, write `orientation: shown` if so, and else `orientation: stored`."
    )
    return [warning] if result.ambiguous_images else []


def list_present_classes(dataset: Dataset, result: ScanResult) -> list[str]:
    return [entry.name for index, entry in enumerate(dataset.classes) if result.counts[index]]


def format_single_class_problem(dataset_name: str, class_name: str, declared_count: int) -> str:
    cause = (
        "dataset.yaml declares no other: list the background too, as in `classes: [background, crack]`"
        if declared_count == 1
        else "the masks are probably blank, or drawn only in their transparency: export them again"
    )
    return (
        f"The labels of {dataset_name} hold only one class, {class_name!r}, so there is nothing to learn; "
        f"{cause}. In masks of 0 and 255, the second class needs `value: 255`. {_NODATA_HINT}"
    )


def _detect_binary_masks(dataset: FileDataset, labels: Mapping[LabelFileStats, Path]) -> Iterator[str]:
    """Report an undeclared 255 that occurs only beside 0. As a void value it would occur beside classes."""
    table = dataset.table
    with_255 = {stats: path for stats, path in labels.items() if 255 in stats.values}
    if table.declares_255 or not with_255 or any(stats.values - {0, 255} for stats in with_255):
        return
    if len(dataset.classes) > 1:
        white_index = table.colors.get((255, 255, 255), IGNORE)
        name = dataset.classes[white_index if white_index < len(dataset.classes) else 1].name
        values = "[1, 255]" if any(1 in stats.values for stats in labels) else "255"
        declaration = f"{{name: {name}, value: {values}}}"
    elif dataset.has_anomalies:
        declaration = "anomaly: [255]"
    else:
        return
    yield (
        f"{next(iter(with_255.values()))} and similar labels are probably masks of 0 and 255, and 255 is "
        f"ignored unless it is declared. In {table.description_file}, write `{declaration}`, or "
        "`ignore: [255]` if those pixels are unlabeled."
    )


def _detect_train_ids(table: LabelTable, labels: Mapping[LabelFileStats, Path]) -> Iterator[str]:
    """Report train ids that are declared as label ids, as which 0 to 18 have no vegetation, sky or car."""
    values = frozenset().union(*(stats.values for stats in labels))
    is_suspect = LABEL_IDS.values.items() <= table.values.items() and values <= TRAIN_IDS.values.keys()
    if is_suspect and any(table.values[value] == IGNORE for value in values):
        yield (
            f"{next(iter(labels.values()))} and all other labels hold only values up to 18, and 255. "
            f"Those are Cityscapes train ids, but label ids are declared. In {table.description_file}, write "
            "`classes: cityscapes`."
        )


def _detect_palette_conflicts(table: LabelTable, labels: Mapping[LabelFileStats, Path]) -> Iterator[str]:
    """Compare only minimal palettes, whose order is arbitrary. Two tools' fixed palettes may well differ."""
    first_uses: dict[int, tuple[Color, Path]] = {}
    for stats, path in labels.items():
        for value, color in stats.palette if stats.has_minimal_palette else ():
            first_color, first_path = first_uses.setdefault(value, (color, path))
            if first_color != color:
                yield (
                    f"Each label has a palette of its own: the value {value} is {list(first_color)} in "
                    f"{first_path} and {list(color)} in {path}. Declare each class's `color` in "
                    f"{table.description_file}, so that the labels are read by color."
                )
