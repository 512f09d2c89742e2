"""A run's scalars, in Detectron2's `metrics.json` (JSON lines) and in a TensorBoard event file."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from geco.engine.run_directory import RunDirectory
from geco.utils.console import escape_surrogates

_LINE_PREFIX = b'{"iteration": '


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return one dict per line of `path`, skipping lines truncated by a kill or a full disk."""
    return list(filter(None, map(_parse_line, _read_lines(path))))


def _read_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def _parse_line(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(line), dict) and isinstance(values.get("iteration"), int):
            return values
    return None


def _precedes_resume_step(line: bytes, start_step: int) -> bool:
    """Return False for the steps that a resumed run repeats and for truncated lines; True for a user's."""
    if values := _parse_line(line):
        return bool(values["iteration"] < start_step)
    return not _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])


class MetricsWriter:
    """Writes synchronously. PyTorch's `SummaryWriter` uses a background thread, which a full disk kills."""

    def __init__(self, directory: RunDirectory, start_step: int) -> None:
        self._path = path = directory.metrics_path
        lines = _read_lines(path) if start_step else []
        directory.write_file(
            path, b"".join(line + b"\n" for line in lines if _precedes_resume_step(line, start_step))
        )
        events_path = path.with_name(f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self._events = RecordWriter(events_path.open("wb", buffering=0))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=start_step, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, iteration: int, scalars: Mapping[str, float]) -> None:
        """Append `scalars` under the zero-based `iteration`."""
        with self._path.open("a") as file:
            file.write(json.dumps({"iteration": iteration, **scalars}) + "\n")
        values = [Summary.Value(tag=escape_surrogates(name), simple_value=scalars[name]) for name in scalars]
        self._add_event(step=iteration, summary=Summary(value=values))

    def close(self) -> None:
        self._events.close()

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
