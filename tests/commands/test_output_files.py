"""GeCo replaces or deletes only a file that it wrote, unmodified since, for the same input."""

import contextlib
import hashlib
import io
import logging
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from geco import GeCoError, Segmenter
from geco.checkpoint import Checkpoint
from geco.commands import export as export_module
from geco.engine import plan
from geco.utils.io import OutputManifest
from model_builders import MICRO
from prediction_builders import make_scene, read_directory_files, save_image, save_video
from run_builders import (
    call_before_step,
    list_saved_steps,
    raise_signal_in_step,
    read_results_json,
    run_cli,
    run_cli_in_directory,
    skip_plot_and_calibration,
    start_process,
    write_blocks_dataset,
)

TRAIN = ("train", MICRO, "--train", "data", "--output", "run")
SHORT = ("--set", "SOLVER.MAX_ITER", 2, "--set", "SOLVER.BASE_LR", 0.5e-3)


@pytest.fixture(autouse=True)
def _prepare_workspace(tmp_path, monkeypatch, micro_checkpoint):
    monkeypatch.chdir(tmp_path)
    write_blocks_dataset(tmp_path / "data", count=2)
    shutil.copy(micro_checkpoint, "model.pth")
    newer = Checkpoint.load(micro_checkpoint)
    newer.model = {
        name: weight * 1.5 if "mask_embed" in name else weight for name, weight in newer.model.items()
    }
    newer.save("newer.pth")


@pytest.fixture
def assert_rejected(capsys, monkeypatch):
    """Assert that a command fails before any model runs, names the file, and changes nothing."""

    def assert_rejected(expected_text, *arguments):
        before = read_directory_files(Path())
        capsys.readouterr()
        with monkeypatch.context() as patch, call_before_step(1, pytest.fail):
            patch.setattr(Segmenter, "predict_maps", lambda *_: pytest.fail("The command started its work."))
            patch.setattr(
                export_module, "trace_graph", lambda *_: pytest.fail("The command started its work.")
            )
            assert run_cli(*arguments) == 1
        assert expected_text in capsys.readouterr().err and read_directory_files(Path()) == before

    return assert_rejected


def run_training(*arguments):
    with skip_plot_and_calibration():
        return run_cli(*arguments)


def load_final_checkpoint():
    return Checkpoint.load("run/model_final.pth")


def test_an_input_is_identified_by_content_regardless_of_path_and_checkpoint():
    shutil.copytree("data/images", "moved")
    assert run_cli("predict", "model.pth", "data/images", "--output", "out", "--anomaly") == 0
    before = read_directory_files(Path("out/anomaly"))
    shutil.move("out", "results")
    assert run_cli("predict", "newer.pth", "moved", "--output", "results", "--anomaly") == 0
    assert read_directory_files(Path("results/anomaly")).keys() == before.keys()
    assert read_directory_files(Path("results/anomaly")) != before


def test_a_corrected_mask_is_kept(assert_rejected):
    command = ("predict", "model.pth", "data/images", "--output", "out")
    assert run_cli(*command) == 0
    predicted = Path("out/labels/1.png").read_bytes()
    shutil.copy("data/labels/1.png", "out/labels/1.png")
    assert_rejected("out/labels/1.png: it was modified", *command)
    assert run_cli(*command, "--overwrite") == 0
    assert Path("out/labels/1.png").read_bytes() == predicted
    assert run_cli(*command) == 0


def test_a_mask_that_is_corrected_while_the_model_runs_is_kept(monkeypatch):
    command, labels = ("predict", "model.pth", "data/images", "--output", "out"), Segmenter.labels
    assert run_cli(*command) == 0
    monkeypatch.setattr(
        Segmenter,
        "labels",
        lambda *arguments: Path("out/labels/0.png").write_text("mine") and labels(*arguments),
    )
    assert run_cli(*command) == 1
    assert Path("out/labels/0.png").read_text() == "mine"


