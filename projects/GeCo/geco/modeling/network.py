"""A backbone, a head and an optional refiner, with input normalization and padding."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from geco.config import CLASS_MEANS_KEY
from geco.errors import GeCoError
from geco.modeling.backbones.pretrained import fill_backbone_defaults
from geco.modeling.backbones.vit import AdaptedViT
from geco.modeling.heads.base import Features, Head, Prediction
from geco.modeling.refiner import build_refiner
from geco.ops.cuda_graphs import is_graphable
from geco.utils.devices import select_half_dtype
from geco.utils.registry import get_registered
from geco.utils.sizes import Size, round_up_to_multiple


def get_component_types(cfg: CfgNode) -> tuple[Any, type[Head]]:
    """Return the constructors of the backbone and the head that `cfg` names."""
    return (
        get_registered(BACKBONE_REGISTRY, cfg.MODEL.BACKBONE.NAME, "MODEL.BACKBONE.NAME"),
        get_registered(SEM_SEG_HEADS_REGISTRY, cfg.MODEL.SEM_SEG_HEAD.NAME, "MODEL.SEM_SEG_HEAD.NAME", Head),
    )


class Network(nn.Module):
    """The model without its training objective.

    Attributes:
        derived_maps: by name, modules that compute a further map from a prediction and the normalized images.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.cfg = cfg = cfg.clone()
        cfg.defrost()
        fill_backbone_defaults(cfg)
        head = cfg.MODEL.SEM_SEG_HEAD
        head.NUM_CLASSES = head.NUM_CLASSES or len(head.CLASS_NAMES) or 19  # by default, Cityscapes
        self.class_names: list[str] = list(head.CLASS_NAMES)
        self.num_classes: int = head.NUM_CLASSES

        build_backbone, build_head = get_component_types(cfg)
        with torch.random.fork_rng(devices=[]):  # the head's initialization is independent of the backbone
            try:
                self.backbone = build_backbone(cfg, ShapeSpec(channels=3))
            except AttributeError as error:  # as CfgNode reports a missing key
                if not str(error).isupper():
                    raise
                raise GeCoError(
                    f"The backbone {cfg.MODEL.BACKBONE.NAME} reads the config key {error}, which GeCo "
                    "lacks. Add it with `geco.add_config_key`, or leave MODEL.BACKBONE.NAME at AdaptedViT."
                ) from error
        self.sem_seg_head: Head = build_head(cfg, self.backbone.output_shape())
        self.refiner = build_refiner(cfg, self.sem_seg_head)
        self.derived_maps = nn.ModuleDict()
        self.register_buffer("pixel_mean", torch.tensor(cfg.MODEL.PIXEL_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(cfg.MODEL.PIXEL_STD).view(3, 1, 1), persistent=False)

    @property
    def vit(self) -> AdaptedViT | None:
        """The backbone if it is an `AdaptedViT`."""
        return self.backbone if isinstance(self.backbone, AdaptedViT) else None

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return select_half_dtype(self.device) if self.cfg.SOLVER.AMP.ENABLED else torch.float32

    @property
    def is_graphable(self) -> bool:
        return all(map(is_graphable, (self, self.backbone, self.sem_seg_head)))

    def autocast(self) -> AbstractContextManager[Any]:
        is_mixed = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, self.compute_dtype if is_mixed else None, enabled=is_mixed)

    def get_padded_size(self, size: Size) -> Size:
        step = max(1, self.backbone.size_divisibility)
        if self.vit or self.refiner:
            return round_up_to_multiple(size, step)
        return round_up_to_multiple(size, step, min_steps=1)

    def normalize_images(self, images: Tensor, is_image: Tensor | None = None) -> Tensor:
        """Normalize and pad `images` (B, 3, H, W). The result is zero where `is_image` is false."""
        height, width = images.shape[2:]
        padded_height, padded_width = self.get_padded_size((height, width))
        normalized = (images.float() - self.pixel_mean) / self.pixel_std
        if is_image is not None:
            normalized = normalized * is_image[:, None]
        return F.pad(normalized, (0, padded_width - width, 0, padded_height - height))

    def encode(self, normalized: Tensor) -> Features:
        with self.autocast():
            return self.backbone(normalized)

    def decode(self, features: Features, normalized: Tensor) -> Prediction:
        with self.autocast():
            prediction = self.sem_seg_head(features, normalized)
        if not isinstance(prediction, Prediction):
            raise GeCoError(f"The head returns a {type(prediction).__name__}. Return a geco.Prediction.")
        prediction.features = features
        return prediction

    def predict(self, images: Tensor, is_image: Tensor | None = None) -> Prediction:
        """Run the model on `images` (B, 3, H, W), RGB from 0 to 255. The maps cover the padding too."""
        normalized = self.normalize_images(images, is_image)
        prediction = self.decode(self.encode(normalized), normalized)
        with self.autocast():
            return self.refiner(prediction, normalized) if self.refiner else prediction

    def window_maps(self, images: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Return the maps `names` as (B, K, H, W) for `images` (B, 3, H, W). All inference calls this."""
        height, width = images.shape[2:]
        prediction, size = self.predict(images), self.get_padded_size((height, width))
        maps = prediction.resize_maps(size, [name for name in names if name not in self.derived_maps])
        for name, module in self.derived_maps.items():
            if name in names:
                with self.autocast():
                    derived = module(prediction, self.normalize_images(images))
                maps[name] = F.interpolate(derived, size, mode="bilinear")
        return {name: values[..., :height, :width] for name, values in maps.items()}

    @torch.no_grad()
    def list_map_names(self) -> list[str]:
        """Validate the head's class map, and list the names that `window_maps` accepts. Needs eval mode."""
        prediction = self.predict(torch.zeros(1, 3, 64, 64, device=self.device))
        class_map = prediction.class_map
        if class_map.ndim != 4 or class_map.shape[1] != self.num_classes or (class_map < 0).any():
            raise GeCoError(
                f"The head's class map has the shape {tuple(class_map.shape)} and values from "
                f"{class_map.min():.2g}. It must be (B, {self.num_classes}, h, w) and non-negative."
            )
        return [*prediction.names, *self.derived_maps]

    def get_trained_state_dict(self) -> dict[str, Tensor]:
        """Return the state dict without the frozen pretrained weights, which a checkpoint omits."""
        omitted = self._get_pretrained_keys()
        return {key: value for key, value in self.state_dict().items() if key not in omitted}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Raise for missing or unexpected keys, despite `strict`: Detectron2's checkpointer only logs them.

        Frozen pretrained weights are optional, as are the class means, which only a finished model has.
        The objective's state is loaded where it matches, since inference needs none.
        """
        if CLASS_MEANS_KEY in state_dict:
            self.sem_seg_head.class_means = state_dict[CLASS_MEANS_KEY].to(self.device, copy=True)
        expected, optional = self.state_dict(), {*self._get_pretrained_keys(), CLASS_MEANS_KEY}
        shapes = {key: value.shape for key, value in expected.items()}
        matching = {key: value for key, value in state_dict.items() if shapes.get(key) == value.shape}
        for problem, keys in (
            ("missing or of another shape", expected.keys() - matching.keys() - optional),
            ("unexpected", state_dict.keys() - expected.keys()),
        ):
            if names := sorted(key for key in keys if not key.startswith("objective.")):
                raise GeCoError(
                    f"The checkpoint does not fit the model: {len(names)} weights are {problem}, "
                    f"such as {names[0]}. Use the config it was trained with, and name it in MODEL.WEIGHTS."
                )
        if self.vit and not torch.equal(matching["backbone.checksum"].cpu(), self.vit.checksum.cpu()):
            raise GeCoError(
                "The checkpoint was trained on other backbone weights than those loaded now: the checksums "
                "differ. Point MODEL.VIT.WEIGHTS at the file it was trained with."
            )
        incompatible = super().load_state_dict(matching, strict=False, assign=assign)
        incompatible.missing_keys.clear()
        return incompatible

    def _get_pretrained_keys(self) -> set[str]:
        return {f"backbone.{name}" for name in self.vit.list_frozen_pretrained_keys()} if self.vit else set()
