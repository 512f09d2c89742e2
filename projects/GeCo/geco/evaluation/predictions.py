"""Aligning a model's outputs and classes with a dataset's."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geco.data import SemanticClass, normalize_class_name
from geco.errors import GeCoError

logger = logging.getLogger(__name__)

Sample = Mapping[str, Any]  # one item of an evaluator's `inputs` or `outputs`


def get_predicted_labels(output: Sample) -> Tensor:
    """Return the model's (H, W) class indices, from `labels` or from Detectron2's (C, H, W) `sem_seg`."""
    return output["labels"] if "labels" in output else output["sem_seg"].argmax(dim=0)


def get_ground_truth(prediction: Tensor, sample: Sample) -> Tensor:
    """Return the (H, W) label of `sample` on the device of `prediction`, which must have the same size."""
    label = sample["sem_seg"]
    if label.shape != prediction.shape:
        raise GeCoError(
            f"The prediction for {sample['file_name']} has size {tuple(prediction.shape)}, but its label "
            f"{tuple(label.shape)}. Resize predictions to the label before evaluating them."
        )
    return label.to(prediction.device)


def match_classes(
    dataset_name: str, classes: Sequence[SemanticClass], model_class_names: Sequence[str]
) -> Tensor:
    """Return the index in `classes` of each model class, or `len(classes)` if it has no match.

    A model class matches the dataset class of the same name, or else the one that `includes` it.
    """
    matches = [_match_class(name, dataset_name, classes) for name in model_class_names]
    unmatched = ", ".join(entry.name for index, entry in enumerate(classes) if index not in matches)
    if all(index == len(classes) for index in matches):
        raise GeCoError(
            f"The model has none of the classes of {dataset_name}. The dataset has: {unmatched}. "
            f"The model has: {', '.join(model_class_names)}. Classes are matched by name: list the "
            "model's names under `includes` in dataset.yaml."
        )
    if unmatched:
        logger.warning("The model cannot predict these classes of %s: %s.", dataset_name, unmatched)
    return torch.tensor(matches)


def _match_class(name: str, dataset_name: str, classes: Sequence[SemanticClass]) -> int:
    key = normalize_class_name(name)
    indices = [index for index, entry in enumerate(classes) if normalize_class_name(entry.name) == key] or [
        index for index, entry in enumerate(classes) if key in map(normalize_class_name, entry.includes)
    ]
    if len(indices) > 1:
        raise GeCoError(
            f"In {dataset_name}, {' and '.join(classes[index].name for index in indices)} each include the "
            f"model's class {name}. Keep it under one `includes` in dataset.yaml."
        )
    return indices[0] if indices else len(classes)
