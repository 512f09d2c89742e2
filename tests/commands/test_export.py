import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from geco import Segmenter, evaluate, export, predict, train
from geco.checkpoint import Checkpoint
from geco.commands import export as export_command
from geco.data import open_dataset
from geco.errors import GeCoError
from geco.export_onnx import verification
from model_builders import MICRO

FLOAT32 = [("SOLVER.AMP.ENABLED", False)]


@pytest.fixture(scope="module")
def checkpoint(micro_checkpoint, tmp_path_factory):
    """The micro model with nonzero adapters, classes that vary, and pixels where every mask is off."""
    loaded = Checkpoint.load(micro_checkpoint)
    torch.manual_seed(0)
    for key, tensor in loaded.model.items():
        if re.search("lora_B|class_embed.weight|query_feat|mask_features.weight", key):
            tensor.normal_()
            tensor -= tensor.mean(
                1, keepdim=True
            )  # or the component common to all pixels would decide every mask
        elif re.search("mask_embed.*bias|mask_features.bias", key):
            tensor.zero_()
        elif re.search("scale[12]|mask_embed.*weight", key):
            tensor.normal_(std=0.3)
        elif "out_proj" in key:  # attention pulls untrained queries together
            tensor *= 0.2
    path = tmp_path_factory.mktemp("export") / "model.pth"
    loaded.save(path)
    return path


@pytest.fixture(scope="module")
def exported(checkpoint):
    path = checkpoint.with_name("model.onnx")
    export(checkpoint, path)
    return path


def read_scene(index=0):
    dataset = open_dataset("scenes_fog")
    return dataset.read(dataset.records[index])[0]


def test_a_batch_of_any_size_gives_the_segmenters_result(checkpoint, exported):
    crops = np.stack([read_scene(index)[80:144, 100:164] for index in range(5)])
    session = onnxruntime.InferenceSession(exported)
    scores, anomaly = session.run(None, {"images": crops.transpose(0, 3, 1, 2).astype(np.float32)})
    segmenter = Segmenter.load(checkpoint, "cpu", FLOAT32)
    results = [segmenter(crop) for crop in crops]
    assert len(np.unique(scores.argmax(1))) > 2
    assert np.mean(scores.argmax(1) == [result.labels for result in results]) >= 0.999
    assert np.abs(anomaly - [result.anomaly for result in results]).mean() < 1e-3


def test_the_file_has_standard_operators_and_metadata(checkpoint, exported):
    model, stored = onnx.load(exported), Checkpoint.load(checkpoint)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["class_names"] == stored.class_names
    assert metadata["class_colors"] == stored.class_colors
    assert metadata["unknown_threshold"] == stored.unknown_thresholds[metadata["anomaly_score"]]
    assert not re.search(rb"lora_[AB]|meta_arch\.py", exported.read_bytes())


def test_the_manuals_snippet_needs_no_geco_and_gives_its_labels(checkpoint, exported):
    manual = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text(encoding="utf-8")
    (snippet,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "model.onnx" in code
    )
    Image.fromarray(read_scene()).save(exported.with_name("street.png"))
    script = f"import sys; sys.modules.update(geco=None, torch=None)\n{snippet}np.save('labels', labels)"
    subprocess.run([sys.executable, "-c", script], cwd=exported.parent, check=True)
    expected = Segmenter.load(checkpoint, "cpu", FLOAT32)(read_scene()).labels
    assert len(np.unique(expected)) > 1
    assert np.mean(np.load(exported.with_name("labels.npy")) == expected) >= 0.999


