"""A transformer block rebuilt from timm's, with separate projections that can each have an adapter."""

import torch
from timm.layers import Attention, AttentionRope, GluMlp, Mlp, SwiGLU, apply_rot_embed_cat
from timm.models import vision_transformer
from timm.models.eva import EvaAttention, EvaBlock
from torch import Tensor, nn

from geco.modeling.backbones.adapters import apply_projections
from geco.ops.attention import compute_attention
from geco.ops.layers import apply_norm

type TimmBlock = vision_transformer.Block | EvaBlock


def is_supported_block(block: nn.Module) -> bool:
    return (
        type(block) in (vision_transformer.Block, EvaBlock)
        and type(block.attn) in (Attention, AttentionRope, EvaAttention)
        and type(block.mlp) in (Mlp, SwiGLU, GluMlp)
        and getattr(block.attn, "gate", None) is None
    )


class Block(nn.Module):
    """A pre-norm block with a standard or gated MLP, and with the inner norms that timm's block has."""

    compilable = True

    def __init__(self, block: TimmBlock) -> None:
        super().__init__()
        attn, mlp = block.attn, block.mlp
        self.num_heads: int = attn.num_heads
        self.rotate_half: bool = getattr(attn, "rotate_half", False)
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.q, self.k, self.v = _split_qkv(attn)
        self.q_norm, self.k_norm = attn.q_norm, attn.k_norm
        self.attention_norm = getattr(attn, "norm", nn.Identity())
        self.proj = _copy_linear(attn.proj)
        self.gate, self.fc1 = _split_gate(mlp)
        self.act, self.mlp_norm, self.fc2 = mlp.act, mlp.norm, _copy_linear(mlp.fc2)
        self.scale1, self.scale2 = _get_layer_scale(block, 1), _get_layer_scale(block, 2)

    def forward(self, x: Tensor, rope: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
        """Transform `x` (B, N, D). `rope` is the rotary embedding of the patch tokens, which come last.

        `gains` (2, B, N, D) scale the outputs of the adapters of `proj` and `fc2`.
        """
        attention_gain, mlp_gain = (None, None) if gains is None else gains
        qkv = apply_projections(apply_norm(self.norm1, x), self.q, self.k, self.v)
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).unbind(2)
        q, k = apply_norm(self.q_norm, q), apply_norm(self.k_norm, k)
        if rope is not None:
            q, k = self._apply_rope(q, rope), self._apply_rope(k, rope)
        attended = apply_norm(self.attention_norm, compute_attention(q, k, v))
        x = _add_scaled(x, apply_projections(attended, self.proj, gain=attention_gain), self.scale1)

        normalized = apply_norm(self.norm2, x)
        hidden = apply_projections(normalized, self.fc1)
        hidden = (
            self.act(hidden)
            if self.gate is None
            else self.act(apply_projections(normalized, self.gate)) * hidden
        )
        hidden = apply_norm(self.mlp_norm, hidden)
        return _add_scaled(x, apply_projections(hidden, self.fc2, gain=mlp_gain), self.scale2)

    def _apply_rope(self, heads: Tensor, rope: Tensor) -> Tensor:
        prefix, patches = heads.split([heads.shape[1] - len(rope), len(rope)], dim=1)
        rotated = apply_rot_embed_cat(patches, rope[:, None], half=self.rotate_half)
        return torch.cat([prefix, rotated.to(heads.dtype)], dim=1)


def _add_scaled(x: Tensor, update: Tensor, scale: Tensor | None) -> Tensor:
    return x + update if scale is None else torch.addcmul(x, update, scale)


def _split_qkv(attn: Attention | EvaAttention) -> list[nn.Linear]:
    if attn.qkv is None:
        return [_copy_linear(layer) for layer in (attn.q_proj, attn.k_proj, attn.v_proj)]
    eva_biases = getattr(attn, "q_bias", None), None, getattr(attn, "v_bias", None)
    biases = eva_biases if attn.qkv.bias is None else attn.qkv.bias.chunk(3)
    return list(map(_make_linear, attn.qkv.weight.chunk(3), biases, strict=True))


def _split_gate(mlp: Mlp | SwiGLU | GluMlp) -> tuple[nn.Linear | None, nn.Linear]:
    if isinstance(mlp, SwiGLU):
        return _copy_linear(mlp.fc1_g), _copy_linear(mlp.fc1_x)
    fc1 = _copy_linear(mlp.fc1)
    if not isinstance(mlp, GluMlp):
        return None, fc1
    first, second = map(_make_linear, fc1.weight.chunk(2), fc1.bias.chunk(2), strict=True)
    return (second, first) if mlp.gate_last else (first, second)


def _copy_linear(layer: nn.Linear) -> nn.Linear:
    return _make_linear(layer.weight, layer.bias)


def _make_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Return a new layer, so that adapting it leaves timm's block unchanged. `bias` defaults to zeros."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    is_slice = weight.untyped_storage().nbytes() != weight.nbytes
    layer.weight = nn.Parameter(weight.detach().clone() if is_slice else weight.detach())
    layer.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else bias.detach().clone())
    return layer


def _get_layer_scale(block: TimmBlock, index: int) -> nn.Parameter | None:
    if hasattr(block, f"ls{index}"):
        return getattr(getattr(block, f"ls{index}"), "gamma", None)
    return getattr(block, f"gamma_{index}")
