"""Selection of the device and its compute dtype."""

import functools
import logging
import os
import re

import joblib
import torch
from torch import Tensor

from geco.errors import GeCoError

logger = logging.getLogger(__name__)


def get_default_device() -> str:
    """Return `cuda` if there is a GPU that this build of PyTorch can run on, and else `cpu`."""
    if not torch.cuda.is_available():
        return "cpu"
    if reason := _describe_missing_kernels(torch.device("cuda")):
        _warn_once(f"{reason} Until then, the CPU is used.")
        return "cpu"
    return "cuda"


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Return an error message unless PyTorch has a binary or PTX for the compute capability of `device`."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none with ROCm
    # A binary runs on later GPUs of its own major version, and PTX on all later GPUs.
    if not builds or any(
        (int(built_major), int(built_minor)) <= (major, minor)
        and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in builds
    ):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (compute "
        f"capability {major}.{minor}). Install a build for it: see https://pytorch.org/get-started/locally/."
    )


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, from `MODEL.DEVICE` or `--device`. Raise if it is unavailable."""
    try:
        device = torch.device(name)
    except (RuntimeError, UnicodeError) as error:
        raise GeCoError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        if reason := _describe_missing_kernels(device):
            raise GeCoError(f"{reason} Or use the device cpu.")
        return device
    raise GeCoError(
        f"Device {name} is not available: PyTorch sees {torch.cuda.device_count()} CUDA GPUs. "
        "Use cpu, or one of those."
    )


def count_available_cores() -> int:
    """Return the cores allowed by Slurm, `taskset` or the container, divided among the local ranks."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def select_half_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype on `device`: float32 without bfloat16 support or a Volta or later GPU."""
    if has_native_bfloat16(device):
        return torch.bfloat16
    has_float16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_float16 else torch.float32


def to_compute_dtype(x: Tensor) -> Tensor:
    """Cast `x` to the autocast dtype once, instead of in every layer that reads it."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
