"""Builders of the micro model, its config and its samples."""

from pathlib import Path

import torch

from geco import GeCo
from geco.config import load_config

MICRO = Path(__file__).parents[1] / "configs" / "micro.yaml"
MICRO_LIGHT = MICRO.with_name("micro_light.yaml")
SCORE_NAMES = ("rba", "max_logit", "msp", "entropy", "energy", "eam")


def make_micro_config(**overrides):
    """Load the micro config with `overrides`, whose keys have `__` for each dot: SOLVER__MAX_ITER=3."""
    return load_config(MICRO, [(key.replace("__", "."), value) for key, value in overrides.items()])


def build_micro_model(num_classes=5, seed=0, **overrides):
    torch.manual_seed(seed)
    return GeCo(make_micro_config(MODEL__SEM_SEG_HEAD__NUM_CLASSES=num_classes, **overrides))


def randomize_adapters(model, std=0.3):
    """Simulate training: new adapters output zero, and timm's initial layer scales suppress the blocks."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=std)
            elif name.endswith(("scale1", "scale2", "rein.scale")):
                parameter.fill_(1)
    return model


def make_random_samples(count=2, size=(64, 64), num_classes=5, seed=0):
    """Return `count` noise images with random labels in blocks of 16×16 pixels."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index in range(count):
        blocks = torch.randint(num_classes, (-(-size[0] // 16), -(-size[1] // 16)), generator=generator)
        label = blocks.repeat_interleave(16, 0).repeat_interleave(16, 1)[: size[0], : size[1]]
        image = torch.randint(256, (3, *size), generator=generator, dtype=torch.uint8)
        samples.append({"file_name": f"{index}.png", "image": image, "sem_seg": label.to(torch.uint8)})
    return samples
