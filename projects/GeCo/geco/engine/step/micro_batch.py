"""The input of a training step: one micro-batch per gradient accumulation step."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch

from geco.meta_arch import GeCo
from geco.modeling.batch import Batch, Sample


class MicroBatch(NamedTuple):
    samples: Sequence[Sample]  # unpadded
    batch: Batch  # the collated samples, on the CPU

    def to_detectron2(self) -> list[Sample]:
        """Return `samples` as Detectron2's list of dicts: with tensors for arrays, and with `num_masks`."""
        return [
            {
                key: torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
                for key, value in {**sample, "num_masks": self.batch.num_masks.item()}.items()
            }
            for sample in self.samples
        ]


def collate_step(model: GeCo, samples: Sequence[Sample]) -> list[MicroBatch]:
    """Split one step's `samples` into SOLVER.ACCUMULATION_STEPS micro-batches. Runs in loader threads."""
    size = len(samples) // model.cfg.SOLVER.ACCUMULATION_STEPS
    return [MicroBatch(chunk, model.collate(chunk)) for chunk in batched(samples, size, strict=True)]
