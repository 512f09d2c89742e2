"""Pairing files whose names end differently, as `01_test.tif` and `01_manual1.gif` do."""

import json
import re
from collections import Counter
from itertools import chain, islice, product

from geco.data.decoding.images import IMAGE_SUFFIXES
from geco.data.sources.listing import Listing

_SAMPLE_SIZE, _MAX_CANDIDATES = 5000, 6
_LABEL_SUFFIX_PATTERN = re.compile(r"mask|label|gt|seg|manual|anno|truth", re.IGNORECASE)
_SEPARATOR = re.compile(r"[_.\s-]")


def strip_suffixes(
    images: Listing, labels: Listing, image_suffix: str, label_suffix: str
) -> tuple[Listing, Listing, list[str]]:
    """Return both listings keyed without their suffixes, and the paths that belong to neither.

    A suffix may include a file extension. If `labels is images`, the longer suffix is tried first.
    """
    if labels is not images:
        if not (image_suffix or label_suffix):
            return images, labels, []
        images, rest = _partition_by_suffix(images, image_suffix)
        labels, unmatched = _partition_by_suffix(labels, label_suffix)
        # A label without the suffix still pairs.
        labels |= {key: unmatched.pop(key) for key in list(unmatched) if key in images and key not in labels}
        return images, labels, list(chain(*rest.values(), *unmatched.values()))
    if len(label_suffix) >= len(image_suffix):
        labels, rest = _partition_by_suffix(images, label_suffix)
        images, rest = _partition_by_suffix(rest, image_suffix)
    else:
        images, rest = _partition_by_suffix(images, image_suffix)
        labels, rest = _partition_by_suffix(rest, label_suffix)
    extra_masks = [  # such as a second annotator's
        key for key in images if key not in labels and any(stem in labels for stem, _ in _split_suffix(key))
    ]
    return images, labels, list(chain(*rest.values(), *map(images.pop, extra_masks)))


def find_best_suffixes(images: Listing, labels: Listing) -> tuple[str, str]:
    """Return the image and label suffix that pair the most files.

    Ties go to lossless labels, then to a suffix that matches _LABEL_SUFFIX_PATTERN, then to the first.
    """
    image_sample = dict(islice(images.items(), _SAMPLE_SIZE))
    label_sample = image_sample if labels is images else dict(islice(labels.items(), _SAMPLE_SIZE))

    def score_suffixes(suffixes: tuple[str, str]) -> tuple[int, bool, bool]:
        named_images, named_labels, _ = strip_suffixes(image_sample, label_sample, *suffixes)
        pairs = [(named_images[key], named_labels[key]) for key in named_images.keys() & named_labels.keys()]
        is_lossless = not any(label[0].lower().endswith((".jpg", ".jpeg")) for _, label in pairs)
        pair_count = sum(len(image) == len(label) == 1 for image, label in pairs)
        return pair_count, is_lossless, bool(_LABEL_SUFFIX_PATTERN.search(suffixes[1]))

    extensions = [".png", ".gif", ".tif", ".bmp"] if labels is images else []
    candidates = product(_list_candidates(image_sample), [*_list_candidates(label_sample), *extensions])
    return max(candidates, key=score_suffixes)


def format_suffix_lines(image_suffix: str, label_suffix: str) -> str:
    suffixes = {"image_suffix": image_suffix, "label_suffix": label_suffix}
    return "\n".join(f"{key}: {format_yaml_scalar(suffix)}" for key, suffix in suffixes.items() if suffix)


def format_yaml_scalar(text: str) -> str:
    return text if re.fullmatch(r"[\w./][\w./-]*|-[\w.]+", text) else json.dumps(text)


def _partition_by_suffix(listing: Listing, suffix: str) -> tuple[Listing, Listing]:
    """Return the files that have `suffix`, keyed without it, and the other files."""
    ending, dot, extension = suffix.rpartition(".")
    if (extension := dot + extension.lower()) not in IMAGE_SUFFIXES:
        ending, extension = suffix, ""
    matching: Listing = {}
    rest: Listing = {}
    for key, paths in listing.items():
        for path in paths:
            if key.lower().endswith(ending.lower()) and path.lower().endswith(extension):
                matching.setdefault(key[: len(key) - len(ending)], []).append(path)
            else:
                rest.setdefault(key, []).append(path)
    return matching, rest


def _split_suffix(name: str) -> list[tuple[str, str]]:
    """List (stem, suffix) for each separator in the last component of `name`, after its first character."""
    indices = (match.start() for match in _SEPARATOR.finditer(name, name.rfind("/") + 2))
    return [(name[:index], name[index:]) for index in indices]


def _list_candidates(listing: Listing) -> list[str]:
    """List the empty suffix, and then the most frequent ones in `listing`."""
    counts = Counter(suffix for key in listing for _, suffix in reversed(_split_suffix(key)))
    return ["", *(suffix for suffix, _ in counts.most_common(_MAX_CANDIDATES))]
