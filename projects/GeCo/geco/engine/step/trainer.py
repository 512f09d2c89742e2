"""The training step. All that affects the next step is in `state_dict` or follows from the step index."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from torch import Tensor

from geco.engine.step.gradients import (
    MAX_LOSS_SCALE,
    GradientComputer,
    GraphedGradientComputer,
    supports_cuda_graphs,
)
from geco.engine.step.micro_batch import MicroBatch
from geco.engine.step.optimizer import WeightEMA, apply_schedule, build_optimizer, get_trainable_parameters
from geco.errors import GeCoError
from geco.losses import Diagnostics, Step
from geco.meta_arch import GeCo
from geco.modeling.batch import attach_mask_count
from geco.ops import use_fast_paths
from geco.ops.compiling import compile_modules
from geco.utils.distributed import average_over_ranks

_LOSS_SCALE_GROWTH_INTERVAL = 500  # steps between doublings


class Trainer(TrainerBase):
    """Data-parallel by one all-reduce of the flat gradient, which unlike DDP's hooks suits CUDA graphs."""

    def __init__(self, cfg: CfgNode, model: GeCo, loader: Iterator[list[MicroBatch]]) -> None:
        super().__init__()
        self.cfg, self.model, self.loader = cfg, model.train(), loader
        # Other backbone weights are stored in checkpoints, and must not be rounded.
        if model.vit and model.vit.has_frozen_pretrained_weights:
            model.vit.cast_frozen_projections(model.compute_dtype)
        if cfg.SOLVER.COMPILE == "always" and use_fast_paths():
            compile_modules(model, model.device)
        model.objective.has_trainer = True
        model.sem_seg_head.class_means = None  # they describe weights that are about to change
        self.parameters = get_trainable_parameters(model)
        self.optimizer = build_optimizer(cfg, model)
        self.ema = WeightEMA(cfg.SOLVER, self.parameters)
        computer_type = GraphedGradientComputer if supports_cuda_graphs(model) else GradientComputer
        self.gradient_computer = computer_type(model, list(self.parameters.values()))

        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.gradient = torch.zeros(sum(sizes), device=model.device)
        for parameter, chunk in zip(self.parameters.values(), self.gradient.split(sizes), strict=True):
            parameter.grad = chunk.view_as(parameter)
        self.steps_done = 0
        self.scalars: dict[str, float] = {}  # the last step's losses and diagnostics
        self._prefetched: list[MicroBatch] | None = None

    def initialize_objective(self, steps: Iterable[list[MicroBatch]]) -> None:
        """Pass the batches of `steps` to every term's `before_training`. They are loaded on demand."""
        batches = (batch.to(self.model.device) for micro_batches in steps for _, batch in micro_batches)
        terms = list(self.model.objective)
        for term, term_batches in zip(terms, tee(batches, len(terms)), strict=True):
            term.before_training(self.model, term_batches)

    def run_step(self) -> None:
        step, solver, objective = self.steps_done, self.cfg.SOLVER, self.model.objective
        micro_batches = self._prefetched or self._load_step()
        for term in objective:
            term.before_step(step, solver.MAX_ITER)
        measured = tuple(name for term in objective for name in term.measured_losses(step))
        losses, diagnostics = self._accumulate_gradient(micro_batches, measured)
        # Loading the next step here overlaps with the GPU's work.
        self._prefetched = self._load_step() if step + 1 < solver.MAX_ITER else None
        scale = self.gradient_computer.loss_scale
        if scale is not None and not self.gradient.isfinite().all():
            losses, diagnostics = self._retry_after_overflow(micro_batches, measured, scale)
        self.scalars = scalars = self._reduce_scalars(losses, diagnostics.scalars, micro_batches)
        ratios = {name: scalars[_get_ratio_keys(name)[0]] for name in measured if name in losses}

        # No state changes before this line, where the step is known to be finite.
        norm = scalars["gradient_norm"]
        if solver.CLIP_GRADIENTS.ENABLED and norm > solver.CLIP_GRADIENTS.CLIP_VALUE:
            self.gradient.mul_(solver.CLIP_GRADIENTS.CLIP_VALUE / norm)
        scalars["lr"] = apply_schedule(self.optimizer, self.cfg, step)
        self.optimizer.step()
        self.ema.update(step)
        objective.after_step(Step(step, solver.MAX_ITER, diagnostics, ratios, scalars))
        self.steps_done += 1
        if scale is not None and self.steps_done % _LOSS_SCALE_GROWTH_INTERVAL == 0:
            scale.mul_(2).clamp_(1, MAX_LOSS_SCALE)

    def get_ema_state_dict(self) -> dict[str, Tensor]:
        """Return the weights that a checkpoint stores: the EMA once it has started, else the current ones."""
        weights = self.model.get_trained_state_dict() | self.ema.values
        return {name: value.detach().cpu() for name, value in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resuming needs besides `get_ema_state_dict`."""
        unaveraged = {name: self.parameters[name].detach().cpu() for name in self.ema.values}
        moments = {
            name: {key: value.cpu() for key, value in self.optimizer.state[parameter].items()}
            for name, parameter in self.parameters.items()
        }
        state = {"steps_done": self.steps_done, "unaveraged": unaveraged, "optimizer": moments}
        scale = self.gradient_computer.loss_scale
        return state if scale is None else state | {"loss_scale": scale.item()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`. The model must already hold the weights of `get_ema_state_dict`."""
        self.steps_done = state["steps_done"]
        if self.gradient_computer.loss_scale is not None:
            self.gradient_computer.loss_scale.fill_(state.get("loss_scale", MAX_LOSS_SCALE))
        for name, parameter in self.parameters.items():
            moments = state["optimizer"][name]
            self.optimizer.state[parameter] = {key: moments[key].to(parameter.device) for key in moments}
            if state["unaveraged"]:
                self.ema.values[name] = parameter.clone()
                parameter.copy_(state["unaveraged"][name])

    def _load_step(self) -> list[MicroBatch]:
        samples, batches = zip(*next(self.loader), strict=True)
        # A collective operation, so it cannot run in the loader's threads.
        return list(map(MicroBatch, samples, attach_mask_count(batches, self.model.device), strict=True))

    def _accumulate_gradient(
        self, micro_batches: list[MicroBatch], measured: tuple[str, ...]
    ) -> tuple[dict[str, Tensor], Diagnostics]:
        """Set `self.gradient` to the mean over `micro_batches` and ranks. Return this rank's outputs."""
        self.gradient.zero_()
        count = len(micro_batches)
        losses: dict[str, Tensor] = {}
        loss_gradients: dict[str, Tensor] = {}
        scalars, tensors = defaultdict[str, list[Tensor]](list), defaultdict[str, list[Tensor]](list)
        for index, micro_batch in enumerate(micro_batches, comm.get_rank() * count):
            seed = np.random.SeedSequence([self.cfg.SEED, self.steps_done, index]).generate_state(1)[0]
            result = self.gradient_computer(micro_batch, int(seed), measured)
            self.gradient.add_(result.gradient, alpha=1 / count)
            for means, values in ((losses, result.losses), (loss_gradients, result.loss_gradients)):
                for name, value in values.items():
                    means[name] = means.get(name, 0) + value / count
            for lists, values in zip((scalars, tensors), result.diagnostics, strict=True):
                for name, value in values.items():
                    lists[name].append(value.clone())  # the next graph replay overwrites `value`
        average_over_ranks(self.gradient)
        means = {name: torch.stack(values).float().mean() for name, values in scalars.items()}
        for name, gradient in loss_gradients.items():
            ratios = self._compute_ratios(average_over_ranks(gradient))
            means |= zip(_get_ratio_keys(name), ratios, strict=True)
        return losses, Diagnostics(means, {name: torch.cat(values) for name, values in tensors.items()})

    def _retry_after_overflow(
        self, micro_batches: list[MicroBatch], measured: tuple[str, ...], scale: Tensor
    ) -> tuple[dict[str, Tensor], Diagnostics]:
        """Halve `scale` until the gradient is finite. Skipping would cost a short run its first batches."""
        initial_scale = scale.item()
        while True:
            scale.div_(2)
            outputs = self._accumulate_gradient(micro_batches, measured)
            if self.gradient.isfinite().all():
                return outputs
            if scale <= 1 / MAX_LOSS_SCALE:  # the scale was not the cause
                scale.fill_(initial_scale)
                return outputs

    def _compute_ratios(self, loss_gradient: Tensor) -> list[Tensor]:
        """Return the norm of `loss_gradient` over that of the other losses, on the backbone and the head."""
        split = sum(value.numel() for name, value in self.parameters.items() if name.startswith("backbone."))
        remainder = self.gradient - loss_gradient
        # The clamp protects a batch whose pixels are all ignored.
        spans = slice(split), slice(split, None)
        return [loss_gradient[span].norm() / remainder[span].norm().clamp_min(1e-8) for span in spans]

    def _reduce_scalars(
        self, losses: dict[str, Tensor], diagnostics: dict[str, Tensor], micro_batches: list[MicroBatch]
    ) -> dict[str, float]:
        """Average over ranks. All ranks raise if one of `losses` or the gradient is not finite."""
        required = losses | {"gradient_norm": self.gradient.norm()}
        scalars = required | diagnostics
        values = average_over_ranks(torch.stack(list(scalars.values()))).tolist()
        means = dict(zip(scalars, values, strict=True))
        if non_finite := [name for name in required if not math.isfinite(means[name])]:
            local_files = [sample["file_name"] for samples, _ in micro_batches for sample in samples]
            files = ", ".join(name for names in comm.all_gather(local_files) for name in names)
            raise GeCoError(
                f"Step {self.steps_done + 1}: not finite: {', '.join(non_finite)}. "
                f"The weights are unchanged. Check {files}, or resume with a lower SOLVER.BASE_LR."
            )
        return {"total_loss": sum(means[name] for name in losses), **means}


def _get_ratio_keys(loss_name: str) -> tuple[str, str]:
    prefix = loss_name.removeprefix("loss_")
    return f"{prefix}/gradient_share", f"{prefix}/head_gradient_share"
