"""Frame exports, int8, and the light head in one pass."""

import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import resample_abs_pos_embed

from geco import Segmenter, export, train
from geco.commands import export as command
from geco.errors import GeCoError
from geco.export_onnx.graphs import resize_by_area
from geco.inference import runtimes
from geco.modeling.backbones.stem import make_bicubic_matrix
from model_builders import MICRO_LIGHT
from prediction_builders import make_scene, make_varied_checkpoint, save_image
from run_builders import BACKBONE, run_cli

FLOAT32 = {"SOLVER.AMP.ENABLED": False}
SIZE = (90, 150)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light")
    settings = FLOAT32 | {"SOLVER.MAX_ITER": 40, "MODEL.VIT.NAME": BACKBONE}
    train(MICRO_LIGHT, outliers="scenes", output=directory, overrides=settings)
    return directory / "model_final.pth"


@pytest.fixture(scope="module")
def exported(checkpoint):
    path = checkpoint.with_name("frames.onnx")
    assert run_cli("export", checkpoint, "--size", *SIZE, "--output", path) == 0
    return path


def assert_agree(exported, checkpoint, image, min_agreement=0.995, max_error=2e-3):
    actual, expected = (Segmenter.load(path, "cpu", FLOAT32)(image) for path in (exported, checkpoint))
    assert len(np.unique(expected.labels)) > 1
    assert np.mean(actual.labels == expected.labels) >= min_agreement
    assert np.abs(actual.anomaly - expected.anomaly).mean() < max_error
    assert (
        actual.threshold == expected.threshold and actual.probabilities.shape == expected.probabilities.shape
    )


