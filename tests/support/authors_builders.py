"""A narrow model of the authors' release: its file, and its output computed without GeCo."""

import re
import sys
import types
from collections import OrderedDict
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from transformers import Mask2FormerConfig
from transformers.models.mask2former import modeling_mask2former as mask2former

WIDTH, HEADS, DEPTH, FIRST_ADAPTED, RANK, ALPHA, GRID = 24, 3, 24, 8, 4, 6, 6
CONFIG_TEXT = f"""
crop_size = (96, 96, )
model = dict(
    backbone=dict(
        depth=24,
        lora_cfg=dict(lora_alpha={ALPHA}, r={RANK}, start_lora_idx=8, target_modules=['q', 'k']),
        num_heads={HEADS}),
    decode_head=dict(
        pixel_decoder=dict(encoder=dict(layer_cfg=dict(self_attn_cfg=dict(num_heads=4)))),
        transformer_decoder=dict(layer_cfg=dict(self_attn_cfg=dict(num_heads=4)))))
train_pipeline = [dict(type='LoadImageFromFile'), ]
"""
_PIXEL_NAMES = {
    r"input_projections\.(\d)\.0": r"input_convs.\1.conv",
    r"input_projections\.(\d)\.1": r"input_convs.\1.gn",
    "level_embed": "level_encoding.weight",
    "self_attn_layer_norm": "norms.0",
    "final_layer_norm": "norms.1",
    "adapter_1.0": "lateral_convs.0.conv",
    "adapter_1.1": "lateral_convs.0.gn",
    "layer_1.0": "output_convs.0.conv",
    "layer_1.1": "output_convs.0.gn",
    "mask_projection": "mask_feature",
}
_QUERY_NAMES = {
    "queries_features": "query_feat",
    "queries_embedder": "query_embed",
    r"decoder\.mask_predictor\.mask_embedder\.(\d)\.0": lambda match: f"mask_embed.{2 * int(match[1])}",
    "decoder.layernorm": "decoder.post_norm",
    "^decoder": "transformer_decoder",
    "cross_attn_layer_norm": "norms.0",
    "self_attn_layer_norm": "norms.1",
    "final_layer_norm": "norms.2",
    r"_attn\.": "_attn.attn.",
}


