"""Creating the timm vision transformer that MODEL.VIT describes."""

import hashlib
import re
import sys
from contextlib import nullcontext, suppress

import timm
import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY
from timm.layers import PatchEmbed
from timm.models import Eva, PretrainedCfg, VisionTransformer, get_pretrained_cfg
from torch import Tensor

from geco.errors import GeCoError
from geco.modeling.backbones.weights import load_pretrained_weights

type TimmViT = VisionTransformer | Eva

SUPPORTED_MODELS_HINT = "DINOv2, DINOv3, EVA02, CLIP and SigLIP are supported."


def is_from_timm(cfg: CfgNode) -> bool:
    """Return whether MODEL.BACKBONE.NAME names AdaptedViT or a subclass of it."""
    return getattr(dict(BACKBONE_REGISTRY).get(cfg.MODEL.BACKBONE.NAME), "is_from_timm", False)


def fill_backbone_defaults(cfg: CfgNode) -> None:
    """Fill the unset backbone-dependent keys of `cfg`. A non-timm backbone gets ImageNet's statistics."""
    keys = cfg.MODEL.VIT
    pretrained = _get_pretrained_config(keys.NAME) if is_from_timm(cfg) else PretrainedCfg()
    cfg.MODEL.PIXEL_MEAN = cfg.MODEL.PIXEL_MEAN or [round(255 * value, 3) for value in pretrained.mean]
    cfg.MODEL.PIXEL_STD = cfg.MODEL.PIXEL_STD or [round(255 * value, 3) for value in pretrained.std]
    if keys.POSITIONS == "auto":  # only DINOv2 without registers was trained with the authors' resizing
        keys.POSITIONS = "authors" if re.fullmatch(r"vit_[a-z]+_patch14_dinov2(\..*)?", keys.NAME) else "timm"
    if not keys.PATCH_SIZE:
        keys.PATCH_SIZE = _create_timm_model(keys, "meta").patch_embed.patch_size[0]


def create_vit(keys: CfgNode) -> TimmViT:
    """Create the model of the MODEL.VIT node `keys` without a classifier, and load its pretrained weights."""
    if not keys.PRETRAINED:
        return _create_timm_model(keys)
    vit = _create_timm_model(keys, "meta")  # skips the random initialization
    non_persistent = {name for name, _ in vit.named_buffers()} - vit.state_dict().keys()  # rotary tables
    single_block_vit = _create_timm_model(keys, depth=1) if non_persistent else vit
    for name in non_persistent:
        module_name, _, buffer_name = name.rpartition(".")
        buffer = single_block_vit.get_buffer(re.sub(r"^blocks\.\d+", "blocks.0", name))
        setattr(vit.get_submodule(module_name), buffer_name, buffer)
    pretrained = _get_pretrained_config(keys.NAME)
    weights = load_pretrained_weights(keys.NAME, pretrained, keys.WEIGHTS, keys.MODE != "full")
    _assign_weights(vit, weights, keys.WEIGHTS or keys.NAME)
    return vit


def compute_checksum(vit: TimmViT) -> bytes:
    """Return the SHA-256 of the parameters of `vit`, which does not depend on the format of their file."""
    digest = hashlib.sha256()
    for _, weight in sorted(vit.named_parameters()):
        digest.update(weight.detach().contiguous().numpy().data)
    return digest.digest()


def _get_pretrained_config(name: str) -> PretrainedCfg:
    with suppress(RuntimeError):
        if ":" not in name and (pretrained := get_pretrained_cfg(name, allow_unregistered=False)):
            return pretrained
    raise GeCoError(f"MODEL.VIT.NAME: timm has no model {name}. Try vit_small_patch14_dinov2.lvd142m.")


def _create_timm_model(keys: CfgNode, device: str | None = None, **overrides: int) -> TimmViT:
    _get_pretrained_config(keys.NAME)  # raises for an unknown name
    dimensions = {"embed_dim": keys.WIDTH, "depth": keys.DEPTH, "num_heads": keys.HEADS}
    arguments = {name: value for name, value in dimensions.items() if value} | overrides
    try:
        with torch.device(device) if device else nullcontext():
            vit = timm.create_model(keys.NAME, num_classes=0, dynamic_img_size=True, **arguments)
    except TypeError:  # the model does not accept these arguments
        vit = None
    except (AssertionError, RuntimeError, ValueError) as error:
        raise GeCoError(f"MODEL.VIT.WIDTH, DEPTH and HEADS are invalid for {keys.NAME}: {error}.") from error
    is_plain = isinstance(vit, VisionTransformer | Eva) and isinstance(vit.patch_embed, PatchEmbed)
    if vit is None or not is_plain or hasattr(vit, "dist_token"):
        raise GeCoError(
            f"MODEL.VIT.NAME: {keys.NAME} is no plain vision transformer. {SUPPORTED_MODELS_HINT}"
        )
    return vit


def _assign_weights(vit: TimmViT, weights: dict[str, Tensor], source: str) -> None:
    weights = sys.modules[type(vit).__module__].checkpoint_filter_fn(weights, vit)
    shapes = {key: tensor.shape for key, tensor in vit.state_dict().items()}
    if missing := [key for key, shape in shapes.items() if key not in weights or weights[key].shape != shape]:
        raise GeCoError(
            f"{source} does not contain the weights of {vit.pretrained_cfg['architecture']}: {len(missing)} "
            f"tensors are missing or differ in shape, such as {missing[0]}. Check MODEL.VIT.NAME and WEIGHTS."
        )
    vit.load_state_dict({key: weights[key].float() for key in shapes}, assign=True)
