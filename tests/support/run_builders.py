"""Short training runs, in this process or in one that can be killed."""

import contextlib
import functools
import json
import multiprocessing
import os
import resource
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from dataset_builders import save_image
from geco import cli, train
from geco.checkpoint import Checkpoint
from geco.config import CONFIG_DIR
from geco.engine import run
from geco.engine.step.micro_batch import MicroBatch
from geco.engine.step.trainer import Trainer
from geco.inference.segmenter import Segmenter
from model_builders import make_micro_config

TRAIN_NET = CONFIG_DIR.parent / "train_net.py"
# DINOv2's initial layer scales would suppress the adapters, and hence the regularizer. CLIP has none.
BACKBONE = "vit_large_patch14_clip_quickgelu_336.openai"


def write_blocks_dataset(root, classes=("road", "sky", "car"), count=5, seed=0):
    """Write `count` noisy 64×80 images whose colors determine their classes."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        label = np.kron(rng.integers(len(classes), size=(4, 5)), np.ones((16, 16), int))
        image = 150 * (label[..., None] % 3 == np.arange(3)) + rng.integers(100, size=(64, 80, 3))
        save_image(root / "images" / f"{index}.png", image.astype(np.uint8))
        save_image(root / "labels" / f"{index}.png", label.astype(np.uint8))
    (root / "dataset.yaml").write_text(f"classes: [{', '.join(classes)}]")
    return str(root)


def make_run_config(data, output, **overrides):
    """Return a six-step config that uses the EMA, the adaptive λ, prototypes and outliers."""
    settings = {"DATASETS__TRAIN": data, "DATASETS__OUTLIERS": "scenes", "MODEL__VIT__NAME": BACKBONE}
    return make_micro_config(**{**settings, "OUTPUT_DIR": output, **overrides})


@contextlib.contextmanager
def skip_plot_and_calibration():
    """Skip both, because they take longer than six steps and are tested separately."""
    with (
        mock.patch.object(run, "plot_curves", return_value=None),
        mock.patch.object(Segmenter, "calibrate", side_effect=lambda checkpoint, *_: checkpoint),
    ):
        yield


def run_short_training(data, output, resume=False, **overrides):
    with skip_plot_and_calibration():
        train(make_run_config(data, output, **overrides), resume=resume)
    return Checkpoint.load(Path(output, "model_final.pth"))


@contextlib.contextmanager
def call_before_step(number, action):
    """Call `action(trainer)` just before step `number`, counted from 1."""
    run_step = Trainer.run_step

    def run_patched_step(trainer):
        if trainer.steps_done + 1 == number:
            action(trainer)
        run_step(trainer)

    with mock.patch.object(Trainer, "run_step", run_patched_step):
        yield


def raise_signal_in_step(number, signal_number):
    return call_before_step(number, lambda _: signal.raise_signal(signal_number))


def corrupt_next_batch(trainer):
    """Replace the images of the prefetched step by NaN."""
    trainer._prefetched = [
        MicroBatch(samples, batch._replace(images=batch.images * torch.nan))
        for samples, batch in trainer._prefetched
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def list_saved_steps(directory):
    return [int(path.stem.removeprefix("model_")) for path in sorted(Path(directory).glob("model_0*.pth"))]


def read_results_json(directory, name="results.json"):
    return json.loads(Path(directory, name).read_text())


def snapshot_directory(directory):
    files = (path for path in Path(directory).iterdir() if path.is_file())
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def run_cli(*arguments):
    """Run `geco` in this process, and return its exit status. Unhandled exceptions propagate."""
    return _get_exit_status(lambda: cli.main(list(map(str, arguments))))


def run_cli_forked(*arguments):
    """Like `run_cli`, but fork the ranks, so that they skip the imports."""
    start = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
    with mock.patch.object(torch.multiprocessing, "start_processes", start):
        return run_cli(*arguments)


def run_train_net(*arguments):
    with mock.patch.object(sys, "argv", [str(TRAIN_NET), *map(str, arguments)]):
        return _get_exit_status(lambda: runpy.run_path(str(TRAIN_NET), run_name="__main__"))


def _get_exit_status(command):
    try:
        command()
    except SystemExit as error:
        return error.code
    return 0


def find_free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


@contextlib.contextmanager
def start_process(function, *arguments):
    """Yield a process whose exit status is `function(*arguments)`. A fork server preloads the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["geco.commands.train"])
    child = context.Process(target=_exit_with_result, args=(function, *arguments))
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def _exit_with_result(function, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    with skip_plot_and_calibration():
        sys.exit(function(*arguments))


def train_until_killed(data, output, step, delay):
    """Send SIGKILL `delay` seconds after `step` begins or, if `delay` is None, halfway through saving it."""

    def kill_process():
        os.kill(os.getpid(), signal.SIGKILL)

    def truncate_and_kill(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        kill_process()

    def schedule_kill(_):
        if delay is None:
            os.fsync = truncate_and_kill
        else:
            threading.Timer(delay, kill_process).start()

    with call_before_step(step, schedule_kill):
        run_short_training(data, output, SOLVER__CHECKPOINT_PERIOD=1)
    signal.pause()


def train_until_disk_is_full(data, output, step, errors):
    """From `step` on, make every file write fail, also to the log. Redirect stderr to the pipe `errors`."""
    os.dup2(errors.fileno(), 2)
    Path(output).mkdir()
    config = Path(output, "input.yaml")
    config.write_text(make_run_config(data, output, SOLVER__CHECKPOINT_PERIOD=2).dump())
    with call_before_step(step, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))):
        return run_cli("train", config, "--output", output)


def run_cli_in_directory(directory, *arguments):
    os.chdir(directory)
    return run_cli(*arguments)
