"""The default score from training to regions, and `geco calibrate`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from geco import GeCo, Prediction, Segmenter, calibrate, evaluate, predict, train
from geco.checkpoint import Checkpoint
from geco.data import open_dataset
from geco.errors import GeCoError
from geco.inference.segmentation import Region, find_regions
from geco.modeling import Network
from model_builders import MICRO_LIGHT
from prediction_builders import load_image, load_video, make_scene, save_image, save_video
from run_builders import assert_identical, run_cli, write_blocks_dataset

FORMAT_1 = Path(__file__).parents[1] / "released" / "format_1.pth"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    settings = {"SOLVER.MAX_ITER": 40, "MODEL.GECO.ENABLED": False, "TEST.CALIBRATION_IMAGES": 4}
    train(
        MICRO_LIGHT,
        train=write_blocks_dataset(directory / "data", count=20),
        output=directory,
        overrides=settings,
    )
    write_blocks_dataset(directory / "other", count=20, seed=1)
    return directory


def make_image_with_object(run):
    image = load_image(run / "other/images/0.png").copy()
    image[16:48, 32:64] = 255, 0, 255
    return image


def test_an_unknown_object_is_detected_without_outlier_training(run):
    segmenter = Segmenter.load(run / "model_final.pth")
    assert segmenter.score.name == "novelty"
    (region,) = segmenter(make_image_with_object(run)).regions
    assert region.box == pytest.approx((32, 16, 64, 48), abs=6)
    assert evaluate(run / "model_final.pth", run / "other")[str(run / "other")]["false_alarms"] < 1


def test_the_floor_applies_only_to_a_mostly_unknown_image(run):
    segmenter = Segmenter.load(run / "model_final.pth")
    segmenter.typical_score, segmenter.threshold = 0.0, 1.0
    for scores, expected in [([0.5, 0.5, 9], [0.5, 0.5, 9]), ([0.5, 1.3, 2], [1.01, 1.3, 2])]:
        actual = segmenter.apply_image_level_floor(segmenter.score, torch.tensor(scores))
        assert actual.tolist() == pytest.approx(expected)


def test_the_display_range_of_rba_follows_its_calibration(run):
    segmenter = Segmenter.load(run / "model_final.pth", overrides={"TEST.ANOMALY_SCORE": "rba"})
    low, high = segmenter.compute_display_range()
    assert (low, (low + high) / 2) == pytest.approx((segmenter.typical_score, segmenter.threshold))


def test_a_class_of_few_images_is_not_unknown(tmp_path):
    data = write_blocks_dataset(tmp_path / "data", ("road", "sky", "car", "rare"), count=20)
    for index in range(20):
        image, label = (
            load_image(tmp_path / f"data/{kind}/{index}.png").copy() for kind in ("images", "labels")
        )
        if index in (4, 7):
            image[label == 3] = 255, 0, 255
        save_image(tmp_path / f"data/images/{index}.png", image)
        save_image(tmp_path / f"data/labels/{index}.png", label if index in (4, 7) else label % 3)
    segmenter = train(MICRO_LIGHT, train=data, output=tmp_path, overrides={"TEST.CALIBRATION_IMAGES": 1})
    is_rare = load_image(tmp_path / "data/labels/7.png") == 3
    assert segmenter(tmp_path / "data/images/7.png").unknown[is_rare].mean() < 0.05


@pytest.mark.parametrize(
    ("method", "replacement"),
    [
        ("predict", lambda self, x: Prediction(Network.predict(self, x).class_map)),
        ("window_maps", lambda self, x, names: self.predict(x).resize_maps(x.shape[2:], names)),
    ],
)
def test_a_meta_architecture_that_cannot_give_the_score_skips_it(
    run, monkeypatch, caplog, method, replacement
):
    monkeypatch.setattr(GeCo, method, replacement)
    checkpoint = Checkpoint.load(run / "model_final.pth")
    result = Segmenter.load(checkpoint.path).calibrate(checkpoint, [open_dataset(str(run / "data"))])
    assert not result.novelty and "rba" in result.unknown_thresholds
    assert f"`{method}`" in caplog.text


def test_small_regions_are_dropped():
    anomaly = np.zeros((10, 12), np.float32)
    anomaly[1:3, 2:6], anomaly[3, 6], anomaly[6:9, 1:3], anomaly[9, 11] = 2, 11, 5, 9
    regions, mask = find_regions(anomaly, anomaly > 1, 4)
    assert regions == [Region((1, 6, 3, 9), 6, 5), Region((2, 1, 7, 4), 9, 3)]
    np.testing.assert_array_equal(mask, (anomaly > 1) & (anomaly != 9))


def test_predict_lists_the_regions_of_images_and_video_frames(run, tmp_path):
    frames = [make_image_with_object(run)] * 3 + [load_image(run / "other/images/1.png")] * 2
    inputs = save_image(tmp_path / "a.png", frames[0]), save_video(tmp_path / "clip.avi", frames, 10, "FFV1")
    predict(run / "model_final.pth", inputs, tmp_path / "out", anomaly=True)
    (region,) = Segmenter.load(run / "model_final.pth")(frames[0]).regions
    listed = [{"box": list(region.box), "area": region.area, "score": region.score}]
    assert json.loads((tmp_path / "out/regions/a.json").read_text()) == {"regions": listed}
    lines = list(map(json.loads, (tmp_path / "out/regions/clip.jsonl").read_text().splitlines()))
    assert lines == [{"frame": n, "seconds": n / 10, "regions": listed * (n < 3)} for n in range(5)]


def test_every_nth_frame_and_overlays_alone(run, tmp_path):
    clip = save_video(tmp_path / "clip.mp4", [make_image_with_object(run)] * 9, 30)
    predict(run / "model_final.pth", clip, tmp_path / "a")
    assert run_cli("predict", run / "model_final.pth", clip, "--every", 3, "--output", tmp_path / "a") == 0
    assert sorted(path.stem for path in tmp_path.glob("a/labels/clip/*")) == ["000000", "000003", "000006"]
    frames, rate = load_video(tmp_path / "a/overlays/clip.mp4")
    assert (len(frames), rate) == (3, pytest.approx(10))

    predict(run / "model_final.pth", [clip, run / "other/images/1.png"], tmp_path / "b", overlays_only=True)
    assert sorted(path.name for path in tmp_path.glob("b/*/*")) == ["1.jpg", "clip.mp4"]


def test_calibrating_gives_the_requested_rate_on_other_target_domain_images(run, tmp_path):
    darker = [load_image(run / f"other/images/{index}.png") // 2 for index in range(20)]
    for index in range(10):
        save_image(tmp_path / f"here/{index}.png", darker[index])
    before, after = run / "model_final.pth", tmp_path / "here.pth"
    options = "--output", after, "--set", "TEST.FALSE_ALARM_RATE", 0.1
    assert run_cli("calibrate", before, tmp_path / "here", *options) == 0
    assert 0.02 < np.mean([result.unknown for result in Segmenter.load(after)(darker[10:])]) < 0.2
    old, new = Checkpoint.load(before), Checkpoint.load(after)
    assert_identical((new.model, new.novelty), (old.model, old.novelty))

    calibrate(before, tmp_path / "here", after, scale=0.5)
    assert Checkpoint.load(after).config == old.config


def test_a_checkpoint_of_format_1_warns_until_it_is_calibrated(tmp_path, caplog):
    images = [save_image(tmp_path / f"{index}.png", make_scene(index)[0]) for index in range(6)]
    old = Segmenter.load(FORMAT_1, "cpu")
    labels = old.labels(images[0])
    assert "geco calibrate" not in caplog.text
    old(images[0])
    assert "geco calibrate" in caplog.text
    with pytest.raises(GeCoError, match="geco calibrate"):
        Segmenter.load(FORMAT_1, overrides={"TEST.ANOMALY_SCORE": "novelty"})

    caplog.clear()
    calibrate(FORMAT_1, images, tmp_path / "new.pth", device="cpu")
    new = Segmenter.load(tmp_path / "new.pth", "cpu")
    assert 0.001 < np.mean([result.unknown for result in new(images[1::2])]) <= 0.01
    assert new.score.name == "novelty" and "known to miss" not in caplog.text
    np.testing.assert_array_equal(new.labels(images[0]), labels)


def test_calibrating_rejects_invalid_arguments_and_keeps_its_input(run, tmp_path):
    image, clip = (
        run / "other/images/0.png",
        save_video(tmp_path / "clip.mp4", [make_image_with_object(run)], 30),
    )
    for checkpoint, images, output, message in [
        (FORMAT_1, image, tmp_path / "new.pth", "two images"),
        (FORMAT_1, clip, tmp_path / "new.pth", "is a video"),
        (run / "model_final.pth", image, run / "model_final.pth", "replace the input"),
    ]:
        with pytest.raises(GeCoError, match=message):
            calibrate(checkpoint, images, output, overwrite=True)
