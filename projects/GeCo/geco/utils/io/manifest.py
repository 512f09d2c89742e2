"""Overwrite protection: a command replaces only unmodified files that it wrote for the same input."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from geco.errors import GeCoError
from geco.utils.io.atomic import commit_files, remove_partial_files, require_writable, stage_file
from geco.utils.io.lock import lock_directory

InputId = str | Path  # the input that an output is generated from: a name, or a file identified by its digest

_APPEND_ONLY = "grows"  # stored as the digest of a file that GeCo appends to later
_SUBDIRECTORY = ("directory", "")  # the entry of a subdirectory that may contain partial files


class OutputManifest:
    """The files that `command` wrote in `directory`: `.geco-COMMAND`, JSON lines of [name, digest, input id].

    Lines are only appended, so several threads can write. The caller must hold the lock of `directory`, since
    the constructor deletes the partial files of a killed process.

    Args:
        overwrite: replace any file except an input.
        adopt: `directory` is known to belong to this job, so back up conflicting files instead of raising.
        tag: the infix in the names of partial files; by default `command`.
    """

    def __init__(
        self, directory: Path, command: str, overwrite: bool = False, adopt: bool = False, tag: str = ""
    ) -> None:
        self.directory, self.overwrite, self.path = directory, overwrite, _get_path(directory, command)
        self._command, self._adopt, self._tag = command, adopt, tag or command
        self._entries: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        for line in self.path.read_bytes().splitlines() if os.path.isfile(self.path) else []:
            with suppress(ValueError, TypeError):  # a line truncated by a kill
                name, digest, input_id = json.loads(line)
                self._entries[name].add((digest, input_id))
        for name in (".", *(name for name, entries in self._entries.items() if _SUBDIRECTORY in entries)):
            remove_partial_files(directory / name, self._tag)

    def check_writable(self, targets: Mapping[Path, InputId], input_paths: Iterable[Path] = ()) -> None:
        """Raise unless all `targets` are writable, conflict with no file and are not among `input_paths`."""
        require_writable([*targets, self.path])
        if existing_paths := {os.path.realpath(path) for path in targets if os.path.lexists(path)}:
            for path in input_paths:
                if os.path.realpath(path) in existing_paths:
                    raise GeCoError(f"A result would replace the input {path}. Choose another --output.")
        if not self._adopt:
            self._check_conflicts(targets)

    def write_files(
        self,
        contents: Mapping[Path, bytes | memoryview],
        input_id: InputId,
        removed_paths: Collection[Path] = (),
        backup: bool = False,
        append_only: bool = False,
    ) -> None:
        """Write `contents`, in their order, and delete `removed_paths` in one transaction.

        Args:
            backup: unless `overwrite`, back up every existing file whose content would be lost.
            append_only: the caller appends to these files, so their digests are not recorded.
        """
        with ExitStack() as stack:
            partial_paths = {}
            for path, content in contents.items():
                partial_paths[path] = self._stage_file(path, stack)
                partial_paths[path].write_bytes(content)
            self._commit_files(partial_paths, input_id, removed_paths, backup, append_only)

    @contextmanager
    def stage_files(self, paths: Iterable[Path], input_id: InputId) -> Iterator[Mapping[Path, Path]]:
        """Yield a partial file for each of `paths`, and commit them in one transaction on success."""
        with ExitStack() as stack:
            yield (partial_paths := {path: self._stage_file(path, stack) for path in paths})
            self._commit_files(partial_paths, input_id)

    def is_unmodified(self, path: Path, input_id: InputId) -> bool:
        """Return whether the command wrote the current content of `path` for `input_id`."""
        return not self._describe_conflict(path, input_id)

    def _stage_file(self, path: Path, stack: ExitStack) -> Path:
        partial_path = stack.enter_context(stage_file(path, self._tag))
        if path.parent != self.directory:
            self._append_entry(path.parent, *_SUBDIRECTORY)
        return partial_path

    def _commit_files(
        self,
        partial_paths: Mapping[Path, Path],
        input_id: InputId,
        removed_paths: Collection[Path] = (),
        backup: bool = False,
        append_only: bool = False,
    ) -> None:
        digests = {
            path: _APPEND_ONLY if append_only else compute_file_digest(partial_path)
            for path, partial_path in partial_paths.items()
        }
        targets = dict.fromkeys([*partial_paths, *removed_paths], input_id)
        if backup and not self.overwrite:
            conflicts: Collection[Path] = [
                path
                for path in targets
                if not path.is_file() or compute_file_digest(path) != digests.get(path)
            ]
        else:
            conflicts = self._check_conflicts(targets)  # a file may have changed since `check_writable`
        # Recorded before the rename, so that a kill cannot leave an output without an entry.
        for path, digest in digests.items():
            self._append_entry(path, digest, _resolve_input_id(input_id))
        commit_files(partial_paths, removed_paths, conflicts, self._tag)

    def _check_conflicts(self, targets: Mapping[Path, InputId]) -> Collection[Path]:
        """Return the `targets` that must not be overwritten. Unless `adopt`, raise if there is one."""
        existing_paths = () if self.overwrite else filter(os.path.lexists, targets)
        reasons = {
            path: text for path in existing_paths if (text := self._describe_conflict(path, targets[path]))
        }
        if reasons and not self._adopt:
            path, reason = next(iter(reasons.items()))
            total = f" ({len(reasons)} conflicting files in {self.directory})" if len(reasons) > 1 else ""
            raise GeCoError(
                f"Cannot overwrite {path}: {reason}{total}. Pass --overwrite or another --output."
            )
        return reasons.keys()

    def _describe_conflict(self, path: Path, input_id: InputId) -> str:
        entries = self._entries.get(path.relative_to(self.directory).as_posix())
        if not entries or path.is_symlink():
            return f"`geco {self._command}` has no record of writing it"
        digests = (compute_file_digest(path), _APPEND_ONLY)
        if not (recorded_ids := {recorded_id for digest, recorded_id in entries if digest in digests}):
            return "it was modified after GeCo wrote it"
        return (
            "" if _resolve_input_id(input_id) in recorded_ids else "it was generated from a different input"
        )

    def _append_entry(self, path: Path, digest: str, input_id: str) -> None:
        name = path.relative_to(self.directory).as_posix()
        if (digest, input_id) not in self._entries[name]:
            with self.path.open("a") as file:
                file.write("\n" + json.dumps([name, digest, input_id]))
            self._entries[name].add((digest, input_id))


@contextmanager
def open_manifest(
    directory: Path, command: str, overwrite: bool, file_name: str = ""
) -> Iterator[OutputManifest]:
    """Lock `directory`, or only `file_name` in it, against a second `command`, and yield its manifest."""
    tag, message = command, f"Another `geco {command}` is writing"
    if file_name:
        tag += "-" + hashlib.sha256(os.fsencode(file_name)).hexdigest()[:8]
        message += f" {file_name}"
    require_writable([directory / file_name if file_name else _get_path(directory, command)])
    with lock_directory(directory, message, tag):
        yield OutputManifest(directory, command, overwrite, tag=tag)


def has_manifest(directory: Path, command: str) -> bool:
    return _get_path(directory, command).exists()


def _get_path(directory: Path, command: str) -> Path:
    return directory / f".geco-{command}"


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _resolve_input_id(input_id: InputId) -> str:
    if isinstance(input_id, Path):
        with suppress(OSError):  # the command reports it when it reads the file
            status = input_id.stat()
            return _compute_cached_digest(input_id, status.st_ino, status.st_size, status.st_ctime_ns)
    return str(input_id)


@lru_cache(16)  # a video is the input of all its frames
def _compute_cached_digest(path: Path, *_version: int) -> str:
    return compute_file_digest(path)
