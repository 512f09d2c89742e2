"""Short names for the columns of a figure."""

import os
from collections.abc import Sequence
from pathlib import Path


def make_column_titles(columns: Sequence[Path]) -> list[str]:
    """Return the shortest unique suffix of each path, without the file names that all runs have."""
    paths = [Path(os.path.abspath(column)) for column in columns]
    paths = [path.parent if path.name in ("model_final.pth", "labels") else path for path in paths]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        titles = ["/".join(path.parts[-depth:]).removesuffix(".pth") for path in paths]
        if len(set(titles)) == len(set(paths)):
            break
    return make_names_unique(titles)


def make_names_unique(names: Sequence[str]) -> list[str]:
    unique_names: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate.casefold() in map(str.casefold, unique_names):
            number += 1
            candidate = f"{name}_{number}"
        unique_names.append(candidate)
    return unique_names
