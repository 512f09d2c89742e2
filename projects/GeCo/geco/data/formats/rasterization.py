"""Rasterization of shapes to run-length masks. The cost of a shape does not depend on the image size."""

import re
from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as rle

from geco.utils.sizes import Size

Runs = np.ndarray  # (N, 2): start and stop offsets into the image in column-major order, as in COCO
Shape = tuple[int, Runs]  # a class index and a mask

# The polygon fills of OpenCV and Pillow take quadratic time in the number of vertices.
MAX_SCANLINE_VERTICES = 5000
_MAX_PERIMETER = 1 << 20  # per call of pycocotools, which allocates about 60 bytes per pixel of perimeter


def paint_shapes(shapes: Sequence[Shape], size: Size) -> np.ndarray:
    """Return the (H, W) uint8 label. Of overlapping `shapes`, the smallest is on top, and then the last."""
    label = bytearray(size[0] * size[1])  # whose short slices are assigned faster than an array's
    for class_index, runs in sorted(shapes, key=lambda shape: -_count_pixels(shape[1])):
        value = bytearray([class_index])
        for start, stop in zip(*runs.T.tolist(), strict=True):
            label[start:stop] = value * (stop - start)
    return cv2.transpose(np.frombuffer(label, np.uint8).reshape(size[::-1]))


def require_near_image(points: np.ndarray, size: Size) -> None:
    """Bound the length of edges, which cost time and memory outside the image too."""
    if not np.abs(points).max(initial=0) <= 4 * max(size):  # also for NaN
        raise ValueError(f"it has a point far outside its {size[1]}×{size[0]} image")


def rasterize_polygons(polygons: Sequence[np.ndarray], size: Size) -> Runs:
    """Return the union of (N, 2) `polygons` in continuous x, y coordinates, as pycocotools fills them.

    Thin polygons also get their outline, and so does a shape that would otherwise be empty.
    """
    parts = [add_outline_if_thin(_fill_polygon(points, size), points, size) for points in polygons]
    if not any(map(len, parts)):
        parts = [rasterize_outline(points, size) for points in polygons]
    return _merge_runs(parts)


def rasterize_box(box: Sequence[float], size: Size) -> Runs:
    """Return the mask of `box`, which is left, top, width and height."""
    origin, extent = np.array(box, np.float64).reshape(2, 2)
    return rasterize_polygons([origin + extent * [[0, 0], [1, 0], [1, 1], [0, 1]]], size)


def rasterize_contour(points: np.ndarray, size: Size) -> Runs:
    """Return the mask of `cv2.fillPoly`, interior and outline, for (N, 2) `points` in x, y pixel indices."""
    if len(points) <= MAX_SCANLINE_VERTICES:
        return rasterize_outline(points, size, is_filled=True)
    return _merge_runs([_fill_polygon(np.floor(points) + 0.5, size), rasterize_outline(points, size)])


def rasterize_outline(points: np.ndarray, size: Size, is_filled: bool = False) -> Runs:
    """Return the closed, one pixel wide polyline through the pixels that contain `points`."""
    left, top, right, bottom = compute_bounding_box(points, size)
    canvas = np.zeros((bottom - top, right - left), np.uint8)
    vertices = (np.floor(np.concatenate([points, points[:1]])) - (left, top)).astype(np.int32)
    if canvas.size and is_filled:
        cv2.fillPoly(canvas, [vertices], color=1)
    elif canvas.size:
        cv2.polylines(canvas, [vertices], isClosed=False, color=1)
    return encode_crop(canvas, left, top, size)


def add_outline_if_thin(runs: Runs, points: np.ndarray, size: Size) -> Runs:
    """Add the outline of the polygon `points` if its mask `runs` is under half a pixel wide on average."""
    area = _count_pixels(runs)
    if area >= _compute_perimeter(points.clip(0, size[::-1])) // 4:
        return runs
    # The perimeter alone is insufficient: a jagged outline passes through the same pixels many times.
    outline = rasterize_outline(points, size)
    return _merge_runs([runs, outline]) if area < _count_pixels(outline) / 2 else runs


