"""Reductions across ranks."""

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor


def sum_over_ranks(counts: Tensor) -> Tensor:
    """Return the sum of `counts` over all ranks, on the CPU. All ranks must call this with the same shape."""
    if comm.get_world_size() == 1:
        return counts.cpu()
    # The backend picks the device, since a rank that saw no image never moved its counts to its GPU.
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    total = counts.to(device, copy=True)
    dist.all_reduce(total)
    return total.cpu()


def average_over_ranks(values: Tensor) -> Tensor:
    """Average `values` over all ranks in place. All ranks must call this."""
    if comm.get_world_size() > 1:
        dist.all_reduce(values.div_(comm.get_world_size()))
    return values
