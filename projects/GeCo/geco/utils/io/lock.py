"""Inter-process locks on directories."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from geco.errors import GeCoError
from geco.utils.io.atomic import make_directory

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524)  # Linux's ENOTSUPP
_LEASE_SECONDS, _HEARTBEAT_SECONDS = 30.0, 1.0


@contextmanager
def lock_directory(directory: Path, message: str, name: str = "") -> Iterator[None]:
    """Create `directory` and hold its lock `name`. If it is taken, raise GeCoError with `message`.

    Directories created here are removed again if nothing was written to them.
    """
    with ExitStack() as stack:
        for path in (*reversed(directory.parents), directory):
            if not os.path.lexists(path):
                stack.callback(_call_ignoring_os_error, path.rmdir)
        make_directory(directory)
        try:
            _acquire_lock(directory / (f".geco-lock-{name}" if name else ".geco-lock"), stack)
        except Timeout:
            raise GeCoError(
                f"{message} in {directory}. Wait for it, stop it, or choose another --output."
            ) from None
        except OSError as error:
            raise GeCoError(
                f"Cannot write in {directory}: {error.strerror}. Choose another --output."
            ) from error
        yield


def _acquire_lock(path: Path, stack: ExitStack) -> None:
    """Hold the kernel's lock until `stack` closes or, on a file system that has none, a lease."""
    try:
        stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        _call_ignoring_os_error(path.unlink)
        _acquire_lease(path.with_suffix(".lease"), stack)
    else:
        # Unlink before the release, so that it is never the next holder's file. This fails on Windows.
        stack.callback(_call_ignoring_os_error, path.unlink)


def _acquire_lease(path: Path, stack: ExitStack) -> None:
    """Take a lease. A killed holder's expires at once on its host, and after `_LEASE_SECONDS` elsewhere."""
    modification_times = set()

    def has_heartbeat() -> bool:
        with suppress(OSError):
            modification_times.add(path.stat().st_mtime_ns)
        return len(modification_times) > 1

    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS)
    stack.enter_context(lease.acquire(timeout=2 * _LEASE_SECONDS, cancel_check=has_heartbeat))


def _call_ignoring_os_error(function: Callable[[], None]) -> None:
    with suppress(OSError):
        function()
