"""The GeCo meta-architecture: a network and its objective, behind Detectron2's interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor

from geco.anomaly.scores import Score
from geco.checkpoint import Checkpoint, rename_legacy_tensors, resolve_model_config
from geco.config import CLASS_MEANS_KEY
from geco.losses import Diagnostics, Objective, Step
from geco.losses.objective import get_term_types
from geco.losses.regularizer import require_adapters
from geco.modeling import Network, skip_weight_init
from geco.modeling.batch import Batch, Sample, attach_mask_count, collate_samples
from geco.modeling.network import get_component_types
from geco.tiling.pipeline import InferencePipeline
from geco.tiling.windows import resize_maps
from geco.utils.registry import get_registered


@META_ARCH_REGISTRY.register()
class GeCo(Network):
    """As usual in Detectron2, the constructor loads no weights. It takes the classes from MODEL.WEIGHTS.

    Attributes:
        diagnostics: the loss terms' outputs besides losses, from the last training pass.
    """

    graphable = True

    def __init__(self, cfg: CfgNode) -> None:
        checkpoint = Checkpoint.load(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
        with skip_weight_init(checkpoint is not None):
            super().__init__(resolve_model_config(cfg, checkpoint) if checkpoint else cfg)
        if checkpoint:  # Detectron2's checkpointer reads only `model`, where format 3 lacks them
            self.sem_seg_head.class_means = checkpoint.model.get(CLASS_MEANS_KEY)
        self.objective = Objective(self.cfg, self)
        self.diagnostics = Diagnostics({}, {})

    def forward(self, batched_inputs: Batch | Sequence[Sample]) -> Any:
        """Return the weighted losses in training, and else one dict per image with C×H×W `sem_seg` scores.

        Args:
            batched_inputs: dicts with `image`, 3×H×W RGB from 0 to 255, and at test time optionally the
                original `height` and `width`. In training, dicts with `sem_seg` (H×W) too, or a `Batch`.
        """
        if not self.training:
            assert not isinstance(batched_inputs, Batch)
            return [{"sem_seg": self._predict_class_map(sample)} for sample in batched_inputs]
        batch = batched_inputs if isinstance(batched_inputs, Batch) else self.collate(batched_inputs)
        if self.objective.has_trainer:
            return self.compute_losses(batch.to(self.device))
        # An external training loop does not call the loss terms' hooks.
        self.sem_seg_head.class_means = None  # they describe weights that are about to change
        losses = self.compute_losses(attach_mask_count([batch], self.device)[0].to(self.device))
        self.objective.after_step(Step(0, 1, self.diagnostics))
        return losses

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Collate `samples`, padded to at least the crop size so that all batches of a run have one size."""
        sizes = [sample["image"].shape[1:] for sample in samples]
        height, width = map(max, zip(self.cfg.INPUT.CROP.SIZE, *sizes, strict=True))
        return collate_samples(samples, self.get_padded_size((height, width)), self.num_classes)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Run the part of a training pass that is on the device, and so can be captured as a CUDA graph."""
        with torch.autocast(self.device.type, enabled=False):  # the model selects the precision itself
            losses, self.diagnostics = self.objective(self, batch, self.predict(batch.images, batch.is_image))
        return losses

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Accept earlier formats' tensor names too, as Detectron2's checkpointer applies no migration."""
        return super().load_state_dict(rename_legacy_tensors(state_dict), strict, assign)

    @torch.no_grad()
    def _predict_class_map(self, sample: Sample) -> Tensor:
        image = sample["image"].permute(1, 2, 0).cpu().numpy()
        size = sample.get("height", image.shape[0]), sample.get("width", image.shape[1])
        pipeline = InferencePipeline(self.window_maps, self.device, self.cfg, self.num_classes)
        return resize_maps(pipeline.predict_maps(image, (), pipeline.scale(size))["class_map"], size)


def check_registered_names(cfg: CfgNode) -> None:
    """Raise if `cfg` names an unregistered component, before any data or weights are loaded."""
    _get_meta_architecture(cfg)
    get_component_types(cfg)
    get_term_types(cfg)
    Score(cfg.TEST.ANOMALY_SCORE)
    if cfg.MODEL.GECO.ENABLED:
        require_adapters(cfg)


def build_model(cfg: CfgNode) -> GeCo:
    """Build MODEL.META_ARCHITECTURE on the CPU."""
    return _get_meta_architecture(cfg)(cfg)


def _get_meta_architecture(cfg: CfgNode) -> type[GeCo]:
    return get_registered(META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE, "MODEL.META_ARCHITECTURE", GeCo)
