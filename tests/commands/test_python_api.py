"""The commands as functions."""

import logging
import os
import pickle
import signal
import threading

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import geco
from geco.checkpoint import Checkpoint
from model_builders import MICRO
from prediction_builders import load_image, make_scene, make_varied_checkpoint, save_image
from run_builders import read_results_json, write_blocks_dataset


@pytest.fixture(scope="module")
def segmenter(micro_checkpoint, tmp_path_factory):
    return geco.Segmenter.load(
        make_varied_checkpoint(micro_checkpoint, tmp_path_factory.mktemp("varied") / "model.pth")
    )


def capture_global_state():
    loggers = map(logging.getLogger, ("", "geco", "detectron2"))
    return (
        [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        logging.root.manager.disable,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        (threading.enumerate(), torch.get_num_threads(), cv2.getNumThreads()),
        torch.get_rng_state().tolist(),
        os.getcwd(),
    )


def test_functions_match_the_commands_and_restore_global_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_blocks_dataset(tmp_path / "data")
    before = capture_global_state()
    assert geco.check("data")["images"] == 5
    settings = {"SOLVER.MAX_ITER": 2, "DATALOADER.NUM_WORKERS": 2}
    trained = geco.train(MICRO, train="data", test="data", output="run", overrides=settings)
    assert trained.threshold == Checkpoint.load("run/model_final.pth").unknown_thresholds["novelty"]
    expected = read_results_json("run")
    assert expected["data"].pop("training_overlap")["count"] == 5  # only training knows the training set
    assert geco.evaluate("run/model_final.pth", ["data"]) == expected
    geco.predict("run/model_final.pth", inputs=["data/images"], output="out")
    np.testing.assert_array_equal(load_image("out/labels/0.png"), trained("data/images/0.png").labels)
    geco.export("run/model_final.pth", output="model.onnx")
    for failing_call in (
        lambda: geco.train(MICRO, train="data", output="run"),
        lambda: geco.evaluate("run/model_final.pth", "data", output="/proc/out"),
        lambda: geco.predict("missing.pth", "data/images", "out"),
        lambda: geco.export("run/config.yaml", "other.onnx"),
        lambda: geco.check("missing"),
        lambda: geco.Segmenter.load("missing.onnx"),
    ):
        with pytest.raises(geco.GeCoError):
            failing_call()
    assert capture_global_state() == before
    assert "Step 2/2" in (tmp_path / "run/log.txt").read_text()


def test_a_list_gives_a_list(segmenter, tmp_path):
    first, second = make_scene(0)[0], make_scene(1, (50, 70))[0]
    results = segmenter([save_image(tmp_path / "a.png", first), Image.fromarray(second)])
    assert isinstance(results, list) and segmenter([]) == []
    for result, image in zip(results, (first, second), strict=True):
        np.testing.assert_array_equal(result.labels, segmenter.labels(image))


def test_probabilities_sum_to_one_and_belong_to_their_image(segmenter):
    buffer = make_scene(0)[0]
    result = segmenter(buffer)
    buffer[:] = make_scene(1)[0]
    latest = segmenter(buffer)
    for segmentation in (result, latest):
        assert segmentation.probabilities.shape == (10, 96, 160)
        np.testing.assert_allclose(segmentation.probabilities.sum(0), 1, atol=1e-5)
        assert np.mean(segmentation.probabilities.argmax(0) == segmentation.labels) > 0.999
    assert np.mean(result.labels == latest.labels) < 0.99


def test_an_overlay_is_an_even_blend_of_image_and_color(segmenter):
    image = make_scene(0, (192, 320))[0]
    result = pickle.loads(pickle.dumps(segmenter(image)))
    expected = (image + np.array(segmenter.colors)[result.labels]) / 2
    np.testing.assert_allclose(np.asarray(result.overlay())[:120], expected[:120], atol=1)
    assert result.overlay(unknown=True) != result.overlay()
