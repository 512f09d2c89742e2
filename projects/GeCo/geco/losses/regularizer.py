"""The GeCo regularizer: a consistency loss under perturbation of the adapters' outputs."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from geco.errors import GeCoError
from geco.geometry import (
    LocalGeometry,
    PrototypeBank,
    curvature_guided_noise,
    geodesic_distance,
    local_geometry,
    perturbation_size,
)
from geco.losses.base import LOSS_TERM_REGISTRY, LossTerm, Step
from geco.modeling import Network, Prediction
from geco.modeling.backbones.vit import Pyramid
from geco.modeling.batch import Batch, compute_patch_labels
from geco.modeling.partial_labels import drop_imputed_objects
from geco.utils.devices import to_compute_dtype

# Before this fraction of training, the adapters and hence the regularizer's gradient are near zero.
ADAPTIVE_WEIGHT_START_FRACTION = 0.1
MAX_WEIGHT = 1000.0


def require_adapters(cfg: CfgNode) -> None:
    model = cfg.MODEL
    if model.VIT.MODE != "lora":
        raise GeCoError(
            f"The regularizer perturbs adapters, and MODEL.VIT.MODE {model.VIT.MODE} has none. "
            "Set MODEL.GECO.ENABLED to false."
        )
    if max(model.VIT.TAPS) < model.GECO.FIRST_BLOCK:
        raise GeCoError("MODEL.GECO.FIRST_BLOCK exceeds max(MODEL.VIT.TAPS). Lower it.")


def estimate_local_geometry(prototypes: Tensor, tokens: Tensor, settings: CfgNode) -> LocalGeometry:
    """Run `local_geometry` on `tokens` (N, D), with the `settings` of MODEL.GECO."""
    return local_geometry(
        tokens,
        prototypes,
        radius=settings.RADIUS,
        min_neighbors=settings.MIN_NEIGHBORS,
        max_neighbors=settings.MAX_NEIGHBORS,
        tangent_dim=settings.TANGENT_DIM,
    )


@LOSS_TERM_REGISTRY.register()
class Regularizer(LossTerm):
    """Samples noise from `self.generator`, so runs with and without it sample the same loss points."""

    graphable = True
    weight: Tensor  # λ; adapted if MODEL.GECO.GRADIENT_SHARE is set

    def __init__(self, cfg: CfgNode, network: Network) -> None:
        super().__init__(cfg, network)
        if network.vit is None:
            raise GeCoError("The regularizer needs the backbone AdaptedViT. Set MODEL.GECO.ENABLED to false.")
        require_adapters(cfg)
        self.settings = cfg.MODEL.GECO
        self.bank = PrototypeBank(network.num_classes, network.vit.width, self.settings.NUM_PROTOTYPES)
        self.register_buffer("weight", torch.tensor(self.settings.LOSS_WEIGHT))

    @torch.no_grad()
    def before_training(self, network: Network, batches: Iterable[Batch]) -> None:
        """Initialize the prototypes by k-means on the tokens of `batches`."""
        tokens, labels = [], []
        for batch in batches:
            features = network.encode(network.normalize_images(batch.images, batch.is_image))
            assert isinstance(features, Pyramid)
            tokens.append(features.tokens().flatten(0, 1))
            labels.append(compute_patch_labels(batch.labels, network.backbone.patch_size).flatten())
        self.bank.fit(torch.cat(tokens), torch.cat(labels))

    def forward(self, network: Network, batch: Batch, clean: Prediction) -> dict[str, Tensor]:
        vit, features = network.vit, clean.features
        assert vit is not None and isinstance(features, Pyramid)
        with torch.no_grad():
            tokens = features.tokens()
        count = max(1, round(len(tokens) * self.settings.BATCH_FRACTION))
        blocks = range(max(vit.adapted_blocks.start, self.settings.FIRST_BLOCK), vit.adapted_blocks.stop)
        gain_count = len(blocks) * vit.gains_per_block
        with network.autocast():
            gains, diagnostics = self.sample_gains(tokens[:count], gain_count, vit.num_prefix_tokens)
            perturbed = vit.rerun_blocks(features, blocks.start, gains.unflatten(0, (len(blocks), -1)))
        with torch.no_grad():
            shift = (perturbed.tokens() - tokens[:count]).norm(dim=-1) / tokens[:count].norm(dim=-1)
        is_image = batch.is_image[:count]
        prediction = network.decode(perturbed, network.normalize_images(batch.images[:count], is_image))
        loss = self.compute_consistency_loss(
            clean.unrefined.class_map[:count], prediction.class_map, is_image
        )
        return diagnostics | {
            "loss_geco": self.weight * loss,
            "geco/disagreement": loss,
            "geco/token_shift": shift.mean(),
            "geco/tokens": tokens.flatten(0, 1),
            "geco/token_labels": compute_patch_labels(drop_imputed_objects(batch), vit.patch_size).flatten(),
        }

    def measured_losses(self, number: int) -> Iterable[str]:
        return () if (number + 1) % self.settings.MEASURE_PERIOD else ("loss_geco",)

    def after_step(self, step: Step) -> None:
        """Update the prototypes, and scale λ toward the target gradient ratio by a factor of at most 2."""
        tensors = step.diagnostics.tensors
        self.bank.update(tensors["geco/tokens"], tensors["geco/token_labels"])
        if (ratio := step.gradient_ratios.get("loss_geco")) is None:
            return
        step.scalars["geco/weight"], target = self.weight.item(), self.settings.GRADIENT_SHARE
        if target and step.number >= ADAPTIVE_WEIGHT_START_FRACTION * step.total:
            self.weight.mul_(target / min(max(ratio, target / 2), 2 * target)).clamp_max_(MAX_WEIGHT)

    def sample_gains(
        self, tokens: Tensor, count: int, num_prefix_tokens: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return factors 1 + ε·v for the outputs of `count` adapters, and diagnostics, for the clean patch
        `tokens` (B, N, D). The factors are (count, B, num_prefix_tokens + N, D), and 1 on the prefix tokens.
        """
        settings, diagnostics = self.settings, {}
        if settings.PERTURBATION == "random":
            noise = torch.randn(count, *tokens.shape, device=tokens.device, generator=self.generator)
            noise *= settings.ALPHA
        else:
            geometry = estimate_local_geometry(self.bank.prototypes, tokens.flatten(0, 1), settings)
            noise = curvature_guided_noise(
                geometry, alpha=settings.ALPHA, beta=settings.BETA, count=count, generator=self.generator
            ).unflatten(1, tokens.shape[:2])
            diagnostics = {
                "geco/curvature": geometry.curvature.mean(),
                "geco/epsilon": perturbation_size(geometry.curvature, settings.ALPHA).mean(),
                "geco/well_covered": (geometry.num_within_radius >= settings.MIN_NEIGHBORS).float().mean(),
            }
        batch_size, num_tokens, width = tokens.shape
        shape = count, batch_size, num_prefix_tokens + num_tokens, width
        gains = to_compute_dtype(tokens[:0]).new_ones(shape)
        gains[:, :, num_prefix_tokens:] = noise.add_(1)
        return gains, diagnostics

    def compute_consistency_loss(self, clean: Tensor, perturbed: Tensor, is_image: Tensor) -> Tensor:
        """Return the mean squared distance of two class maps (B, C, h, w) where `is_image` (B, H, W)."""
        p, q = _normalize_class_map(clean), _normalize_class_map(perturbed)
        if self.settings.CONSISTENCY == "geodesic":
            errors = geodesic_distance(p, q).square()
        else:
            errors = (p - q).square().sum(-1)
        is_valid = F.interpolate(is_image[:, None].float(), clean.shape[2:], mode="nearest-exact")[:, 0]
        return (errors * is_valid).sum() / is_valid.sum().clamp_min(1)


def _normalize_class_map(class_map: Tensor) -> Tensor:
    class_map = class_map + 1e-6  # the sum may be 0 on a pixel of no class
    return (class_map / class_map.sum(1, keepdim=True)).movedim(1, -1)