def assert_uint8_only_at_casts(path):
    """TensorRT allows uint8 only as a graph input or output, cast to or from floating point."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.value_info, *graph.input, *graph.output)
    }
    uint8, float32 = onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT
    signatures = [
        (node.op_type, *(types.get(name) for name in (*node.input, *node.output)))
        for node in graph.node
        if node.op_type not in ("DynamicQuantizeLinear", "MatMulInteger")
    ]
    assert [signature for signature in signatures if uint8 in signature] == [
        ("Cast", uint8, float32),
        ("Cast", float32, uint8),
    ]


def test_uint8_tensors_are_only_cast(exported):
    assert_uint8_only_at_casts(exported)


@pytest.mark.parametrize("options", [{}, {"size": SIZE, "int8": True}])
def test_a_model_over_2_gib_is_rejected_before_tracing(checkpoint, tmp_path, monkeypatch, options):
    def load_enlarged(*arguments):
        segmenter = load(*arguments)
        segmenter.model.network.enlargement = torch.nn.Parameter(torch.empty(2**29, device="meta"))
        return segmenter

    load = Segmenter.from_checkpoint
    monkeypatch.setattr(Segmenter, "from_checkpoint", load_enlarged)
    monkeypatch.setattr(command, "trace_graph", lambda _: pytest.fail("Tracing began."))
    with pytest.raises(GeCoError, match=r"model_final\.pth.*limited to 2 GiB.*geco predict"):
        export(checkpoint, tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("missing", ["onnxruntime", "openvino"])
def test_either_runtime_gives_the_checkpoints_result(checkpoint, exported, monkeypatch, missing):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name != missing)
    assert Segmenter.load(exported).model.runtime.name.lower() != missing
    assert_agree(exported, checkpoint, make_scene(3, SIZE)[0])
    assert "openvino_telemetry" not in sys.modules


def test_an_exported_file_does_not_import_the_modeling_libraries(exported):
    script = f"import geco, sys; geco.Segmenter.load({str(exported)!r}); sys.exit('peft' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_frames_are_resized_with_a_warning(checkpoint, exported, caplog):
    assert_agree(exported, checkpoint, make_scene(3, (180, 300))[0], 0.98, 0.02)
    assert "resized to 150×90" in caplog.text
    with pytest.raises(GeCoError, match="is fixed in"):
        Segmenter.load(exported, scale=2)


def test_snapping_is_fixed_in_an_exported_file(checkpoint, exported):
    cfg = Segmenter.load(checkpoint).cfg
    assert cfg.MODEL.REFINER.ENABLED
    Segmenter.load(exported, overrides={"TEST.SNAP_TO_EDGES": cfg.TEST.SNAP_TO_EDGES})
    with pytest.raises(GeCoError, match=r"SNAP_TO_EDGES is fixed in .*Export the checkpoint again"):
        Segmenter.load(exported, overrides={"TEST.SNAP_TO_EDGES": not cfg.TEST.SNAP_TO_EDGES})


def test_the_manuals_frame_snippet(exported):
    manual = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text(encoding="utf-8")
    (snippet,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "frames.onnx" in code
    )
    image = save_image(exported.with_name("frame.png"), make_scene(3, SIZE)[0])
    script = f"{snippet}import numpy; numpy.save('labels', labels)"
    subprocess.run([sys.executable, "-c", script], cwd=exported.parent, check=True)
    labels = np.load(exported.with_name("labels.npy"))
    assert np.mean(labels == Segmenter.load(exported, overrides=FLOAT32).labels(image)) >= 0.999
    assert {node.domain for node in onnx.load(exported).graph.node} == {""}


def test_the_window_file_declares_a_window_and_runs_in_one_pass(checkpoint, tmp_path):
    export(checkpoint, path := tmp_path / "window.onnx")
    assert [side.dim_value for side in onnx.load(path).graph.input[0].type.tensor_type.shape.dim][1:] == [
        3,
        64,
        64,
    ]
    for size in (SIZE, (40, 110)):
        assert_agree(path, checkpoint, make_scene(3, size)[0])


def test_mask2former_exports_with_its_windows_inside(micro_checkpoint, tmp_path):
    varied = make_varied_checkpoint(micro_checkpoint, tmp_path / "model.pth")
    export(varied, tmp_path / "model.onnx", size=SIZE)
    assert_agree(tmp_path / "model.onnx", varied, make_scene(3, SIZE)[0], 0.99, 5e-3)
    assert_uint8_only_at_casts(tmp_path / "model.onnx")


def test_int8_reports_the_label_mismatch(checkpoint, tmp_path, capfd):
    save_image(tmp_path / "mine/a.png", make_scene(5)[0])
    path = tmp_path / "int8.onnx"
    options = "--size", *SIZE, "--int8", "--images", tmp_path / "mine", "--output", path
    assert run_cli("export", checkpoint, *options) == 0
    assert re.search(r"\d% of the pixels of 1 of your images", " ".join("".join(capfd.readouterr()).split()))
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulInteger") >= 3 * 4
    assert_agree(path, checkpoint, make_scene(3, SIZE)[0], 0.97, 0.02)
    assert_uint8_only_at_casts(path)


def test_int8_with_a_large_error_is_rejected(checkpoint, exported, tmp_path, monkeypatch):
    def trace_with_zero_weights(_):
        model = onnx.load(exported)
        for tensor in model.graph.initializer:
            if len(tensor.dims) == 2 and min(tensor.dims) >= 32:
                tensor.raw_data = bytes(len(tensor.raw_data))
        return model

    monkeypatch.setattr(command, "trace_graph", trace_with_zero_weights)
    with pytest.raises(GeCoError, match="Omit --int8"):
        export(checkpoint, tmp_path / "model.onnx", size=SIZE, int8=True)
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("size", [(0, 5), (720,), (30_000, 30_000)])
def test_an_invalid_size_is_rejected(checkpoint, tmp_path, size):
    with pytest.raises(GeCoError, match="size"):
        export(checkpoint, tmp_path / "model.onnx", size=size)


def test_external_data_is_rejected(exported, tmp_path):
    onnx.save(onnx.load(exported), tmp_path / "model.onnx", save_as_external_data=True)
    with pytest.raises(GeCoError, match="refers to other files"):
        Segmenter.load(tmp_path / "model.onnx")


@settings(derandomize=True, max_examples=30, deadline=None)
@given(*[st.integers(1, 40)] * 4)
def test_the_graph_resizes_as_opencv_and_timm_do(rows, columns, more_rows, more_columns):
    image = torch.rand(rows + more_rows - 1, columns + more_columns - 1, 3)
    expected = cv2.resize(image.numpy(), (columns, rows), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(
        resize_by_area(image.permute(2, 0, 1), (rows, columns)).permute(1, 2, 0), expected, atol=2e-3
    )

    stored = torch.randn(1, 11 * 11, 1)
    actual = make_bicubic_matrix(11, rows + 12) @ stored.view(11, 11) @ make_bicubic_matrix(11, columns + 1).T
    expected = resample_abs_pos_embed(stored, [rows + 12, columns + 1], [11, 11], num_prefix_tokens=0)
    torch.testing.assert_close(actual.flatten(), expected.flatten(), atol=1e-4, rtol=0)
