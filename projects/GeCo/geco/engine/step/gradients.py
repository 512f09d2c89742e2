"""The forward and backward pass of one micro-batch, eager or as a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from geco.engine.step.micro_batch import MicroBatch
from geco.losses import Diagnostics
from geco.meta_arch import GeCo
from geco.modeling.batch import Batch
from geco.ops import use_fast_paths
from geco.ops.cuda_graphs import CapturedGraph, is_graphable

MAX_LOSS_SCALE = 2.0**16
_GRAPH_CLASS_SLOTS = 32  # few labels have more classes, so nearly all batches share one graph


class BackwardResult(NamedTuple):
    gradient: Tensor  # of all parameters, flattened and concatenated
    loss_gradients: dict[str, Tensor]  # of the measured losses; `gradient` includes them
    losses: dict[str, Tensor]
    diagnostics: Diagnostics


def supports_cuda_graphs(model: GeCo) -> bool:
    """A replay runs no Python, so all components must be `graphable` and `forward` not overridden."""
    is_enabled = model.device.type == "cuda" and model.cfg.SOLVER.CUDA_GRAPHS and use_fast_paths()
    is_supported = model.is_graphable and all(map(is_graphable, model.objective))
    return is_enabled and is_supported and not _overrides_forward(model)


def _overrides_forward(model: GeCo) -> bool:
    return type(model).forward is not GeCo.forward


class GradientComputer:
    def __init__(self, model: GeCo, parameters: Sequence[nn.Parameter]) -> None:
        self.model, self.parameters = model, list(parameters)
        is_float16 = model.compute_dtype == torch.float16  # whose small gradients underflow unless scaled
        self.loss_scale = torch.tensor(MAX_LOSS_SCALE, device=model.device) if is_float16 else None
        self.generators = [torch.Generator(model.device) for _ in model.objective]
        for term, generator in zip(model.objective, self.generators, strict=True):
            term.generator = generator

    def __call__(self, micro_batch: MicroBatch, seed: int, measured: tuple[str, ...] = ()) -> BackwardResult:
        """Run both passes, with all randomness from `seed`. The `measured` losses get separate gradients."""
        self._seed_generators(seed)
        inputs = micro_batch.to_detectron2() if _overrides_forward(self.model) else micro_batch.batch
        return self._run_backward(self.model(inputs), measured)

    def _seed_generators(self, seed: int) -> None:
        device = self.model.device
        is_cuda = device.type == "cuda"
        default = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        default.manual_seed(seed)
        # Offset 0 repeats the default stream, but belongs to the segmentation term, which never uses it.
        for offset, generator in enumerate(self.generators):
            generator.manual_seed(seed + offset)

    def _run_backward(self, losses: dict[str, Tensor], measured: tuple[str, ...]) -> BackwardResult:
        gradients = {
            name: self._compute_gradient([losses[name]], True) for name in measured if name in losses
        }
        remainder = self._compute_gradient([loss for name, loss in losses.items() if name not in gradients])
        detached = {name: loss.detach().float() for name, loss in losses.items()}
        return BackwardResult(sum(gradients.values(), remainder), gradients, detached, self.model.diagnostics)

    def _compute_gradient(self, losses: list[Tensor], retain_graph: bool = False) -> Tensor:
        loss = torch.stack(losses).sum().float()
        # Materialized, because a micro-batch without a context image leaves the projection unused.
        grads = torch.autograd.grad(
            loss, self.parameters, self.loss_scale, retain_graph, materialize_grads=True
        )
        gradient = torch.cat([grad.flatten() for grad in grads])
        return gradient if self.loss_scale is None else gradient.div_(self.loss_scale)


class GraphedGradientComputer(GradientComputer):
    """Captures one CUDA graph per input shape. A result is valid until the next call."""

    def __init__(self, model: GeCo, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__(model, parameters)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[Batch, CapturedGraph[BackwardResult]]] = {}

    def pad_classes(self, batch: Batch) -> Batch:
        """Pad `batch.classes` with -1 to at least min(num_classes, _GRAPH_CLASS_SLOTS) columns."""
        padding = max(0, min(self.model.num_classes, _GRAPH_CLASS_SLOTS) - batch.classes.shape[1])
        return batch._replace(classes=F.pad(batch.classes, (0, padding), value=-1))

    def __call__(self, micro_batch: MicroBatch, seed: int, measured: tuple[str, ...] = ()) -> BackwardResult:
        batch = self.pad_classes(micro_batch.batch)
        key = measured, *(tensor.shape for tensor in batch)
        if key not in self._graphs:
            static_batch = Batch(*(tensor.to(self.model.device, copy=True) for tensor in batch))

            def run_passes() -> BackwardResult:
                return self._run_backward(self.model.compute_losses(static_batch), measured)

            self._graphs[key] = static_batch, CapturedGraph(run_passes, self._pool, self.generators)
        static_batch, graph = self._graphs[key]
        for static_tensor, tensor in zip(static_batch, batch, strict=True):
            static_tensor.copy_(tensor, non_blocking=True)
        self._seed_generators(seed)
        return graph()