@pytest.mark.parametrize("second", ["monday/a.png", "tuesday/a.jpg"])
def test_the_results_of_another_image_of_the_same_name_are_kept(assert_rejected, second):
    assert (
        run_cli("predict", "model.pth", save_image(Path("monday/a.png"), make_scene(0)[0]), "--output", "out")
        == 0
    )
    assert_rejected(
        "a.png: it was generated from a different input",
        "predict",
        "model.pth",
        save_image(Path(second), make_scene(1)[0]),
        "--output",
        "out",
    )


@pytest.mark.parametrize("order", [("in", "clip.mp4"), ("clip.mp4", "in")])
def test_a_video_and_a_directory_of_the_same_name_do_not_overwrite_masks(assert_rejected, order):
    save_image(Path("in/clip/000001.png"), make_scene()[0])
    save_video("clip.mp4", [make_scene()[0]] * 2, 10)
    for _ in range(2):
        assert run_cli("predict", "model.pth", order[0], "--output", "out") == 0
    assert_rejected("out/labels/clip/000001.png", "predict", "model.pth", order[1], "--output", "out")


def test_predictions_are_not_mixed_into_ground_truth(assert_rejected):
    assert_rejected(
        "data/labels contains files",
        "predict",
        "model.pth",
        save_image(Path("new.png"), make_scene()[0]),
        "--output",
        "data",
    )


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("out/model.onnx", "export model.pth --output out/model.onnx"),
        ("out/model.pth", "convert newer.pth --output out/model.pth"),
        ("out/data.png", "compare model.pth --data data --output out"),
        ("out/pca.png", "tokens model.pth --data data --output out"),
        ("out/results.json", "eval model.pth data --output out"),
        *(
            (f"out/{name}", f"train {MICRO} --output out{resume}")
            for name in ("config.yaml", "metrics.json", "results.json", "curves.png")
            for resume in ("", " --resume")
        ),
    ],
)
def test_no_command_replaces_a_file_of_the_users(assert_rejected, file, command):
    Path("out").mkdir()
    Path(file).write_text('{"mine": {"mIoU": 1}}')
    assert_rejected(file, *command.split())


def test_an_export_follows_its_checkpoint_but_no_other(assert_rejected, monkeypatch):
    monkeypatch.setattr(
        export_module, "trace_graph", lambda _: mock.Mock(SerializeToString=lambda: os.urandom(8))
    )
    monkeypatch.setattr(export_module, "OnnxBackend", mock.Mock())
    monkeypatch.setattr(export_module, "verify_export", lambda *_: 0)
    assert run_cli("export", "model.pth", "--output", "model.onnx") == 0
    assert_rejected(
        "model.onnx: it was generated from a different input", "export", "newer.pth", "--output", "model.onnx"
    )
    shutil.copy("newer.pth", "model.pth")
    assert run_cli("export", "model.pth", "--output", "model.onnx") == 0


@pytest.mark.parametrize(
    "command", ["eval model.pth data --output {}", "export model.pth --output {}/a.onnx"]
)
@pytest.mark.parametrize("output", ["/proc/out", "model.pth/out", "x" * 300, "taken"])
def test_an_unwritable_output_is_rejected_before_inference(assert_rejected, command, output):
    for name in ("results.json", "a.onnx"):
        Path("taken", name).mkdir(parents=True)
    assert_rejected(output, *command.format(output).split())


def test_a_stored_manifest_is_read(tmp_path):
    digest = hashlib.sha256(b"first").hexdigest()
    (tmp_path / ".geco-test").write_text(f'\n["a", "{digest}", "input"]\n["log", "grows", "input"]')
    for name in ("a", "log", "unlisted"):
        (tmp_path / name).write_bytes(b"first")
    manifest = OutputManifest(tmp_path, "test")
    assert manifest.is_unmodified(tmp_path / "a", "input") and manifest.is_unmodified(
        tmp_path / "log", "input"
    )
    with pytest.raises(GeCoError, match="2 conflicting files"):
        manifest.check_writable({tmp_path / "a": "other input", tmp_path / "unlisted": "input"})


