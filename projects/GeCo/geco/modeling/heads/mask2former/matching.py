"""Hungarian matching of queries to target masks."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def match_queries(costs: Tensor, classes: Tensor) -> Tensor:
    """Return the (L, B, T) index of each target's query, or -1 if it has none. Runs on the host.

    `costs` is (L, B, Q, T). `classes` is (B, T), padded with -1 after an image's last target.
    """
    # Non-finite costs may get any assignment: the losses are then non-finite too, which the trainer reports.
    matrices = np.nan_to_num(costs.numpy())
    counts = (classes >= 0).sum(1).tolist()
    assignment = np.full((len(matrices), *classes.shape), -1)
    for layer, image in np.ndindex(matrices.shape[:2]):
        queries, targets = linear_sum_assignment(matrices[layer, image, :, : counts[image]])
        assignment[layer, image, targets] = queries
    return torch.from_numpy(assignment)
