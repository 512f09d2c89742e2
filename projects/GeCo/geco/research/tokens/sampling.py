"""Sampling the tokens of the same patches from the pretrained backbone and from checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import build_backbone

from geco.checkpoint import Checkpoint
from geco.config import override_config
from geco.data import Dataset, Record, sample_evenly
from geco.data.scale import WorkingScale
from geco.errors import GeCoError
from geco.modeling import Network
from geco.modeling.backbones.vit import Pyramid
from geco.modeling.batch import compute_patch_labels
from geco.utils.console import track_progress
from geco.utils.label_values import OUTLIER
from geco.utils.resampling import resize_image, resize_label
from geco.utils.sizes import scale_size

MAX_TOKENS = 3000  # bounds t-SNE's time and the memory of the pairwise distances
MAX_PATCHES = 1536  # per image, as attention is quadratic in them
MAX_EXAMPLES = 3
_ADAPTER_OUTPUT_KEYS = (".lora_B.", ".start_B", "rein.scale")  # zeroing these disables each kind of adapter


@dataclass(frozen=True)
class Example:
    """An image whose token maps are plotted."""

    image: np.ndarray  # (H, W, 3), at the backbone's input size
    label: np.ndarray  # (H, W)
    tokens: np.ndarray  # (h, w, D), L2-normalized


@dataclass(frozen=True)
class TokenSample:
    tokens: np.ndarray  # (N, D), L2-normalized, of labeled patches
    labels: np.ndarray  # (N,) class indices and OUTLIER
    examples: list[Example]


def restore_pretrained_backbone(checkpoint: Checkpoint, cfg: CfgNode) -> Checkpoint:
    """Return `checkpoint` with the backbone weights that its training started from."""
    if cfg.MODEL.VIT.MODE != "full":
        keys = [key for key in checkpoint.model if any(part in key for part in _ADAPTER_OUTPUT_KEYS)]
        return replace(checkpoint, model=checkpoint.model | {key: 0 * checkpoint.model[key] for key in keys})
    if not checkpoint.config["MODEL"]["VIT"]["PRETRAINED"]:
        raise GeCoError(
            f"{checkpoint.path} was fully trained from unpublished weights, so it has no pretrained "
            "reference. List first a checkpoint that was trained from the pretrained backbone."
        )
    backbone = build_backbone(override_config(cfg, {"MODEL.VIT.PRETRAINED": True}))
    return replace(checkpoint, model=checkpoint.model | backbone.state_dict(prefix="backbone."))


@torch.no_grad()
def sample_tokens(
    model: Network, dataset: Dataset, records: Sequence[Record], scale: WorkingScale
) -> TokenSample:
    """Sample equally many labeled patches from each of `records`. The same `scale` gives the same patches."""
    patch_size, example_records = model.backbone.patch_size, sample_evenly(records, MAX_EXAMPLES)
    rng = np.random.default_rng(0)
    sampled_tokens, sampled_labels, examples = [], [], []
    for record in track_progress(records, "Sampling tokens", len(records)):
        image, label = dataset.read(record)
        assert label is not None
        size = scale((image.shape[0], image.shape[1]))
        grid = scale_size(size, min(1 / patch_size, math.sqrt(MAX_PATCHES / math.prod(size))))
        rows, columns = (min(max(4, side), MAX_PATCHES // 4) for side in grid)  # below 4, the model pads
        size = rows * patch_size, columns * patch_size
        image, label = resize_image(image, size), resize_label(label, size)

        pixels = torch.from_numpy(image).permute(2, 0, 1)[None].to(model.device)
        features = model.encode(model.normalize_images(pixels))
        assert isinstance(features, Pyramid)
        tokens = F.normalize(features.tokens()[0], dim=-1).cpu().numpy()
        patch_labels = compute_patch_labels(torch.from_numpy(label)[None], patch_size)[0].numpy()
        labeled = np.flatnonzero((patch_labels < len(dataset.classes)) | (patch_labels == OUTLIER))
        indices = rng.permutation(labeled)[: MAX_TOKENS // len(records)]
        sampled_tokens.append(tokens[indices])
        sampled_labels.append(patch_labels[indices])
        if record in example_records:
            examples.append(Example(image, label, tokens.reshape(rows, columns, -1)))
    return TokenSample(np.concatenate(sampled_tokens), np.concatenate(sampled_labels), examples)
