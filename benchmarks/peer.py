"""The peer: transformers' Mask2Former on DINOv2 with peft, sized by GeCo's config."""

import itertools
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from detectron2.config import CfgNode
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import Dinov2Config, Mask2FormerConfig, Mask2FormerForUniversalSegmentation

from benchmarks.inputs import Job, get_vit_shape, patch_random_initializers
from benchmarks.workers import Workload
from geco.utils.label_values import IGNORE

_WINDOWS_PER_BATCH = {"cpu": 2, "cuda": 20}

transformers.logging.set_verbosity_error()


class Peer:
    def __init__(self, job: Job) -> None:
        self.job, self.cfg = job, job.load_config()
        self.dtype = torch.bfloat16 if job.bfloat16 else torch.float32
        self.autocast = partial(torch.autocast, job.device, torch.bfloat16, enabled=job.bfloat16)
        with patch_random_initializers():
            self.model = Mask2FormerForUniversalSegmentation(_make_model_config(self.cfg))
        backbone = self.model.model.pixel_level_module.encoder.requires_grad_(False)
        backbone.register_forward_hook(self._make_pyramid)

        vit = self.cfg.MODEL.VIT
        blocks = nn.ModuleList(layer for layer in backbone.modules() if type(layer).__name__ == "Dinov2Layer")
        adapted = blocks[vit.LORA.FIRST_BLOCK : max(vit.TAPS) + 1]
        linears = [name for name, layer in adapted.named_modules() if isinstance(layer, nn.Linear)]
        lora = LoraConfig(r=vit.LORA.RANK, lora_alpha=vit.LORA.ALPHA, target_modules=linears)
        inject_adapter_in_model(lora, adapted)
        for name, layer in list(adapted.named_modules()):
            if isinstance(layer, LoraLayer):
                layer.cast_input_dtype_enabled = False  # autocast would only cast it back
                if job.image is not None:
                    layer.merge()
                    adapted.set_submodule(name, layer.get_base_layer())
        for layer in blocks.modules():
            if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
                layer.to(self.dtype)
        self.model.to(job.device).train(job.image is None)
        statistics = torch.tensor([self.cfg.MODEL.PIXEL_MEAN, self.cfg.MODEL.PIXEL_STD], device=job.device)
        self.mean, self.std = statistics[..., None, None]

    def compute_loss(self, samples: list[dict[str, Any]]) -> Tensor:
        device, classes, masks = self.job.device, [], []
        images = torch.stack([sample["image"] for sample in samples]).to(device, non_blocking=True)
        for sample in samples:
            present = sample["sem_seg"].flatten().bincount()[:IGNORE].nonzero()[:, 0]
            classes.append(present.to(device, non_blocking=True))
            masks.append(
                (sample["sem_seg"].to(device, non_blocking=True) == classes[-1][:, None, None]).float()
            )
        with self.autocast():
            return self.model((images - self.mean) / self.std, mask_labels=masks, class_labels=classes).loss

    @torch.inference_mode()
    def predict_labels(self, image: np.ndarray) -> Tensor:
        crop, device = self.job.crop, self.job.device
        pixels = (torch.from_numpy(image).to(device).permute(2, 0, 1) - self.mean) / self.std
        total = torch.zeros(self.job.classes, *image.shape[:2], device=device)
        boxes = itertools.product(*map(self._list_window_slices, image.shape[:2]))
        for batch in itertools.batched(boxes, _WINDOWS_PER_BATCH[device], strict=False):
            with self.autocast():
                output = self.model(torch.stack([pixels[:, rows, columns] for rows, columns in batch]))
            probabilities = output.class_queries_logits.float().softmax(-1)[..., :-1]
            masks = F.interpolate(
                output.masks_queries_logits.float(), (crop, crop), mode="bilinear"
            ).sigmoid_()
            scores = (probabilities.mT @ masks.flatten(2)).unflatten(2, (crop, crop))
            for (rows, columns), window in zip(batch, scores, strict=True):
                total[:, rows, columns].add_(window)
        return total.max(0).indices.to(torch.uint8).cpu()  # dividing by the overlap would change no label

    def _list_window_slices(self, length: int) -> list[slice]:
        crop, stride = self.job.crop, round(self.job.crop * (1 - self.cfg.TEST.WINDOW_OVERLAP))
        return [slice(start, start + crop) for start in (*range(0, length - crop, stride), length - crop)]

    def _make_pyramid(self, backbone: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        """Resize the four taps, in the compute precision and with channels last, which is fastest."""
        rows = inputs[0].shape[2] // self.cfg.MODEL.VIT.PATCH_SIZE
        maps = (
            tap[:, 1:].to(self.dtype).unflatten(1, (rows, -1)).contiguous() for tap in output.feature_maps
        )
        with torch.autocast(self.job.device, enabled=False):
            output.feature_maps = tuple(
                x if scale == 1 else F.interpolate(x, scale_factor=scale, mode="bilinear")
                for x, scale in zip(
                    (level.permute(0, 3, 1, 2) for level in maps), (4, 2, 1, 0.5), strict=True
                )
            )


def build_training(job: Job) -> Workload:
    peer, batches = Peer(job), itertools.cycle(job.generate_batches())
    parameters = [parameter for parameter in peer.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=peer.cfg.SOLVER.BASE_LR, fused=True)

    def run_step() -> None:
        peer.compute_loss(next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(
        run_step, get_metadata=lambda: {"parameters": sum(parameter.numel() for parameter in parameters)}
    )


def build_inference(job: Job) -> Workload:
    peer, (image, warm_up) = Peer(job), job.generate_images()
    return Workload(partial(peer.predict_labels, image), partial(peer.predict_labels, warm_up))


def build_startup(job: Job) -> Workload:
    """Time a new interpreter that builds the model and segments one window. It reads no checkpoint."""
    code = f"from benchmarks.peer import Job, build_inference; build_inference({job!r}).run()"
    return Workload(partial(subprocess.run, [sys.executable, "-c", code], check=True))


def _make_model_config(cfg: CfgNode) -> Mask2FormerConfig:
    vit, head, mask_former = cfg.MODEL.VIT, cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.MASK_FORMER
    width, depth, heads = get_vit_shape(cfg)
    backbone = Dinov2Config(
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        patch_size=vit.PATCH_SIZE,
        image_size=cfg.INPUT.CROP.SIZE[0],
        out_indices=[tap + 1 for tap in vit.TAPS],
        apply_layernorm=False,
        reshape_hidden_states=False,
    )
    config = Mask2FormerConfig(
        backbone_config=backbone,
        num_labels=head.NUM_CLASSES,
        feature_size=head.CONVS_DIM,
        mask_feature_size=head.MASK_DIM,
        encoder_layers=head.TRANSFORMER_ENC_LAYERS,
        encoder_feedforward_dim=head.TRANSFORMER_ENC_DIM_FEEDFORWARD,
        hidden_dim=mask_former.HIDDEN_DIM,
        num_queries=mask_former.NUM_OBJECT_QUERIES,
        num_attention_heads=mask_former.NHEADS,
        dim_feedforward=mask_former.DIM_FEEDFORWARD,
        decoder_layers=mask_former.DEC_LAYERS,
        train_num_points=mask_former.TRAIN_NUM_POINTS,
    )
    config.backbone_config._attn_implementation = "sdpa"
    return config
