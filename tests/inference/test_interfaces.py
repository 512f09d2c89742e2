"""One finished `light` checkpoint gives the same results through each interface."""

from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from geco import Segmenter, export, load_config
from geco.checkpoint import Checkpoint
from model_builders import make_random_samples

RELEASED = Path(__file__).parents[1] / "released"
LIGHT = RELEASED / "format_3_light.pth"


@pytest.fixture(scope="module")
def image():
    return np.load(RELEASED / "format_3_results.npz")["image"]


def make_config(weights):
    cfg = load_config(Checkpoint.load(LIGHT).config)
    cfg.MODEL.WEIGHTS = str(weights)
    return cfg


def predict_labels(model, image):
    return model.eval()([{"image": torch.tensor(image).permute(2, 0, 1)}])[0]["sem_seg"].argmax(0).numpy()


def test_detectron2_gives_the_labels_of_the_segmenter(image, tmp_path):
    expected = Segmenter.load(LIGHT, "cpu").labels(image)
    predictor = DefaultPredictor(make_config(LIGHT))
    np.testing.assert_array_equal(predictor(image[..., ::-1])["sem_seg"].argmax(0), expected)

    Checkpoint.load(LIGHT).save(tmp_path / "current.pth")
    model = build_model(make_config(""))
    DetectionCheckpointer(model).load(str(tmp_path / "current.pth"))
    np.testing.assert_array_equal(predict_labels(model, image), expected)

    model.train()(make_random_samples())  # further training invalidates the class means
    assert model.sem_seg_head.class_means is None
    assert (predict_labels(model, image) != expected).any()


def test_detectron2_takes_the_inference_settings_from_the_checkpoint(image):
    cfg = make_config(LIGHT)
    cfg.MODEL.LIGHT_HEAD.CENTROID_WEIGHT = 0.0  # as if a shipped config's default had changed
    labels = DefaultPredictor(cfg)(image[..., ::-1])["sem_seg"].argmax(0)
    np.testing.assert_array_equal(labels, Segmenter.load(LIGHT, "cpu").labels(image))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("max_logit", lambda logits: -logits.max(0)),
        ("msp", lambda logits: 1 - scipy.special.softmax(logits, 0).max(0)),
        ("entropy", lambda logits: scipy.stats.entropy(scipy.special.softmax(logits, 0), base=len(logits))),
        ("energy", lambda logits: -scipy.special.logsumexp(logits, 0)),
    ],
)
def test_baseline_scores_read_the_logits(name, formula, image):
    segmenter = Segmenter.load(LIGHT, "cpu", {"TEST.ANOMALY_SCORE": name})
    pixels = torch.tensor(image).permute(2, 0, 1)[None]
    logits = segmenter.model.network.window_maps(pixels, ["logits"])["logits"][0].numpy()
    np.testing.assert_allclose(segmenter(image).anomaly, formula(logits), atol=1e-4)
    assert segmenter.threshold is None  # format 3 stored that of another formula


def test_exported_baseline_score_reads_the_logits(image, tmp_path):
    overrides, window = {"TEST.ANOMALY_SCORE": "energy"}, image[:, :64]
    export(LIGHT, tmp_path / "model.onnx", overrides=overrides)
    expected = Segmenter.load(LIGHT, "cpu", overrides)(window).anomaly
    np.testing.assert_allclose(Segmenter.load(tmp_path / "model.onnx")(window).anomaly, expected, atol=1e-3)
