"""The tuned values of the novelty score."""

from dataclasses import dataclass
from typing import Self

from detectron2.config import CfgNode


@dataclass(frozen=True)
class NoveltySettings:
    """The keys under MODEL.NOVELTY, which `Base-GeCo.yaml` describes."""

    num_prototypes: int
    min_prototypes_per_class: int
    max_prototypes_per_class: int
    fit_image_ratio: int
    fit_pixels: int
    fit_windows: int
    confidence_threshold: float
    max_shift_ratio: float
    max_shift_norm: float
    image_shift_area: float
    smoothing_temperature: float
    logit_uncertainty_weight: float
    class_map_uncertainty_weight: float
    outlier_exposure_scale: float
    no_class_weight: float
    uncertainty_sharing: float
    upsample_factor: int
    upsample_sigma: float
    floor_slope: float
    threshold_margin: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        return cls(**{key.lower(): value for key, value in cfg.MODEL.NOVELTY.items()})
