"""Choosing the scale, the crop size, the step count and the compile mode from the data and the device."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from geco.data import Dataset
from geco.data.scale import WorkingScale
from geco.data.validation.class_statistics import ClassStatistics, measure_datasets
from geco.ops.compiling import can_compile
from geco.utils.sizes import Size, scale_size

logger = logging.getLogger(__name__)

# Class widths in working pixels. One thin class among many stays visible, but does not set the scale.
_MIN_QUARTILE_WIDTH, _MIN_WIDTH = 5.0, 2.0
_MAX_SCALE_FACTOR = 2.0
_MIN_STEPS = 1000
_MIN_STEPS_TO_COMPILE = 5000  # compiling takes about a minute


def choose_scale(
    cfg: CfgNode, datasets: Sequence[Dataset], sizes: Collection[Size], may_shrink_crop: bool
) -> dict[str, Any]:
    """Return config values that fit the scale, size limits and crop to training images of `sizes`.

    The sizes in `cfg` are the budget for images without thin classes. With INPUT.SCALE 0 the factor is chosen
    from the class widths; otherwise the limits grow to admit it.
    """
    input_cfg, budget = cfg.INPUT, replace(WorkingScale.from_config(cfg), factor=1, typical_size=None)
    if input_cfg.SCALE:
        factor, reason = input_cfg.SCALE, "as requested"
        growth = max(1, factor / min(map(budget.compute_max_factor, sizes)))
    else:
        names = [semantic_class.name for semantic_class in datasets[0].classes]
        statistics = measure_datasets(datasets, exhaustive=input_cfg.RARE_CLASS_PROBABILITY > 0)
        factor, growth, reason = _choose_factor(statistics, names, budget, sizes, max(input_cfg.CROP.SIZE))

    short_side = math.ceil(growth * budget.max_short_side)
    long_side = math.ceil(growth * budget.max_long_side)
    by_area = sorted(sizes, key=math.prod)
    median_size = by_area[len(by_area) // 2]
    is_uniform = math.prod(by_area[-1]) <= 1.2 * math.prod(by_area[0])
    scale, crop = WorkingScale(short_side, long_side, factor, aspect=budget.aspect), list(input_cfg.CROP.SIZE)
    if may_shrink_crop:  # padding would cost time and give no gradient
        crop = np.minimum(crop, np.max(list(map(scale, sizes)), 0)).tolist()
    # The test window shrinks with the crop: a model that trained on small inputs gets no much larger ones.
    crop_area_ratio = math.prod(crop) / math.prod(input_cfg.CROP.SIZE)
    window = [
        max(1, side * new_side // old_side)
        for side, new_side, old_side in zip(cfg.TEST.WINDOW, crop, input_cfg.CROP.SIZE, strict=False)
    ]
    logger.info(
        "Scale %.2g: images of %d×%d are processed at %d×%d, in crops of %d×%d, %s.",
        scale.compute_factor(median_size),
        *(*median_size[::-1], *scale(median_size)[::-1], *crop[::-1]),
        reason,
    )
    return {
        "INPUT.SCALE": factor,
        "INPUT.TYPICAL_SIZE": list(median_size) if is_uniform else [],
        "INPUT.MIN_SIZE_TEST": short_side,
        "INPUT.MAX_SIZE_TEST": long_side,
        "INPUT.MIN_SIZE_TRAIN": [scale_size((side, side), growth)[0] for side in input_cfg.MIN_SIZE_TRAIN],
        "INPUT.MAX_SIZE_TRAIN": math.ceil(growth * input_cfg.MAX_SIZE_TRAIN),
        "INPUT.CROP.SIZE": crop,
        "TEST.WINDOW": window,
        "TEST.ONE_PASS_PIXELS": round(crop_area_ratio * cfg.TEST.ONE_PASS_PIXELS),
    }


def _choose_factor(
    statistics: ClassStatistics,
    class_names: Sequence[str],
    budget: WorkingScale,
    sizes: Collection[Size],
    crop_side: int,
) -> tuple[float, float, str]:
    """Return the scale factor, the growth factor of the maximum working size, and the reason for the log."""
    factors = np.array(list(map(budget.compute_factor, statistics.sizes)))
    widths = statistics.compute_widths(np.ones_like(factors))
    if np.isnan(widths).all():
        return 1, 1, "as no class was found to measure"
    thinnest = int(np.nanargmin(widths))
    description = f"the thinnest class, {class_names[thinnest]}, is {widths[thinnest]:.1f} pixels wide"
    width_margin = 1 / _compute_required_factor(statistics.compute_widths(factors))
    if width_margin < 1 / 1.1:
        factor = round(min(_compute_required_factor(widths), _MAX_SCALE_FACTOR), 2)
        # Below 1, the maximum working size does the downscaling, so that a smaller image keeps its pixels.
        growth = max(1, factor / min(map(budget.compute_max_factor, sizes)))
        return max(factor, 1), growth, f"as {description}"
    min_object_size = float(np.nanmin(statistics.compute_object_sizes(factors)))
    growth = max(crop_side / min_object_size, 1 / width_margin, 1.2 * crop_side / budget.max_short_side)
    if growth < 1 / 1.1:
        return 1, growth, "so that a crop holds more of the objects, which are all large"
    return 1, 1, f"which is enough: {description}"


def _compute_required_factor(widths: np.ndarray) -> float:
    """Return the smallest factor at which the per-class `widths` reach both minimum widths."""
    quartile = np.nanquantile(widths, 0.25, method="lower")
    return float(max(_MIN_QUARTILE_WIDTH / quartile, _MIN_WIDTH / np.nanmin(widths)))


def choose_steps(cfg: CfgNode, num_images: int) -> dict[str, Any]:
    """Scale SOLVER.NOMINAL_ITER by the square root of `num_images`: small sets need more epochs."""
    steps, images = cfg.SOLVER.NOMINAL_ITER, cfg.SOLVER.NOMINAL_IMAGES
    scaled_steps = round(steps * math.sqrt(num_images / images), -1)
    return {"SOLVER.MAX_ITER": int(max(scaled_steps, min(steps, _MIN_STEPS)))}


def choose_compile_mode(cfg: CfgNode, device: torch.device) -> dict[str, Any]:
    """Compile only long GPU runs: compiled blocks are slower on a CPU, and untested inside CUDA graphs."""
    is_worthwhile = (
        device.type == "cuda" and not cfg.SOLVER.CUDA_GRAPHS and cfg.SOLVER.MAX_ITER >= _MIN_STEPS_TO_COMPILE
    )
    return {"SOLVER.COMPILE": "always" if is_worthwhile and can_compile(device) else "never"}