def test_a_graph_with_other_outputs_is_not_written(micro_checkpoint, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(export_command, "trace_graph", lambda _: onnx.load(exported))
    output = tmp_path / "model.onnx"
    output.write_bytes(b"earlier")
    with pytest.raises(GeCoError, match="No file was written"):
        export(micro_checkpoint, output, overwrite=True)
    assert output.read_bytes() == b"earlier"


def test_one_wrong_batch_is_enough_to_reject_a_file(monkeypatch):
    correct = torch.zeros(1, 10, 100), torch.ones(1, 10, 100), torch.full((1, 150, 10, 100), 1 / 150)
    wrong = *correct[:2], correct[2] * 1.002
    monkeypatch.setattr(verification, "_run_both", lambda *_: [(wrong, correct)] + 7 * [(correct, correct)])
    exported = SimpleNamespace(metadata={}, path="model.onnx", runtime=SimpleNamespace(name="a runtime"))
    with pytest.raises(GeCoError, match=r"relative score error 0\.20% \(limit 0\.10%\)"):
        verification.verify_export(None, exported, [])


@pytest.mark.parametrize("name", ["model.pth", "link.onnx", "another.pth"])
def test_no_checkpoint_is_overwritten(micro_checkpoint, tmp_path, name):
    for copy in ("model.pth", "another.pth"):
        shutil.copy(micro_checkpoint, tmp_path / copy)
    (tmp_path / "link.onnx").symlink_to("model.pth")
    with pytest.raises(GeCoError, match="--output"):
        export(tmp_path / "model.pth", tmp_path / name)
    assert (tmp_path / name).read_bytes() == micro_checkpoint.read_bytes()


def test_a_missing_extra_is_named(micro_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(GeCoError, match="pip install onnxscript"):
        export(micro_checkpoint, tmp_path / "model.onnx")


def test_an_exported_file_predicts_and_scores_as_its_checkpoint(checkpoint, exported, tmp_path):
    actual, expected = Segmenter.load(exported), Segmenter.load(checkpoint, "cpu", FLOAT32)
    assert (actual.classes, actual.colors, actual.threshold) == (
        expected.classes,
        expected.colors,
        expected.threshold,
    )
    assert np.mean(actual(read_scene()).labels == expected(read_scene()).labels) >= 0.999
    assert np.abs(actual(read_scene()).anomaly - expected(read_scene()).anomaly).mean() < 1e-3
    assert actual(read_scene()[:20, :90]).probabilities.shape == (10, 20, 90)

    metrics, expected_metrics = (
        evaluate(exported, "scenes_unknown"),
        evaluate(checkpoint, "scenes_unknown", overrides=FLOAT32),
    )
    for metric in ("mIoU", "AP", "AUROC"):
        assert metrics["scenes_unknown"][metric] == pytest.approx(
            expected_metrics["scenes_unknown"][metric], abs=0.1
        )
    Image.fromarray(read_scene()).save(tmp_path / "a.png")
    predict(exported, tmp_path / "a.png", tmp_path / "out", anomaly=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/anomaly/a.npy"), actual(read_scene()).anomaly)


def test_fixed_keys_and_invalid_files_are_rejected(exported, tmp_path):
    for key, value in [("TEST.ANOMALY_SCORE", "eam"), ("INPUT.CROP.SIZE", [32, 32]), ("SEED", 1)]:
        with pytest.raises(GeCoError, match=key):
            Segmenter.load(exported, overrides={key: value})
    model = onnx.load(exported)
    model.ClearField("metadata_props")
    for content, message in [
        (model.SerializeToString(), "lost its metadata"),
        (exported.read_bytes()[:999], "truncated"),
    ]:
        (tmp_path / "other.onnx").write_bytes(content)
        with pytest.raises(GeCoError, match=message):
            Segmenter.load(tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("adapter", "name"),
    [("soma", "vit_small_patch14_reg4_dinov2.lvd142m"), ("rein", "vit_small_patch16_dinov3.lvd1689m")],
)
def test_other_adapters_and_backbones_export(tmp_path, adapter, name):
    settings = {
        "MODEL.VIT.ADAPTER": adapter,
        "MODEL.VIT.NAME": name,
        "TEST.ANOMALY_SCORE": "eam",
        "SOLVER.MAX_ITER": 2,
    }
    trained = train(MICRO, output=tmp_path, overrides=settings | dict(FLOAT32))
    export(tmp_path / "model_final.pth", tmp_path / "model.onnx")
    assert (
        np.abs(
            Segmenter.load(tmp_path / "model.onnx")(read_scene()).anomaly - trained(read_scene()).anomaly
        ).mean()
        < 1e-3
    )
