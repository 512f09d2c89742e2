"""Environments without Detectron2, and systems without POSIX."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from geco import GeCoError
from geco.engine.signals import handle_stop_signals
from geco.utils.io import require_writable

PROJECT = Path(__file__).parents[1] / "projects/GeCo"
RUN_SCRIPT = "runpy.run_path({!r}, run_name='__main__')"
RUN_CLI = "runpy.run_module('geco', run_name='__main__')"
INSTALL_COMMAND = "pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"


def run_without_module(module, code, *arguments):
    script = f"import runpy, sys; sys.modules[{module!r}] = None; {code}"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (RUN_CLI, "check data"),
        (RUN_SCRIPT.format(str(PROJECT / "train_net.py")), "check data"),
        (RUN_SCRIPT.format(str(PROJECT / "demo.py")), "--config-file a.yaml --input a.png --output out"),
    ],
    ids=["geco", "train_net", "demo"],
)
def test_a_command_without_detectron2_prints_the_install_command(code, arguments):
    result = run_without_module("detectron2", code, *arguments.split())
    assert result.returncode == 1 and INSTALL_COMMAND in result.stderr and "Traceback" not in result.stderr


def test_an_import_without_detectron2_gives_the_install_command():
    assert INSTALL_COMMAND in run_without_module("detectron2", "from geco import train").stderr


def test_help_needs_no_fcntl():
    assert "usage:" in run_without_module("fcntl", RUN_CLI, "--help").stdout


def test_stop_signals_need_no_sighup(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    received = []
    with handle_stop_signals(received.append):
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]


def test_the_name_length_check_needs_no_pathconf(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pathconf")
    require_writable([tmp_path / "results.json"])
    with pytest.raises(GeCoError, match="too long"):
        require_writable([tmp_path / ("x" * 300)])
