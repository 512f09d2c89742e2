"""Recognizing copies of an image that were saved again, resized, brightened, mirrored or rotated."""

import hashlib
from collections.abc import Iterator

import cv2
import numpy as np

from geco.data.decoding.image_file import apply_orientation

THUMBNAIL_SIDE = 12
SIGNATURE = np.dtype([("digest", "<u8"), ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE))])
_ORIENTATIONS = range(1, 9)  # EXIF's
_MIN_CORRELATION, _MAX_CANDIDATES, _QUERY_BLOCK_SIZE = 0.97, 3, 16
_COMPARISON_SIDE, _BLUR_SIGMA = 256, 1.5
# In standard deviations of the gray levels. JPEG quality 30 and resizing measured up to 0.21, and consecutive
# frames from a stopped car (CamVid) at least 0.27.
_MAX_RESIDUAL = 0.22
_MIN_TOLERANCE, _SATURATED_LEVEL = 2.0, 245  # in gray levels


def compute_signature(image: np.ndarray) -> bytes:
    """Return the packed SIGNATURE of an RGB image."""
    digest = hashlib.sha256(np.ascontiguousarray(image)).digest()[: SIGNATURE["digest"].itemsize]
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return digest + cv2.resize(gray, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).tobytes()


def find_candidates(queries: np.ndarray, references: np.ndarray) -> Iterator[list[tuple[int, int]]]:
    """For each query thumbnail, yield (reference index, query orientation) of its best matches."""
    references = _normalize_thumbnails(references)
    for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        block = queries[start : start + _QUERY_BLOCK_SIZE]
        oriented = np.array(
            [apply_orientation(query, orientation) for query in block for orientation in _ORIENTATIONS]
        )
        for correlations in (_normalize_thumbnails(oriented) @ references.T).reshape(len(block), -1):
            matches = np.flatnonzero(correlations >= _MIN_CORRELATION)
            best = matches[np.argsort(-correlations[matches])[:_MAX_CANDIDATES]].tolist()
            yield [(index % len(references), _ORIENTATIONS[index // len(references)]) for index in best]


def is_near_duplicate(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two RGB images agree everywhere, after resizing, blurring and a fit of gain and offset.

    The maximum residual decides, not the mean: frames from a fixed camera differ only where something moved.
    """
    size = np.minimum(np.minimum(first.shape[:2], second.shape[:2]), _COMPARISON_SIDE)[::-1].tolist()
    resized = (cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in (first, second))
    darker, brighter = sorted((image.astype(np.float32) for image in resized), key=np.mean)
    source, target = _to_blurred_gray(darker), _to_blurred_gray(brighter)
    is_unclipped = brighter.max(-1) < _SATURATED_LEVEL
    design = np.stack([source, np.ones_like(source)], -1)[is_unclipped]
    gain, offset = np.linalg.lstsq(design, target[is_unclipped])[0]
    # The fit is degenerate for saturated drawings, so the unchanged levels are tried too.
    predictions = source, _to_blurred_gray((gain * darker + offset).clip(0, 255))
    residual = min(np.abs(prediction - target).max() for prediction in predictions)
    return bool(residual <= max(_MAX_RESIDUAL * target.std(), _MIN_TOLERANCE))


def _to_blurred_gray(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (0, 0), _BLUR_SIGMA)


def _normalize_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return rows of zero mean and unit norm; a constant thumbnail gives zeros."""
    rows = thumbnails.reshape(-1, THUMBNAIL_SIDE**2).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
    return rows
