"""The report of `geco check`, which decodes an entire dataset and lists every problem."""

from dataclasses import dataclass, field, replace
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from geco.data.dataset import Dataset
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.splits import list_held_out_splits, select_split
from geco.data.validation import consistency
from geco.data.validation.overlap import find_overlaps
from geco.data.validation.scan import count_label, decode_image, read_headers, scan_records
from geco.utils.label_values import IGNORE, OUTLIER


@dataclass(frozen=True)
class CheckReport:
    name: str
    images: int = 0
    pixels: dict[str, int] = field(default_factory=dict)  # by class name, at the stored resolution
    ignored: int = 0
    anomalies: dict[str, int] = field(default_factory=dict)  # `inliers` and `anomalous`, if they are marked
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)  # image counts

    @property
    def is_usable(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        counts = {"images": self.images, "pixels": self.pixels, "ignored": self.ignored, **self.anomalies}
        optional = {"notes": self.warnings, "splits": self.splits}
        return counts | {"problems": self.problems} | {key: value for key, value in optional.items() if value}

    def print(self) -> None:
        console = Console()
        if total := self.ignored + sum((self.anomalies or self.pixels).values()):
            table = Table("Class", Column("Pixels", justify="right"), Column("Fraction", justify="right"))
            for section in (self.pixels, self.anomalies | {"ignored": self.ignored}):
                for name, pixels in section.items():
                    table.add_row(Text(name), f"{pixels:,}", f"{pixels / total:.2%}")
                table.add_section()
            console.print(table)
        status = "no problem" if self.is_usable else _format_count(len(self.problems), "problem")
        splits = ", ".join(f"{name} {count:,}" for name, count in self.splits.items())
        summary = f"{self.name}: {_format_count(self.images, 'image')}{splits and f' ({splits})'}, {status}."
        for lines, style in ((self.warnings, "yellow"), (self.problems, "red"), ([summary], "bold")):
            for line in lines:
                console.print(Text(line, style), soft_wrap=True)  # unwrapped paths can be copied


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def build_report(dataset: Dataset) -> CheckReport:
    problems, warnings, splits = [], [], {}
    if isinstance(dataset, FileDataset):
        problems, warnings = list(dataset.problems), list(dataset.warnings)
        splits = {
            name: replace(dataset, name=f"the split {name}", records=records)
            for name, records in dataset.splits.items()
        }
        if training := select_split(splits, "train"):
            held_out = [splits[name] for name in list_held_out_splits(splits) if name != training]
            warnings += [overlap.format_warning() for overlap in find_overlaps([splits[training]], held_out)]
        if dataset.intensity_mapping.range:
            black, white = dataset.intensity_mapping.range
            warnings.append(f"High-bit-depth images are read with {black:g} as black and {white:g} as white.")
    result = scan_records(dataset, dataset.records, [count_label, read_headers, decode_image])
    # Dataset-wide checks are inconclusive if some files could not be read.
    problems = [*problems, *result.problems] or consistency.find_label_problems(dataset, result)
    counts, present = result.counts, consistency.list_present_classes(dataset, result)
    if not problems and len(present) == 1 and not counts[OUTLIER]:
        problems = [consistency.format_single_class_problem(dataset.name, present[0], len(dataset.classes))]
    anomalies = {"inliers": int(counts[:OUTLIER].sum()), "anomalous": int(counts[OUTLIER])}
    return CheckReport(
        dataset.name,
        images=len(dataset.records),
        pixels={entry.name: int(counts[index]) for index, entry in enumerate(dataset.classes)},
        ignored=int(counts[IGNORE]),
        anomalies=anomalies if dataset.has_anomalies else {},
        problems=problems,
        warnings=warnings + consistency.get_orientation_warnings(result),
        splits={name: len(split.records) for name, split in splits.items()},
    )
