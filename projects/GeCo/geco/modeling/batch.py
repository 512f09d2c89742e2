"""A training batch as tensors of fixed shape, which a CUDA graph can replay."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.utils import comm
from torch import Tensor

from geco.errors import GeCoError
from geco.utils.distributed import average_over_ranks
from geco.utils.label_values import IGNORE, OUTLIER
from geco.utils.sizes import Size

Sample = Mapping[str, Any]  # with Detectron2's keys; pixels are tensors or NumPy arrays


class Batch(NamedTuple):
    images: Tensor  # (B, 3, H, W) RGB, 0 to 255
    is_image: Tensor  # (B, H, W) false on padding
    labels: Tensor  # (B, H, W) uint8; where `is_partial`, IGNORE until `impute_labels` samples a class
    classes: Tensor  # (B, T) the classes in each label, then -1
    num_masks: Tensor  # () the class count summed over the images, as a mean over ranks and micro-batches
    context_images: Tensor  # (b, 3, H, W) uncropped outlier images, for the contrastive loss; b may be 0
    context_labels: Tensor  # (b, H, W)
    # These three have 0 rows, not B, if all training sets label the same classes.
    is_partial: Tensor  # (B, H, W) true on background that may be one of `missing_classes`
    missing_classes: Tensor  # (B, C) true for the classes that the image's dataset does not label
    background_class: Tensor  # (B,) -1 if the image's dataset has none

    @property
    def has_partial_labels(self) -> bool:
        """Depends only on shapes, so a CUDA graph may branch on it."""
        return len(self.is_partial) > 0

    @property
    def candidate_classes(self) -> Tensor:
        """(B, C) mask of the classes that a partially labeled pixel may have."""
        indices = torch.arange(self.missing_classes.shape[1], device=self.missing_classes.device)
        return self.missing_classes | (indices == self.background_class[:, None])

    @property
    def annotated_labels(self) -> Tensor:
        """`labels` as the datasets store them, with the background class where `is_partial`."""
        if not self.has_partial_labels:
            return self.labels
        return torch.where(self.is_partial, self.background_class[:, None, None].to(torch.uint8), self.labels)

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def collate_samples(samples: Sequence[Sample], size: Size, num_classes: int) -> Batch:
    """Pad `image` (3, h, w) and `sem_seg` (h, w) of `samples` to `size`, and stack them.

    Uses NumPy, because PyTorch would wake all its threads for these small copies, and slow the loader.
    """
    labels = [label.astype(np.uint8, copy=False) for label in _get_arrays(samples, "sem_seg")]
    classes = [np.bincount(label.ravel())[:OUTLIER].nonzero()[0] for label in labels]
    for sample, indices in zip(samples, classes, strict=True):
        if invalid := indices[indices >= num_classes].tolist():
            raise GeCoError(
                f"The label of {sample.get('file_name', 'an image')} holds {invalid}, but the model's "
                f"classes are 0 to {num_classes - 1}. Map other values to {IGNORE}, or add classes."
            )
    stacked_labels = _stack_padded(labels, size, IGNORE)
    is_partial, missing_classes, background_class = _collate_partial_labels(
        samples, stacked_labels, num_classes
    )
    if len(is_partial):
        stacked_labels[is_partial] = IGNORE
    arrays = {
        "images": _stack_padded(_get_arrays(samples, "image"), (3, *size), 0),
        "is_image": _stack_padded([np.ones(label.shape, bool) for label in labels], size, False),
        "labels": stacked_labels,
        "classes": _stack_padded(classes, [max(1, *map(len, classes))], -1),
        "num_masks": np.array(samples[0].get("num_masks", sum(map(len, classes))), np.float32),
        "context_images": _stack_padded(_get_arrays(samples, "context_image"), (3, *size), 0),
        "context_labels": _stack_padded(_get_arrays(samples, "context_sem_seg"), size, IGNORE),
        "is_partial": is_partial,
        "missing_classes": missing_classes,
        "background_class": background_class,
    }
    return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def _collate_partial_labels(
    samples: Sequence[Sample], labels: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `is_partial`, `missing_classes` and `background_class`. Samples may lack those keys."""
    row_count = len(samples) if any("missing_classes" in sample for sample in samples) else 0
    missing_classes, background_class = np.zeros((row_count, num_classes), bool), np.full(row_count, -1)
    for index, sample in enumerate(samples[:row_count]):
        missing_classes[index, list(sample.get("missing_classes", ()))] = True
        background_class[index] = sample.get("background_class", -1)
    is_background = labels[:row_count] == background_class[:, None, None]
    return is_background & missing_classes.any(1)[:, None, None], missing_classes, background_class


def attach_mask_count(batches: Sequence[Batch], device: torch.device) -> list[Batch]:
    """Average `num_masks` over `batches` and ranks, so that no loss depends on how a batch is split."""
    mean = torch.tensor(sum(batch.num_masks.item() for batch in batches) / len(batches))
    if comm.get_world_size() > 1:
        mean = average_over_ranks(mean.to(device)).cpu()
    return [batch._replace(num_masks=mean) for batch in batches]


def compute_patch_labels(labels: Tensor, patch_size: int) -> Tensor:
    """Return (B, N): the most frequent value in each patch of `labels` (B, H, W)."""
    patches = labels.unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size)
    patches = patches.flatten(3).flatten(1, 2).long()
    counts = patches.new_zeros(*patches.shape[:2], IGNORE + 1)
    return counts.scatter_add_(2, patches, torch.ones_like(patches)).argmax(-1)


def _get_arrays(samples: Sequence[Sample], key: str) -> list[np.ndarray]:
    """Return `key` of `samples` as arrays. Only the context keys are optional."""
    values = [sample[key] for sample in samples if key in sample or not key.startswith("context_")]
    return [value.cpu().numpy() if isinstance(value, Tensor) else value for value in values]


def _stack_padded(arrays: Sequence[np.ndarray], shape: Sequence[int], fill: int) -> np.ndarray:
    stacked = np.full((len(arrays), *shape), fill, arrays[0].dtype if arrays else np.uint8)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
