"""The backbone: a timm vision transformer with adapters, whose output is a four-level feature pyramid."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from geco.errors import GeCoError
from geco.modeling.backbones.adapters import Rein, add_lora_adapters, initialize_soma, merge_adapter
from geco.modeling.backbones.block import Block, is_supported_block
from geco.modeling.backbones.pretrained import (
    SUPPORTED_MODELS_HINT,
    TimmViT,
    compute_checksum,
    create_vit,
    fill_backbone_defaults,
)
from geco.modeling.backbones.stem import Stem
from geco.utils.sizes import Size

PYRAMID_SCALES = {"res2": 4.0, "res3": 2.0, "res4": 1.0, "res5": 0.5}

_skips_weight_init = ContextVar("skips_weight_init", default=False)


@contextmanager
def skip_weight_init(enabled: bool = True) -> Iterator[None]:
    """Skip SoMA's SVD and the comparison with timm if `enabled`, for models that a checkpoint will fill."""
    with _skips_weight_init.set(enabled or _skips_weight_init.get()):
        yield


@dataclass(frozen=True, eq=False)
class Pyramid(Mapping[str, Tensor]):
    """Detectron2's feature dict, evaluated lazily: a level is resized only when it is read."""

    vit: AdaptedViT
    states: dict[int, Tensor]  # the (B, prefix + N, D) input of each block, by block index
    grid: Size

    def __iter__(self) -> Iterator[str]:
        return iter(self.vit.output_shape())

    def __len__(self) -> int:
        return len(self.vit.output_shape())

    def __getitem__(self, name: str) -> Tensor:
        if name == "rein_tokens" and self.vit.rein:
            return self.vit.rein.compute_tokens()
        level, scale = self.get_unscaled_level(name)
        return level if scale == 1 else F.interpolate(level, scale_factor=scale, mode="bilinear")

    def get_unscaled_level(self, name: str) -> tuple[Tensor, float]:
        """Return level `name` as (B, D, rows, columns) on the patch grid, and its scale factor."""
        tap = dict(zip(PYRAMID_SCALES, self.vit.taps, strict=True))[name]
        patches = self.states[tap + 1][:, self.vit.num_prefix_tokens :]
        return patches.unflatten(1, self.grid).permute(0, 3, 1, 2), PYRAMID_SCALES[name]

    def tokens(self) -> Tensor:
        """Return the (B, N, D) patch tokens of the last block after the final norm, in float32."""
        return self.vit.norm(self.states[len(self.vit.blocks)][:, self.vit.num_prefix_tokens :].float())


