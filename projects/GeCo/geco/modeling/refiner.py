"""A small convolutional network that restores structures thinner than a patch, behind any head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from geco.modeling.batch import Batch
from geco.modeling.bilateral import apply_joint_bilateral_filter, normalize_local_contrast
from geco.modeling.dense import compute_dense_losses, pixel_shuffle_channels_last
from geco.modeling.heads.base import Head, Prediction
from geco.ops.layers import Linear
from geco.utils.sizes import Size

_LOG_EPSILON = 1e-4  # bounds the log of the class map, so that the residual can override a confident head


@dataclass(frozen=True)
class EdgeSnapping:
    """The parameters of `apply_joint_bilateral_filter`, from MODEL.REFINER.SNAP_*."""

    dilations: tuple[int, ...]
    range_sigma: float


class RefinedPrediction(Prediction):
    """A prediction whose class map is softmax(logits) times the total class probability of `unrefined`.

    With `snapping`, the softmax is first filtered along the edges of `images`.
    """

    def __init__(
        self, unrefined: Prediction, logits: Tensor, images: Tensor, snapping: EdgeSnapping | None
    ) -> None:
        self._unrefined, self._images, self._snapping = unrefined, images, snapping
        self.logits, self.features = logits, unrefined.features  # logits: (B, h, w, C)

    @property
    def unrefined(self) -> Prediction:
        return self._unrefined

    @property
    def names(self) -> Sequence[str]:
        return list(self.unrefined.names)

    def __getitem__(self, name: str) -> Tensor:
        if name != "class_map":
            return self.unrefined[name]
        total = self.unrefined.class_map.sum(1, keepdim=True)
        total = F.interpolate(total, self.logits.shape[1:3], mode="bilinear")
        probabilities = self.logits.softmax(-1).movedim(-1, 1)
        if snapping := self._snapping:
            probabilities = apply_joint_bilateral_filter(
                probabilities, self._images, snapping.dilations, snapping.range_sigma
            )
        return probabilities * total

    def resize_maps(self, size: Size, names: Sequence[str]) -> dict[str, Tensor]:
        refined = super().resize_maps(size, [name for name in names if name == "class_map"])
        return refined | self.unrefined.resize_maps(size, [name for name in names if name not in refined])


class Refiner(nn.Module):
    """Adds a zero-initialized residual to the log of a class map. Its convolutions run at stride 2.

    `stride` is that of the output: at 1, a pixel shuffle follows. `snapping` applies only in eval mode.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_width: int | None,
        width: int,
        stride: int,
        snapping: EdgeSnapping | None,
    ) -> None:
        super().__init__()
        self.snapping = snapping
        self.stem, self.local_conv = nn.Conv2d(3, width, 6, 2, 2), nn.Conv2d(width, width, 3, padding=1)
        self.embedding_proj = Linear(embedding_width, width) if embedding_width else None
        self.dilated_conv = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        for layer in (self.stem, self.local_conv, self.dilated_conv):
            nn.init.kaiming_normal_(layer.weight)  # PyTorch's default variance is too small for a short run
        self.upsample = Linear(width, 2 * width) if stride == 1 else None
        self.by_class = nn.ParameterDict()  # one row per class; fine-tuning matches the rows by class name
        self.by_class["residual_classifier"] = torch.zeros(num_classes, width // 2 if stride == 1 else width)
        self.by_class["class_embedding"] = torch.randn(num_classes, width) * 0.3

    def forward(self, prediction: Prediction, images: Tensor) -> RefinedPrediction:
        class_map = prediction.class_map
        contrast = normalize_local_contrast(images).contiguous(memory_format=torch.channels_last)
        x = self.stem(contrast).relu_()
        x = self.local_conv(x).add_(x)
        context = (class_map.movedim(1, -1) @ self.by_class["class_embedding"]).movedim(-1, 1)
        if self.embedding_proj:
            embedding = self.embedding_proj(prediction["embedding"].movedim(1, -1)).movedim(-1, 1)
            context = context + _resize_channels_last(embedding, context.shape[2:])
        x = (x + _resize_channels_last(context, x.shape[2:])).relu_()
        x = self.dilated_conv(x).add_(x).relu_().movedim(1, -1)
        if self.upsample:
            x = pixel_shuffle_channels_last(self.upsample(x).relu())
        coarse = _resize_channels_last((class_map + _LOG_EPSILON).log(), x.shape[1:3]).movedim(1, -1)
        logits = coarse + F.linear(x, self.by_class["residual_classifier"])
        return RefinedPrediction(prediction, logits, images, None if self.training else self.snapping)

    def compute_losses(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(prediction, RefinedPrediction)
        cross_entropy, dice = compute_dense_losses(prediction.logits, batch, prediction.logits.shape[-1])
        return {"loss_detail": cross_entropy + dice}


def build_refiner(cfg: CfgNode, head: Head) -> Refiner | None:
    """Build the refiner for `head`, or return None if MODEL.REFINER.ENABLED is false."""
    keys = cfg.MODEL.REFINER
    if not keys.ENABLED:
        return None
    snapping = (
        EdgeSnapping(tuple(keys.SNAP_DILATIONS), keys.SNAP_RANGE_SIGMA) if cfg.TEST.SNAP_TO_EDGES else None
    )
    return Refiner(head.num_classes, head.embedding_width, keys.WIDTH, keys.STRIDE, snapping)


def _resize_channels_last(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps.contiguous(memory_format=torch.channels_last), tuple(size), mode="bilinear")
