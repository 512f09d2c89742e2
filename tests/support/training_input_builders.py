"""Small in-memory datasets and configs for the tests of augmentation, pasting and loading."""

from pathlib import Path

import numpy as np

from geco.config import load_config
from geco.data.dataset import Dataset, Record, SemanticClass
from geco.errors import GeCoError


class NoiseDataset(Dataset):
    """Random pixels over three vertical bands of classes."""

    def __init__(self, name="noise", length=5, is_corrupt=False):
        classes = tuple(SemanticClass(label, (0, 0, 0)) for label in ("road", "sky", "car"))
        super().__init__(name, classes, [Record(str(n), Path(name, f"{n}.png"), None) for n in range(length)])
        self.is_corrupt = is_corrupt

    def read(self, record):
        if self.is_corrupt:
            raise GeCoError("corrupt.png cannot be read.")
        image = np.random.default_rng(int(record.name)).integers(0, 256, (40, 60, 3), dtype=np.uint8)
        return image, np.tile(np.arange(60, dtype=np.uint8) // 20, (40, 1))

    def get_test_size(self, size, window):
        return window, 2 * window


def make_small_config(**overrides):
    """In the keys of `overrides`, `__` stands for a dot."""
    values = {
        "INPUT.MIN_SIZE_TRAIN": [20, 40, 60],
        "INPUT.FOLLOW_SMALL_IMAGES": False,
        "INPUT.CROP.SIZE": [32, 32],
        "MODEL.OPEN_SET.CONTRASTIVE_WEIGHT": 1,
        "SOLVER.MAX_ITER": 5,
    }
    return load_config({}, (values | {k.replace("__", "."): v for k, v in overrides.items()}).items())
