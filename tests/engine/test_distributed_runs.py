"""Two gloo ranks on 127.0.0.1, started in each of the three ways."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import run_ranks
from geco.checkpoint import Checkpoint
from geco.config import CLASS_MEANS_KEY
from geco.data import open_dataset
from geco.inference.segmenter import Segmenter
from model_builders import make_random_samples
from run_builders import (
    assert_identical,
    find_free_port,
    list_saved_steps,
    make_run_config,
    read_results_json,
    run_cli,
    run_cli_forked,
    run_train_net,
    start_process,
    write_blocks_dataset,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blocks_dataset(tmp_path_factory.mktemp("blocks"), count=5)


@pytest.fixture(scope="module")
def directory(data, tmp_path_factory):
    """The output directory of `run_ranks.py`."""
    directory = tmp_path_factory.mktemp("torchrun")
    write_blocks_dataset(directory / "anomalies", count=1)  # which leaves one rank without an image
    (directory / "anomalies/dataset.yaml").write_text("classes: [road, sky]\nanomaly: [2]")
    rendezvous = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *rendezvous, run_ranks.__file__, data, directory],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=600,
    )
    return directory


@pytest.fixture(scope="module")
def ranks(directory):
    return [torch.load(directory / f"rank{rank}.pth") for rank in range(2)]


def load_weights(output):
    """Omit the class means, which a run that skips calibration lacks."""
    weights = Checkpoint.load(Path(output, "model_final.pth")).model
    return {name: value for name, value in weights.items() if name != CLASS_MEANS_KEY}


def test_ranks_stay_equal_when_one_has_only_ignored_pixels_and_no_outlier(ranks):
    first, second = (rank["unbalanced"] for rank in ranks)
    assert_identical(first, second)
    assert all(value.isfinite().all() for value in first["end"].values())
    changed = {name for name, value in first["end"].items() if not torch.equal(value, first["start"][name])}
    assert changed >= {*first["ema"], "objective.regularizer.bank.prototypes"}


def test_two_ranks_give_the_gradient_of_two_accumulation_steps(ranks):
    accumulated = run_ranks.compute_gradient(make_random_samples(2), SOLVER__ACCUMULATION_STEPS=2)
    assert accumulated.norm() > 1
    torch.testing.assert_close(ranks[0]["gradient"], accumulated)


def test_ranks_count_each_of_an_odd_number_of_images_once(data, directory, ranks, tmp_path):
    final = directory / "uninterrupted/model_final.pth"
    assert run_cli("eval", final, data, directory / "anomalies", "--output", tmp_path) == 0
    single_process = json.loads((tmp_path / "results.json").read_text())
    run_results = read_results_json(directory / "uninterrupted")
    overlaps = {name: entry.pop("training_overlap", None) for name, entry in run_results.items()}
    assert overlaps[data]  # only a training run can report it
    assert ranks[0]["results"] == ranks[1]["results"] == single_process == run_results
    assert "AP" in single_process[str(directory / "anomalies")]
    expected = Segmenter.load(final).calibrate(Checkpoint.load(final), [open_dataset(data)])
    assert Checkpoint.load(final).unknown_thresholds == pytest.approx(expected.unknown_thresholds)


def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(directory, ranks):
    assert all("stopped after step 3" in rank["stopped"] for rank in ranks)
    assert_identical(load_weights(directory / "resumed"), load_weights(directory / "uninterrupted"))


def test_a_non_finite_loss_on_one_rank_stops_both_before_the_update(directory, ranks):
    message = ranks[0]["not finite"]
    assert message == ranks[1]["not finite"] and message.count(".png") == 2 and "Step 3" in message
    assert list_saved_steps(directory / "not_finite") == [2]
    saved = Checkpoint.load(directory / "not_finite/model_0000002.pth")
    assert all(value.isfinite().all() for value in saved.model.values())


def test_two_machines_train_as_torchrun_does(data, directory, tmp_path):
    (tmp_path / "run.yaml").write_text(make_run_config(data, "").dump())
    common = ["--config-file", tmp_path / "run.yaml", "--num-machines", 2]
    common += ["--dist-url", f"tcp://127.0.0.1:{find_free_port()}"]
    with (
        start_process(run_train_net, *common, "--machine-rank", 0, "OUTPUT_DIR", tmp_path / "first") as first,
        start_process(
            run_train_net, *common, "--machine-rank", 1, "OUTPUT_DIR", tmp_path / "second"
        ) as second,
    ):
        first.join(300), second.join(300)
        assert (first.exitcode, second.exitcode) == (0, 0)
    assert_identical(load_weights(tmp_path / "first"), load_weights(directory / "uninterrupted"))
    assert not (tmp_path / "second").exists()


def test_num_gpus_on_a_cpu_forwards_a_signal_and_resumes(data, tmp_path):
    output, config = tmp_path / "run", tmp_path / "run.yaml"
    config.write_text(
        make_run_config(data, output, SOLVER__MAX_ITER=10_000, SOLVER__CHECKPOINT_PERIOD=1).dump()
    )
    command = ["train", config, "--output", output, "--num-gpus", 2, "--resume"]
    with start_process(run_cli_forked, *command) as launcher:
        while launcher.is_alive() and not list_saved_steps(output):
            time.sleep(0.05)
        launcher.terminate()
        launcher.join(300)
        assert launcher.exitcode == 128 + signal.SIGTERM
    steps = list_saved_steps(output)[-1] + 1
    with start_process(run_cli, *command, "--set", "SOLVER.MAX_ITER", steps) as launcher:
        launcher.join(300)
        assert launcher.exitcode == 0
    assert list_saved_steps(output)[-1] == steps and (output / "model_final.pth").exists()
