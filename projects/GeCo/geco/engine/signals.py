"""Graceful shutdown on SIGTERM, SIGHUP and SIGINT."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handle_stop_signals(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback(signal_number)` instead of terminating. Has no effect outside the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    # Windows has no SIGHUP, and `nohup` leaves it ignored.
    if is_main_thread and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda signum, _: callback(signum)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
