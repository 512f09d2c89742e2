"""Encoding of labels, images, scores and figures as file contents."""

import io
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, PngImagePlugin

from geco.utils.label_values import Color
from geco.utils.resampling import resize_image
from geco.utils.sizes import compute_fit_scale, scale_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLASS_NAMES_TAG = "geco:classes"  # a label PNG's text entry: its class names by id, as JSON
ENCODABLE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}


def encode_labels(labels: np.ndarray, names: Sequence[str], colors: Sequence[Color]) -> bytes:
    """Encode (H, W) uint8 `labels` as a PNG with the palette `colors`, and `names` in CLASS_NAMES_TAG."""
    image = Image.fromarray(labels)
    image.putpalette(np.array(colors, np.uint8).tobytes().ljust(3 * 256, b"\0"))
    text = PngImagePlugin.PngInfo()
    text.add_text(CLASS_NAMES_TAG, json.dumps(list(names)))
    return _save_to_bytes(image.save, format="PNG", pnginfo=text, compress_level=3)


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """Encode an RGB `image` for `suffix`, one of ENCODABLE_SUFFIXES. Shrink it if the format requires."""
    image_format, size = Image.registered_extensions()[suffix.lower()], (image.shape[0], image.shape[1])
    if max(size) > (max_side := _MAX_SIDES.get(image_format, max(size))):
        image = resize_image(image, scale_size(size, compute_fit_scale(size, max_side, max_side)))
    options = {"quality": 90} if image_format in _MAX_SIDES else {}
    return _save_to_bytes(Image.fromarray(image).save, format=image_format, **options)


def encode_scores(scores: np.ndarray) -> bytes:
    return _save_to_bytes(np.save, arr=scores)


def encode_figure(figure: Figure, **options: Any) -> bytes:
    return _save_to_bytes(figure.savefig, format="png", **options)


def _save_to_bytes(save: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    save(buffer, **options)
    return buffer.getvalue()
