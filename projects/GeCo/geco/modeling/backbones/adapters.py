"""Parameter-efficient adapters for a frozen transformer: LoRA, SoMA and Rein."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from geco.ops.layers import linear
from geco.utils.devices import to_compute_dtype

PROJECTIONS = ("q", "k", "v", "proj", "gate", "fc1", "fc2")
REIN_TOKEN_COUNT = 100


def add_lora_adapters(blocks: nn.ModuleList, rank: int, alpha: float) -> list[LoraLayer]:
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(PROJECTIONS)), blocks)
    return [layer for layer in blocks.modules() if isinstance(layer, LoraLayer)]


@torch.no_grad()
def initialize_soma(layer: LoraLayer, decompose: bool) -> None:
    """Set BA to the weight's smallest singular components if `decompose`, and store the factors as B₀, A₀.

    W - B₀A₀ is never formed: `apply_projections` subtracts the stored factors. So W stays the pretrained
    weight, and a checkpoint restores the layer exactly, whatever signs another machine's SVD would choose.
    """
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if decompose:
        left, values, right = torch.linalg.svd(layer.weight, full_matrices=False)
        rank = min(len(down), len(values))
        roots = (values[-rank:] / (layer.scaling["default"] or 1)).sqrt()
        up[:, :rank], down[:rank] = left[:, -rank:] * roots, roots[:, None] * right[-rank:]
    layer.register_buffer("initial_A", down.clone())
    layer.register_buffer("initial_B", up.clone())


def apply_projections(x: Tensor, *layers: nn.Linear | LoraLayer, gain: Tensor | None = None) -> Tensor:
    """Return the concatenated outputs of `layers` from one product, with the adapters' Δt scaled by `gain`.

    This reads peft's weights directly: its forward cannot scale Δt, and copies the activations three times.
    """
    rows = to_compute_dtype(x).flatten(0, -2)
    weight = _concatenate([layer.weight for layer in layers])
    output = linear(rows, weight, _concatenate([layer.bias for layer in layers]))
    if adapters := [layer for layer in layers if isinstance(layer, LoraLayer)]:
        scaling = adapters[0].scaling["default"]
        trained = [(layer.lora_A["default"].weight, layer.lora_B["default"].weight) for layer in adapters]
        down, up = _project_down(rows, trained)
        if gain is None:
            output.addmm_(down, up.T, alpha=scaling)
        else:
            output.addcmul_(down @ up.T, gain.flatten(0, -2), value=scaling)
        if hasattr(adapters[0], "initial_A"):
            down, up = _project_down(rows, [(layer.initial_A, layer.initial_B) for layer in adapters])
            output.addmm_(down, up.T, alpha=-scaling)
    return output.unflatten(0, x.shape[:-1])


@torch.no_grad()
def merge_adapter(layer: LoraLayer) -> nn.Linear:
    base = layer.get_base_layer()
    weight = base.weight + layer.get_delta_weight("default")  # not in place: models may share the frozen one
    if hasattr(layer, "initial_A"):
        weight.addmm_(layer.initial_B, layer.initial_A, alpha=-layer.scaling["default"])
    base.weight = nn.Parameter(weight, requires_grad=False)
    return base


def _project_down(rows: Tensor, factors: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return `rows` projected by every A of the (A, B) `factors`, and the block diagonal of every B."""
    downs, ups = zip(*factors, strict=True)
    down = F.linear(rows, _concatenate(downs))
    return down, (torch.block_diag(*ups) if len(ups) > 1 else ups[0]).to(down.dtype)


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]  # `cat` would copy a single tensor


class Rein(nn.Module):
    """Refines the patch features after each block by attending to learned tokens (Wei et al., CVPR 2024)."""

    def __init__(self, num_blocks: int, width: int, rank: int, patch_size: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (3 * patch_size**2 + math.sqrt(width * rank)))
        self.tokens_A = nn.Parameter(torch.empty(num_blocks, REIN_TOKEN_COUNT, rank).uniform_(-bound, bound))
        self.tokens_B = nn.Parameter(torch.empty(num_blocks, rank, width).uniform_(-bound, bound))
        self.to_values, self.to_update = nn.Linear(width, width), nn.Linear(width, width)
        self.scale = nn.Parameter(torch.tensor(0.001))

    def compute_tokens(self) -> Tensor:
        """Return the learned tokens, (blocks, REIN_TOKEN_COUNT, D)."""
        return self.tokens_A @ self.tokens_B

    def forward(self, x: Tensor, index: int, num_prefix_tokens: int, gain: Tensor | None = None) -> Tensor:
        """Add the update of adapted block `index`, times `gain`, to the patches of `x` (B, prefix + N, D)."""
        tokens, patches = self.tokens_A[index] @ self.tokens_B[index], x[:, num_prefix_tokens:]
        # The first token is an attention sink for patches that need no refinement.
        attention = (patches @ tokens.T / math.sqrt(x.shape[-1])).softmax(-1)[..., 1:]
        update = self.scale * self.to_update(attention @ self.to_values(tokens[1:]) + patches)
        if gain is not None:
            update = update * gain[:, num_prefix_tokens:]
        return x + F.pad(update, (0, 0, num_prefix_tokens, 0))
