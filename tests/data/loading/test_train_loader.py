import multiprocessing
import os
import threading
from collections import Counter

import numpy as np
import pytest
import torch

from geco.data.loading.loader import TrainLoader
from geco.data.outliers import ShapeOutliers
from geco.errors import GeCoError
from geco.utils.devices import count_available_cores
from geco.utils.label_values import OUTLIER
from training_input_builders import NoiseDataset, make_small_config

DATASETS = [NoiseDataset("a", 3), NoiseDataset("b", 7)]


def load_samples(cfg=None, start_step=0, num_workers=0, **options):
    batches = TrainLoader(cfg or make_small_config(), DATASETS, **options)
    return [sample for batch in batches.iterate_batches(start_step, num_workers) for sample in batch]


def list_contents(samples, keys=("image", "sem_seg")):
    return [
        (sample["file_name"], *(sample[key].tolist() for key in keys if key in sample)) for sample in samples
    ]


def test_samples_are_unpadded_bytes_and_epochs_are_shuffled():
    samples = load_samples()
    for sample in samples:
        assert sample.keys() == {"file_name", "image", "sem_seg"}
        assert sample["image"].dtype == sample["sem_seg"].dtype == np.uint8
        assert sample["image"].shape == (3, *sample["sem_seg"].shape)
    assert {tuple(sample["sem_seg"].shape) for sample in samples} == {(20, 30), (32, 32)}
    names = [sample["file_name"] for sample in samples]
    expected = sorted(str(record.image) for dataset in DATASETS for record in dataset.records)
    assert sorted(names[:10]) == sorted(names[10:]) == expected
    assert names[:10] != names[10:]


def test_pixels_are_unchanged_without_augmentation():
    cfg = make_small_config(
        INPUT__MIN_SIZE_TRAIN=[40],
        INPUT__CROP__SIZE=[64, 64],
        INPUT__RANDOM_FLIP="none",
        INPUT__COLOR_AUG_SSD=False,
    )
    originals = {
        str(record.image): dataset.read(record) for dataset in DATASETS for record in dataset.records
    }
    for sample in load_samples(cfg):
        np.testing.assert_array_equal(sample["image"].transpose(1, 2, 0), originals[sample["file_name"]][0])
        np.testing.assert_array_equal(sample["sem_seg"], originals[sample["file_name"]][1])


def test_samples_depend_on_the_seed_but_not_on_workers_ranks_or_resuming():
    outliers, keys = ShapeOutliers(), ("image", "sem_seg", "context_image", "context_sem_seg")
    expected = list_contents(load_samples(outliers=outliers), keys)
    assert list_contents(load_samples(outliers=outliers, num_workers=2), keys) == expected
    assert list_contents(load_samples(outliers=outliers, start_step=3), keys) == expected[12:]
    second_rank = list_contents(load_samples(outliers=outliers, rank=1, world_size=2), keys)
    assert second_rank == [sample for n, sample in enumerate(expected) if n % 4 >= 2]
    assert list_contents(load_samples(make_small_config(SEED=1), outliers=outliers), keys) != expected


def test_a_late_resume_replays_nothing():
    assert len(load_samples(make_small_config(SOLVER__MAX_ITER=10**9), start_step=10**9 - 1)) == 4


@pytest.mark.parametrize("num_workers", [0, 1])
def test_global_random_state_is_untouched(num_workers):
    def get_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before = get_state()
    load_samples(outliers=ShapeOutliers(), num_workers=num_workers)
    assert get_state() == before


def test_pasting_changes_only_the_pasted_pixels():
    for baseline, pasted in zip(load_samples(), load_samples(outliers=ShapeOutliers()), strict=True):
        is_original = pasted["sem_seg"] != OUTLIER
        assert np.array_equal(baseline["image"][:, is_original], pasted["image"][:, is_original])
        assert np.array_equal(baseline["sem_seg"][is_original], pasted["sem_seg"][is_original])


@pytest.mark.parametrize(("probability", "counts"), [(0, {0}), (0.3, {1, 2}), (0.5, {2}), (1, {4})])
def test_paste_count_per_batch_matches_the_probability(probability, counts):
    cfg = make_small_config(INPUT__OUTLIERS__PROBABILITY=probability, SOLVER__MAX_ITER=20)
    pasted = np.reshape(
        [OUTLIER in sample["sem_seg"] for sample in load_samples(cfg, outliers=ShapeOutliers())], (-1, 4)
    )
    assert Counter(pasted.sum(axis=1)).keys() == counts
    np.testing.assert_allclose(pasted.mean(axis=0), probability, atol=0.3)  # no position is favored


def test_every_second_sample_has_a_context_if_the_contrastive_loss_is_on():
    samples = load_samples(outliers=ShapeOutliers())
    assert ["context_image" in sample for sample in samples] == [True, False] * 10
    for sample in samples[::2]:
        assert sample["context_image"].shape == (3, 32, 32)
        assert np.unique(sample["context_sem_seg"]).tolist() == [0, OUTLIER]
    cfg = make_small_config(MODEL__OPEN_SET__CONTRASTIVE_WEIGHT=0)
    assert not any("context_image" in sample for sample in load_samples(cfg, outliers=ShapeOutliers()))


def test_collate_fn_runs_once_per_step_in_a_worker_thread():
    threads = []

    def count_samples(samples):
        threads.append(threading.current_thread())
        return len(samples)

    loader = TrainLoader(make_small_config(), DATASETS)
    assert list(loader.iterate_batches(num_workers=2, collate_fn=count_samples)) == [4] * 5
    assert len(threads) == 5 and threading.current_thread() not in threads


def test_a_worker_error_keeps_its_message():
    with pytest.raises(GeCoError) as raised:
        next(TrainLoader(make_small_config(), [NoiseDataset(is_corrupt=True)]).iterate_batches(num_workers=1))
    assert str(raised.value) == "corrupt.png cannot be read."


def test_workers_need_no_shared_memory_and_end_with_the_loader(monkeypatch):
    """Docker limits a container's shared memory to 64 MB."""

    def raise_no_space(*_, **__):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    for method in ("_new_shared", "_share_fd_cpu_", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, method, raise_no_space)
    before = threading.enumerate()
    loader = TrainLoader(make_small_config(SOLVER__MAX_ITER=1000), DATASETS).iterate_batches(num_workers=2)
    assert [len(next(loader)) for _ in range(12)] == [4] * 12
    assert len(threading.enumerate()) > len(before) and not multiprocessing.active_children()
    loader.close()
    assert threading.enumerate() == before


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_core_count_respects_the_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3})
    assert count_available_cores() == 1


class RareClassDataset(NoiseDataset):
    """Only image 0 contains class 1: 16 of its 2,400 pixels, in a corner."""

    def read(self, record):
        label = np.zeros((40, 60), np.uint8)
        label[-4:, -4:] = record.name == "0"
        return super().read(record)[0], label


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_rare_classes_are_sampled_by_the_inverse_root_of_their_area(probability):
    cfg = make_small_config(
        INPUT__RARE_CLASS_PROBABILITY=probability, INPUT__MIN_SIZE_TRAIN=[80], SOLVER__MAX_ITER=100
    )
    samples = [
        sample
        for batch in TrainLoader(cfg, [RareClassDataset(length=10)]).iterate_batches()
        for sample in batch
    ]
    rare, common = 16**-0.5, (24000 - 16) ** -0.5
    fraction = np.mean([bool(sample["sem_seg"].any()) for sample in samples])
    assert fraction == pytest.approx(probability * rare / (rare + common), abs=0.06)
