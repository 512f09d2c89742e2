"""The exceptions that commands print without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class GeCoError(Exception):
    """An error that the user can fix. The message names the file, the cause and the remedy."""

    exit_status = 1


class Interrupted(GeCoError):
    """A run stopped gracefully after a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class MissingDependencyError(GeCoError, ModuleNotFoundError):
    """A required package is not installed."""


@contextmanager
def explain_missing_detectron2() -> Iterator[None]:
    """Add the install command to a failed import of Detectron2, which pip does not install with GeCo."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "detectron2":
            raise
        raise MissingDependencyError(
            f"Detectron2 is not installed ({error}), and PyPI has no package of it. "
            "Run `make env` in GeCo's checkout, or build it here, with git and a C++ compiler:\n"
            '  pip install "setuptools<82" wheel ninja\n'
            "  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"
        ) from None


def format_truncated_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the first `max_items` of `items`, and count the rest."""
    rest = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + rest
