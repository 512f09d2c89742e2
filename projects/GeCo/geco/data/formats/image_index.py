"""Matching annotations to images. An annotation's path may be from another machine, and is not followed."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from geco.data.dataset import Record
from geco.data.decoding.images import IMAGE_SUFFIXES
from geco.data.sources.listing import Listing, pair_files, walk_files
from geco.data.sources.splits import get_split_role
from geco.errors import GeCoError, format_truncated_list


class ImageIndex:
    """The images under `directories`: the dataset's root, followed by any that dataset.yaml names."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self.directories = directories
        # A lazy trie: for the trailing components of a path, their matches by the preceding component.
        self._trie: dict[tuple[str, ...], dict[str, list[Path]]] = {}

    @cached_property
    def names(self) -> dict[Path, str]:
        """Each image's path relative to its entry of `directories`, without the suffix."""
        files = (file for directory in self.directories for file in walk_files(directory, IMAGE_SUFFIXES))
        return {Path(os.path.normpath(path)): relative.rpartition(".")[0] for relative, path in files}

    def find_image(self, reference: str, directory: Path, split: str, subset: str = "") -> Path:
        """Resolve `reference`, a path or a URL in an annotation file in `directory`, to exactly one image.

        `split` and `subset` select among images of the same file name, by the directories in their paths.
        """
        posix_path = reference.replace("\\", "/")
        if (exact_match := Path(os.path.normpath(directory / posix_path))) in self.names:
            return exact_match
        if _normalize_file_name(posix_path) not in self._by_file_name:
            posix_path = unquote(posix_path).rpartition("?d=")[2].partition("?")[0]  # Label Studio's URLs
        matches, role = self._match_path_suffix(posix_path), get_split_role(split)
        if not matches:
            raise GeCoError(
                f"its image {reference} is not in {' or '.join(map(str, self.directories))}. Copy it there, "
                "or name the image directory in a dataset.yaml, as in `images: ../photos`."
            )
        for is_preferred in (
            lambda path: path.parent == Path(os.path.normpath(directory)),
            lambda path: role and role in map(get_split_role, self.names[path].split("/")),
            lambda path: "images" in self.names[path].lower().split("/"),
            lambda path: subset in self.names[path].split("/")[:-1],
        ):
            matches = list(filter(is_preferred, matches)) or matches if len(matches) > 1 else matches
        if len(matches) > 1:
            raise GeCoError(
                f"its image {reference} could be any of {format_truncated_list(matches, 3)}. "
                "Write its relative path in the annotation."
            )
        return matches[0]

    def _match_path_suffix(self, path: str) -> list[Path]:
        """Return the images that have the longest run of trailing components in common with `path`."""
        suffix: tuple[str, ...] = (_normalize_file_name(path),)
        matches = self._by_file_name.get(suffix[0], [])
        for directory in reversed(PurePosixPath(path).parts[:-1]):
            if len(matches) < 2:
                break
            if not (children := self._trie.setdefault(suffix, {})):
                for match in matches:
                    children.setdefault("".join(match.parts[: -len(suffix)][-1:]), []).append(match)
            if directory not in children:
                break
            matches, suffix = children[directory], (directory, *suffix)
        return matches

    @cached_property
    def _by_file_name(self) -> dict[str, list[Path]]:
        paths: dict[str, list[Path]] = {}
        for path in self.names:
            paths.setdefault(_normalize_file_name(path.name), []).append(path)
        return paths


def remove_directory(relative_name: str, *directories: str) -> str:
    """Return `relative_name` without the last of `directories` in it, to pair an image with its label."""
    pattern = rf"^(.*/)?(?:{'|'.join(map(re.escape, directories))})/"
    return unicodedata.normalize("NFC", re.sub(pattern, r"\1", relative_name, flags=re.IGNORECASE))


def pair_masks(
    images: Listing, masks: Listing, directory: Path
) -> tuple[list[Record], tuple[str, ...], tuple[str, ...]]:
    """Return the records, the pairing errors, and a warning if some `images` have no mask."""
    records, problems = pair_files({key: images[key] for key in images if key in masks}, masks, directory)
    unlabeled = [paths[0] for key, paths in images.items() if key not in masks]
    return records, tuple(problems), get_unpaired_warnings(unlabeled, "images without a mask")


def get_unpaired_warnings(paths: Sequence[object], description: str) -> tuple[str, ...]:
    return (f"Skipped {len(paths):,} {description}: {format_truncated_list(paths, 3)}.",) if paths else ()


def _normalize_file_name(path: str) -> str:
    """Return the last component of `path` in the form in which Windows and macOS compare file names."""
    return unicodedata.normalize("NFC", path.rpartition("/")[2]).casefold()
