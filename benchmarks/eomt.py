"""The second peer: EoMT (Kerssies et al., CVPR 2025) from transformers, at `light`'s backbone and size."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EomtConfig, EomtForUniversalSegmentation

from benchmarks.inputs import FRAME_SIZE, generate_scene, get_vit_shape
from benchmarks.workers import Workload
from geco.config import load_config
from geco.data.scale import WorkingScale
from geco.utils.devices import select_half_dtype

_PATCH_SIZE = 14


def build_frame_inference(device: str) -> Workload:
    """Run one pass without masked attention, combining masks into class scores before upsampling."""
    cfg, dtype = load_config("light"), select_half_dtype(torch.device(device))
    (width, depth, heads), size = get_vit_shape(cfg), WorkingScale.from_config(cfg)(FRAME_SIZE)
    shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    head = {"num_labels": 19, "num_queries": 100, "num_blocks": 3, "num_register_tokens": 0}
    model = EomtForUniversalSegmentation(EomtConfig(patch_size=_PATCH_SIZE, **shape, **head))
    model.grid_size = size[0] // _PATCH_SIZE, size[1] // _PATCH_SIZE  # its config allows only squares
    patches = model.grid_size[0] * model.grid_size[1]
    model.embeddings.position_embeddings = nn.Embedding(patches, width)
    model.embeddings.position_ids = torch.arange(patches)[None]
    model.attn_mask_probs.zero_()
    model.eval().to(device, dtype)

    @torch.inference_mode()
    def predict_labels(image: np.ndarray) -> Tensor:
        resized = torch.from_numpy(cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)).to(device)
        output = model(((resized.permute(2, 0, 1)[None] - 114.0) / 58).to(dtype))
        classes = output.class_queries_logits.float().softmax(-1)[..., :-1]
        scores = output.masks_queries_logits.float().sigmoid().movedim(1, -1) @ classes[:, None]
        return (
            F.interpolate(scores.movedim(-1, 1), FRAME_SIZE, mode="bilinear")[0].max(0).indices.byte().cpu()
        )

    image = generate_scene(FRAME_SIZE)[0]
    return Workload(lambda: predict_labels(image))
