"""SoMA's recipe, against the settings of its authors' `sora_dinov2-L_mask2former.py`."""

import pytest
import torch

from geco import GeCo
from geco.config import load_config
from geco.engine.step.optimizer import apply_schedule, build_optimizer
from model_builders import build_micro_model, make_random_samples


def test_shipped_config_has_the_published_parameters_rates_and_decays():
    cfg = load_config("gta5/soma_dinov2_l", [("MODEL.VIT.PRETRAINED", False)])
    with torch.device("meta"):
        model = GeCo(cfg)
    adapters, biases = 4_718_592, 16 * (5 * 1024 + 4096)  # in blocks 8 to 23
    assert sum(p.numel() for p in model.backbone.parameters() if p.requires_grad) == adapters + biases

    optimizer = build_optimizer(cfg, model)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 0.05), 4, 1e-5)
    block, head = model.backbone.blocks[8], model.sem_seg_head
    norm = next(module for module in head.modules() if isinstance(module, torch.nn.LayerNorm))
    linear = next(module for module in head.modules() if isinstance(module, torch.nn.Linear))
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for step in range(0, 40_000, 10_000):
        apply_schedule(optimizer, cfg, step)
        rate, decay = 1e-4 * (1 - step / 40_000) ** 0.9, reference.get_last_lr()[0]
        for parameter, expected in (
            (block.q.lora_A["default"].weight, (rate / 2, decay)),
            (block.fc2.bias, (rate / 2, decay)),
            (linear.weight, (rate, decay)),
            (norm.weight, (rate, 0)),
        ):
            assert (groups[parameter]["lr"], groups[parameter]["weight_decay"]) == pytest.approx(expected)
        reference.optimizer.step()
        reference.step()


def test_trained_biases_stay_float32_and_are_stored():
    model = build_micro_model(MODEL__VIT__ADAPTER="soma", MODEL__VIT__LORA__TRAIN_BIAS=True)
    model.backbone.has_frozen_pretrained_weights = True
    sum(model(make_random_samples()).values()).backward()
    model.backbone.cast_frozen_projections(torch.bfloat16)
    layer = model.backbone.blocks[1].fc2
    assert layer.bias.grad.any() and (layer.bias.dtype, layer.weight.dtype) == (torch.float32, torch.bfloat16)
    stored = {
        key for key in model.get_trained_state_dict() if key.startswith("backbone.") and key.endswith(".bias")
    }
    names = ("q", "k", "v", "proj", "fc1", "fc2")
    assert stored == {f"backbone.blocks.{i}.{name}.base_layer.bias" for i in (1, 2, 3) for name in names}
