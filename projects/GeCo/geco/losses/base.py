"""The interface of a loss term."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from geco.modeling import Network, Prediction
from geco.modeling.batch import Batch

LOSS_TERM_REGISTRY = Registry("LOSS_TERM")


class Diagnostics(NamedTuple):
    """The outputs of the loss terms whose names contain a `/`, detached."""

    scalars: dict[str, Tensor]  # logged; averaged over micro-batches
    tensors: dict[str, Tensor]  # not logged; concatenated over micro-batches


@dataclass(frozen=True)
class Step:
    """A completed optimizer step."""

    number: int  # zero-based
    total: int
    diagnostics: Diagnostics
    # By name in `measured_losses`: the loss's gradient norm on the backbone over that of the other losses.
    gradient_ratios: Mapping[str, float] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)  # the step's log; a term may add entries

    @property
    def notes(self) -> dict[str, Tensor]:
        """All `diagnostics` by name."""
        return self.diagnostics.scalars | self.diagnostics.tensors


class LossTerm(nn.Module):
    """Its parameters are trained, and checkpoints store them and its buffers. Inference never builds it."""

    graphable: ClassVar[bool] = False  # whether `forward` may be captured in a CUDA graph
    generator: torch.Generator | None = None  # a separate random stream, which the trainer seeds every step

    def __init__(self, cfg: CfgNode, network: Network) -> None:
        """Read sizes from `network`, but do not store it: it would become a submodule of the term."""
        super().__init__()

    def forward(self, network: Network, batch: Batch, clean: Prediction) -> dict[str, Tensor]:
        """Return weighted scalar losses by name, and diagnostics under names that contain a `/`.

        Runs in float32. Change state only in `after_step`, because a non-finite step is discarded.
        """
        raise NotImplementedError

    def before_training(self, network: Network, batches: Iterable[Batch]) -> None:
        """Initialize state from the run's first `batches`. Not called on resuming."""

    def before_step(self, number: int, total: int) -> None:
        """Prepare the zero-based step `number` of `total`."""

    def measured_losses(self, number: int) -> Iterable[str]:
        """Name the losses whose gradient ratio step `number` measures. `loss_x` logs `x/gradient_share`."""
        return ()

    def after_step(self, step: Step) -> None:
        """Update state, after the weights have changed."""


@LOSS_TERM_REGISTRY.register()
class Segmentation(LossTerm):
    """The losses of the head and of the refiner."""

    graphable = True

    def forward(self, network: Network, batch: Batch, clean: Prediction) -> dict[str, Tensor]:
        losses = network.sem_seg_head.losses(clean.unrefined, batch)
        return losses | network.refiner.compute_losses(clean, batch) if network.refiner else losses
