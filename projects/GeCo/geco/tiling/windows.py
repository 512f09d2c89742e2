"""Sliding windows with test-time augmentation, and the tiles that bound their memory."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from geco.utils.resampling import resize_image
from geco.utils.sizes import Size, scale_size

# A CPU is fastest while a batch fits in its cache, a GPU when it is saturated.
_PIXELS_PER_BATCH = {"cpu": 1 << 19, "cuda": 5 << 20}
MAX_UNTILED_PIXELS, _TILE_SIDE = 1 << 22, 1792
# The pixel limits hold for up to this many classes. With more, pixels times classes stays constant.
_REFERENCE_CLASS_COUNT = 40

Box = tuple[slice, slice]
Maps = dict[str, Tensor]
Pixels = np.ndarray | Tensor  # (H, W, 3) RGB from 0 to 255
WindowFunction = Callable[[Tensor], Maps]  # (B, 3, h, w) pixels -> (B, K, h, w) by name


@dataclass(frozen=True)
class SlidingWindows:
    size: Size
    overlap: float
    one_pass_pixels: int = 0  # an image of up to this many pixels is one window
    scales: Sequence[float] = (1.0,)
    flip: bool = False
    area_resampling: bool = True  # when downscaling
    mirrored_classes: Sequence[int] = ()
    class_count: int = 1  # the channel count of the widest map
    tapered_maps: Collection[str] = ()  # blended with a triangular window instead of uniformly

    @classmethod
    def from_config(cls, cfg: CfgNode, class_count: int = 1) -> Self:
        augmentation = cfg.TEST.AUG
        return cls(
            tuple(cfg.TEST.WINDOW or cfg.INPUT.CROP.SIZE),
            cfg.TEST.WINDOW_OVERLAP,
            cfg.TEST.ONE_PASS_PIXELS,
            scales=augmentation.SCALES if augmentation.ENABLED else (1.0,),
            flip=augmentation.ENABLED and augmentation.FLIP,
            area_resampling=cfg.INPUT.RESAMPLING == "area",
            mirrored_classes=cfg.INPUT.MIRRORED_CLASSES,
            class_count=class_count,
        )

    def __call__(self, model: WindowFunction, image: Pixels, size: Size, device: torch.device) -> Maps:
        """Return the (K, *size) maps of `image`, averaged over windows, scales and flips."""
        totals: Maps = {}
        for scale in self.scales:
            pixels = self.resize_pixels(image, scale_size(size, scale), device)
            mirrored = self.predict_windows(model, pixels.flip(-1)) if self.flip else {}
            for name in mirrored.keys() & {"class_map", "logits"} if self.mirrored_classes else ():
                mirrored[name] = mirrored[name][list(self.mirrored_classes)]
            for name, values in self.predict_windows(model, pixels).items():
                if self.flip:
                    values.add_(mirrored[name].flip(-1)).div_(2)
                values = resize_maps(values, size)
                totals[name] = totals[name].add_(values) if name in totals else values
        if len(self.scales) == 1:
            return totals
        return {name: total.div_(len(self.scales)) for name, total in totals.items()}

    def resize_pixels(self, image: Pixels, size: Size, device: torch.device) -> Tensor:
        """Return `image` as (3, *size) pixels on `device`."""
        resized = resize_image(np.asarray(image), size, self.area_resampling)
        return torch.from_numpy(np.require(resized, requirements=["C", "W"])).to(device).permute(2, 0, 1)

    def compute_spans(self, length: int, axis: int) -> list[slice]:
        """Return the windows along `axis`. The last one is shifted back to end at `length`."""
        side = min(self.size[axis], length)
        stride = max(1, round(self.size[axis] * (1 - self.overlap)))
        return [slice(start, start + side) for start in (*range(0, length - side, stride), length - side)]

    def predict_windows(self, model: WindowFunction, pixels: Tensor) -> Maps:
        """Return the (K, h, w) maps of (3, h, w) `pixels`, averaged over overlapping windows."""
        if pixels[0].numel() <= self.one_pass_pixels:
            outputs = model(pixels[None])  # a CUDA graph overwrites them in its next call
            return {name: maps[0].clone() if maps.is_cuda else maps[0] for name, maps in outputs.items()}
        boxes = list(itertools.product(*map(self.compute_spans, pixels.shape[1:], (0, 1), strict=True)))
        batch_pixels = _PIXELS_PER_BATCH[pixels.device.type] * _compute_pixel_fraction(self.class_count)
        batch_size = max(1, int(batch_pixels // math.prod(self.size)))
        totals: Maps = {}
        taper = _make_triangular_window(pixels[0][boxes[0]])
        for batch in itertools.batched(boxes, batch_size, strict=False):
            for name, values in model(torch.stack([pixels[:, *box] for box in batch])).items():
                if name not in totals:  # channels last: the model's layout, and the fastest for the argmax
                    totals[name] = values.new_zeros(*pixels.shape[1:], values.shape[1]).permute(2, 0, 1)
                for box, window in zip(batch, values, strict=True):
                    totals[name][:, *box].add_(window * taper if name in self.tapered_maps else window)
        for name, total in totals.items():
            coverage = torch.zeros(pixels.shape[1:], device=pixels.device)
            for box in boxes:
                coverage[box].add_(taper if name in self.tapered_maps else 1)
            total.div_(coverage)
        return totals


def _make_triangular_window(window: Tensor) -> Tensor:
    """Return, for each position of `window` (h, w), the product of its distances to the nearest borders."""
    rows, columns = (torch.arange(side, device=window.device) + 0.5 for side in window.shape)
    return rows.minimum(rows.flip(0))[:, None] * columns.minimum(columns.flip(0))


def _compute_pixel_fraction(class_count: int) -> float:
    """Return the factor on each pixel limit for maps of `class_count` channels."""
    return _REFERENCE_CLASS_COUNT / max(class_count, _REFERENCE_CLASS_COUNT)


def iterate_tiles(size: Size, working_size: Size, windows: SlidingWindows) -> Iterator[tuple[Box, Box, Box]]:
    """Split an image of `size` into tiles whose maps fit in memory, with half a window of context.

    Yields:
        The tile's box in the image, the box without the context in the tile, and the latter in the image.
    """
    fraction = _compute_pixel_fraction(windows.class_count)
    is_single_tile = math.prod(working_size) <= MAX_UNTILED_PIXELS * fraction
    side = _TILE_SIDE * math.sqrt(fraction)

    def split_axis(length: int, working_length: int) -> Iterator[tuple[slice, slice, slice]]:
        count = 1 if is_single_tile else min(math.ceil(working_length / side), length)
        margin = math.ceil(max(windows.size) // 2 * length / working_length)
        for start, stop in itertools.pairwise(length * index // count for index in range(count + 1)):
            first = max(0, start - margin)
            yield slice(first, stop + margin), slice(start - first, stop - first), slice(start, stop)

    for rows, columns in itertools.product(*map(split_axis, size, working_size, strict=True)):
        yield (rows[0], columns[0]), (rows[1], columns[1]), (rows[2], columns[2])


def resize_maps(maps: Tensor, size: Size) -> Tensor:
    """Resize (K, h, w) to (K, *size) bilinearly."""
    return maps if maps.shape[1:] == size else F.interpolate(maps[None], size, mode="bilinear")[0]
