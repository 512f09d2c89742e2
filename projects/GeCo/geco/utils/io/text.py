"""Text, JSON and CSV files."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from geco.errors import GeCoError


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise GeCoError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return (line number, stripped line) for each nonblank line of `path`."""
    try:
        lines = enumerate(read_file(path).decode("utf-8-sig").splitlines(), 1)
    except UnicodeError as error:
        raise GeCoError(f"{path} is not UTF-8 text. Save it again with that encoding.") from error
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_file(path), object_hook=object_hook)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise GeCoError(
            f"{path} is not valid JSON in UTF-8, or has an unexpected structure: {error}."
        ) from error


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_format_cell, row) for row in rows)
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # otherwise a spreadsheet would run the name as a formula
    return round(value, 4) if isinstance(value, float) else value
