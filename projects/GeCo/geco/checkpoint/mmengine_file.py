"""Reading a file that mmengine saved, without mmengine and without running anything from it."""

import ast
import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from geco.checkpoint.format import verify_archive
from geco.errors import GeCoError


class _Placeholder:
    """A placeholder for every class and function that the pickle names; its log history holds several."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path) -> Any:
    """Read the tensors and built-in values at `path`. Any other object becomes an empty placeholder."""
    if not path.is_file():
        raise GeCoError(f"There is no file {path}. Check the path.")
    try:
        with verify_archive(path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
                # Memory-mapped, because the unaveraged weights and the optimizer state are never read.
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise GeCoError(
            f"{path} holds Python objects that the authors' training code does not write, and that are never "
            "loaded. Pass the file as that code saved it."
        ) from error


def parse_config_values(text: str) -> dict[str, Any]:
    """Extract the literals of a Python config by dotted name. `text` is parsed, never executed."""
    assignments = (node for node in ast.parse(text).body if isinstance(node, ast.Assign))
    return dict(
        pair for node in assignments for pair in _iterate_literals(ast.unparse(node.targets[0]), node.value)
    )


def _iterate_literals(name: str, node: ast.expr) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Call):  # mmengine writes every mapping as dict(key=value)
        for keyword in node.keywords:
            yield from _iterate_literals(f"{name}.{keyword.arg}", keyword.value)
    else:
        with contextlib.suppress(ValueError):
            yield name, ast.literal_eval(node)
