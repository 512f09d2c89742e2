"""Argument parsing and error handling that the command functions share."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.data import DatasetCatalog
from tqdm import tqdm

from geco.config import Overrides, validate_overrides
from geco.data.catalog import parse_dataset_name
from geco.errors import GeCoError
from geco.utils.console import log_to_console
from geco.utils.io import format_os_error

PathLike = str | os.PathLike[str]
OneOrMore = PathLike | Sequence[PathLike]


def command[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to log to the console, raise GeCoError for user errors and restore global state."""

    @functools.wraps(function)
    def run_function(*args: P.args, **kwargs: P.kwargs) -> R:
        # Otherwise the first progress bar of a download or an export starts a permanent thread.
        monitor_interval, tqdm.monitor_interval = tqdm.monitor_interval, 0
        try:
            with log_to_console(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                return function(*args, **kwargs)
        except OSError as error:
            raise GeCoError(format_os_error(error)) from error
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise GeCoError(
                    f"There is not enough memory ({str(error).partition('. ')[0]}). "
                    "Reduce the batch size, the crop size, the test scales or the model's widths."
                ) from error
            raise
        finally:
            tqdm.monitor_interval = monitor_interval

    return run_function


def parse_names(values: OneOrMore, argument: str) -> list[str]:
    """Return `values` as a list. Reject "": an unset shell variable would mean the current directory."""
    names = [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]
    if "" in names:
        raise GeCoError(f"{argument} is empty. Pass a value, or omit it.")
    return names


def parse_paths(values: OneOrMore, argument: str) -> list[Path]:
    return [Path(os.path.expanduser(name)) for name in parse_names(values, argument)]


def parse_path(value: PathLike, argument: str) -> Path:
    return parse_paths(value, argument)[0]


def get_dataset_id(name: str) -> str:
    """Return the manifest's input id for a dataset, which is the same for every spelling of its path."""
    path, split = parse_dataset_name(name)
    return name if name in DatasetCatalog else os.path.realpath(os.path.expanduser(path)) + split


def get_checkpoint_id(checkpoint: Path, output: Path) -> str:
    """Return the path of `checkpoint` relative to `output`, so that a newer version is the same input."""
    return os.path.relpath(os.path.realpath(checkpoint), os.path.realpath(output.parent))


def merge_arguments(
    overrides: Overrides, device: object, scale: float | None = None, **arguments: tuple[str, Any]
) -> dict[str, Any]:
    """Merge `overrides` with each argument's (config key, value), except None. Raise if they conflict."""
    merged = validate_overrides(overrides)
    arguments["--device"] = "MODEL.DEVICE", None if device is None else str(device)
    arguments["--scale"] = "INPUT.SCALE", scale
    for argument, (key, value) in arguments.items():
        if value is None:
            continue
        value = validate_overrides({key: value}, argument)[key]
        if merged.setdefault(key, value) != value:
            raise GeCoError(f"{argument} gives {value!r}, but --set {key} gives {merged[key]!r}. Keep one.")
    return merged
