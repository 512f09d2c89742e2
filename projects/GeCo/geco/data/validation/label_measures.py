"""The area, perimeter and object extent of each class in one label."""

from base64 import b64decode, b64encode
from typing import NamedTuple, Self

import cv2
import numpy as np

from geco.utils.sizes import Size

# In label pixels. `perimeter` counts edges adjacent to other values, and `extent` is the longer side of the
# largest connected component.
CLASS_ROW = np.dtype([("class_index", "u1"), ("area", "<u4"), ("perimeter", "<u4"), ("extent", "<u4")])
_COMPONENT_GRID_SIDE = 256  # connected components are found on a subsample of about this side


class LabelMeasures(NamedTuple):
    size: Size
    class_rows: bytes  # a packed CLASS_ROW for each class that is present

    def to_json(self) -> tuple[int, int, str]:
        return *self.size, b64encode(self.class_rows).decode()

    @classmethod
    def from_json(cls, height: int, width: int, class_rows: str) -> Self:
        return cls((height, width), np.frombuffer(b64decode(class_rows), CLASS_ROW).tobytes())


def measure_label(label: np.ndarray, pixel_counts: np.ndarray, class_count: int) -> LabelMeasures:
    """Measure the values below `class_count`. `pixel_counts` is the histogram of `label`."""
    height, width = label.shape
    pixels, perimeters = label.ravel(), np.zeros(256, np.int64)
    for offset, is_horizontal in ((width, False), (1, True)):
        is_edge = pixels[offset:] != pixels[:-offset]
        if is_horizontal:
            is_edge[width - 1 :: width] = False  # the end of a row has no right neighbor
        edges = np.flatnonzero(is_edge)
        perimeters += np.bincount(pixels[np.concatenate([edges, edges + offset])], minlength=256)
    stride = max(1, round(label.size**0.5 / _COMPONENT_GRID_SIDE))
    subsample = np.ascontiguousarray(label[::stride, ::stride])
    rows = [
        (index, pixel_counts[index], perimeters[index], stride * _measure_extent(subsample == index))
        for index in np.flatnonzero(pixel_counts[:class_count]).tolist()
    ]
    return LabelMeasures((height, width), np.array(rows, CLASS_ROW).tobytes())


def _measure_extent(mask: np.ndarray) -> int:
    contours = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return max((max(cv2.boundingRect(contour)[2:]) for contour in contours), default=1)
