"""Initializing a model from another run's weights."""

import torch
import torch.nn.functional as F

from geco.checkpoint import Checkpoint
from geco.data import normalize_class_name
from geco.modeling import Network

_POSITIONS = "backbone.positions"


def load_for_fine_tuning(model: Network, checkpoint: Checkpoint) -> None:
    """Load the network of `checkpoint` into `model`, matching the classifier's rows by class name."""
    weights = {key: value for key, value in checkpoint.model.items() if not key.startswith("objective.")}
    old_rows = {normalize_class_name(name): row for row, name in enumerate(checkpoint.class_names)}
    source_rows = [old_rows.get(normalize_class_name(name)) for name in model.class_names]
    head = model.sem_seg_head.state_dict(prefix="sem_seg_head.")
    layers = [
        key.rpartition(".")[0]
        for key in head
        if key.startswith(f"sem_seg_head.{model.sem_seg_head.classifier_name}.")
    ]
    per_class_layers = [*layers[-1:], "refiner.by_class"]  # of a Sequential classifier, only the last layer
    refiner = model.refiner.state_dict(prefix="refiner.") if model.refiner else {}
    for key, initial in (head | refiner).items():
        if key.rpartition(".")[0] in per_class_layers and key in weights:
            rows = [
                new if row is None else weights[key][row]
                for row, new in zip(source_rows, initial, strict=False)
            ]
            weights[key] = torch.cat([torch.stack(rows), weights[key][len(old_rows) :]])  # such as no-object
        elif key in weights and weights[key].shape != initial.shape:  # depends on the class count otherwise
            weights[key] = initial
    if _POSITIONS in weights:  # a checkpoint with all weights stores them for its crop size
        grid = model.backbone.positions.shape[2:]
        weights[_POSITIONS] = F.interpolate(weights[_POSITIONS], grid, mode="bicubic")
    model.load_state_dict(weights)
