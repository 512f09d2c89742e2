"""Locks on output directories, groups of files, and the partial files of killed commands."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from geco import GeCoError, Segmenter, evaluate
from geco.evaluation.results import write_results
from geco.utils.io import OutputManifest, lock, lock_directory, open_manifest
from killed_commands import run_until_first_fsync
from prediction_builders import read_directory_files
from run_builders import run_cli, start_process, write_blocks_dataset

# Holds the lock of argv[1] until it is killed. flock fails with the errno argv[2], unless that is 0.
HOLDER_SCRIPT = """
import fcntl, pathlib, socket, sys
from geco.utils.io import lock

def fail(*_):
    raise OSError(int(sys.argv[2]), "")

if int(sys.argv[2]):
    fcntl.flock = fail
if sys.argv[3] == "remote":
    socket.gethostname = lambda: "another-host"
lock._LEASE_SECONDS, lock._HEARTBEAT_SECONDS = float(sys.argv[4]), 0.02
with lock.lock_directory(pathlib.Path(sys.argv[1]), ""):
    print(flush=True)
    sys.stdin.read()
"""
COMMANDS = {
    "predict": "predict model.pth data/images --output out",
    "eval": "eval model.pth data --output out",
    "compare": "compare model.pth --data data --images 1 --output out",
}


@pytest.fixture
def workspace(tmp_path, monkeypatch, micro_checkpoint):
    monkeypatch.chdir(tmp_path)
    write_blocks_dataset(tmp_path / "data", count=1)
    shutil.copy(micro_checkpoint, "model.pth")


def raise_os_error(number):
    raise OSError(number, os.strerror(number))


def fail_call(monkeypatch, name, failing_index):
    """Make one call of `os.NAME` fail as on a full disk."""
    function, call_indices = getattr(os, name), iter(range(1000))
    monkeypatch.setattr(
        os,
        name,
        lambda *args: (
            raise_os_error(errno.ENOSPC) if next(call_indices) == failing_index else function(*args)
        ),
    )


@pytest.mark.parametrize(
    ("flock_errno", "host"),
    [(0, "local"), (errno.ENOSYS, "local"), (errno.ENOLCK, "local"), (errno.EOPNOTSUPP, "remote")],
)
def test_a_lock_holds_on_every_file_system_until_its_process_is_killed(
    tmp_path, monkeypatch, flock_errno, host
):
    lease_seconds = 2 if host == "remote" else 600
    monkeypatch.setattr(lock, "_LEASE_SECONDS", lease_seconds, raising=False)
    if flock_errno:
        monkeypatch.setattr(fcntl, "flock", lambda *_: raise_os_error(flock_errno))
    arguments = [sys.executable, "-c", HOLDER_SCRIPT, tmp_path, str(flock_errno), host, str(lease_seconds)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(GeCoError, match="In use"), lock_directory(tmp_path, "In use"):
            pass
        holder.kill()
    with lock_directory(tmp_path, ""):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", COMMANDS)
def test_only_a_second_command_of_the_same_name_is_rejected(workspace, monkeypatch, capsys, first):
    def run_other_commands(*args, **kwargs):
        monkeypatch.setattr(Segmenter, "load", load)
        statuses.update({name: run_cli(*command.split()) for name, command in COMMANDS.items()})
        return load(*args, **kwargs)

    load, statuses = Segmenter.load, {}
    monkeypatch.setattr(Segmenter, "load", run_other_commands)
    with lock_directory(Path("out"), "A training run"):
        assert run_cli(*COMMANDS[first].split()) == 0
    assert statuses == {name: int(name == first) for name in COMMANDS}
    assert f"Another `geco {first}` is writing in out" in capsys.readouterr().err


def test_single_file_commands_can_write_to_the_same_directory(tmp_path):
    with (
        open_manifest(tmp_path, "export", False, "a.onnx") as first,
        first.stage_files([tmp_path / "a.onnx"], "") as partial_paths,
    ):
        partial_paths[tmp_path / "a.onnx"].write_text("a")
        with open_manifest(tmp_path, "export", False, "b.onnx") as second:
            second.write_files({tmp_path / "b.onnx": b"b"}, "")
        with (
            pytest.raises(GeCoError, match=r"writing a\.onnx"),
            open_manifest(tmp_path, "export", False, "a.onnx"),
        ):
            pass
    assert [path.read_text() for path in sorted(tmp_path.glob("*.onnx"))] == ["a", "b"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("function_name", "failing_index"), [("fsync", 2), ("replace", 1), ("replace", 4)])
def test_a_full_disk_leaves_the_previous_evaluation_intact(
    workspace, monkeypatch, overwrite, function_name, failing_index
):
    evaluate("model.pth", "data", "out")
    expected = read_directory_files(Path("out"))
    fail_call(monkeypatch, function_name, failing_index)
    with pytest.raises(GeCoError, match=os.strerror(errno.ENOSPC)):
        evaluate("model.pth", "./data", "out", overwrite=overwrite)
    assert read_directory_files(Path("out")) | {".geco-eval": b""} == expected | {".geco-eval": b""}


def test_results_without_tables_back_up_the_previous_tables(workspace):
    evaluate("model.pth", "data", "out")
    write_results({"obstacles": {"AUROC": 50.0}}, OutputManifest(Path("out"), "eval"), {})
    assert sorted(path.name for path in Path("out").glob("*.csv")) == ["confusion-1.csv", "per_image-1.csv"]
    assert list(json.loads(Path("out/results-1.json").read_text())) == ["data"]


@pytest.mark.parametrize("name", ["predict", "eval"])
def test_a_rerun_removes_the_partial_files_of_a_killed_command(workspace, name):
    with start_process(run_until_first_fsync, Path.cwd(), *COMMANDS[name].split()) as child:
        child.join(300)
        assert child.exitcode == -signal.SIGKILL
    assert list(Path("out").rglob(".*.partial"))
    for kind in ("images", "labels"):  # so that the rerun writes other files
        Path("data", kind, "0.png").rename(Path("data", kind, "1.png"))
    Path("out/.notes.partial").write_text("the user's")
    assert run_cli(*COMMANDS[name].split()) == 0
    assert list(Path("out").rglob(".*.partial")) == [Path("out/.notes.partial")]
