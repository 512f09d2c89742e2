"""`torch.compile` for modules whose class sets `compilable`. Repeated layers share one compilation."""

import logging
from functools import cache

import torch
from torch import nn

logger = logging.getLogger(__name__)


@cache
def can_compile(device: torch.device) -> bool:
    """Try compiling a small function on `device`. A CPU needs a C++ compiler, and a GPU needs Triton."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:  # each stage of the toolchain raises a different type
        logger.debug("torch.compile does not work here: %s", error)
        return False
    return True


def compile_modules(model: nn.Module, device: torch.device) -> None:
    """Compile the submodules of `model` in place, which keeps the state dict's keys."""
    from torch._functorch import config

    if not can_compile(device):
        logger.warning("torch.compile does not work on this machine, so the run continues without compiling.")
        return
    config.donated_buffer = False  # a step that measures per-loss gradients runs backward twice
    for module in model.modules():
        if vars(type(module)).get("compilable"):
            module.compile(dynamic=False)
