"""Finding and selecting a dataset's training, validation and test splits."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from geco.data.dataset import Record
from geco.errors import GeCoError, format_truncated_list
from geco.utils.io import read_lines

Splits = Mapping[str, Sequence[Record]]

ALL_RECORDS_SPLIT = "all"
_ROLE_PATTERN = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)[\d_-]*(?:set)?")
_LIST_DIRECTORIES = (".", "splits", "ImageSets/Segmentation", "ImageSets")


def get_split_role(name: str) -> str | None:
    """Return `train`, `val` or `test` for names such as `Training`, `valid` and `test2017`."""
    match = _ROLE_PATTERN.fullmatch(name.lower())
    return match[match.lastindex or 0] if match else None


def find_split(splits: Collection[str], name: str) -> str | None:
    """Return the split called `name`, or else the first with the same role."""
    role = get_split_role(name)
    same_role = (split for split in sorted(splits) if role and get_split_role(split) == role)
    return name if name in splits else next(same_role, None)


def split_by_directory(records: Sequence[Record]) -> Splits:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.name.partition("/")[0] if "/" in record.name else "", []).append(record)
    return {directory: group for directory, group in groups.items() if get_split_role(directory)}


def read_split_lists(root: Path, records: Sequence[Record], unlabeled: Collection[str] = ()) -> Splits:
    """Read list files such as `train.txt`, which have an image's name or path on each line."""
    for directory in (root / name for name in _LIST_DIRECTORIES):
        paths = sorted(directory.glob("*.txt"))
        if directory.name != "Segmentation":  # in Pascal VOC's, every file is a list
            paths = [path for path in paths if get_split_role(path.stem) or path.stem == "trainval"]
        if paths:
            return {
                path.stem: split for path in paths if (split := read_split_list(path, records, unlabeled))
            }
    return {}


def read_split_list(path: Path, records: Sequence[Record], unlabeled: Collection[str] = ()) -> list[Record]:
    """Return the records that the list file `path` names. Lines in `unlabeled` are skipped."""
    by_stem: dict[str, list[Record]] = {}
    for record in records:
        by_stem.setdefault(record.name.rpartition("/")[2], []).append(record)
    listed_records, unmatched_lines = [], []
    for number, line in read_lines(path):
        text = line.strip('"').replace("\\", "/")
        # A name may contain dots and spaces, or be followed by its suffix and by its label's path.
        fields = text, re.split(r"[\s,]", text)[0]
        candidates = (name for field in fields for name in (field, field.rpartition(".")[0]))
        name = next((name for name in candidates if name.rpartition("/")[2] in by_stem), "")
        matches = by_stem.get(name.rpartition("/")[2], ())
        if len(matches) > 1:
            matches = _find_closest_records(name, matches)
        if len(matches) == 1:
            listed_records.append(matches[0])
        elif text not in unlabeled:
            unmatched_lines.append(f"line {number} ({line})")
    if unmatched_lines and get_split_role(path.stem) != "test":  # publishers withhold test labels
        raise GeCoError(
            f"{path} names no labeled image, or several, in {format_truncated_list(unmatched_lines, 3)}. "
            "Add those images and their labels, or correct the list."
        )
    return list(dict.fromkeys(listed_records))


def _find_closest_records(path: str, records: Sequence[Record]) -> list[Record]:
    """Return the `records` whose names have the most trailing components in common with `path`."""

    def count_common_parts(record: Record) -> int:
        pairs = zip(PurePosixPath(path).parts[::-1], PurePosixPath(record.name).parts[::-1], strict=False)
        return [*(first == second for first, second in pairs), False].index(False)

    max_count = max(map(count_common_parts, records))
    return [record for record in records if count_common_parts(record) == max_count]


def add_training_split(splits: Splits, records: Sequence[Record]) -> Splits:
    """If there are only held-out splits, add the remaining `records` as `train`."""
    held_out = list_held_out_splits(splits)
    if not held_out or find_split(splits, "train"):
        return splits
    held_out_images = {record.image_file for name in held_out for record in splits[name]}
    remaining = [record for record in records if record.image_file not in held_out_images]
    return {**splits, "train": remaining} if remaining else splits


def select_split(splits: Collection[str], purpose: str) -> str | None:
    """Return the default split for `purpose`, `train` or `test`, or None if nothing is held out.

    Without a training split, the first held-out split is for training and the last for testing.
    """
    held_out = list_held_out_splits(splits)
    if training := find_split(splits, "train"):
        return {"train": training, "test": held_out[0]}.get(purpose) if held_out else None
    return {"train": held_out[0], "test": held_out[-1]}.get(purpose) if len(held_out) > 1 else None


def find_test_split(splits: Splits, training_records: Sequence[Record]) -> str | None:
    """Return the default test split, or else another held-out one, that has an image outside training."""
    training_images = {record.image_file for record in training_records}
    default = select_split(splits, "test")
    for name in sorted(list_held_out_splits(splits), key=lambda name: name != default):
        if any(record.image_file not in training_images for record in splits[name]):
            return name
    return None


def list_held_out_splits(splits: Collection[str]) -> list[str]:
    """List validation splits and then test splits. Within a role, its exact name comes first."""
    return [
        name
        for role in ("val", "test")
        for name in sorted(splits, key=lambda name: (name != role, name))
        if get_split_role(name) == role
    ]
