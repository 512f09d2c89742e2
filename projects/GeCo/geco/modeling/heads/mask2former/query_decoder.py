"""The transformer decoder with masked attention. Each query predicts one mask and its class."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from geco.modeling.heads.mask2former.position import make_sine_encoding
from geco.ops.attention import compute_attention
from geco.ops.layers import linear
from geco.utils.devices import to_compute_dtype


class Attention(nn.Module):
    """Has the parameters of `nn.MultiheadAttention`, but does not repeat the mask for each head."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        weights, biases = to_compute_dtype(self.in_proj_weight), to_compute_dtype(self.in_proj_bias)
        q, k, v = (
            linear(x, weight, bias).unflatten(-1, (self.num_heads, -1))
            for x, weight, bias in zip((query, key, value), weights.chunk(3), biases.chunk(3), strict=True)
        )
        return self.out_proj(compute_attention(q, k, v, mask))


class CrossAttentionLayer(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.multihead_attn, self.norm = Attention(width, num_heads), nn.LayerNorm(width)

    def forward(self, x: Tensor, positions: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return self.norm(x + self.multihead_attn(x + positions, keys, values, mask))


class SelfAttentionLayer(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.self_attn, self.norm = Attention(width, num_heads), nn.LayerNorm(width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        keys = to_compute_dtype(x + positions)
        return self.norm(x + self.self_attn(keys, keys, x))


class FeedForwardLayer(nn.Module):
    def __init__(self, width: int, ffn_width: int) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(width, ffn_width), nn.Linear(ffn_width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.linear2(self.linear1(x).relu()))


class MaskEmbedding(nn.Module):
    def __init__(self, width: int, mask_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, out_width) for out_width in (width, width, mask_width))

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = self.layers
        return third(second(first(x).relu()).relu())


class LinkedQueries(nn.Module):
    def __init__(self, token_width: int, width: int, num_queries: int) -> None:
        super().__init__()
        self.num_queries, self.token_proj = num_queries, nn.Linear(token_width, width)
        self.to_positions, self.to_features = nn.Linear(3 * width, width), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return query features and positions from the first Q of Rein's `tokens` (blocks, count, D)."""
        x = self.token_proj(tokens[:, : self.num_queries])
        positions = self.to_positions(torch.cat([x.amax(0), x.mean(0), x[-1]], dim=-1))
        return self.to_features(positions).float(), positions.float()


class QueryDecoder(nn.Module):
    """With `token_width`, the queries are computed from Rein's tokens instead of being parameters."""

    def __init__(
        self,
        num_classes: int,
        *,
        width: int,
        mask_width: int,
        ffn_width: int,
        num_queries: int,
        num_layers: int,
        num_heads: int,
        token_width: int | None = None,
    ) -> None:
        super().__init__()
        self.transformer_cross_attention_layers = nn.ModuleList(
            CrossAttentionLayer(width, num_heads) for _ in range(num_layers)
        )
        self.transformer_self_attention_layers = nn.ModuleList(
            SelfAttentionLayer(width, num_heads) for _ in range(num_layers)
        )
        self.transformer_ffn_layers = nn.ModuleList(
            FeedForwardLayer(width, ffn_width) for _ in range(num_layers)
        )
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_normal_(parameter)
        if token_width:
            self.link = LinkedQueries(token_width, width, num_queries)
        else:
            self.query_feat = nn.Embedding(num_queries, width)
            self.query_embed = nn.Embedding(num_queries, width)
        self.level_embed = nn.Embedding(3, width)
        self.decoder_norm = nn.LayerNorm(width)
        self.class_embed = nn.Linear(width, num_classes + 1)
        self.mask_embed = MaskEmbedding(width, mask_width)

    def forward(
        self, levels: Sequence[Tensor], mask_features: Tensor, all_layers: bool, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return class logits (L, B, Q, C + 1) and mask embeddings (L, B, Q, D).

        With `all_layers`, L covers the initial queries and the output of every layer; otherwise L = 1.
        """
        memories = [
            _prepare_memory(level, level_embedding, mask_features)
            for level, level_embedding in zip(levels, self.level_embed.weight, strict=True)
        ]
        queries, positions = (
            (self.query_feat.weight, self.query_embed.weight) if tokens is None else self.link(tokens)
        )
        queries = queries.expand(mask_features.shape[0], -1, -1)
        predictions = [self._predict_embeddings(queries)]
        layers = zip(
            self.transformer_cross_attention_layers,
            self.transformer_self_attention_layers,
            self.transformer_ffn_layers,
            strict=True,
        )
        for (cross_attn, self_attn, ffn), (keys, values, features) in zip(layers, itertools.cycle(memories)):
            mask = _compute_attention_mask(predictions[-1][1], features)
            queries = ffn(self_attn(cross_attn(queries, positions, keys, values, mask), positions))
            predictions.append(self._predict_embeddings(queries))
        normalized, embeddings = zip(*(predictions if all_layers else predictions[-1:]), strict=True)
        return self.class_embed(torch.stack(normalized)), torch.stack(embeddings)

    def _predict_embeddings(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        normalized = to_compute_dtype(self.decoder_norm(queries))
        return normalized, self.mask_embed(normalized)


def _prepare_memory(level: Tensor, level_embedding: Tensor, mask_features: Tensor) -> tuple[Tensor, ...]:
    """Return the keys and values of `level`, and `mask_features` resized to it as (B, D, h·w)."""
    size = (level.shape[2], level.shape[3])
    values = level.flatten(2).mT + level_embedding.to(level.dtype)
    keys = values + make_sine_encoding(size, level.shape[1], level.device).to(level.dtype)
    # Masks are linear in the features, so resizing these once equals resizing every layer's masks.
    features = F.interpolate(mask_features.detach(), size, mode="bilinear").flatten(2)
    return to_compute_dtype(keys), to_compute_dtype(values), to_compute_dtype(features)


def _compute_attention_mask(embeddings: Tensor, features: Tensor) -> Tensor:
    """Return (B, Q, h·w), true inside each query's current mask, or everywhere if that mask is empty."""
    logits = embeddings.detach() @ features
    return (logits >= 0) | (logits.amax(-1, keepdim=True) < 0)
