"""Progress bars and logging."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from detectron2.utils import comm
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False)


def make_progress_bar() -> Progress:
    """Return a progress bar that is shown only on the main process's terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not (comm.is_main_process() and console.is_terminal),
    )


def track_progress[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    with make_progress_bar() as bar:
        yield from bar.track(items, total=total, description=description)


class _ConsoleHandler(logging.Handler):
    """A handler that prints above a running progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if comm.is_main_process():
            console.print(record.getMessage(), soft_wrap=True, emoji=False)


@contextmanager
def log_to_console(always: bool = False) -> Iterator[None]:
    """Print GeCo's log in this context; unless `always`, only if the host has not configured logging."""
    logger = logging.getLogger("geco")
    with ExitStack() as stack:
        if always or not logger.hasHandlers():
            stack.enter_context(_attach_handler(logger, _ConsoleHandler()))
            # Detectron2's tracebacks go only to the log file.
            stack.enter_context(_attach_handler(logging.getLogger("detectron2"), logging.NullHandler()))
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
            stack.callback(logger.setLevel, logging.NOTSET)
        yield


@contextmanager
def _attach_handler(logger: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def escape_surrogates(text: str) -> str:
    """Escape the surrogates of a non-UTF-8 file name, which fonts, tables and event files reject."""
    return text.encode(errors="backslashreplace").decode()


class _FileHandler(logging.FileHandler):
    """Ignores OSError: the run reports a full disk once, whereas logging prints a traceback per record."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _attach_handler(logging.root, handler):
        yield
