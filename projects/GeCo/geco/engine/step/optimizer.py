"""AdamW, its schedule, and the exponential moving average (EMA) of the weights."""

import math
from collections.abc import Mapping

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.AdamW:
    """Group the parameters for `apply_schedule`. Norms and embeddings get no weight decay."""
    exempt_types = nn.LayerNorm, nn.GroupNorm, nn.Embedding
    exempt = {
        p for module in model.modules() if isinstance(module, exempt_types) for p in module.parameters()
    }
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in get_trainable_parameters(model).items():
        members.setdefault((name.startswith("backbone."), parameter not in exempt), []).append(parameter)
    decay = cfg.SOLVER.WEIGHT_DECAY
    groups = [
        {"params": parameters, "is_backbone": is_backbone, "decays": decays, "weight_decay": decay * decays}
        for (is_backbone, decays), parameters in members.items()
    ]
    return torch.optim.AdamW(groups, lr=cfg.SOLVER.BASE_LR, fused=True)


def apply_schedule(optimizer: torch.optim.Optimizer, cfg: CfgNode, step: int) -> float:
    """Set the learning rates (linear warmup, polynomial decay) and SoMA's cosine weight decay for the
    zero-based `step`. Return the head's learning rate.
    """
    solver = cfg.SOLVER
    warmup = min(1, (step + 1) / max(solver.WARMUP_FRACTION * solver.MAX_ITER, 1))
    learning_rate = solver.BASE_LR * warmup * (1 - step / solver.MAX_ITER) ** solver.POLY_LR_POWER
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * (solver.BACKBONE_MULTIPLIER if group["is_backbone"] else 1)
        is_scheduled = group["decays"] and (group["is_backbone"] or solver.SOMA_SCHEDULES_HEAD)
        if is_scheduled and cfg.MODEL.VIT.ADAPTER == "soma":
            start, end = solver.SOMA_WEIGHT_DECAY
            group["weight_decay"] = end + (start - end) * (1 + math.cos(math.pi * step / solver.MAX_ITER)) / 2
    return learning_rate


class WeightEMA:
    """Starts as a copy of `parameters`, at SOLVER.AVERAGE.START_FRACTION of training."""

    def __init__(self, solver: CfgNode, parameters: Mapping[str, nn.Parameter]) -> None:
        settings, max_iter = solver.AVERAGE, solver.MAX_ITER
        self.start_step = int(settings.START_FRACTION * max_iter) if settings.ENABLED else max_iter
        self.rate = 1 / max(settings.HORIZON_FRACTION * max_iter, 1)
        self.parameters = parameters
        self.values: dict[str, Tensor] = {}  # empty before `start_step`

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.values:
            torch._foreach_lerp_(list(self.values.values()), list(self.parameters.values()), self.rate)
        elif step >= self.start_step:
            self.values = {name: parameter.clone() for name, parameter in self.parameters.items()}
