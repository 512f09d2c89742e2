"""A run ends with the same weights, however it is interrupted."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geco import train
from geco.checkpoint import Checkpoint
from geco.config import CLASS_MEANS_KEY
from geco.engine import hooks, loop
from geco.engine.metrics import read_metrics
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError, Interrupted
from geco.utils.io import lock_directory
from run_builders import (
    assert_identical,
    call_before_step,
    corrupt_next_batch,
    list_saved_steps,
    make_run_config,
    raise_signal_in_step,
    read_results_json,
    run_cli,
    run_short_training,
    snapshot_directory,
    start_process,
    train_until_disk_is_full,
    train_until_killed,
    write_blocks_dataset,
)

KILL_COUNT = int(os.environ.get("GECO_TEST_KILLS", 3))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blocks_dataset(tmp_path_factory.mktemp("blocks"))


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    """The directory of a complete run, with a checkpoint of every step."""
    output = tmp_path_factory.mktemp("uninterrupted")
    settings = {"SOLVER__CHECKPOINT_PERIOD": 1, "SOLVER__CHECKPOINTS_KEPT": 6, "DATASETS__TEST": data}
    train(make_run_config(data, output, **settings))
    return output


@pytest.fixture
def finished(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "finished")


def load_state(directory, step=6):
    checkpoint = Checkpoint.load(Path(directory, f"model_{step:07d}.pth"))
    return checkpoint.model, checkpoint.training


def test_all_state_changes_in_the_steps_after_a_resume(uninterrupted):
    (early, early_training), (late, training) = load_state(uninterrupted, 3), load_state(uninterrupted)
    adapters = [name for name in late if "lora_" in name]
    assert adapters and early_training["unaveraged"].keys() == training["optimizer"].keys()
    for name in (*adapters, "objective.regularizer.weight", "objective.regularizer.bank.prototypes"):
        assert not torch.equal(early[name], late[name]), name
    (line,) = read_metrics(uninterrupted / "metrics.json")
    assert min(line["loss_geco"], line["loss_contrastive"], line["loss_score"]) > 0
    final = Checkpoint.load(uninterrupted / "model_final.pth").model
    del final[CLASS_MEANS_KEY]  # added by calibration
    assert_identical(final, late)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_seed_determines_the_result(data, uninterrupted, tmp_path, workers):
    run_short_training(data, tmp_path, DATALOADER__NUM_WORKERS=workers)
    assert_identical(load_state(tmp_path), load_state(uninterrupted))


def test_a_random_seed_changes_the_result_and_survives_a_resume(data, uninterrupted, tmp_path):
    with raise_signal_in_step(1, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path, SEED=-1, SOLVER__MAX_ITER=2)
    first = Checkpoint.load(tmp_path / "model_0000001.pth")
    assert (
        run_short_training(data, tmp_path, True, SEED=-1, SOLVER__MAX_ITER=2).config["SEED"]
        == first.config["SEED"]
    )
    name = "sem_seg_head.predictor.class_embed.weight"
    assert not torch.equal(first.model[name], load_state(uninterrupted, 1)[0][name])


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGTERM, 3), (signal.SIGINT, 1), (signal.SIGTERM, 6), (signal.SIGHUP, 2)]
)
def test_a_signal_saves_and_stops_and_the_resume_is_exact(data, uninterrupted, tmp_path, number, step):
    handler = signal.getsignal(number)
    with (
        raise_signal_in_step(step, number),
        pytest.raises(Interrupted, match=f"after step {step}.*--resume") as stop,
    ):
        run_short_training(data, tmp_path)
    assert (stop.value.exit_status, signal.getsignal(number)) == (128 + number, handler)
    assert list_saved_steps(tmp_path) == [step]
    assert_identical(run_short_training(data, tmp_path, resume=True).model, load_state(uninterrupted)[0])
    assert_identical(load_state(tmp_path), load_state(uninterrupted))


@pytest.mark.parametrize("kill", range(KILL_COUNT))
def test_a_killed_run_resumes_to_the_same_weights(data, uninterrupted, tmp_path, kill):
    rng = random.Random(kill)
    step, delay = rng.randint(1, 6), None if kill % 3 == 0 else rng.uniform(0, 0.15)
    with start_process(train_until_killed, data, tmp_path, step, delay) as child:
        child.join(300)
        assert child.exitcode == -signal.SIGKILL
    if delay is None:
        assert list(tmp_path.glob(f".model_{step:07d}.pth.*.partial")) and step not in list_saved_steps(
            tmp_path
        )
    assert_identical(run_short_training(data, tmp_path, resume=True).model, load_state(uninterrupted)[0])
    assert not list(tmp_path.glob(".*.partial"))


def test_checkpoints_are_written_by_time_and_pruned(data, tmp_path, monkeypatch):
    clock, history = SimpleNamespace(now=0), []
    monkeypatch.setattr(hooks, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def advance_four_minutes(_):
        clock.now += 240
        history.append(list_saved_steps(tmp_path))

    monkeypatch.setattr(hooks.CheckpointHook, "before_step", advance_four_minutes)
    run_short_training(
        data, tmp_path, SOLVER__MAX_ITER=8, SOLVER__CHECKPOINT_PERIOD=4, SOLVER__CHECKPOINT_MINUTES=10
    )
    assert [steps for steps, _ in itertools.groupby(history)] == [[], [3], [3, 4], [4, 7]]
    assert list_saved_steps(tmp_path) == [7, 8]


def test_resuming_and_pruning_keep_user_files(data, tmp_path):
    settings = {"SOLVER__CHECKPOINT_PERIOD": 1, "SOLVER__CHECKPOINTS_KEPT": 1}
    with raise_signal_in_step(3, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path, **settings)
    (tmp_path / "model_0000001.pth").write_bytes(b"another program's")
    user_lines = ["# moved to another machine", '{"note": "new disk"}']
    with (tmp_path / "metrics.json").open("a") as file:
        file.write("\n".join(user_lines))
    run_short_training(data, tmp_path, True, **settings)
    assert list_saved_steps(tmp_path) == [1, 6]
    assert set(user_lines) < set((tmp_path / "metrics.json").read_text().splitlines())


def test_a_full_disk_keeps_and_names_the_last_good_checkpoint(data, uninterrupted, tmp_path):
    output, (reader, writer) = tmp_path / "run", multiprocessing.Pipe(duplex=False)
    with start_process(train_until_disk_is_full, data, output, 3, writer) as child:
        child.join(300)
        assert child.exitcode == 1
    stderr = os.read(reader.fileno(), 1 << 16).decode()
    assert f"model_0000004.pth: {os.strerror(errno.EFBIG)}" in stderr and "Traceback" not in stderr
    assert f"The last good checkpoint is {output / 'model_0000002.pth'}" in stderr
    assert list_saved_steps(output) == [2] and not list(output.glob(".*.partial"))
    assert_identical(run_short_training(data, output, resume=True).model, load_state(uninterrupted)[0])


def raise_disk_full(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_failing_final_write_loses_no_step(data, finished, monkeypatch):
    (finished / "model_final.pth").unlink()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(GeCoError, match=r"model_final\.pth.*All 6 steps are saved in .*model_0000006"):
        run_short_training(data, finished, resume=True)


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_a_failing_periodic_evaluation_loses_no_step(data, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "evaluate_datasets", raise_out_of_memory)
    with pytest.raises(GeCoError, match="not enough memory"):
        run_short_training(data, tmp_path, DATASETS__TEST=data, TEST__EVAL_PERIOD=2)
    assert_identical(load_state(tmp_path, 2), load_state(uninterrupted, 2))


def test_a_failing_final_evaluation_keeps_the_model(data, tmp_path):
    test_set = write_blocks_dataset(tmp_path / "test")
    corrupt_image = call_before_step(1, lambda _: Path(test_set, "images/3.png").write_bytes(b"lost"))
    with corrupt_image, pytest.raises(GeCoError, match=r"3\.png"):
        run_short_training(data, tmp_path / "run", DATASETS__TEST=test_set, SOLVER__MAX_ITER=1)
    assert run_cli("eval", tmp_path / "run/model_final.pth", data, "--output", tmp_path / "scores") == 0


def test_a_non_finite_loss_is_named_and_changes_no_state(data, uninterrupted, tmp_path):
    message = r"Step 3: not finite: .*loss_ce.*images/\d\.png, .*images/\d\.png"
    with call_before_step(3, corrupt_next_batch), pytest.raises(GeCoError, match=message):
        run_short_training(data, tmp_path)
    assert list_saved_steps(tmp_path) == [2]
    assert_identical(load_state(tmp_path, 2), load_state(uninterrupted, 2))


def test_an_image_corrupted_during_the_run_is_named_and_the_steps_are_saved(uninterrupted, tmp_path):
    data = write_blocks_dataset(tmp_path / "data")

    def corrupt_images(_):
        for image in Path(data, "images").iterdir():
            image.write_bytes(b"lost")

    with call_before_step(3, corrupt_images), pytest.raises(GeCoError, match=r"images/\d\.png"):
        run_short_training(data, tmp_path / "run")
    assert_identical(load_state(tmp_path / "run", 2), load_state(uninterrupted, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False}, "already holds a run.* Add --resume"),
        ({"MODEL__VIT__TAPS": [0, 1, 1, 3]}, r"TAPS is \[0, 1, 1, 3\] and was \[0, 1, 2, 3\]"),
        ({"MODEL__VIT__LORA__RANK": 2}, "RANK is 2 and was 4"),
        ({"SEED": 1}, "SEED is 1 and was 42"),
        ({"SOLVER__IMS_PER_BATCH": 4}, "IMS_PER_BATCH is 4 and was 2"),
        ({"DATASETS__OUTLIERS": ""}, "OUTLIERS is '' and was 'scenes'"),
        ({"SOLVER__MAX_ITER": 5}, "done 6 steps"),
        ({"dataset": {"count": 4}}, r"training data is .*4 images.* and was .*5 images"),
        ({"dataset": {"seed": 1}}, "training data is"),
        (
            {"dataset": {"classes": ("road", "car", "sky")}},
            r"\['road', 'car', 'sky'\] and was \['road', 'sky",
        ),
    ],
)
def test_a_different_run_is_rejected_and_changes_no_file(data, uninterrupted, tmp_path, changes, message):
    settings, before = {"resume": True} | changes, snapshot_directory(uninterrupted)
    if "dataset" in settings:
        data = write_blocks_dataset(tmp_path, **settings.pop("dataset"))
    with pytest.raises(GeCoError, match=message):
        run_short_training(data, uninterrupted, **settings)
    assert snapshot_directory(uninterrupted) == before


def test_generated_datasets_of_equal_length_are_distinguished(tmp_path):
    run_short_training("scenes_clear", tmp_path, SOLVER__MAX_ITER=1)
    with pytest.raises(GeCoError, match=r"data is scenes_fog .* and was scenes_clear"):
        run_short_training("scenes_fog", tmp_path, True, SOLVER__MAX_ITER=1)


def test_a_locked_run_directory_is_rejected(data, tmp_path):
    output, config = tmp_path / "run", tmp_path / "run.yaml"
    output.mkdir()
    config.write_text(make_run_config(data, output).dump())
    with (
        lock_directory(output, ""),
        start_process(run_cli, "train", config, "--output", output, "--resume") as child,
    ):
        child.join(300)
        assert child.exitcode == 1
    assert os.listdir(output) == []


def test_a_damaged_checkpoint_error_names_the_previous_one(data, uninterrupted, finished):
    (finished / "model_0000006.pth").write_bytes((finished / "model_0000006.pth").read_bytes()[:5000])
    with pytest.raises(GeCoError, match=r"0000006\.pth is truncated.*resume from model_0000005\.pth"):
        run_short_training(data, finished, resume=True)
    (finished / "model_0000006.pth").unlink()
    assert_identical(run_short_training(data, finished, resume=True).model, load_state(uninterrupted)[0])


def test_a_run_can_be_moved_with_its_data_and_made_longer(data, finished, tmp_path, caplog):
    moved = shutil.copytree(data, tmp_path / "moved")
    run_short_training(str(moved), finished, resume=True, SOLVER__MAX_ITER=7)
    assert "SOLVER.MAX_ITER is 7 and was 6" in caplog.text
    assert list_saved_steps(finished) == [6, 7] and not (finished / "results.json").exists()


def test_a_finished_run_can_be_resumed_again(data, uninterrupted, finished):
    final, expected_iou = (
        snapshot_directory(finished)["model_final.pth"],
        read_results_json(uninterrupted)[data]["IoU"],
    )
    with call_before_step(7, pytest.fail):
        train(make_run_config(data, finished, DATASETS__TEST=data), resume=True)
    assert read_results_json(finished)[data]["IoU"] == expected_iou
    run_short_training(data, finished, resume=True)  # without a test set
    assert read_results_json(finished)[data]["IoU"] == expected_iou
    for checkpoint in RunDirectory(finished).list_checkpoints():
        checkpoint.unlink()
    (finished / "results.json").unlink()
    train(make_run_config(data, finished, DATASETS__TEST=data), resume=True)
    assert read_results_json(finished)[data]["IoU"] == expected_iou
    assert snapshot_directory(finished)["model_final.pth"] == final
    with pytest.raises(GeCoError, match="no optimizer state"):
        run_short_training(data, finished, resume=True, SOLVER__MAX_ITER=7)


def test_evaluation_changes_no_file_of_a_run(data, finished):
    before = snapshot_directory(finished)
    assert run_cli("eval", finished / "model_final.pth", data, "--output", finished) == 0
    assert snapshot_directory(finished) == before
    assert read_results_json(finished / "inference")[data]["IoU"] == read_results_json(finished)[data]["IoU"]


def test_metrics_hold_every_step_once_and_evaluation_changes_no_state(
    data, uninterrupted, tmp_path, monkeypatch
):
    monkeypatch.setattr(hooks.LoggingHook, "PERIOD", 1)
    settings = {"DATASETS__TEST": data, "TEST__EVAL_PERIOD": 2}
    with raise_signal_in_step(5, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path, **settings)
    (tmp_path / "model_0000005.pth").unlink()  # as if it had been killed, and in the middle of a line
    with (tmp_path / "metrics.json").open("a") as file:
        file.write('{"iteration": 5, "lo')
    run_short_training(data, tmp_path, True, **settings)
    assert_identical(load_state(tmp_path), load_state(uninterrupted))

    lines = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    losses = [line for line in lines if "total_loss" in line]
    assert [line["iteration"] for line in losses] == list(range(6))
    assert [line["iteration"] for line in lines if f"test/{data}/mIoU" in line] == [1, 3]
    assert [line["lr"] for line in losses] == pytest.approx([1e-3 * (1 - n / 6) ** 0.9 for n in range(6)])
    totals = [line["total_loss"] for line in losses]
    assert sum(totals) / 6 == pytest.approx(read_metrics(uninterrupted / "metrics.json")[0]["total_loss"])
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("total_loss")
    assert [event.step for event in events] == list(range(6))
    assert [event.value for event in events] == pytest.approx(totals)


def test_a_run_writes_its_curves_and_a_config_that_reproduces_it(uninterrupted, tmp_path):
    with Image.open(uninterrupted / "curves.png") as image:
        assert (31, 119, 180) in {color for _, color in image.convert("RGB").getcolors(1 << 24)}
    assert run_cli("train", uninterrupted / "config.yaml", "--output", tmp_path) == 0
    assert_identical(load_state(tmp_path), load_state(uninterrupted))
    assert "Step 6/6" in (tmp_path / "log.txt").read_text()