def compute_bounding_box(points: np.ndarray, size: Size, margin: float = 0) -> tuple[int, int, int, int]:
    """Return left, top and exclusive right, bottom of the image's pixels within `margin` of `points`."""
    corners = np.floor([points.min(0) - margin, points.max(0) + margin + 1]).clip(0, size[::-1])
    left, top, right, bottom = map(int, corners.ravel())
    return left, top, right, bottom


def encode_crop(crop: np.ndarray, left: int, top: int, size: Size) -> Runs:
    """Encode a uint8 `crop` of zeros and ones, whose origin is at (`left`, `top`) in an image of `size`."""
    padded = np.zeros((crop.shape[1], crop.shape[0] + 1), np.uint8)  # so that each column ends its last run
    if crop.size:
        padded[:, :-1] = cv2.transpose(crop)
    transitions = np.diff(padded.view(bool).ravel(), prepend=False)
    columns, rows = np.divmod(np.flatnonzero(transitions), padded.shape[1])
    return ((columns + left) * size[0] + rows + top).reshape(-1, 2)


def decode_counts(counts: str | np.ndarray, size: Size) -> Runs:
    """Validate and convert the `counts` of a COCO run-length mask, compressed or not."""
    if isinstance(counts, str) and not re.fullmatch("[0-o]*[0-O]", counts):
        raise ValueError("its `counts` is not a compressed run-length string")
    lengths = _decompress_counts(counts.encode()) if isinstance(counts, str) else counts
    pixel_count = size[0] * size[1]
    if lengths.sum() != pixel_count or lengths.min() < 0 or lengths.max() > pixel_count:
        raise ValueError(f"its run lengths do not add up to the {pixel_count} pixels of its image")
    return _to_runs(lengths)


def _to_runs(lengths: np.ndarray) -> Runs:
    runs = lengths.cumsum()[: len(lengths) // 2 * 2].reshape(-1, 2)
    return runs.compress(runs[:, 0] < runs[:, 1], axis=0)


def _merge_runs(masks: Sequence[Runs]) -> Runs:
    if len(masks) == 1:
        return masks[0]
    starts, stops = np.sort(np.concatenate(masks), axis=0).T
    gaps = np.column_stack([stops[:-1], starts[1:]])[starts[1:] > stops[:-1]]
    return np.concatenate([starts[:1], gaps.ravel(), stops[-1:]]).reshape(-1, 2)


def _count_pixels(runs: Runs) -> int:
    return int((runs[:, 1] - runs[:, 0]).sum())


def _fill_polygon(points: np.ndarray, size: Size) -> Runs:
    """Fill by the even-odd rule. A long polygon is the XOR of its two halves."""
    require_near_image(points, size)
    closed = np.concatenate([points[:1], points, points[:1]])  # pycocotools needs at least three vertices
    if len(points) < 4 or _compute_perimeter(points) <= _MAX_PERIMETER:
        return _to_runs(_decompress_counts(rle.frPyObjects([closed.ravel()], *size)[0]["counts"]))
    split = len(points) // 2 + 1
    first, second = _fill_polygon(points[:split], size), _fill_polygon(closed[split:], size)
    return np.setxor1d(first.ravel(), second.ravel(), assume_unique=True).reshape(-1, 2)


def _compute_perimeter(points: np.ndarray) -> float:
    """Return the perimeter in the Chebyshev metric, which is the number of pixel steps."""
    edges = np.abs(np.concatenate([points[1:], points[:1]]) - points)
    return np.maximum(edges[:, 0], edges[:, 1]).sum()


def _decompress_counts(text: bytes) -> np.ndarray:
    """Parse COCO's compressed `counts`; pycocotools can only expand them to a full-size mask.

    A count is a signed little-endian integer of 5 bits per character, with 32 as the continuation bit.
    From the fourth on, it is stored as the difference from the count two before it.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    is_last = digits < 32
    starts = np.flatnonzero(np.concatenate([[True], is_last[:-1]]))
    shifts = 5 * (np.arange(len(digits)) - starts[is_last.cumsum() - is_last])
    counts = np.add.reduceat(((digits & 31) - 32 * (is_last & (digits >= 16))) << shifts, starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
