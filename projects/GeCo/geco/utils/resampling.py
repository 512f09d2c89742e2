"""Resizing of images and label maps, with half-pixel centers."""

import cv2
import numpy as np

from geco.utils.sizes import Size


def resize_image(image: np.ndarray, size: Size, average: bool = True) -> np.ndarray:
    """Resize `image` bilinearly, as mmseg does, except that with `average` it is shrunk by area averaging."""
    if size == image.shape[:2]:
        return image
    use_area = average and size[0] <= image.shape[0] and size[1] <= image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if use_area else cv2.INTER_LINEAR)


def resize_label(label: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(label, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
