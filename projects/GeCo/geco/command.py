"""Process-wide setup for commands, which library calls must not apply to their host program."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from geco.errors import GeCoError, explain_missing_detectron2
from geco.utils.io import format_os_error

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def run_command(command: Callable[[], object], requires_stdout: bool = False) -> None:
    """Run `command` with logging and a tuned allocator. A user error becomes a message and an exit status.

    A closed or full stdout does not stop `command`. A full one is an error only if `requires_stdout`.
    """
    keep_freed_memory()
    # A full garbage collection of all imported objects takes seconds, both periodically and on exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_final_collection)
    stdout, stderr = _FaultTolerantStream(sys.stdout), _FaultTolerantStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            with explain_missing_detectron2():
                from geco.utils.console import log_to_console

            with log_to_console(always=True):
                command()
            stdout.flush()
            if requires_stdout and stdout.error and not isinstance(stdout.error, BrokenPipeError):
                raise GeCoError(f"The report could not be printed: {stdout.error.strerror}.")
        except (GeCoError, OSError) as error:
            print(f"geco: {format_os_error(error) if isinstance(error, OSError) else error}", file=sys.stderr)
            sys.exit(getattr(error, "exit_status", 1))
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            stdout.flush()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel: their page faults cost a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _skip_final_collection() -> None:
    gc.freeze()
    _redirect_to_null(2)  # Triton would report the frozen objects as leaks


def _redirect_to_null(descriptor: int) -> None:
    with open(os.devnull, "w") as null_file:
        os.dup2(null_file.fileno(), descriptor)


class _FaultTolerantStream:
    """A stream that escapes what it cannot encode, and drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115  # None if the shell closed it
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._call_guarded(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._call_guarded(self._stream.flush)

    def _call_guarded(self, function: Callable[..., object], *arguments: str) -> None:
        try:
            function(*arguments)
        except OSError as error:
            self.error = error
            # Otherwise Python flushes the buffer again on exit, and exits with status 120.
            with suppress(OSError):
                _redirect_to_null(self._stream.fileno())
