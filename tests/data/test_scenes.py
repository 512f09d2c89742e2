import pickle

import numpy as np
import pytest

from geco.data import open_dataset
from geco.data.synthetic.canvas import SceneClass
from geco.data.synthetic.datasets import SCENE_DATASETS
from geco.data.synthetic.shapes import TEST_FAMILIES, TRAINING_FAMILIES
from geco.data.synthetic.street import draw_street
from geco.data.synthetic.weather import render_clear, render_fog, render_night, render_rain
from geco.utils.label_values import OUTLIER


@pytest.mark.parametrize("name", SCENE_DATASETS)
def test_a_dataset_is_deterministic_and_contains_every_class(name):
    dataset = open_dataset(name)
    assert len(dataset.records) == (400 if name == "scenes_train" else 16)
    images, labels = map(np.stack, zip(*map(dataset.read, dataset.records[:16]), strict=True))
    assert images.shape == (16, 224, 448, 3) and labels.shape == (16, 224, 448)
    assert images.dtype == labels.dtype == np.uint8
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dataset)).read(dataset.records[3])[0], images[3])

    fractions = np.bincount(labels.ravel(), minlength=256) / labels.size
    assert fractions[: len(dataset.classes)].min() > 0.005
    assert not fractions[len(dataset.classes) : OUTLIER].any()
    unknown_areas = (labels == OUTLIER).sum(axis=(1, 2))
    assert dataset.has_anomalies == (name == "scenes_unknown")
    assert unknown_areas.min() > 2 * 14**2 if dataset.has_anomalies else not unknown_areas.any()


def test_datasets_have_no_street_in_common():
    datasets = [build() for build in SCENE_DATASETS.values()]
    assert (
        len({dataset.read(record)[1].tobytes() for dataset in datasets for record in dataset.records[:2]})
        == 12
    )


def test_labels_match_the_drawn_colors():
    dataset = open_dataset("scenes_clear")
    image, label = dataset.read(dataset.records[0])
    colors = {entry.name: image[label == n].mean(axis=0) for n, entry in enumerate(dataset.classes)}
    assert colors["sky"].argmax() == 2 and colors["vegetation"].argmax() == 1
    assert np.ptp(colors["road"]) < 15 and colors["road"].mean() < colors["sidewalk"].mean()
    assert dataset.classes[SceneClass.CAR].color == (0, 0, 142)


def test_weather_changes_the_light():
    rng = np.random.default_rng(0)
    canvas = draw_street(rng)
    day, foggy, dark, rainy = (
        weather(canvas, rng).astype(float)
        for weather in (render_clear, render_fog, render_night, render_rain)
    )
    near, far = canvas.depth < 8, canvas.depth > 30
    assert foggy[near].std() / day[near].std() > 2 * foggy[far].std() / day[far].std()
    assert dark.mean() < day.mean() / 2 and dark.max() > 240
    assert np.ptp(rainy, axis=2).mean() < np.ptp(day, axis=2).mean() / 1.5


def test_unknown_shapes_are_held_out():
    assert not set(TRAINING_FAMILIES) & set(TEST_FAMILIES)