def test_a_truncated_manifest_line_does_not_affect_other_entries(tmp_path):
    OutputManifest(tmp_path, "test").write_files({tmp_path / "a": b"first"}, "input")
    with (tmp_path / ".geco-test").open("a") as file:
        file.write('\n["b", "12')
    OutputManifest(tmp_path, "test").write_files({tmp_path / "b": b"first"}, "input")
    for name in "ab":
        OutputManifest(tmp_path, "test").write_files({tmp_path / name: b"second"}, "input")
        assert (tmp_path / name).read_bytes() == b"second"


def test_every_evaluation_is_kept_with_its_checkpoint():
    for checkpoint, data in [
        ("model.pth", "data"),
        ("model.pth", "data"),
        ("newer.pth", "data"),
        ("newer.pth", "./data"),
    ]:
        assert run_cli("eval", checkpoint, data, "--output", "out") == 0
    saved_results = {path.name: read_results_json("out", path.name) for path in Path("out").glob("*.json")}
    assert {name: [*results] for name, results in saved_results.items()} == {
        "results-1.json": ["data"],
        "results-2.json": ["data"],
        "results.json": ["./data"],
    }
    for name, file in [("results-1.json", Path("model.pth")), ("results-2.json", Path("newer.pth"))]:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        assert saved_results[name]["data"]["checkpoint"] == {"path": str(file.absolute()), "sha256": digest}


def test_resuming_with_another_test_set_keeps_the_earlier_metrics():
    assert run_training(*TRAIN, *SHORT, "--test", "data") == 0
    earlier = read_results_json("run")
    assert run_training(*TRAIN, *SHORT, "--test", "./data", "--resume") == 0
    assert read_results_json("run", "results-1.json") == earlier and list(read_results_json("run")) == [
        "./data"
    ]


def test_overwrite_replaces_an_entire_run_but_not_the_checkpoint_it_starts_from(assert_rejected):
    assert run_training(*TRAIN, "--set", "SOLVER.MAX_ITER", 3) == 0
    assert_rejected("would replace the input", *TRAIN, "--overwrite", "--weights", "run/model_final.pth")
    assert run_training(*TRAIN, *SHORT, "--overwrite") == 0
    assert list_saved_steps("run") == [2] and load_final_checkpoint().config["SOLVER"]["MAX_ITER"] == 2


