"""Overlays, heatmaps and `geco compare`."""

import logging

import matplotlib
import numpy as np
import pytest
import yaml

from geco import Segmenter, evaluate, predict
from geco.anomaly.scores import Score
from geco.checkpoint import Checkpoint
from geco.commands.compare import compare
from geco.errors import GeCoError
from geco.visualization.overlays import UNKNOWN_ENTRY, draw_heatmap, draw_overlay
from geco.visualization.text import draw_legend
from model_builders import SCORE_NAMES
from prediction_builders import load_image, make_scene, make_varied_checkpoint, save_image

SIZE = (96, 384)  # as wide as a panel, so that nothing is resampled
GROUND, REST = (10, 200, 30), (200, 10, 90)


@pytest.fixture(scope="module")
def checkpoint(micro_checkpoint, tmp_path_factory):
    return make_varied_checkpoint(micro_checkpoint, tmp_path_factory.mktemp("varied") / "model_final.pth")


def get_panel(grid, row, column):
    top, left = 30 + row * (SIZE[0] + 6), 6 + column * (SIZE[1] + 6)
    return grid[top : top + SIZE[0], left : left + SIZE[1]]


def write_dataset(directory, description, count=5):
    for index in range(count):
        image, label = make_scene(index, SIZE)
        save_image(directory / f"images/{index}.png", image)
        save_image(directory / f"labels/{index}.png", (label > 1).astype(np.uint8))
    (directory / "dataset.yaml").write_text(yaml.safe_dump(description))
    return directory


def test_overlay_is_an_even_blend_with_a_legend():
    image, label = make_scene(0, (200, 400))
    palette = {0: ("Straße", GROUND), 1: ("дорога 道", REST)}
    labels = (label > 1).astype(np.uint8)
    blend = (image + np.array([GROUND, REST])[labels]) / 2
    assert np.abs(draw_overlay(image, labels, palette, []) - blend).max() <= 0.5
    changed = (np.abs(draw_overlay(image, labels, palette, [0, 1]) - blend) > 0.5).any((1, 2))
    assert changed[-10:].all() and not changed[:-30].any()


def test_legend_wraps_and_has_letters_beyond_ascii():
    colors = [(index, 0, 200) for index in range(30)]
    drawn = draw_legend([("class", color) for color in colors], 12, 200)
    assert drawn.shape[1] == 200 and {*colors} <= {*map(tuple, drawn.reshape(-1, 3).tolist())}
    assert not np.array_equal(draw_legend([("ж", GROUND)], 12, 99), draw_legend([("λ", GROUND)], 12, 99))


def test_heatmap_has_a_fixed_scale(checkpoint):
    expected = matplotlib.colormaps["inferno"]([[0, 0, 51, 255, 255]], bytes=True)[..., :3]
    drawn = draw_heatmap(np.array([[-9, -1, -0.8, 0, 9]], np.float32), -1, 0)
    assert np.abs(drawn.astype(int) - expected).max() <= 1
    segmenter = Segmenter.load(checkpoint, overrides={"TEST.ANOMALY_SCORE": "rba"})
    segmenter.threshold, segmenter.typical_score = -0.8, None
    assert segmenter.compute_display_range() == pytest.approx((-0.9, 0))
    segmenter.threshold = None
    assert segmenter.compute_display_range() == pytest.approx((-np.tanh(1), 0))
    for name in SCORE_NAMES:
        segmenter.score = Score(name)
        assert np.less(*segmenter.compute_display_range())


def test_columns_are_drawn_in_the_datasets_colors(checkpoint, tmp_path):
    segmenter = Segmenter.load(checkpoint)
    predictions = [segmenter.labels(make_scene(index, SIZE)[0]) for index in (0, 2, 4)]
    first, second, *_ = np.argsort(-np.bincount(np.ravel(predictions)))
    classes = [
        {"name": "ground", "color": list(GROUND), "includes": [segmenter.classes[first]]},
        {"name": segmenter.classes[second].upper(), "color": list(REST)},
    ]
    data = write_dataset(tmp_path / "my" / "set", {"classes": classes})
    predict(checkpoint, [data / "images"], tmp_path / "predicted")
    compare([checkpoint, tmp_path / "predicted", data / "labels"], [str(data)], tmp_path, images=3)

    grid = load_image(tmp_path / "my_set.png")
    colors = np.array(segmenter.colors)
    colors[[first, second]] = GROUND, REST
    for row, index in enumerate((0, 2, 4)):
        ground_truth = np.array([GROUND, REST])[load_image(data / f"labels/{index}.png")]
        assert np.array_equal(get_panel(grid, row, 0), make_scene(index, SIZE)[0])
        for column, expected in {
            1: ground_truth,
            2: colors[predictions[row]],
            4: colors[predictions[row]],
            5: ground_truth,
        }.items():
            assert np.array_equal(get_panel(grid, row, column), expected)


def test_several_datasets_and_unknown_objects(checkpoint, tmp_path, caplog):
    data = write_dataset(tmp_path / "only" / "anomalies", {"anomaly": [1]}, count=1)
    with caplog.at_level(logging.INFO, "geco"):
        compare([checkpoint], [str(data), "scenes_fog"], tmp_path / "out", images=2)
    assert caplog.messages[-1].endswith(f"{tmp_path / 'out'}: only_anomalies.png, scenes_fog.png")
    grid = load_image(tmp_path / "out/only_anomalies.png")
    is_marked = [(get_panel(grid, 0, column) == UNKNOWN_ENTRY[1]).all(-1) for column in (1, 2)]
    assert np.array_equal(is_marked[0], load_image(data / "labels/0.png"))
    assert np.array_equal(is_marked[1], Segmenter.load(checkpoint)(data / "images/0.png").unknown)
    assert not (load_image(tmp_path / "out/scenes_fog.png") == UNKNOWN_ENTRY[1]).all(-1).any()


def test_a_command_warns_of_a_fallback_score_once(checkpoint, tmp_path, caplog):
    stored, path = Checkpoint.load(checkpoint), tmp_path / "fallback.pth"
    stored.config["TEST"]["ANOMALY_SCORE"] = "rba"
    stored.save(path)
    data = write_dataset(tmp_path / "data", {"classes": stored.class_names[:1], "anomaly": [1]}, count=1)
    compare([path], [str(data)], tmp_path / "out", images=1, worst=True)
    assert caplog.text.count("known to miss unknown objects") == 1
    evaluate(path, data)
    assert caplog.text.count("known to miss unknown objects") == 2


def test_invalid_label_directories_are_rejected(tmp_path):
    with pytest.raises(GeCoError, match=r"has no 000\.png"):
        compare([tmp_path], ["scenes_fog"], tmp_path / "out", images=1)
    save_image(tmp_path / "000.png", make_scene()[1])
    with pytest.raises(GeCoError, match="subdirectory for each dataset"):
        compare([tmp_path], ["scenes_fog", "scenes_rain"], tmp_path / "out", images=1)


def test_a_grid_replaces_no_input(tmp_path):
    data = tmp_path / "my/set"
    save_image(data / "images/my_set.png", make_scene()[0])
    save_image(data / "labels/my_set.png", np.zeros((96, 160), np.uint8))
    (data / "dataset.yaml").write_text("classes: [road]")
    with pytest.raises(GeCoError, match="would replace the input"):
        compare([data / "labels"], [str(data)], data / "images")
