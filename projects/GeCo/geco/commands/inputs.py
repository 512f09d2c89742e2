"""Discovery of input images and videos, and unique names for their results."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from geco.data import IMAGE_SUFFIXES
from geco.data.decoding.video import VIDEO_SUFFIXES
from geco.data.formats.mask_files import find_mask_files
from geco.data.sources.listing import format_skipped_file_warnings, walk_files
from geco.errors import GeCoError, format_truncated_list
from geco.utils.io import has_manifest

logger = logging.getLogger(__name__)

RESULT_DIRECTORIES = ("labels", "overlays", "anomaly", "responses", "regions")
INPUT_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # the path of its results relative to a result directory, without a suffix

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(inputs: Sequence[Path]) -> list[Source]:
    """Return each image and video in `inputs` once, with a unique name that mirrors the directory layout.

    The masks of a dataset are skipped, unless `inputs` names them or a directory that contains only masks.
    """
    sources: dict[Path, Source] = {}
    for path in inputs:
        if not os.path.exists(path):
            raise GeCoError(f"There is no file or directory {path}. Check the path.")
        if not (matches := _scan_directory(path) if path.is_dir() else [Source(path, path.stem)]):
            suffixes = ", ".join(INPUT_SUFFIXES)
            raise GeCoError(f"{path} contains no images or videos. Supported suffixes: {suffixes}.")
        for source in matches:
            sources.setdefault(Path(os.path.abspath(source.path)), source)
    return _deduplicate_names(sources)


def _scan_directory(directory: Path) -> list[Source]:
    """Return the sources under `directory`, and log the files that are skipped."""
    skipped_files: list[Path] = []
    result_directories: set[Path] = set()
    sources: dict[str, Source] = {}
    for relative_path, path in walk_files(directory, INPUT_SUFFIXES, skipped_files):
        parents = (directory / parent for parent in Path(relative_path).parents[:-1])
        if matches := set(filter(_is_result_directory, parents)):
            result_directories |= matches
        else:
            sources[relative_path] = Source(path, relative_path.rpartition(".")[0])
    for warning in format_skipped_file_warnings(skipped_files):
        logger.warning("%s", warning)
    if result_directories:
        logger.info("Skipped earlier results: %s.", format_truncated_list(sorted(result_directories)))
    masks = find_mask_files(directory, [name for name, source in sources.items() if not source.is_video])
    if 0 < len(masks) < len(sources):
        examples = format_truncated_list(sorted(masks), 3)
        logger.info("Skipped %d dataset masks in %s: %s.", len(masks), directory, examples)
        return [source for name, source in sources.items() if name not in masks]
    return list(sources.values())


def _is_result_directory(path: Path) -> bool:
    return path.name in RESULT_DIRECTORIES and has_manifest(path.parent, "predict")


def _deduplicate_names(sources: dict[Path, Source]) -> list[Source]:
    """Extend colliding names by the directories in which they differ, then by suffix, then by a number."""
    if collisions := _find_collisions(sources):
        root = os.path.commonpath([path.parent for path in collisions])
        for path in collisions:
            name = path.relative_to(root).with_suffix("").as_posix()
            if len(name) > len(sources[path].name):  # never drop a directory from a name
                sources[path] = replace(sources[path], name=name)
    for path in _find_collisions(sources):
        sources[path] = replace(sources[path], name=f"{sources[path].name}_{path.suffix[1:]}")
    while collisions := _find_collisions(sources):
        for number, path in enumerate(collisions, 1):
            sources[path] = replace(sources[path], name=f"{sources[path].name}_{number}")
    return list(sources.values())


def _find_collisions(sources: dict[Path, Source]) -> list[Path]:
    """Compare names as macOS and Windows do. A video's name is also the name of its label directory."""
    keys = {
        path: PurePosixPath(unicodedata.normalize("NFC", source.name).casefold())
        for path, source in sources.items()
    }
    counts = Counter(keys.values())
    parents = {parent for key in counts for parent in key.parents}
    return [
        path for path, key in keys.items() if counts[key] > 1 or (sources[path].is_video and key in parents)
    ]