def test_a_run_that_failed_before_its_first_checkpoint_starts_again():
    with call_before_step(1, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        run_training(*TRAIN, *SHORT)
    shutil.copytree("run", "copy")
    assert run_training(*TRAIN, *SHORT) == run_training("train", "--output", "copy", "--resume") == 0
    assert list_saved_steps("run") == list_saved_steps("copy") == [2]


def test_resume_adopts_a_directory_without_a_manifest_and_backs_up_edited_files():
    assert run_training(*TRAIN, *SHORT) == 0
    Path("run/.geco-train").unlink()
    edited = Path("run/config.yaml").read_text().replace("MAX_ITER: 2", "MAX_ITER: 3  # longer")
    Path("run/config.yaml").write_text(edited)
    assert run_training("train", "run/config.yaml", "--output", "run", "--resume") == 0
    assert list_saved_steps("run") == [2, 3] and Path("run/config-1.yaml").read_text() == edited


def test_the_run_directory_is_locked_during_validation(monkeypatch):
    def validate_slowly(_):
        with start_process(run_cli_in_directory, Path.cwd(), *TRAIN, *SHORT) as other:
            other.join(300)
            assert other.exitcode == 1

    monkeypatch.setattr(plan, "validate_for_training", validate_slowly)
    assert run_training(*TRAIN, "--set", "SOLVER.MAX_ITER", 1) == 0
    assert list_saved_steps("run") == [1]


@pytest.mark.parametrize("command", [TRAIN, ("train", "--output", "run")])
def test_only_an_explicit_length_extends_a_finished_run_at_its_stored_learning_rate(assert_rejected, command):
    assert run_training(*TRAIN, *SHORT) == 0
    model = Path("run/model_final.pth").read_bytes()
    assert run_training(*command, "--resume") == 0
    assert list_saved_steps("run") == [2] and Path("run/model_final.pth").read_bytes() == model
    assert_rejected("no step is left", *command, "--resume", "--set", "SOLVER.BASE_LR", 1)
    assert (
        run_training(*command, "--resume", "--set", "SOLVER.MAX_ITER", 3)
        == run_training(*TRAIN, "--resume")
        == 0
    )
    assert list_saved_steps("run") == [2, 3] and load_final_checkpoint().config["SOLVER"]["BASE_LR"] == 0.5e-3


def test_an_edit_of_the_users_config_takes_effect_and_a_dropped_option_does_not():
    command = ("train", "mine.yaml", "--output", "run", "--resume")
    Path("mine.yaml").write_text(f"_BASE_: {MICRO}\nSOLVER: {{MAX_ITER: 1}}")
    assert (
        run_training(*command, "--train", "data", "--set", "SOLVER.BASE_LR", 0.002, "--set", "SEED", 5) == 0
    )
    Path("mine.yaml").write_text(f"_BASE_: {MICRO}\nSOLVER: {{MAX_ITER: 2}}")
    assert run_training(*command) == 0
    assert list_saved_steps("run") == [1, 2] and load_final_checkpoint().config["SOLVER"]["BASE_LR"] == 0.002


def test_a_run_resumes_from_any_directory_without_its_original_arguments(monkeypatch, tmp_path):
    with raise_signal_in_step(1, signal.SIGTERM):
        assert run_training(*TRAIN, *SHORT, "--test", "data") == 143
    monkeypatch.chdir("run")
    assert run_training("train", "--output", ".", "--resume") == 0
    assert list_saved_steps(".") == [1, 2] and list(read_results_json(".")) == [str(tmp_path / "data")]


def test_a_new_false_alarm_rate_takes_effect_and_lasts():
    assert run_cli(*TRAIN, *SHORT) == 0
    strict = load_final_checkpoint().unknown_thresholds["rba"]
    assert (
        run_cli(*TRAIN, "--resume", "--set", "TEST.FALSE_ALARM_RATE", 0.5) == run_cli(*TRAIN, "--resume") == 0
    )
    middle = load_final_checkpoint().unknown_thresholds["rba"]
    Path("run/model_0000002.pth").unlink()
    assert run_cli(*TRAIN, "--resume", "--set", "TEST.FALSE_ALARM_RATE", 0.9) == 0
    assert load_final_checkpoint().unknown_thresholds["rba"] < middle < strict


def test_other_weights_are_rejected_on_resuming_and_the_first_command_works(assert_rejected):
    first = (*TRAIN, *SHORT, "--resume", "--weights")
    assert run_training(*first, "model.pth") == 0
    assert_rejected("MODEL.WEIGHTS is 'newer.pth' and was 'model.pth'", *first, "newer.pth")
    Path("model.pth").unlink()
    assert run_training(*first, "model.pth") == run_training(*first, Path("model.pth").absolute()) == 0


def test_nohup_keeps_a_run_going():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with raise_signal_in_step(1, signal.SIGHUP):
            assert run_training(*TRAIN, *SHORT) == 0
    finally:
        signal.signal(signal.SIGHUP, before)


@contextlib.contextmanager
def redirect_to_broken_stream(kind):
    if kind == "closed pipe":
        reader, writer = os.pipe()
        os.close(reader)
    with (
        open(writer if kind == "closed pipe" else "/dev/full", "w", buffering=1) as stream,
        contextlib.redirect_stdout(stream),
        contextlib.redirect_stderr(stream),
    ):
        yield


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("kind", ["closed pipe", "full device"])
def test_a_broken_stream_loses_no_results(kind):
    Path("data/images/00.png").write_text("unreadable, and so reported")
    with redirect_to_broken_stream(kind):
        assert run_cli("predict", "model.pth", "data/images", "--output", "predicted") == 1
    Path("data/images/00.png").unlink()
    with redirect_to_broken_stream(kind):
        assert run_training(*TRAIN, *SHORT, "--test", "data") == 0
    with redirect_to_broken_stream(kind):
        assert run_cli("eval", "model.pth", "data", "--output", "scores") == 0
    with redirect_to_broken_stream(kind):
        assert run_cli("check", "data", "--json") == (kind == "full device")
    assert len(read_directory_files(Path("predicted/labels"))) == 2
    assert "mIoU" in read_results_json("run")["data"].keys() & read_results_json("scores")["data"].keys()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
@pytest.mark.parametrize("name", ["道路", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_name_that_the_terminal_cannot_encode(name, monkeypatch):
    monkeypatch.setattr(logging.getLogger("geco"), "propagate", False)  # nor can pytest's reports
    shutil.copytree("data", name)
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        assert (
            run_cli(
                "train",
                MICRO,
                "--train",
                name,
                "--test",
                name,
                "--output",
                "run",
                *SHORT,
                "--set",
                "TEST.EVAL_PERIOD",
                1,
            )
            == 0
        )
        assert (
            run_cli("check", name) == run_cli("compare", "model.pth", "--data", name, "--output", "out") == 0
        )
    assert (
        "mIoU" in read_results_json("run")[name] and ascii(name)[1:-1].encode() in terminal.buffer.getvalue()
    )


def test_an_edited_description_is_other_data(assert_rejected):
    assert run_cli(*TRAIN, *SHORT) == 0
    Path("data/dataset.yaml").write_text("classes: [{name: road, value: 1}, {name: sky, value: 0}, car]")
    assert_rejected(
        "the training data", "train", "--output", "run", "--resume", "--set", "SOLVER.MAX_ITER", 3
    )


def test_a_run_keeps_its_test_sets_when_its_data_has_moved():
    assert run_cli(*TRAIN, *SHORT, "--test", "data") == 0
    shutil.copytree("data", "moved")
    assert (
        run_cli("train", "--output", "run", "--resume", "--train", "moved", "--set", "SOLVER.MAX_ITER", 3)
        == 0
    )
    assert "data" in read_results_json("run")


def test_a_run_prefers_its_stored_dataset_path_to_a_local_one_of_the_same_name(monkeypatch, tmp_path):
    assert run_cli(*TRAIN, *SHORT) == 0
    write_blocks_dataset(tmp_path / "other/data", count=3)
    monkeypatch.chdir("other")
    assert run_cli("train", "--output", "../run", "--resume", "--set", "SOLVER.MAX_ITER", 3) == 0


def test_overwrite_backs_up_the_config_that_is_trained_from():
    Path("run").mkdir()
    Path("run/config.yaml").write_text(text := f"_BASE_: {MICRO}  # mine")
    assert run_cli("train", "run/config.yaml", *TRAIN[2:], *SHORT, "--overwrite") == 0
    assert Path("run/config-1.yaml").read_text() == text


def test_snapping_without_a_refiner_is_rejected(assert_rejected):
    setting = "--set", "TEST.SNAP_TO_EDGES", "true"
    assert_rejected(
        "without MODEL.REFINER.ENABLED", "predict", "model.pth", "data/images", "--output", "out", *setting
    )


def test_options_of_disabled_test_time_augmentation_are_rejected(assert_rejected):
    assert_rejected(
        "TEST.AUG.ENABLED",
        "predict",
        "model.pth",
        "data/images",
        "--output",
        "out",
        "--set",
        "TEST.AUG.FLIP",
        "false",
    )
