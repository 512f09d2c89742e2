"""Every training label is measured, once, for the scale, for sampling and for calibration."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from dataset_builders import save_image
from geco import load_config
from geco.anomaly import calibration
from geco.data import merge_classes, open_dataset, remap_classes, validate_for_training
from geco.data.loading.rare_classes import RareClassSampler
from geco.data.sources.file_dataset import FileDataset
from geco.data.validation import class_statistics
from geco.engine.auto_config import choose_scale


def write_dataset(root, labels, classes):
    for index, label in enumerate(labels):
        save_image(root / "images" / f"{index:04}.png", np.zeros_like(label), compress_level=1)
        save_image(root / "labels" / f"{index:04}.png", label, compress_level=1)
    (root / "dataset.yaml").write_text(f"classes: [{classes}]")
    return open_dataset(root)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (23, 31)])
def test_measures_agree_with_scipy(tmp_path, size):
    label = np.random.default_rng(0).choice(np.uint8([0, 2, 3, 255]), size)
    rows = class_statistics.measure_datasets(
        [write_dataset(tmp_path, [label], "a, b, c, d")], exhaustive=True
    ).rows
    expected = []
    for class_index in np.unique(label[label != 255]):
        mask = label == class_index
        boxes = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
        perimeter = np.diff(mask, axis=0).sum() + np.diff(mask, axis=1).sum()
        expected.append((class_index, mask.sum(), perimeter, max(max(mask[box].shape) for box in boxes)))
    assert rows.tolist() == expected


@pytest.mark.parametrize(
    ("has_window", "crack_length", "expected_scale"), [(False, 150, 2), (True, 150, 2), (True, 3, 1)]
)
def test_a_class_in_one_image_sets_the_scale_unless_it_is_stray_pixels(
    tmp_path, has_window, crack_length, expected_scale
):
    labels = np.zeros((40, 100, 160), np.uint8)
    labels[:, 40:90, 40:90] = has_window
    labels[4, 10:12, :crack_length] = 2  # not among 32 evenly spaced images
    dataset = write_dataset(tmp_path, labels, "wall, window, crack")
    assert choose_scale(load_config("light"), [dataset], [(100, 160)], True)["INPUT.SCALE"] == expected_scale


@pytest.fixture(scope="module")
def large_dataset_path(tmp_path_factory):
    """600 images, of which only index 6 contains class 2. It is not among 512 evenly spaced images."""
    labels = np.zeros((600, 4, 4), np.uint8)
    labels[:, :2], labels[6, 3] = 1, 2
    return write_dataset(tmp_path_factory.mktemp("large"), labels, "ground, box, rare").name


@pytest.mark.parametrize("is_benchmark", [False, True])
def test_class_balanced_sampling_covers_every_image(large_dataset_path, is_benchmark):
    dataset = replace(open_dataset(large_dataset_path), is_benchmark=is_benchmark)
    sampler, rng = RareClassSampler([dataset]), np.random.default_rng(0)
    draws = [sampler.sample_record(rng)[1:] for _ in range(2000)]
    weights = np.array([600 * 8 - 4, 600 * 8, 4]) ** -0.5
    assert draws.count((dataset.records[6], 2)) / 2000 == pytest.approx(weights[2] / weights.sum(), abs=0.02)


def test_sampling_uses_the_class_order_of_the_run(tmp_path):
    datasets = [
        write_dataset(tmp_path / "first", np.uint8([[[0, 0]], [[1, 1]]]), "road, car"),
        write_dataset(tmp_path / "second", np.uint8([[[0, 0]], [[1, 1]]]), "tree, road"),
    ]
    sampler = RareClassSampler([remap_classes(dataset, merge_classes(datasets)) for dataset in datasets])
    draws = {sampler.sample_record(np.random.default_rng(seed)) for seed in range(60)}
    assert len(draws) == 4
    assert all((dataset.read_label(record) == class_index).all() for dataset, record, class_index in draws)


@pytest.mark.parametrize("is_benchmark", [False, True])
def test_a_label_is_decoded_once_and_then_cached(large_dataset_path, tmp_path, monkeypatch, is_benchmark):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    decoded, decode_label = [], FileDataset.decode_label
    monkeypatch.setattr(
        FileDataset, "decode_label", lambda self, record: decoded.append(record) or decode_label(self, record)
    )

    def prepare_run():
        decoded.clear()
        cfg, dataset = load_config("light"), open_dataset(large_dataset_path)
        datasets = [replace(dataset, is_benchmark=is_benchmark)]
        values = choose_scale(cfg, datasets, validate_for_training(datasets), True)
        RareClassSampler(datasets)
        fitted = calibration.select_calibration_images(cfg, datasets).fitted
        return values, [(record.name, class_index) for _, record, class_index in fitted]

    first_result = prepare_run()
    assert Counter(Counter(decoded).values()) == {1: 600} and ("0006", 2) in first_result[1]
    assert prepare_run() == first_result
    assert len(decoded) == (256 if is_benchmark else 0)  # a benchmark's sample is validated in every run
