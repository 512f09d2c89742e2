"""Listing the files of unpacked archives, and pairing images with labels by name."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from geco.data.dataset import Record
from geco.data.decoding.images import IMAGE_SUFFIXES
from geco.errors import GeCoError, format_truncated_list

# Files with these suffixes are skipped silently. Any other skipped file is reported.
_SIDECAR_SUFFIXES = (
    *(".aae", ".csv", ".db", ".ini", ".json", ".log", ".md", ".npy", ".onnx", ".pth"),
    *(".py", ".srt", ".txt", ".xml", ".xmp", ".yaml", ".yml", ".zip"),
)

Listing = dict[str, list[str]]  # file paths by the name that pairs them


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List `directory` sorted by name, without the metadata that macOS adds to archives."""
    try:
        with os.scandir(directory) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(("._", "__MACOSX"))]
    except OSError as error:
        raise GeCoError(f"Cannot list {directory}: {error.strerror}. Check its permissions.") from error
    return sorted(entries, key=lambda entry: entry.name)


def _is_visible_directory(entry: os.DirEntry[str]) -> bool:
    """Exclude hidden directories, which hold thumbnails and backups."""
    is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a symlink may be a loop
    return is_directory and not entry.name.startswith(".")


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _list_entries(directory) if _is_visible_directory(entry)]


def walk_files(
    root: Path, suffixes: tuple[str, ...], skipped_files: list[Path] | None = None
) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file, following symlinks except into cycles.

    Files that may be images, but are hidden or lack one of `suffixes`, are appended to `skipped_files`.
    """
    return ((relative, Path(path)) for relative, path in _walk_paths(root, suffixes, skipped_files))


def _walk_paths(
    directory: Path, suffixes: tuple[str, ...], skipped: list[Path] | None, prefix: str = "", *ancestors: str
) -> Iterator[tuple[str, str]]:
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    for entry in _list_entries(directory):
        name, relative = entry.name.lower(), prefix + entry.name
        if _is_visible_directory(entry):
            yield from _walk_paths(Path(entry), suffixes, skipped, f"{relative}/", real_path, *ancestors)
        elif name.endswith(suffixes) and not name.startswith("."):
            yield relative, entry.path
        elif skipped is not None and (
            name.endswith(suffixes) if name.startswith(".") else not name.endswith(_SIDECAR_SUFFIXES)
        ):
            skipped.append(Path(entry))


def format_skipped_file_warnings(skipped_files: Sequence[Path]) -> list[str]:
    """Return one warning per suffix."""
    groups: dict[str, list[Path]] = {}
    for path in skipped_files:
        file_type = f"{path.suffix.lower()} files" if path.suffix else "files without a suffix"
        groups.setdefault("hidden files" if path.name.startswith(".") else file_type, []).append(path)
    return [
        f"Skipped, since {file_type} are not read: {format_truncated_list(paths, 20)}."
        for file_type, paths in groups.items()
    ]


def list_files(
    directory: Path,
    pattern: str = "(.+)",
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    skipped_files: list[Path] | None = None,
) -> Listing:
    """List the files whose relative path without the suffix matches `pattern`, by its last captured group."""
    listing: Listing = {}
    regex = re.compile(pattern)
    for relative, path in _walk_paths(directory, suffixes, skipped_files):
        # macOS stores accented letters decomposed (NFD).
        if match := regex.fullmatch(unicodedata.normalize("NFC", relative.rpartition(".")[0])):
            listing.setdefault(match[match.lastindex or 0], []).append(path)
    return listing


def find_directories(root: Path, candidates: Sequence[str], depth: int = 3) -> list[Path]:
    """Find the relative paths `candidates` in `root`, or under up to `depth` levels that unzipping added.

    Return all matches of the earliest candidate at the shallowest level.
    """
    level = [root]
    for _ in range(depth + 1):
        for candidate in candidates:
            if matches := [parent / candidate for parent in level if os.path.isdir(parent / candidate)]:
                return matches
        level = [child for path in level if os.access(path, os.R_OK) for child in list_subdirectories(path)]
    return []


def pair_files(
    images: Listing, labels: Listing | None, label_directory: Path
) -> tuple[list[Record], list[str]]:
    """Match `images` with `labels` by name. Return the records, and a message for each unpaired file."""
    problems = [
        f"{' and '.join(paths)} have the same name {name!r}, by which images and labels are paired. "
        "Rename or remove all but one."
        for name, paths in chain(images.items(), (labels or {}).items())
        if len(paths) > 1
    ]
    records = []
    for name, (image, *_) in images.items():
        if labels is None or name in labels:
            subdirectory, stem = name[: name.rfind("/") + 1], image[image.rfind("/") + 1 : image.rfind(".")]
            records.append(Record(subdirectory + stem, image, labels[name][0] if labels else None))
        else:
            problems.append(
                f"{image} has no label: no label file in {label_directory} has the name {name!r}. "
                "Add or rename the label, or remove the image."
            )
    problems += [
        f"{paths[0]} has no image. Add or rename the image, or remove the label."
        for name, paths in (labels or {}).items()
        if name not in images
    ]
    return records, problems
