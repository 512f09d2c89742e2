"""Opening directories of images and masks that a `dataset.yaml` describes."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from geco.data.dataset import Record
from geco.data.decoding.images import IMAGE_SUFFIXES, TIFF_SUFFIXES
from geco.data.sources.description import ReadOptions, read_description
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import (
    Listing,
    format_skipped_file_warnings,
    list_files,
    list_subdirectories,
    pair_files,
)
from geco.data.sources.splits import get_split_role, read_split_lists, split_by_directory
from geco.data.sources.suffixes import find_best_suffixes, format_suffix_lines, strip_suffixes
from geco.errors import GeCoError, format_truncated_list
from geco.utils.io.plain_yaml import read_yaml
from geco.utils.label_values import OUTLIER

_FILE_NAME = "dataset.yaml"


def find_description(directory: Path) -> Path | None:
    """Find `dataset.yaml` in `directory`, in a subdirectory that unzipping added, or in its parent."""
    is_root = (directory / _FILE_NAME).is_file() or (directory / "images").is_dir()
    children = [] if is_root else list_subdirectories(directory)
    children = [child for child in children if os.path.isfile(child / _FILE_NAME)]
    # Splits with identical descriptions are one dataset.
    distinct = {(path / _FILE_NAME).read_bytes() if get_split_role(path.name) else path for path in children}
    if len(distinct) > 1:
        raise make_multiple_datasets_error(directory, children)
    # abspath gives `.` a parent without following a symlink; the parent of the link's target comes last.
    parents = Path(os.path.abspath(directory)).parent, Path(os.path.realpath(directory)).parent
    for candidate in (directory, *children, *parents):
        if os.path.isfile(path := candidate / _FILE_NAME):
            is_yolo = isinstance(document := read_yaml(path), dict) and "names" in document
            return None if is_yolo and "classes" not in document else path
    return None


def make_multiple_datasets_error(directory: Path, roots: Sequence[Path]) -> GeCoError:
    return GeCoError(f"{directory} holds several datasets. Name one of them: {', '.join(map(str, roots))}.")


def open_directory_dataset(name: str, directory: Path, description_file: Path) -> FileDataset | None:
    """Open the dataset in `directory`, or return None if it has no image directory."""
    classes, table, options = read_description(description_file)
    parent = description_file.parent
    is_nested = parent.parent == directory and not get_split_role(parent.name)
    if not (roots := _find_split_roots(parent if is_nested else directory, options)):
        return None
    records, problems, warnings = [], [], []
    for prefix, root in roots.items():
        if get_split_role(prefix[:-1]) == "test" and not _resolve_directories(root, options)[1].is_dir():
            warnings.append(f"Skipped {root}, which has no labels.")
            continue
        pairs, pairing_problems = _pair_directories(root, options, warnings)
        records += [record._replace(name=prefix + record.name) for record in pairs] if prefix else pairs
        problems += pairing_problems
    if options.bands and not any(record.image.suffix.lower() in TIFF_SUFFIXES for record in records):
        raise GeCoError(f"{description_file}: `bands` is for TIFF images, and {name} has none. Remove it.")
    list_root = roots.get("", directory)
    return FileDataset(
        name,
        classes,
        records,
        has_anomalies=OUTLIER in (*table.values.values(), *table.colors.values()),
        table=table,
        splits={} if problems else read_split_lists(list_root, records) or split_by_directory(records),
        problems=tuple(problems),
        warnings=tuple(warnings),
        declared_mapping=options.intensity_mapping,
        orientation=options.orientation or "",
    )


def _resolve_directories(root: Path, options: ReadOptions) -> tuple[Path, Path]:
    """Return the image and the label directory, which may be the same if a suffix separates their files."""
    has_suffix = bool(options.label_suffix or options.image_suffix)
    is_flat = has_suffix and not any(os.path.isdir(path / "images") for path in (root, *root.glob("*/")))
    images = root / (options.images or ("." if is_flat else "images"))
    is_shared = has_suffix and not (root / "labels").is_dir()
    return images, root / options.labels if options.labels else images if is_shared else root / "labels"


def _find_split_roots(root: Path, options: ReadOptions, depth: int = 2) -> dict[str, Path]:
    """Return the parents of the image and label directories, by the prefix of their records' names."""
    images, labels = _resolve_directories(root, options)
    if images.is_dir() and (images != root or labels.is_dir()):
        return {"": root}
    children = list_subdirectories(root) if depth else []
    nested = {child: roots for child in children if (roots := _find_split_roots(child, options, depth - 1))}
    splits = [child for child, roots in nested.items() if get_split_role(child.name) and "" in roots]
    if splits:
        return {f"{child.name}/": nested[child][""] for child in splits}
    if len(nested) > 1:
        raise make_multiple_datasets_error(root, list(nested))
    return next(iter(nested.values()), {})