class AuthorsModel:
    def __init__(self):
        torch.manual_seed(0)
        self.vit = _make_random_vit()
        config = Mask2FormerConfig(
            **dict.fromkeys(("feature_size", "hidden_dim", "mask_feature_size"), 64),
            encoder_feedforward_dim=40,
            dim_feedforward=48,
            encoder_layers=2,
            decoder_layers=5,
            num_attention_heads=4,
            num_queries=7,
        )
        self.pixels = mask2former.Mask2FormerPixelDecoder(config, [WIDTH] * 4).eval()
        self.queries = mask2former.Mask2FormerTransformerModule(64, config).eval()
        self.classifier = torch.nn.Linear(64, 20)
        for module in (self.pixels, self.queries, self.classifier):
            for name, parameter in module.requires_grad_(False).named_parameters():
                if parameter.dim() == 1:  # so that no two norms or biases can be swapped unnoticed
                    parameter.add_(0.2 * torch.randn_like(parameter))
                elif "embed." in f"{name}." or "queries" in name:
                    parameter.normal_()

    def state_dict(self):
        state = {f"backbone.model.{key}": value for key, value in self.vit.items()}
        state |= _rename_keys(self.pixels.state_dict(), _PIXEL_NAMES, "decode_head.pixel_decoder.")
        state |= _rename_keys(self.queries.state_dict(), _QUERY_NAMES, "decode_head.")
        for key in [key for key in state if "q_proj" in key]:
            parts = [state.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            state[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        return OrderedDict(state | self.classifier.state_dict(prefix="decode_head.cls_embed."))

    def compute_class_map(self, image):
        """Compute the (19, H, W) class map of one H×W×3 window."""
        decoded = self.pixels(self._compute_pyramid(image))
        output = self.queries(decoded.multi_scale_features, decoded.mask_features)
        classes = self.classifier(output.intermediate_hidden_states[-1][:, 0]).softmax(-1)[:, :-1]
        masks = F.interpolate(output.masks_queries_logits[-1], image.shape[:2], mode="bilinear")[0]
        return torch.einsum("qc,qhw->chw", classes, masks.sigmoid())

    def _compute_pyramid(self, image):
        vit = self.vit

        def apply_linear(x, name):
            y = x @ vit[f"{name}.weight"].T + vit[f"{name}.bias"]
            if f"{name}.lora_A.weight" in vit:
                y += ALPHA / RANK * x @ vit[f"{name}.lora_A.weight"].T @ vit[f"{name}.lora_B.weight"].T
            return y

        def apply_norm(x, name):
            return F.layer_norm(x, [WIDTH], vit[f"{name}.weight"], vit[f"{name}.bias"], eps=1e-6)

        pixels = torch.tensor((image - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]).float()
        patches = F.conv2d(
            pixels.permute(2, 0, 1), vit["patch_embed.proj.weight"], vit["patch_embed.proj.bias"], 16
        )
        x = torch.cat([vit["cls_token"][0], patches.flatten(1).T]) + vit["pos_embed"][0]
        factors, pyramid = {7: 4, 11: 2, 15: 1, 23: 0.5}, []
        for index in range(DEPTH):
            block = f"blocks.{index}"
            normed = apply_norm(x, f"{block}.norm1")
            q, k, v = (apply_linear(normed, f"{block}.attn.{name}").view(len(x), HEADS, -1) for name in "qkv")
            attention = (torch.einsum("ihd,jhd->hij", q, k) / (WIDTH / HEADS) ** 0.5).softmax(-1)
            attended = torch.einsum("hij,jhd->ihd", attention, v).flatten(1)
            x = x + vit[f"{block}.ls1.gamma"] * apply_linear(attended, f"{block}.attn.proj")
            hidden = F.gelu(apply_linear(apply_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
            x = x + vit[f"{block}.ls2.gamma"] * apply_linear(hidden, f"{block}.mlp.fc2")
            if index in factors:
                grid = x[1:].T.reshape(1, WIDTH, GRID, GRID)
                pyramid.append(F.interpolate(grid, scale_factor=factors[index], mode="bilinear"))
        return pyramid


class HistoryBuffer:
    """Pickles as mmengine's does: NumPy arrays, and its methods through `getattr`."""

    __module__ = "mmengine"

    def mean(self):
        pass

    def __getstate__(self):
        return {"_log_history": np.ones(3), "statistics_methods": {"mean": HistoryBuffer.mean}}


HistoryBuffer.mean.__module__ = "mmengine"


def save_authors_checkpoint(path, state, config_text=CONFIG_TEXT, **extra):
    content = {
        "meta": {"iter": 40000, "cfg": config_text},
        "state_dict": state,
        "ema_state_dict": {f"module.{key}": torch.zeros_like(value) for key, value in state.items()},
        "message_hub": {"log_scalars": OrderedDict(loss=HistoryBuffer()), "best_score": np.float64(67.9)},
    }
    with mock.patch.dict(sys.modules, mmengine=types.SimpleNamespace(HistoryBuffer=HistoryBuffer)):
        torch.save(content | extra, path)
    return path


def _rename_keys(state, names, prefix):
    for pattern, name in {**names, "fc1": "ffn.layers.0.0", "fc2": "ffn.layers.1"}.items():
        state = {re.sub(pattern, name, key): value for key, value in state.items()}
    return {prefix + key: value for key, value in state.items()}


def _make_random_vit():
    vit = {
        "cls_token": torch.randn(1, 1, WIDTH),
        "pos_embed": torch.randn(1, 1 + GRID**2, WIDTH),
        "mask_token": torch.randn(1, WIDTH),
        **torch.nn.Conv2d(3, WIDTH, 16).state_dict(prefix="patch_embed.proj."),
    }
    linears = {f"attn.{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "proj")}
    linears |= {"mlp.fc1": (WIDTH, 4 * WIDTH), "mlp.fc2": (4 * WIDTH, WIDTH)}
    for name in ["norm", *(f"blocks.{index}.norm{n}" for index in range(DEPTH) for n in (1, 2))]:
        vit |= {f"{name}.weight": torch.rand(WIDTH) + 0.5, f"{name}.bias": 0.1 * torch.randn(WIDTH)}
    for index in range(DEPTH):
        vit |= {f"blocks.{index}.ls{n}.gamma": torch.rand(WIDTH) / 2 for n in (1, 2)}
        for name, (inputs, outputs) in linears.items():
            layer = f"blocks.{index}.{name}."
            vit |= torch.nn.Linear(inputs, outputs).state_dict(prefix=layer)
            if index >= FIRST_ADAPTED:
                vit[f"{layer}lora_A.weight"] = 0.2 * torch.randn(RANK, inputs)
                vit[f"{layer}lora_B.weight"] = 0.2 * torch.randn(outputs, RANK)
    return vit
