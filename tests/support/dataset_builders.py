"""Small datasets on disk."""

import numpy as np
from PIL import Image

from geco.data import open_dataset

LABEL = np.array([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0]], np.uint8)


def make_random_image(height=4, width=6, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def make_palette_label(values, colors=None):
    """Make a palette image of `values`. The default `colors` are random."""
    image = Image.fromarray(np.asarray(values, np.uint8)).convert("P")
    image.putpalette(
        np.asarray(make_random_image(16, 16, seed=1) if colors is None else colors, np.uint8).tobytes()
    )
    return image


def write_dataset(root, description="classes: [ground, crack]", label=LABEL, names=("a",)):
    width, height = label.size if isinstance(label, Image.Image) else label.shape[1::-1]
    for name in names:
        save_image(root / "images" / f"{name}.png", make_random_image(height, width))
        save_image(root / "labels" / f"{name}.png", label)
    (root / "dataset.yaml").write_bytes(
        description if isinstance(description, bytes) else description.encode()
    )
    return root


def read_first_pair(name):
    dataset = open_dataset(name)
    return dataset.read(dataset.records[0])
