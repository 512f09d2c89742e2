"""The set of loss terms that a config enables."""

import re
from collections.abc import Iterator

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from geco.errors import GeCoError
from geco.losses.base import LOSS_TERM_REGISTRY, Diagnostics, LossTerm, Segmentation, Step
from geco.losses.open_set import OutlierContrast, OutlierScore
from geco.losses.regularizer import Regularizer
from geco.modeling import Network, Prediction
from geco.modeling.batch import Batch
from geco.modeling.partial_labels import impute_labels
from geco.utils.registry import get_registered


def get_term_types(cfg: CfgNode) -> dict[str, type[LossTerm]]:
    """Return the enabled terms by snake-case name, which is the prefix of their state in a checkpoint."""
    open_set, has_outliers = cfg.MODEL.OPEN_SET, bool(cfg.DATASETS.OUTLIERS)
    is_enabled = {
        Segmentation: True,
        Regularizer: cfg.MODEL.GECO.ENABLED,
        OutlierScore: has_outliers and open_set.SCORE_WEIGHT,
        OutlierContrast: has_outliers and open_set.CONTRASTIVE_WEIGHT,
    }
    names = [*(term.__name__ for term in is_enabled if is_enabled[term]), *cfg.MODEL.EXTRA_LOSSES]
    types = {name: get_registered(LOSS_TERM_REGISTRY, name, "MODEL.EXTRA_LOSSES", LossTerm) for name in names}
    return {re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower(): types[name] for name in types}


class Objective(nn.Module):
    has_trainer = False  # whether a `Trainer` calls the terms' hooks

    def __init__(self, cfg: CfgNode, network: Network) -> None:
        super().__init__()
        for name, term_type in get_term_types(cfg).items():
            self.add_module(name, term_type(cfg, network))

    def __iter__(self) -> Iterator[LossTerm]:
        return (term for term in self.children() if isinstance(term, LossTerm))

    def forward(
        self, network: Network, batch: Batch, clean: Prediction
    ) -> tuple[dict[str, Tensor], Diagnostics]:
        """Run every term, and split its outputs into losses and diagnostics."""
        if batch.has_partial_labels:
            batch = impute_labels(clean.unrefined.class_map, batch)
        losses: dict[str, Tensor] = {}
        scalars, tensors = diagnostics = Diagnostics({}, {})
        for term in self:
            for name, value in term(network, batch, clean).items():
                if name in losses or name in scalars or name in tensors:
                    raise GeCoError(f"Two loss terms return {name}. Rename it in {type(term).__name__}.")
                if "/" in name:
                    value = torch.as_tensor(value, device=network.device).detach()
                    (tensors if value.ndim else scalars)[name] = value
                else:
                    losses[name] = value
        return losses, diagnostics

    def after_step(self, step: Step) -> None:
        for term in self:
            term.after_step(step)
