"""Outlier exposure: RPL's pixel contrastive loss, and RbA's loss on the anomaly score."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from geco.anomaly.scores import rba
from geco.errors import GeCoError
from geco.losses.base import LOSS_TERM_REGISTRY, LossTerm
from geco.modeling import Network, Prediction
from geco.modeling.batch import Batch
from geco.utils.label_values import IGNORE, OUTLIER

EMBEDDING_WIDTH = 304
PIXELS_PER_POOL = 512
TEMPERATURE = 0.1
OUTLIER_MARGIN = 5.0
RAMP = (0.1, 0.2)  # fractions of training; earlier, the score loss of the untrained head would dominate


@LOSS_TERM_REGISTRY.register()
class OutlierScore(LossTerm):
    """Raises the RbA score of outlier pixels. RbA's term for known pixels is 0 for any score."""

    graphable = True
    ramp: Tensor

    def __init__(self, cfg: CfgNode, network: Network) -> None:
        super().__init__(cfg, network)
        self.weight: float = cfg.MODEL.OPEN_SET.SCORE_WEIGHT
        self.register_buffer("ramp", torch.ones(()), persistent=False)

    def before_step(self, number: int, total: int) -> None:
        self.ramp.fill_(min(max((number / total - RAMP[0]) / (RAMP[1] - RAMP[0]), 0), 1))

    def forward(self, network: Network, batch: Batch, clean: Prediction) -> dict[str, Tensor]:
        score = rba(clean.unrefined.class_map)
        score = F.interpolate(score[:, None], batch.labels.shape[1:], mode="bilinear")[:, 0]
        is_outlier = batch.labels == OUTLIER
        loss = 0.5 * ((OUTLIER_MARGIN - score).square() * is_outlier).sum() / is_outlier.sum().clamp_min(1)
        return {"loss_score": self.weight * self.ramp * loss}


@LOSS_TERM_REGISTRY.register()
class OutlierContrast(LossTerm):
    graphable = True

    def __init__(self, cfg: CfgNode, network: Network) -> None:
        super().__init__(cfg, network)
        if not (width := network.sem_seg_head.embedding_width):
            raise GeCoError(
                f"The contrastive loss reads the head's embedding, and {cfg.MODEL.SEM_SEG_HEAD.NAME} has no "
                "`embedding_width`. Set MODEL.OPEN_SET.CONTRASTIVE_WEIGHT to 0."
            )
        self.weight: float = cfg.MODEL.OPEN_SET.CONTRASTIVE_WEIGHT
        self.projection = nn.Linear(width, EMBEDDING_WIDTH)

    def forward(self, network: Network, batch: Batch, clean: Prediction) -> dict[str, Tensor]:
        if not len(batch.context_images):
            return {}
        images = network.normalize_images(batch.context_images, batch.context_labels != IGNORE)
        with network.autocast():
            context = network.sem_seg_head.compute_embedding(network.encode(images), images)
        loss = self.compute_loss(clean["embedding"], batch.labels, context, batch.context_labels)
        return {"loss_contrastive": self.weight * loss}

    def compute_loss(
        self, features: Tensor, labels: Tensor, context_features: Tensor, context_labels: Tensor
    ) -> Tensor:
        """Contrast outlier with known pixels of both `features` (B, D, h, w), given `labels` (B, H, W)."""
        count = min(PIXELS_PER_POOL, features[:, 0].numel(), context_features[:, 0].numel())
        pixels, sizes = _sample_pools(features, labels, count)
        context_pixels, context_sizes = _sample_pools(context_features, context_labels, count)
        embeddings = F.normalize(self.projection(torch.cat([pixels, context_pixels])), dim=-1)
        return compute_pixel_contrast_loss(embeddings, torch.cat([sizes, context_sizes]).min())


def compute_pixel_contrast_loss(embeddings: Tensor, pool_size: Tensor) -> Tensor:
    """Return RPL's CoroCL loss. If a pool is empty it is 0, but still part of the autograd graph.

    `embeddings` (4, n, E) are unit vectors of pasted, known, context outlier and context background pixels.
    The first two pools are the anchors. Only the first `pool_size` entries of each pool are valid.
    """
    count, device = embeddings.shape[1], embeddings.device
    index = torch.arange(4 * count, device=device)
    is_valid, group, anchors = index % count < pool_size, index // count % 2, slice(2 * count)
    flat = embeddings.flatten(0, 1)
    similarity = flat[anchors] @ flat.T / TEMPERATURE
    is_same_group = group[anchors, None] == group
    is_positive = is_same_group & is_valid & is_valid[anchors, None] & (index[anchors, None] != index)
    negatives = similarity.masked_fill(is_same_group | ~is_valid, -1e4).logsumexp(-1, keepdim=True)
    return (F.softplus(negatives - similarity) * is_positive).sum() / is_positive.sum().clamp_min(1)


def _sample_pools(features: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample (2, count, D) outlier and known `features` without replacement. Also return the pool sizes."""
    labels = F.interpolate(labels[:, None].float(), features.shape[2:], mode="nearest-exact").flatten()
    is_member = torch.stack([labels == OUTLIER, labels < OUTLIER])
    priority = is_member + torch.rand(len(labels), device=labels.device) / 2  # members sort first
    indices = priority.topk(count).indices
    pixels = features.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, indices.flatten())
    return pixels.unflatten(0, indices.shape).float(), is_member.sum(-1)
