"""Inferring the class of a partially labeled pixel from a prediction: the E step of EM.

With several training sets, a `background` pixel may also belong to any class that its set does not label.
Its candidate classes are the background and those missing classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.modeling.batch import Batch
from geco.utils.label_values import IGNORE

_MIN_SCORE = 1e-6  # keeps the posterior defined where every class has the score 0


def compute_posterior(class_map: Tensor, batch: Batch) -> Tensor:
    """Return `class_map` (B, C, h, w), detached and normalized over each image's candidate classes."""
    scores = (class_map.detach() + _MIN_SCORE) * batch.candidate_classes[:, :, None, None]
    return scores / scores.sum(1, keepdim=True).clamp_min(_MIN_SCORE)


def impute_labels(class_map: Tensor, batch: Batch) -> Batch:
    """Return `batch` with a class sampled from the posterior on each partially labeled pixel.

    The expected gradient of cross-entropy on these labels equals that of the partial-label loss, so a loss
    that reads only `batch.labels` is correct too.
    """
    posterior = compute_posterior(class_map, batch)
    # The exponential race samples like `torch.multinomial`, without its host synchronization.
    sampled = (posterior / torch.empty_like(posterior).exponential_()).argmax(1, keepdim=True)
    sampled = F.interpolate(sampled.float(), batch.labels.shape[1:], mode="nearest-exact")[:, 0]
    return batch._replace(labels=torch.where(batch.is_partial, sampled.to(torch.uint8), batch.labels))


def drop_imputed_objects(batch: Batch) -> Tensor:
    """Return `batch.labels` with IGNORE on the partially labeled pixels not imputed as background."""
    if not batch.has_partial_labels:
        return batch.labels
    return batch.labels.masked_fill(batch.labels != batch.annotated_labels, IGNORE)
