"""Converting a checkpoint of the authors' MMSegmentation release to a GeCo checkpoint."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from geco.checkpoint.format import Checkpoint
from geco.checkpoint.mmengine_file import parse_config_values, read_tensors
from geco.checkpoint.model_config import set_classes
from geco.config import CONFIG_DIR, convert_to_dict, load_config
from geco.data.taxonomy.label_spaces import CITYSCAPES_CLASSES
from geco.errors import GeCoError
from geco.modeling import Network
from geco.modeling.backbones.pretrained import fill_backbone_defaults

logger = logging.getLogger(__name__)

Weights = dict[str, Tensor]

_VIT, _PIXEL_DECODER, _PREDICTOR = "backbone.", "sem_seg_head.pixel_decoder.", "sem_seg_head.predictor."
_LAYER = r"transformer_decoder\.layers\.(\d+)\."
# Applied in order, each to the result of the previous ones.
_RENAMES = (
    (r"^backbone\.model\.", _VIT),
    (r"patch_embed\.proj\.", "patch_embed."),
    (r"(blocks\.\d+)\.(?:attn|mlp)\.", r"\1."),
    (r"ls([12])\.gamma", r"scale\1"),
    (r"(lora_[AB])\.", r"\1.default."),
    (r"^decode_head\.pixel_decoder\.", _PIXEL_DECODER),
    (r"^decode_head\.", _PREDICTOR),
    (r"input_convs\.(\d)\.conv\.", r"input_proj.\1.0."),
    (r"input_convs\.(\d)\.gn\.", r"input_proj.\1.1."),
    (r"lateral_convs\.0\.", "adapter_1."),
    (r"output_convs\.0\.", "layer_1."),
    (r"_1\.conv\.", "_1."),
    (r"_1\.gn\.", "_1.norm."),
    (r"mask_feature\.", "mask_features."),
    (r"level_encoding\.weight", "transformer.level_embed"),
    (r"\.encoder\.", ".transformer.encoder."),
    (r"ffn\.layers\.0\.0\.", "linear1."),
    (r"ffn\.layers\.1\.", "linear2."),
    (_LAYER + r"cross_attn\.attn\.", r"transformer_cross_attention_layers.\1.multihead_attn."),
    (_LAYER + r"self_attn\.attn\.", r"transformer_self_attention_layers.\1.self_attn."),
    (_LAYER + r"norms\.0\.", r"transformer_cross_attention_layers.\1.norm."),
    (_LAYER + r"norms\.1\.", r"transformer_self_attention_layers.\1.norm."),
    (_LAYER + r"norms\.2\.", r"transformer_ffn_layers.\1.norm."),
    (_LAYER + "linear", r"transformer_ffn_layers.\1.linear"),
    (r"norms\.0\.", "norm1."),
    (r"norms\.1\.", "norm2."),
    (r"transformer_decoder\.post_norm\.", "decoder_norm."),
    (r"mask_embed\.0\.", "mask_embed.layers.0."),
    (r"mask_embed\.2\.", "mask_embed.layers.1."),
    (r"mask_embed\.4\.", "mask_embed.layers.2."),
    (r"cls_embed\.", "class_embed."),
)
_ADAPTER = "model.backbone.lora_cfg."
_HINT = "Pass a DINOv2 checkpoint that the authors' training code wrote, such as best_mean_mIoU_iter_N.pth."


def convert_authors_checkpoint(source: Path) -> Checkpoint:
    """Convert `source` to a checkpoint with all weights. The adapters stay unmerged, for fine-tuning."""
    state, source_config = _read_source(source)
    try:
        weights = _convert_weights(state)
        settings = _infer_settings(weights, source_config)
    except KeyError as error:
        raise GeCoError(f"{source} has no weight for {error.args[0]}. {_HINT}") from error
    _check_compatibility(source, weights, source_config, settings["MODEL.VIT.LORA.RANK"])

    names = [semantic_class.name for semantic_class in CITYSCAPES_CLASSES]
    try:
        cfg = load_config(CONFIG_DIR / "Base-Paper.yaml", settings.items())
        fill_backbone_defaults(cfg)
        set_classes(cfg, names, str(source))
        expected_shapes = {key: value.shape for key, value in Network(cfg).state_dict().items()}
    except GeCoError as error:
        raise GeCoError(f"{source} describes a model that GeCo cannot build. {error}") from error
    actual_shapes = {key: value.shape for key, value in weights.items()}
    if mismatched_keys := sorted({key for key, _ in expected_shapes.items() ^ actual_shapes.items()}):
        raise GeCoError(
            f"{source} is not the authors' architecture: {len(mismatched_keys)} weights are missing, "
            f"unexpected or of another shape, such as {mismatched_keys[0]}. {_HINT}"
        )
    colors = [list(semantic_class.color) for semantic_class in CITYSCAPES_CLASSES]
    return Checkpoint(weights, convert_to_dict(cfg), names, colors, backbone=None)


def _read_source(source: Path) -> tuple[Weights, dict[str, Any]]:
    """Read the EMA weights, which the authors evaluate, and the values of the embedded config."""
    match read_tensors(source):
        case {"geco_format_version": _}:
            raise GeCoError(f"{source} is a GeCo checkpoint already. Use it as it is.")
        case {"state_dict": dict(state), "meta": {"cfg": str(text)}}:
            try:
                return state, parse_config_values(text)
            except SyntaxError as error:
                raise GeCoError(f"The config in {source} is not Python text. {_HINT}") from error
        case {"state_dict": dict(state)}:
            return state, {}
    raise GeCoError(f"{source} has no `state_dict`. {_HINT}")


def _convert_weights(state: Weights) -> Weights:
    weights = {}
    for key, tensor in state.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor.float()
    for key in list(weights):  # peft keeps an adapted layer's original weights in `base_layer`
        layer, _, leaf = key.rpartition(".")
        if f"{layer}.lora_A.default.weight" in weights:
            weights[f"{layer}.base_layer.{leaf}"] = weights.pop(key)

    weights.pop(f"{_VIT}mask_token", None)
    positions = weights.pop(f"{_VIT}pos_embed")
    side = math.isqrt(positions.shape[1] - 1)
    return weights | {
        f"{_VIT}prefix_tokens": weights.pop(f"{_VIT}cls_token") + positions[:, :1],
        f"{_VIT}positions": positions[:, 1:].mT.unflatten(2, (side, side)).contiguous(),
        f"{_VIT}checksum": torch.zeros(32, dtype=torch.uint8),  # the weights are not published ones
    }


def _infer_settings(weights: Weights, source_config: dict[str, Any]) -> dict[str, Any]:
    """Infer the architecture's keys from the shapes of `weights`, and the rest from `source_config`."""

    def count_rows(layer: str) -> int:
        return len(weights[f"{layer}.weight"])

    def find_indices(pattern: str) -> set[int]:
        return {int(match[1]) for key in weights if (match := re.search(pattern, key))}

    width, _, patch_size, _ = weights[f"{_VIT}patch_embed.weight"].shape
    first_adapted = min(find_indices(r"blocks\.(\d+)\..*lora_A"), default=0)
    rank = count_rows(f"{_VIT}blocks.{first_adapted}.q.lora_A.default")
    encoder = f"{_PIXEL_DECODER}transformer.encoder.layers.0"
    encoder_heads = source_config.get(
        "model.decode_head.pixel_decoder.encoder.layer_cfg.self_attn_cfg.num_heads", 8
    )
    return {
        "INPUT.CROP.SIZE": [patch_size * side for side in weights[f"{_VIT}positions"].shape[2:]],
        "MODEL.DEVICE": "cpu",
        "MODEL.VIT.PRETRAINED": False,
        "MODEL.VIT.WIDTH": width,
        "MODEL.VIT.DEPTH": len(find_indices(r"blocks\.(\d+)\.")),
        "MODEL.VIT.HEADS": source_config.get("model.backbone.num_heads", max(1, width // 64)),
        "MODEL.VIT.PATCH_SIZE": patch_size,
        "MODEL.VIT.TAPS": source_config.get("model.backbone.out_indices", [7, 11, 15, 23]),
        "MODEL.VIT.LORA.FIRST_BLOCK": first_adapted,
        "MODEL.VIT.LORA.RANK": rank,
        "MODEL.VIT.LORA.ALPHA": source_config.get(f"{_ADAPTER}lora_alpha", rank),
        "MODEL.SEM_SEG_HEAD.CONVS_DIM": count_rows(f"{_PIXEL_DECODER}layer_1"),
        "MODEL.SEM_SEG_HEAD.MASK_DIM": count_rows(f"{_PIXEL_DECODER}mask_features"),
        "MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_LAYERS": len(find_indices(r"encoder\.layers\.(\d+)\.")),
        "MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_DIM_FEEDFORWARD": count_rows(f"{encoder}.linear1"),
        "MODEL.SEM_SEG_HEAD.DEFORMABLE_TRANSFORMER_ENCODER_N_HEADS": encoder_heads,
        "MODEL.SEM_SEG_HEAD.DEFORMABLE_TRANSFORMER_ENCODER_N_POINTS": (
            count_rows(f"{encoder}.self_attn.attention_weights") // (3 * encoder_heads)
        ),
        "MODEL.MASK_FORMER.HIDDEN_DIM": count_rows(f"{_PREDICTOR}decoder_norm"),
        "MODEL.MASK_FORMER.NUM_OBJECT_QUERIES": count_rows(f"{_PREDICTOR}query_feat"),
        "MODEL.MASK_FORMER.NHEADS": source_config.get(
            "model.decode_head.transformer_decoder.layer_cfg.self_attn_cfg.num_heads", 8
        ),
        "MODEL.MASK_FORMER.DIM_FEEDFORWARD": count_rows(f"{_PREDICTOR}transformer_ffn_layers.0.linear1"),
        "MODEL.MASK_FORMER.DEC_LAYERS": len(find_indices(r"ffn_layers\.(\d+)\.")) + 1,
    }


def _check_compatibility(source: Path, weights: Weights, source_config: dict[str, Any], rank: int) -> None:
    """Raise for `weights` that would load, but would be interpreted differently from the published ones."""
    if (config_rank := source_config.get(f"{_ADAPTER}r", rank)) != rank:
        raise GeCoError(
            f"The adapters in {source} have rank {rank}, but its config says {config_rank}, so "
            f"their scale α/r is unknown. {_HINT}"
        )
    if source_config.get(f"{_ADAPTER}merge_weights"):
        raise GeCoError(
            f"{source} was trained with merge_weights=True, so its weights may or may not include the "
            "adapters. Pass a checkpoint that was trained without it."
        )
    classifier = weights.get(f"{_PREDICTOR}class_embed.weight")
    if classifier is not None and len(classifier) - 1 != len(CITYSCAPES_CLASSES):
        raise GeCoError(f"{source} has {len(classifier) - 1} classes, not the 19 of Cityscapes. {_HINT}")
    if f"{_ADAPTER}lora_alpha" not in source_config:
        logger.warning("%s does not state the adapters' α. Taking α = rank = %d, as published.", source, rank)