def _pair_directories(
    root: Path, options: ReadOptions, warnings: list[str]
) -> tuple[list[Record], list[str]]:
    """Return the records and the pairing problems under `root`, and append skipped files to `warnings`."""
    image_root, label_root = _resolve_directories(root, options)
    if not label_root.is_dir():
        example = next((child.name for child in list_subdirectories(root) if child != image_root), "masks")
        raise GeCoError(
            f"{root} has {image_root.name}/ but no {label_root.name}/. Put the masks there under the "
            f"images' names, or name their directory in dataset.yaml, as in `labels: {example}`. "
            "`geco predict` is for images without labels."
        )
    skipped_files: list[Path] = []
    images = list_files(image_root, skipped_files=skipped_files)
    labels = images if label_root == image_root else list_files(label_root)
    if image_root in label_root.parents:
        images = {key: paths for key, paths in images.items() if label_root not in Path(paths[0]).parents}
    if not images:
        raise GeCoError(f"{image_root} holds no image. Add files ending in {', '.join(IMAGE_SUFFIXES)}.")
    warnings += format_skipped_file_warnings(skipped_files)
    listings, suffixes = _align_listings(images, labels), (options.image_suffix, options.label_suffix)
    images, labels, rest = strip_suffixes(*listings, *suffixes)
    if rest:
        warnings.append(f"Skipped {len(rest):,} files of other suffixes: {format_truncated_list(rest, 3)}.")
    unlabeled_tests = [key for key in images if key not in labels and _is_in_test_split(key)]
    if unlabeled_tests and not any(map(_is_in_test_split, labels)):
        warnings.append(f"Skipped the {len(unlabeled_tests):,} test images, which have no labels.")
        images = {key: images[key] for key in sorted(images.keys() - unlabeled_tests)}
    records, problems = pair_files(images, labels, label_root)
    if problems and (best_suffixes := find_best_suffixes(*listings)) != suffixes:
        best_records, best_problems = pair_files(*strip_suffixes(*listings, *best_suffixes)[:2], label_root)
        if records and not best_problems and len(best_records) == len(images):  # only a few had a suffix
            return best_records, []
        if len(best_records) > len(records):
            lines = format_suffix_lines(*best_suffixes)
            problems[0] += f" These lines in dataset.yaml would pair {len(best_records):,}:\n{lines}"
    return records, problems


def _is_in_test_split(name: str) -> bool:
    return get_split_role(name.partition("/")[0]) == "test"


def _align_listings(images: Listing, labels: Listing) -> tuple[Listing, Listing]:
    """Strip an extra top directory on either side, as in `images/images/`, if no names match otherwise."""
    if images.keys().isdisjoint(labels):
        for pair in product([images, _strip_top_directory(images)], [labels, _strip_top_directory(labels)]):
            if pair[0].keys() & pair[1].keys():
                return pair
    return images, labels


def _strip_top_directory(listing: Listing) -> Listing:
    if len({name.partition("/")[0] for name in listing}) > 1:
        return listing
    return {name.split("/", 1)[-1]: paths for name, paths in listing.items()}