@BACKBONE_REGISTRY.register()
class AdaptedViT(Stem, Backbone):
    graphable = is_from_timm = True
    checksum: Tensor  # SHA-256 of the frozen pretrained weights; zeros if checkpoints store all weights

    def __init__(self, cfg: CfgNode, input_shape: Any = None) -> None:
        cfg = cfg.clone()
        cfg.defrost()
        fill_backbone_defaults(cfg)
        keys, initializes_weights = cfg.MODEL.VIT, not _skips_weight_init.get()
        vit = create_vit(keys)
        if initializes_weights and not all(map(is_supported_block, vit.blocks)):
            raise _make_unsupported_backbone_error(keys.NAME, "GeCo does not implement its block type")
        _validate_adapter_keys(keys, len(vit.blocks))
        rows, columns = (max(4, -(-side // keys.PATCH_SIZE)) for side in cfg.INPUT.CROP.SIZE)
        super().__init__(vit, keys.PATCH_SIZE, (rows, columns) if keys.POSITIONS == "authors" else None)

        self.width: int = vit.embed_dim
        self.num_prefix_tokens: int = vit.num_prefix_tokens
        self.taps, self.activation_checkpointing = tuple(keys.TAPS), keys.ACTIVATION_CHECKPOINTING
        self.has_frozen_pretrained_weights = keys.PRETRAINED and keys.MODE != "full"
        digest = compute_checksum(vit) if self.has_frozen_pretrained_weights else bytes(32)
        self.register_buffer("checksum", torch.tensor(list(digest), dtype=torch.uint8))
        self.blocks = nn.ModuleList(Block(block) for block in vit.blocks)
        self.norm = vit.norm
        if initializes_weights:
            _verify_against_timm(self, vit, keys.NAME)

        end_block = max(self.taps) + 1
        self.requires_grad_(keys.MODE == "full")
        self.blocks[end_block:].requires_grad_(False)  # no loss depends on them
        self.norm.requires_grad_(False)
        self.adapted_blocks = range(keys.LORA.FIRST_BLOCK, end_block) if keys.MODE == "lora" else range(0)
        self.rein: Rein | None = None
        self._trained_biases: set[str] = set()
        if self.adapted_blocks:
            self._add_adapters(keys, initializes_weights)

    @property
    def size_divisibility(self) -> int:
        return self.patch_size

    @property
    def gains_per_block(self) -> int:
        """The number of adapters in a block that write to the residual stream."""
        return 1 if self.rein else 2

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Describe the pyramid's levels and, with Rein, `rein_tokens`, which a head may ignore."""
        strides = {name: round(self.patch_size / scale) for name, scale in PYRAMID_SCALES.items()}
        shapes = {name: ShapeSpec(channels=self.width, stride=stride) for name, stride in strides.items()}
        return shapes | ({"rein_tokens": ShapeSpec(channels=self.width)} if self.rein else {})

    def forward(self, images: Tensor) -> Pyramid:
        """Encode normalized `images` (B, 3, H, W), with H and W multiples of the patch size."""
        tokens, grid = self.embed_patches(images)
        return self._run_blocks({0: tokens}, grid, 0)

    def rerun_blocks(self, clean: Pyramid, first_block: int, gains: Tensor) -> Pyramid:
        """Rerun the first b images of `clean` from `first_block` on, scaling adapter outputs by `gains`.

        `gains` is (adapted blocks from `first_block` on, gains_per_block, b, prefix + N, D).
        """
        states = {index: x[: gains.shape[2]] for index, x in clean.states.items() if index <= first_block}
        return self._run_blocks(states, clean.grid, first_block, gains)

    def list_frozen_pretrained_keys(self) -> list[str]:
        """Return the names of the parameters that a checkpoint omits, because they can be downloaded."""
        names = (name for name, _ in self.named_parameters()) if self.has_frozen_pretrained_weights else ()
        frozen = (name for name in names if ".lora_" not in name and not name.startswith("rein."))
        return [name for name in frozen if name not in self._trained_biases]

    def merge_adapters(self) -> None:
        """Merge the low-rank adapters into the weights, irreversibly. Rein is not linear, and stays."""
        for block in self.blocks:
            for name, layer in list(block.named_children()):
                if isinstance(layer, LoraLayer):
                    setattr(block, name, merge_adapter(layer))

    def cast_frozen_projections(self, dtype: torch.dtype) -> None:
        """Store the frozen linear layers in autocast's `dtype`, which halves their memory."""
        for layer in self.blocks.modules():
            for parameter in layer.parameters() if isinstance(layer, nn.Linear) else ():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)

    def _add_adapters(self, keys: CfgNode, initializes_weights: bool) -> None:
        if keys.ADAPTER == "rein":
            self.rein = Rein(len(self.adapted_blocks), self.width, keys.LORA.RANK, self.patch_size)
            return
        blocks = self.blocks[self.adapted_blocks.start : self.adapted_blocks.stop]
        layers = add_lora_adapters(blocks, keys.LORA.RANK, keys.LORA.ALPHA)
        for layer in layers if keys.ADAPTER == "soma" else ():
            initialize_soma(layer, decompose=initializes_weights)
        if keys.LORA.TRAIN_BIAS:
            biases = {layer.bias.requires_grad_() for layer in layers}
            self._trained_biases = {name for name, value in self.named_parameters() if value in biases}

    def _run_blocks(
        self, states: dict[int, Tensor], grid: Size, first_block: int, gains: Tensor | None = None
    ) -> Pyramid:
        required = {len(self.blocks), *(tap + 1 for tap in self.taps)}
        required.update(self.adapted_blocks if self.training else ())  # where `rerun_blocks` may start
        x, rope = states[first_block], self.compute_rotary_embedding(grid)
        for index in range(first_block, len(self.blocks)):
            gain = gains[index - first_block] if gains is not None and index in self.adapted_blocks else None
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(
                    self._run_block, index, x, rope, gain, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = self._run_block(index, x, rope, gain)
            if index + 1 in required:
                states[index + 1] = x
        return Pyramid(self, states, grid)

    def _run_block(self, index: int, x: Tensor, rope: Tensor | None, gains: Tensor | None) -> Tensor:
        if not (self.rein and index in self.adapted_blocks):
            return self.blocks[index](x, rope, gains)
        rein_index, gain = self.adapted_blocks.index(index), None if gains is None else gains[0]
        return self.rein(self.blocks[index](x, rope), rein_index, self.num_prefix_tokens, gain)


def _validate_adapter_keys(keys: CfgNode, depth: int) -> None:
    if max(keys.TAPS) >= depth or (keys.MODE == "lora" and max(keys.TAPS) < keys.LORA.FIRST_BLOCK):
        raise GeCoError(
            f"The backbone has blocks 0 to {depth - 1}, but MODEL.VIT.TAPS is {list(keys.TAPS)} and "
            f"LORA.FIRST_BLOCK is {keys.LORA.FIRST_BLOCK}. Choose FIRST_BLOCK <= max(TAPS) <= {depth - 1}."
        )
    if keys.MODE != "lora" and keys.ADAPTER != "lora":
        raise GeCoError(f"MODEL.VIT.ADAPTER {keys.ADAPTER} needs MODE lora, as {keys.MODE} has no adapters.")
    if keys.LORA.TRAIN_BIAS and (keys.MODE != "lora" or keys.ADAPTER == "rein"):
        raise GeCoError(
            "MODEL.VIT.LORA.TRAIN_BIAS needs MODE lora and ADAPTER lora or soma. Set it to false."
        )


@torch.no_grad()
def _verify_against_timm(backbone: AdaptedViT, vit: TimmViT, name: str) -> None:
    """Raise unless `backbone` reproduces the features of `vit` on a small non-square image.

    The comparison uses timm's patch size and position embeddings, as resizing those is a deliberate change.
    """
    if vit.patch_embed.proj.weight.is_meta:
        return
    patch_size = vit.patch_embed.patch_size[0]
    images = torch.randn(1, 3, 2 * patch_size, 3 * patch_size, generator=torch.Generator().manual_seed(0))
    try:
        expected = vit.eval().forward_features(images)
        x, grid = Stem(vit, patch_size, None).embed_patches(images)
        rope = backbone.compute_rotary_embedding(grid)
        for block in backbone.blocks:
            x = block(x, rope)
        relative_error = float((backbone.norm(x) - expected).norm() / expected.norm())
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _make_unsupported_backbone_error(name, f"its tensor shapes do not match: {error}") from error
    if not relative_error < 1e-3:
        raise _make_unsupported_backbone_error(
            name, f"its features differ from timm's by {relative_error:.1%}"
        )


def _make_unsupported_backbone_error(name: str, reason: str) -> GeCoError:
    return GeCoError(
        f"MODEL.VIT.NAME: {name} is not supported: {reason}. "
        f"With MODEL.VIT.POSITIONS auto, {SUPPORTED_MODELS_HINT}"
    )
