"""Each file in `released/` was written by the release that introduced its format, and is never written again.

It is a miniature model after six steps on generated scenes. Its `.npy` is that release's score for
`make_ramps()`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from geco import Segmenter, train
from geco.checkpoint import FORMAT_VERSION, Checkpoint, rename_legacy_tensors
from geco.checkpoint.migrations import Migration
from geco.config import KEYS, flatten_config
from geco.config.schema import ADDED_DEFAULTS
from geco.engine.metrics import read_metrics
from run_builders import assert_identical, list_saved_steps, skip_plot_and_calibration

RELEASED = Path(__file__).parents[1] / "released"
every_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def make_ramps():
    y, x = np.mgrid[:24, :32]
    return np.stack([8 * x, 10 * y, x * y % 256], axis=-1).astype(np.uint8)


@every_version
def test_it_predicts_what_its_release_did(version):
    result = Segmenter.load(RELEASED / f"format_{version}.pth", device="cpu")(make_ramps())
    np.testing.assert_allclose(result.anomaly, np.load(RELEASED / f"format_{version}_anomaly.npy"), atol=1e-3)


@pytest.mark.parametrize("name", ["format_3_light.pth", "format_3_window.onnx", "format_3_frame.onnx"])
def test_finished_light_model_predicts_what_its_release_did(name):
    """Sixty steps, with the novelty score, and its two exports.

    For the checkpoint, the release ran without its affinity prior and per-class shift, which format 4 lacks.
    """
    expected = np.load(RELEASED / "format_3_results.npz")
    result = Segmenter.load(RELEASED / name, "cpu", {"SOLVER.AMP.ENABLED": False})(expected["image"])
    assert (result.labels != expected[f"{name}.labels"]).mean() < 1e-3
    np.testing.assert_allclose(result.anomaly, expected[f"{name}.anomaly"], atol=1e-3)


@every_version
def test_its_run_resumes(version, tmp_path):
    shutil.copy(RELEASED / f"format_{version}.pth", tmp_path / "model_0000006.pth")
    with skip_plot_and_calibration():
        train(output=tmp_path, resume=True, device="cpu", overrides={"SOLVER.MAX_ITER": 7})
    assert list_saved_steps(tmp_path) == [6, 7]
    moments = Checkpoint.load(tmp_path / "model_0000007.pth").training["optimizer"]
    assert {int(state["step"]) for state in moments.values()} == {7}


@every_version
def test_migration_adds_every_key_and_keeps_every_tensor(version):
    path = RELEASED / f"format_{version}.pth"
    checkpoint = Checkpoint.load(path)
    assert KEYS.keys() - ADDED_DEFAULTS.keys() == {key for key, _ in flatten_config(checkpoint.config)}
    assert_identical(list(checkpoint.model.values()), list(torch.load(path)["model"].values()))


def test_original_command_resumes_a_run_that_did_not_record_its_overrides(tmp_path):
    """Its config file has another step count and learning rate than the run's overrides."""
    stored = torch.load(RELEASED / "format_1.pth")["config"]
    stored["SOLVER"] |= {"MAX_ITER": 50, "BASE_LR": 0.5}
    (tmp_path / "custom.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "run").mkdir()
    shutil.copy(RELEASED / "format_1.pth", tmp_path / "run/model_0000006.pth")
    (tmp_path / "run/metrics.json").write_text('{"iteration": 5, "total_loss": 1.0}\n')
    with skip_plot_and_calibration():
        train(tmp_path / "custom.yaml", output=tmp_path / "run", resume=True, device="cpu")
        assert list_saved_steps(tmp_path / "run") == [6]
        train(
            output=tmp_path / "run", resume=True, overrides={"SOLVER.MAX_ITER": 7, "INPUT.RANGE": [0, 65535]}
        )
    assert [line["iteration"] for line in read_metrics(tmp_path / "run/metrics.json")] == [5, 6]


def test_a_migration_adds_moves_and_drops_keys_and_renames_tensors():
    migration = Migration(
        added={"A.NEW": lambda old: old["A.OLD"] + 1},
        moved={"A.OLD": "B.KEPT"},
        dropped=["A.GONE"],
        tensors={r"^head\.": "decoder.", r"^novelty\.old$": "novelty.new"},
    )
    state = {"steps_done": 3, "unaveraged": {"head.w": 1}, "optimizer": {"head.w": 2, "other": 3}}
    old = {
        "config": {"A": {"OLD": 1, "GONE": 0}},
        "model": {"head.w": 0},
        "novelty": {"old": 4, "head.w": 5},
        "training": state,
        "overridden": {"A.OLD": 5},
    }
    assert migration(old) == {
        "config": {"A": {"NEW": 2}, "B": {"KEPT": 1}},
        "model": {"decoder.w": 0},
        "novelty": {"new": 4, "head.w": 5},
        "training": {
            "steps_done": 3,
            "unaveraged": {"decoder.w": 1},
            "optimizer": {"decoder.w": 2, "other": 3},
        },
        "overridden": {"B.KEPT": 5},
    }


@every_version
def test_raw_state_dict_gets_the_migrated_names_and_current_names_stay(version):
    path = RELEASED / f"format_{version}.pth"
    migrated = Checkpoint.load(path).model
    assert rename_legacy_tensors(torch.load(path)["model"]).keys() == migrated.keys()
    assert rename_legacy_tensors(migrated).keys() == migrated.keys()


def test_plugin_head_keeps_a_layer_name_that_the_light_head_had():
    assert rename_legacy_tensors({"sem_seg_head.spread.weight": 0}) == {"sem_seg_head.spread.weight": 0}
