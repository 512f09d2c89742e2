"""The training loader. A sample depends only on the seed and its index, so resuming replays nothing."""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from geco.data.dataset import Dataset, Record
from geco.data.loading.augmentation import Augmentation
from geco.data.loading.pasting import OutlierSource
from geco.data.loading.rare_classes import RareClassSampler
from geco.data.taxonomy.flipping import make_flip_table
from geco.data.taxonomy.merging import get_background_class, get_missing_classes
from geco.utils.prefetch import prefetch

Samples = list[dict[str, Any]]


class _Stream(IntEnum):
    """Independent random streams, so that enabling pasting changes neither the order nor the crops."""

    ORDER = 0
    CROP = 1
    PASTE_PHASE = 2
    PASTE = 3
    RARE = 4

    def make_rng(self, seed: int, index: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.value, index)))


@functools.lru_cache(maxsize=2)
def _get_epoch_order(seed: int, epoch: int, length: int) -> np.ndarray:
    return _Stream.ORDER.make_rng(seed, epoch).permutation(length)


class TrainLoader:
    """One rank's shard of every batch, as a function of the step. All `datasets` must have one class order.

    A sample has `file_name` and two uint8 arrays: `image` (3, h, w) RGB and `sem_seg` (h, w). For the
    contrastive loss, every second sample also has an outlier's source image, as `context_image` and
    `context_sem_seg` (OUTLIER on objects, 0 elsewhere). If the datasets label different classes, every sample
    also has `missing_classes`, the indices of those that its dataset lacks, and `background_class` (or -1).
    """

    def __init__(
        self,
        cfg: CfgNode,
        datasets: Sequence[Dataset],
        outliers: OutlierSource | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.outliers, self.seed = outliers, cfg.SEED
        self.records = [(dataset, record) for dataset in datasets for record in dataset.records]
        self.batch_size, self.num_steps = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER
        shard_size = self.batch_size // world_size
        self.positions = range(rank * shard_size, (rank + 1) * shard_size)
        self.augmentation = Augmentation.from_config(cfg)
        self.has_partial_labels = any(map(get_missing_classes, datasets))
        self.rare_probability = cfg.INPUT.RARE_CLASS_PROBABILITY
        self.rare_sampler = RareClassSampler(datasets) if self.rare_probability else None
        self.paste_probability, self.paste_scales = cfg.INPUT.OUTLIERS.PROBABILITY, cfg.INPUT.OUTLIERS.SCALES
        self.needs_context = cfg.MODEL.OPEN_SET.CONTRASTIVE_WEIGHT > 0

    def iterate_batches(
        self, start_step: int = 0, num_workers: int = 0, collate_fn: Callable[[Samples], Any] = list
    ) -> Generator[Any]:
        """Yield `collate_fn(samples)` for every step from `start_step` to SOLVER.MAX_ITER.

        Workers are threads: decoding releases the GIL, and threads need no shared memory.
        """

        def load_batch(step: int) -> Any:
            return collate_fn(self.load_samples(step))

        steps = range(start_step, self.num_steps)
        yield from prefetch(load_batch, steps, num_workers) if num_workers else map(load_batch, steps)

    def load_samples(self, step: int) -> Samples:
        return [self._load_sample(step, position) for position in self.positions]

    def _load_sample(self, step: int, position: int) -> dict[str, Any]:
        index = step * self.batch_size + position
        dataset, record, target_class = self._select_record(index)
        image, label = dataset.read(record)
        assert label is not None
        sample: dict[str, Any] = {"file_name": str(record.image)}
        augmentation, rng = self.augmentation, _Stream.CROP.make_rng(self.seed, index)
        if self.has_partial_labels:
            # Flip here, because a flip also swaps left and right in `missing_classes`.
            image, label = replace(augmentation, flip=False)(image, label, rng, target_class)
            missing_classes = get_missing_classes(dataset)
            if augmentation.flip and rng.random() < 0.5:
                table = make_flip_table(augmentation.mirrored_classes)
                image, label = image[:, ::-1], table[label[:, ::-1]]
                missing_classes = table[missing_classes].tolist()
            sample |= {"missing_classes": missing_classes, "background_class": get_background_class(dataset)}
        else:
            image, label = augmentation(image, label, rng, target_class)
        should_paste = self._should_paste(step, position)
        has_context = self.needs_context and (position - self.positions.start) % 2 == 0
        if self.outliers is not None and (should_paste or has_context):
            rng = _Stream.PASTE.make_rng(self.seed, index)
            outlier = self.outliers.sample_outlier(rng)
            if should_paste:
                image, label = outlier.paste(image, label, self.paste_scales, rng)
            if has_context:
                context_image, sample["context_sem_seg"] = outlier.get_context(augmentation.crop_size)
                sample["context_image"] = context_image.transpose(2, 0, 1)
        return sample | {"image": image.transpose(2, 0, 1), "sem_seg": label}

    def _select_record(self, index: int) -> tuple[Dataset, Record, int | None]:
        """Return the record of sample `index`, and the class that its crop must contain, if any."""
        rng = _Stream.RARE.make_rng(self.seed, index)
        is_rare = rng.random() < self.rare_probability
        if is_rare and self.rare_sampler and (selection := self.rare_sampler.sample_record(rng)):
            return selection
        epoch, offset = divmod(index, len(self.records))
        dataset, record = self.records[_get_epoch_order(self.seed, epoch, len(self.records))[offset]]
        return dataset, record, None

    def _should_paste(self, step: int, position: int) -> bool:
        """Sample systematically: any k adjacent positions get k × probability pastes, rounded up or down."""
        phase = _Stream.PASTE_PHASE.make_rng(self.seed, step).random()
        before, after = (math.floor(phase + self.paste_probability * k) for k in (position, position + 1))
        return after > before
