"""Markdown tables, printed and saved row by row."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workers import Measurement


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]  # by column
    measurements: Sequence[Measurement]


class Report:
    def __init__(self, json_file: Path | None) -> None:
        self.json_file = json_file
        self.entries: list[dict[str, Any]] = []
        self._columns: list[str] = []

    def add_row(self, name: str, row: Row) -> None:
        if list(row.cells) != self._columns:
            self._columns = list(row.cells)
            print(f"\n| {' | '.join(self._columns)} |\n{'|---' * len(self._columns)}|")
        print(f"| {' | '.join(row.cells.values())} |", flush=True)
        self._save_entry({"row": name, **asdict(row)})

    def add_failure(self, name: str, error: str) -> None:
        print(error, file=sys.stderr)
        print(f"\n{name} failed: {error.strip().splitlines()[-1]}", flush=True)
        self._columns = []
        self._save_entry({"row": name, "error": error})

    def _save_entry(self, entry: dict[str, Any]) -> None:
        self.entries.append(entry)
        if self.json_file:
            self.json_file.write_text(json.dumps(self.entries, indent=1))


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def format_gibibytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:.2f} GiB"


def format_ratio(numerator: Measurement, denominator: Measurement) -> str:
    """Format the median and the range of the rounds' time ratios."""
    ratios = [a / b for a, b in zip(numerator.seconds, denominator.seconds, strict=True)]
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}×{extremes}"
