"""Atomic writes of files and groups of files."""

import errno
import itertools
import logging
import os
import secrets
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from geco.errors import GeCoError

logger = logging.getLogger(__name__)


@contextmanager
def stage_file(path: Path, tag: str = "") -> Iterator[Path]:
    """Yield a partial file for `commit_files`, and delete it on exit. Its errors are reported for `path`."""
    make_directory(path.parent)
    partial_path = _make_partial_path(path, tag)
    try:
        yield partial_path
    except OSError as error:
        if error.filename not in (None, str(partial_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial_path.unlink(missing_ok=True)


def commit_files(
    partial_paths: Mapping[Path, Path],
    removed_paths: Collection[Path] = (),
    backed_up_paths: Collection[Path] = (),
    tag: str = "",
) -> None:
    """Rename each partial file to its key in `partial_paths` and delete `removed_paths`. Roll back on error.

    All old files are moved before the first new one appears, so not even a kill leaves a mixture, and the
    last path exists only with all the others. Old files in `backed_up_paths` are kept under a numbered name.
    """
    for partial_path in partial_paths.values():
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
    paths = [*removed_paths, *partial_paths]
    moved_paths = {
        path: _find_backup_path(path) if path in backed_up_paths else _make_partial_path(path, tag)
        for path in reversed(paths)
        # A single file is replaced atomically.
        if os.path.lexists(path) and (len(paths) > 1 or path in backed_up_paths or path in removed_paths)
    }
    with ExitStack() as rollback:
        for source, target in (*moved_paths.items(), *((new, path) for path, new in partial_paths.items())):
            source.replace(target)
            if len(paths) > 1 or source in moved_paths:
                rollback.callback(target.replace, source)
        rollback.pop_all()
    for path, moved_path in moved_paths.items():
        if path in backed_up_paths:
            logger.info("Backed up the previous %s as %s.", path.name, moved_path)
        else:
            moved_path.unlink()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with stage_file(path) as partial_path:
        partial_path.write_bytes(content)
        commit_files({path: partial_path})


def backup_file(path: Path) -> None:
    """Rename `NAME.EXT` to the first unused one of `NAME-1.EXT`, `NAME-2.EXT` and so on."""
    commit_files({}, removed_paths=[path], backed_up_paths=[path])


def _find_backup_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, candidates))


def _make_partial_path(path: Path, tag: str) -> Path:
    suffix = f".{tag}.partial" if tag else ".partial"
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}{suffix}")


def remove_partial_files(directory: Path, tag: str) -> None:
    """Delete the partial files that a killed process staged with `tag`. The caller must hold its lock."""
    for partial_path in directory.glob(f".*.{'[0-9a-f]' * 8}.{tag}.partial"):
        partial_path.unlink(missing_ok=True)


def require_writable(paths: Iterable[Path]) -> None:
    """Raise GeCoError unless all `paths` can be written. No file or directory is created."""
    max_name_lengths: dict[Path, int] = {}  # by probed directory
    for path in paths:
        try:
            if path.parent not in max_name_lengths:
                max_name_lengths[path.parent] = _probe_directory(path.parent)
            if any(len(os.fsencode(part)) > max_name_lengths[path.parent] for part in path.parts):
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        except OSError as error:
            raise GeCoError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
        if path.exists() and not path.is_file():
            raise GeCoError(f"Cannot write {path}: it is a directory or a device. Choose another --output.")


def _probe_directory(directory: Path) -> int:
    """Write a temporary file in `directory` or its nearest existing parent, and return NAME_MAX there."""
    existing_path = next(filter(os.path.lexists, (directory, *directory.parents)))
    with tempfile.TemporaryFile(dir=existing_path, buffering=0) as probe:
        probe.write(b"\0")
    return os.pathconf(existing_path, "PC_NAME_MAX") if hasattr(os, "pathconf") else 255


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GeCoError(
            f"Cannot create directory {format_os_error(error)}. Choose another --output."
        ) from error


def format_os_error(error: OSError) -> str:
    """Format `error` as in `runs/a/log.txt: Permission denied`."""
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
