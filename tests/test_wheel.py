"""GeCo as a user installs it: from a wheel, in a new environment, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from geco.config import flatten_config
from model_builders import make_micro_config

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's list of tracked files")


def run_process(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(directory):
    for name in run_process("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=directory)
    return next(directory.glob("dist/*.whl"))


def install_wheel(wheel, directory):
    """Install `wheel` in a new venv. Nested .pth files are ignored, which hides the editable checkout."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    run_process(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel, cwd=directory)
    packages = next(directory.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return python


def test_the_wheel_trains_the_demo_and_predicts(tmp_path):
    wheel = build_wheel(tmp_path / "source")
    project = tmp_path / "source" / "projects" / "GeCo"
    sources = {f"geco/{path.relative_to(project / 'geco')}" for path in (project / "geco").rglob("*.py")}
    configs = {f"geco/{path.relative_to(project)}" for path in project.rglob("*.yaml")}
    with zipfile.ZipFile(wheel) as archive:
        assert sources | configs <= set(archive.namelist())

    python = install_wheel(wheel, tmp_path / "environment")
    shutil.rmtree(tmp_path / "source")
    origin = run_process(
        python, "-c", "from importlib.util import find_spec; print(find_spec('geco').origin)", cwd=tmp_path
    )
    assert Path(origin.strip()).is_relative_to(tmp_path / "environment")

    micro = make_micro_config(SOLVER__MAX_ITER=2, DATASETS__TEST=["scenes_unknown"])
    key_prefixes = ("MODEL.", "INPUT.CROP.", "SOLVER.MAX_ITER", "DATASETS.TEST", "TEST.CALIBRATION_IMAGES")
    settings = [
        argument
        for key, value in flatten_config(micro)
        if key.startswith(key_prefixes)
        for argument in ("--set", key, value)
    ]
    geco = python.with_name("geco")
    run_process(geco, "train", "demo", "--output", "run", *settings, cwd=tmp_path)
    assert "AUROC" in (tmp_path / "run" / "results.json").read_text()

    Image.new("RGB", (75, 50), "grey").save(tmp_path / "street.jpg")
    run_process(geco, "predict", "run/model_final.pth", "street.jpg", "--output", "predicted", cwd=tmp_path)
    with Image.open(tmp_path / "predicted" / "labels" / "street.png") as labels:
        assert labels.size == (75, 50)
