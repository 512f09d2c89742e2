"""`make env`, with stubs for the programs that it calls."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detectron2.utils.collect_env import collect_env_info

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# Logs its call, fails if it matches $FAIL, and for `venv` or `create` copies itself into a new environment.
STUB_SCRIPT = """#!/bin/sh
echo "$* | GPUs=${CUDA_VISIBLE_DEVICES-all} | $PATH" >> calls.txt
PACKAGE=.venv/package/lib/python3.13/site-packages/detectron2
case "$*" in
    $FAIL) exit 1;;
    *--no-deps*) mkdir -p $PACKAGE; touch $PACKAGE/__init__.py $PACKAGE/_C.so;;
    "-m venv"*|create*) mkdir -p .venv/bin .venv/lib/python3.14/site-packages; cp "$0" .venv/bin/python;;
esac
echo "GPU 0"
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", ".python-version", "requirements.txt", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / "bin").mkdir()
    (tmp_path / "calls.txt").touch()
    for tool in ("make", "sh", "cat", "grep", "rm", "mv", "mkdir", "cp", "touch"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run_make(*programs, fail="never"):
        for program in programs:
            (tmp_path / "bin" / program).write_text(STUB_SCRIPT)
            (tmp_path / "bin" / program).chmod(0o755)
        environment = {"PATH": str(tmp_path / "bin"), "FAIL": fail}
        result = subprocess.run(
            ["make", "env"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return result.returncode, result.stdout, (tmp_path / "calls.txt").read_text()

    return run_make


def test_an_old_python_is_rejected_before_anything_is_built(make, tmp_path):
    status, stdout, calls = make("python3", fail="*version_info*")
    assert status and "needs Python 3.14" in stdout
    assert "pip" not in calls and not (tmp_path / ".venv").exists()


def write_interpreter(path, version):
    """Write a stub that runs `-c CODE` in a real interpreter, whose `sys.version_info` is `version`."""
    run_code = f'exec {sys.executable} -S -c "import sys; sys.version_info = {version}; $2"'
    path.write_text(STUB_SCRIPT.replace("PACKAGE=", f'[ "$1" = -c ] && {run_code}\nPACKAGE=', 1))
    path.chmod(0o755)


@pytest.mark.parametrize("minor_version", [13, 14, 15])
def test_only_the_pinned_python_version_is_accepted(make, tmp_path, minor_version):
    write_interpreter(tmp_path / "bin/python3", (3, minor_version, 2))
    status, _, calls = make()
    assert (status == 0) == ("pip" in calls) == (tmp_path / ".venv").exists() == (minor_version == 14)


def test_an_environment_is_rebuilt_only_if_it_has_another_python_version(make, tmp_path):
    write_interpreter(tmp_path / "bin/python3", (3, 14, 2))
    make()
    assert make()[2].count("-m venv") == 1
    write_interpreter(tmp_path / ".venv/bin/python", (3, 15, 0))
    status, _, calls = make()
    assert status == 0 and calls.count("-m venv") == 2


def test_a_missing_wheel_is_detected_before_detectron2_is_built(make, tmp_path):
    status, _, calls = make("python3", fail="*export*")
    assert status and "detectron2.git" not in calls and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("program", ["python3", "micromamba"])
def test_an_environment_of_the_users_is_kept(make, tmp_path, program):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/mine").touch()
    status, stdout, _ = make(program)
    assert status and "did not make" in stdout and (tmp_path / ".venv/mine").exists()


def test_a_failed_build_leaves_nothing_and_the_next_builds_no_cuda_operators(make, tmp_path):
    assert make("python3", fail="*detectron2.git*")[0] and not (tmp_path / ".venv").exists()
    status, _, calls = make()
    assert status == 0 and "detectron2.git | GPUs= |" in calls


def test_a_gpu_gets_what_triton_builds_with(make, tmp_path):
    status, _, calls = make("micromamba", "nvidia-smi")
    assert status == 0 and "python=3.14 pip gcc" in calls
    assert f"| {tmp_path / '.venv/bin'}:" in calls


def test_conda_gives_detectron2_without_its_compiled_module(make, tmp_path):
    assert make("micromamba")[0] == 0
    installed = tmp_path / ".venv/lib/python3.14/site-packages/detectron2"
    assert {path.name for path in installed.iterdir()} == {"__init__.py", "_C.py"}


def test_detectron2_can_report_its_environment():
    assert torch.__version__ in collect_env_info()
