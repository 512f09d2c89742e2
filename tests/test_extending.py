"""The components in docs/extending.md, registered outside the package and taken through every command."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, SEM_SEG_HEADS_REGISTRY, Backbone

import geco
from geco.checkpoint import Checkpoint
from geco.config.schema import ADDED_DEFAULTS, KEYS
from geco.engine.metrics import read_metrics
from geco.errors import Interrupted
from geco.utils.registry import IMPORTED_MODULES, import_modules
from model_builders import MICRO
from run_builders import (
    BACKBONE,
    assert_identical,
    raise_signal_in_step,
    run_train_net,
    skip_plot_and_calibration,
    write_blocks_dataset,
)

SCRIPT, *COMPONENTS = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S
)
COMMON = {"MODEL.VIT.NAME": BACKBONE, "SOLVER.AMP.ENABLED": False, "DATASETS.OUTLIERS": "scenes"}
DENSE = {
    "MODEL.SEM_SEG_HEAD.NAME": "ConvHead",
    "MODEL.CONV_HEAD.WIDTH": 16,
    "MODEL.EXTRA_LOSSES": ["Smoothness"],
    "MODEL.OPEN_SET.CONTRASTIVE_WEIGHT": 0,
    "TEST.ANOMALY_SCORE": "margin",
    "SOLVER.MAX_ITER": 30,
    "SOLVER.BASE_LR": 0.01,
}


@contextlib.contextmanager
def isolate_registries():
    """Restore the config keys and the score registry on exit, to isolate other tests."""
    tables = (KEYS, ADDED_DEFAULTS, geco.ANOMALY_SCORE_REGISTRY._obj_map)
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.enter_context(mock.patch.dict(table))
        stack.callback(IMPORTED_MODULES.clear)
        yield


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("extending")
    (working_directory / "mine.py").write_text("\n\n".join(COMPONENTS))
    write_blocks_dataset(working_directory / "streets")
    with isolate_registries():
        import_modules([str(working_directory / "mine.py")])
        yield working_directory


@pytest.fixture(autouse=True)
def _change_directory(working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)


def train(output, settings, **options):
    return geco.train(MICRO, train="my_streets", output=output, overrides=COMMON | settings, **options)


@pytest.mark.parametrize(
    ("settings", "custom_loss"),
    [(DENSE, "loss_smoothness"), ({"MODEL.META_ARCHITECTURE": "AlsoInTheDark"}, "loss_dark")],
    ids=["head", "meta-architecture"],
)
def test_it_trains_with_the_regularizer_resumes_evaluates_predicts_and_exports(
    tmp_path, settings, custom_loss
):
    segmenter = train(tmp_path / "uninterrupted", settings)
    with raise_signal_in_step(3, signal.SIGTERM), pytest.raises(Interrupted):
        train(tmp_path / "run", settings)
    geco.train(output=tmp_path / "run", resume=True)
    final = tmp_path / "run/model_final.pth"
    assert_identical(
        Checkpoint.load(final).model, Checkpoint.load(tmp_path / "uninterrupted/model_final.pth").model
    )
    logged = read_metrics(tmp_path / "uninterrupted/metrics.json")[-1]
    assert min(logged[name] for name in (custom_loss, "loss_geco", "loss_score", "geco/gradient_share")) > 0
    assert logged["total_loss"] == pytest.approx(
        sum(logged[name] for name in logged if name.startswith("loss"))
    )

    geco.export(final, tmp_path / "model.onnx")
    mious = [
        geco.evaluate(model, "my_streets")["my_streets"]["mIoU"] for model in (final, tmp_path / "model.onnx")
    ]
    assert mious[0] == pytest.approx(mious[1], abs=0.1)
    assert mious[0] > (35 if settings is DENSE else 0)  # random labels give 20
    expected = segmenter("streets/images/0.png")
    assert expected.threshold is not None
    geco.predict(final, "streets/images", tmp_path / "out", anomaly=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/anomaly/0.npy"), expected.anomaly)


def test_the_command_line_imports_only_the_requested_modules(tmp_path):
    train(tmp_path, DENSE | {"SOLVER.MAX_ITER": 1, "TEST.ANOMALY_SCORE": "rba"})
    command = [
        sys.executable,
        "-m",
        "geco",
        "eval",
        tmp_path / "model_final.pth",
        "streets",
        "--output",
        tmp_path / "out",
    ]
    rejected = subprocess.run(command, capture_output=True, text=True)
    assert rejected.returncode == 1 and re.search("ConvHead.*Mask2FormerHead.*--import", rejected.stderr)
    subprocess.run([*command, "--import", "mine"], check=True)
    assert "mIoU" in json.loads((tmp_path / "out/results.json").read_text())["streets"]


def test_the_manuals_script_and_train_net(working_directory, tmp_path):
    (working_directory / "tiny").write_text(
        f"_BASE_: {MICRO}\nSOLVER.MAX_ITER: 1"
    )  # a file shadows a shipped name
    with skip_plot_and_calibration():
        exec(SCRIPT, {})
        settings = ["MODEL.EXTRA_LOSSES", "Smoothness", "OUTPUT_DIR", tmp_path]
        assert run_train_net("--import", "mine.py", "--config-file", "tiny", *settings) == 0
    for run in (working_directory / "runs/mine", tmp_path):
        assert read_metrics(run / "metrics.json")[0]["smoothness/roughness"] > 0


def test_fine_tuning_keeps_a_custom_heads_rows_by_class_name(tmp_path):
    with skip_plot_and_calibration():
        train(tmp_path / "first", DENSE | {"SOLVER.MAX_ITER": 1})
        first = Checkpoint.load(tmp_path / "first/model_final.pth")
        other = write_blocks_dataset(tmp_path / "data", classes=("car", "road"))
        geco.train(
            weights=first.path, train=other, output=tmp_path / "tuned", overrides={"SOLVER.BASE_LR": 0}
        )
    key = "sem_seg_head.classifier.weight"
    assert_identical(Checkpoint.load(tmp_path / "tuned/model_final.pth").model[key], first.model[key][[2, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"TEST.ANOMALY_SCORE": "eam"}, "eam reads the map claim, which ConvHead does not give"),
        ({"MODEL.OPEN_SET.CONTRASTIVE_WEIGHT": 1}, "ConvHead has no `embedding_width`"),
        ({"MODEL.CONV_HEAD.WIDTH": "wide"}, "must be an integer"),
        ({"MODEL.SEM_SEG_HEAD.NAME": "LogitsHead"}, "non-negative"),
    ],
)
def test_an_incompatible_component_is_reported_before_the_first_step(tmp_path, change, message):
    if "LogitsHead" not in SEM_SEG_HEADS_REGISTRY:

        @SEM_SEG_HEADS_REGISTRY.register()
        class LogitsHead(SEM_SEG_HEADS_REGISTRY.get("ConvHead")):
            def forward(self, features, images):
                logits = super().forward(features, images)["logits"]
                return geco.Prediction(logits, logits=logits)

    with pytest.raises(geco.GeCoError, match=message):
        train(tmp_path / "run", DENSE | change)
    assert not (tmp_path / "run/config.yaml").exists()


def test_a_convolutional_backbone_trains_without_the_regularizer(tmp_path):
    @BACKBONE_REGISTRY.register()
    class Strided(Backbone):
        def __init__(self, cfg, input_shape):
            super().__init__()
            self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, 4 * n, 2**n, 2**n) for n in range(2, 6))

        def output_shape(self):
            return {f"res{n}": ShapeSpec(channels=4 * n, stride=2**n) for n in range(2, 6)}

        def forward(self, images):
            return {f"res{n}": level(images) for n, level in enumerate(self.levels, 2)}

    with pytest.raises(geco.GeCoError, match=r"MODEL\.GECO\.ENABLED"):
        train(tmp_path, {"MODEL.BACKBONE.NAME": "Strided"})
    trained = train(tmp_path, {"MODEL.BACKBONE.NAME": "Strided", "MODEL.GECO.ENABLED": False})
    loaded = geco.Segmenter.load(tmp_path / "model_final.pth")
    np.testing.assert_array_equal(
        loaded("streets/images/0.png").anomaly, trained("streets/images/0.png").anomaly
    )


def test_a_catalog_datasets_ignore_label_and_errors():
    DatasetCatalog.register("other", DatasetCatalog["my_streets"])
    with pytest.raises(geco.GeCoError, match="stuff_classes"):
        geco.check("other")
    MetadataCatalog.get("other").set(stuff_classes=["road", "sky"])
    assert "no class has: 2" in geco.check("other")["problems"][0]
    MetadataCatalog.get("other").set(ignore_label=2)
    assert geco.check("other")["ignored"] == geco.check("streets")["pixels"]["car"] > 0
