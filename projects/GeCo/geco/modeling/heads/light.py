"""A per-pixel head that upsamples the last block's tokens by 4 with two pixel shuffles."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from geco.modeling.batch import Batch
from geco.modeling.dense import (
    compute_dense_losses,
    get_last_tokens,
    pixel_shuffle_channels_last,
)
from geco.modeling.heads.base import Features, Head, Prediction
from geco.ops.layers import Linear


@dataclass(frozen=True)
class CentroidBiasSettings:
    """The keys of MODEL.LIGHT_HEAD, which `Base-GeCo.yaml` describes."""

    centroid_weight: float
    max_cosine_margin: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> CentroidBiasSettings:
        return cls(*(cfg.MODEL.LIGHT_HEAD[field.name.upper()] for field in fields(cls)))


@SEM_SEG_HEADS_REGISTRY.register()
class LightHead(Head):
    """The softmax includes a no-class logit fixed at 0, so all class probabilities can be near zero."""

    graphable = True

    def __init__(self, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> None:
        super().__init__(cfg, input_shape)
        self.settings = CentroidBiasSettings.from_config(cfg)
        width, self.embedding_width = cfg.MODEL.SEM_SEG_HEAD.CONVS_DIM, cfg.MODEL.SEM_SEG_HEAD.MASK_DIM
        channels = [shape.channels for shape in input_shape.values() if shape.stride][-1]
        self.upsample1 = Linear(channels, 4 * width)
        self.norm, self.mix = nn.LayerNorm(width), nn.Conv2d(width, width, 3, padding=1)
        self.upsample2 = Linear(width, 4 * self.embedding_width)
        self.classifier = Linear(self.embedding_width, self.num_classes)

    def forward(self, features: Features, images: Tensor) -> Prediction:
        tokens = get_last_tokens(features)
        x = pixel_shuffle_channels_last(self.upsample1(tokens))
        x = x + self.mix(F.gelu(self.norm(x)).movedim(-1, 1)).movedim(1, -1)
        embedding = F.gelu(pixel_shuffle_channels_last(self.upsample2(F.gelu(x))))
        logits = self.classifier(embedding).float()
        class_map = F.pad(logits, (0, 1)).softmax(-1)[..., :-1]
        if not self.training and self.class_means is not None:
            bias = compute_centroid_logit_bias(tokens, self.class_means, self.settings).movedim(-1, 1)
            bias = F.interpolate(bias, logits.shape[1:3], mode="bilinear").movedim(1, -1)
            class_map = (logits + bias).softmax(-1) * class_map.sum(-1, keepdim=True)
        return Prediction(
            class_map.movedim(-1, 1), logits=logits.movedim(-1, 1), embedding=embedding.movedim(-1, 1)
        )

    def losses(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        logits = F.pad(prediction["logits"].movedim(1, -1), (0, 1))
        cross_entropy, dice = compute_dense_losses(logits, batch, self.num_classes)
        return {"loss_ce": cross_entropy, "loss_dice": dice}


def compute_centroid_logit_bias(
    tokens: Tensor, class_means: Tensor, settings: CentroidBiasSettings
) -> Tensor:
    """Return (..., C) penalties by each class's cosine margin to the mean nearest to `tokens` (..., D).

    This offsets the head's bias toward frequent classes. A class too thin to fill a token has a zero mean,
    and no penalty.
    """
    cosines = (F.normalize(tokens.float(), dim=-1) @ F.normalize(class_means, dim=-1).T).float()
    margins = (cosines.amax(-1, keepdim=True) - cosines).clamp_max(settings.max_cosine_margin)
    return -settings.centroid_weight * margins * (class_means.abs().sum(-1) > 0)
