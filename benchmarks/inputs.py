"""The inputs that GeCo and its peers share: a job, generated images and labels, and random weights."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor

from geco.config import load_config
from geco.data.decoding.video import Frame
from geco.data.taxonomy.label_spaces import CITYSCAPES_LABEL_IDS
from geco.modeling.backbones.pretrained import fill_backbone_defaults
from geco.utils.label_values import IGNORE
from geco.utils.sizes import Size
from geco.visualization.video import open_video_writer

GTA5_SIZE, FRAME_SIZE = (1052, 1914), (720, 1280)
_CLASSES_PER_CROP = 12
_RANDOM_BLOCK_SIZE = 65521  # a prime, so that no two rows of a matrix are equal
_VIT_SHAPES = {"small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}


@dataclass(frozen=True)
class Job:
    model: str  # a config's name or path
    device: str
    crop: int
    batch: int = 1
    bfloat16: bool = True
    classes: int = 19
    regularizer: bool = False
    compiled: bool = False
    image: Size | None = None  # to segment; None for a training step

    def load_config(self) -> CfgNode:
        size = self.image or (self.crop, self.crop)
        values = {
            "MODEL.DEVICE": self.device,
            "MODEL.VIT.PRETRAINED": False,
            "MODEL.GECO.ENABLED": self.regularizer,
            "MODEL.GECO.BATCH_FRACTION": 1,  # as in the paper, and the worst case
            "MODEL.SEM_SEG_HEAD.NUM_CLASSES": self.classes,
            "INPUT.CROP.SIZE": [self.crop, self.crop],
            "INPUT.MIN_SIZE_TEST": min(size),
            "INPUT.MAX_SIZE_TEST": max(size),
            "SOLVER.IMS_PER_BATCH": self.batch,
            "SOLVER.MAX_ITER": 40000,
            "SOLVER.COMPILE": "always" if self.compiled else "never",
            "SOLVER.AMP.ENABLED": self.bfloat16,
            "SOLVER.AVERAGE.START_FRACTION": 0,  # most steps of a run update the EMA
        }
        cfg = load_config(self.model, values)
        fill_backbone_defaults(cfg)
        return cfg

    def generate_batches(self) -> list[list[dict[str, Any]]]:
        """Generate four batches of samples in Detectron2's format."""
        samples = []
        for seed in range(4 * self.batch):
            image, label = map(torch.from_numpy, generate_scene((self.crop, self.crop), seed, self.classes))
            samples.append({"file_name": "", "image": image.permute(2, 0, 1).contiguous(), "sem_seg": label})
        return [samples[start::4] for start in range(4)]

    def generate_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the timed image and the warm-up image. A CPU needs two windows, a GPU every shape."""
        assert self.image is not None
        image = generate_scene(self.image)[0]
        return image, image if self.device == "cuda" else image[: self.crop, : self.crop * 3 // 2]


def get_vit_shape(cfg: CfgNode) -> tuple[int, int, int]:
    """Return the backbone's width, depth and number of heads."""
    vit = cfg.MODEL.VIT
    width, depth, heads = _VIT_SHAPES[vit.NAME.split("_")[1]]
    return vit.WIDTH or width, vit.DEPTH or depth, vit.HEADS or heads


def generate_scene(size: Size, seed: int = 0, num_classes: int = 19) -> tuple[np.ndarray, np.ndarray]:
    """Generate an RGB image of `size` and its label: noisy blobs of 12 classes, and ignored ones."""
    rng = np.random.default_rng(seed)
    height, width = size
    values = np.append(rng.permutation(num_classes)[:_CLASSES_PER_CROP], IGNORE).astype(np.uint8)
    fields = rng.standard_normal((6, 6, len(values)), np.float32)
    coarse = cv2.resize(fields, (256, 256), interpolation=cv2.INTER_CUBIC).argmax(-1).astype(np.uint8)
    blobs: Any = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_NEAREST)
    image = rng.integers(0, 160, (len(values), 3), np.uint8)[blobs]
    image += cv2.resize(rng.integers(0, 80, (height // 8, width // 8, 3), np.uint8), (width, height))
    image += rng.integers(0, 6, image.shape, np.uint8)
    return image, values[blobs]


def write_gta5(root: Path, count: int = 8) -> None:
    """Write `count` PNG pairs in GTA5's size, format and layout, and make them this process's `gta5`."""
    label_ids = np.zeros(256, np.uint8)
    label_ids[: len(CITYSCAPES_LABEL_IDS)] = CITYSCAPES_LABEL_IDS
    images, labels = root / "gta5/images", root / "gta5/labels"
    images.mkdir(parents=True)
    labels.mkdir()
    for index in range(count):
        image, label = generate_scene(GTA5_SIZE, index)
        Image.fromarray(image).save(images / f"{index:05}.png", compress_level=3)
        indexed = Image.fromarray(label_ids[label])
        indexed.putpalette(bytes(range(256)) * 3)
        indexed.save(labels / f"{index:05}.png")
    os.environ["DETECTRON2_DATASETS"] = str(root)


def patch_random_initializers() -> AbstractContextManager[Any]:
    """Initialize large tensors by tiling one block of random numbers, as sampling them all takes seconds."""

    def fill_by_tiling(tensor: Tensor, fill: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if tensor.numel() < 4 * _RANDOM_BLOCK_SIZE or not tensor.is_contiguous():
            return fill(tensor, *args, **kwargs)
        first, *blocks = tensor.detach().view(-1).split(_RANDOM_BLOCK_SIZE)
        fill(first, *args, **kwargs)
        for block in blocks:
            block.copy_(first[: len(block)])
        return tensor

    names = "uniform_", "normal_", "erfinv_"
    methods: dict[str, Any] = {name: partialmethod(fill_by_tiling, getattr(Tensor, name)) for name in names}
    return mock.patch.multiple(Tensor, **methods)


def write_video(path: Path, image: np.ndarray, frame_count: int) -> None:
    """Write a video of `frame_count` frames that pans over `image`."""
    with open_video_writer(path, Fraction(25)) as append:
        for index in range(frame_count):
            append(Frame(np.roll(image, 4 * index, axis=1), Fraction(index, 25), Fraction(1, 25)))
