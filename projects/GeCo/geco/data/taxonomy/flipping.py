"""Classes that swap under a horizontal flip, such as a left and a right eye."""

import re
from collections.abc import Sequence

import numpy as np

from geco.data.dataset import SemanticClass, normalize_class_name

_OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}


def compute_flip_permutation(classes: Sequence[SemanticClass]) -> list[int]:
    """Return each class's index after a horizontal flip, or an empty list for the identity."""
    indices = {normalize_class_name(entry.name): index for index, entry in enumerate(classes)}
    mirrors = [normalize_class_name(entry.mirror) for entry in classes]
    declared = {index: indices[mirror] for index, mirror in enumerate(mirrors) if mirror}
    declared |= {other: index for index, other in declared.items()}
    by_name = {index: indices.get(_swap_sides(name), index) for name, index in indices.items()}
    order = [declared.get(index, index if other in declared else other) for index, other in by_name.items()]
    return order if order != sorted(order) else []


def make_flip_table(permutation: Sequence[int]) -> np.ndarray:
    """Extend `permutation` to a lookup table for `cv2.LUT`."""
    return np.array([*permutation, *range(len(permutation), 256)], np.uint8)


def _swap_sides(name: str) -> str:
    """Swap `left` and `right`; also `l` and `r` beside another word, since alone they may name letters."""
    pattern = r"left|right|\b[lr]\b" if " " in name else "left|right"
    return re.sub(pattern, lambda match: _OPPOSITE_SIDES[match[0]], name)
