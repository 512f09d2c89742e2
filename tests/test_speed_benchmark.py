"""The benchmark runs, and GeCo and the peer train equally many parameters."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from model_builders import MICRO


@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads memory from /proc.")
def test_rows_are_measured_and_a_failing_one_does_not_end_the_run(tmp_path):
    saved = tmp_path / "rows.json"
    rows = ["defaults", "image", "regularizer", "--rounds", "2", "--models", "missing", MICRO]
    command = [sys.executable, "-m", "benchmarks", *rows, "--json", saved]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    entries = {entry["row"]: entry for entry in json.loads(saved.read_text())}
    failed = [name for name, entry in entries.items() if "error" in entry]
    assert failed == ["defaults (missing)", "image (missing)", "regularizer (missing)"], result.stderr
    assert result.returncode == 1
    geco, peer = entries[f"defaults ({MICRO})"]["measurements"]
    assert geco["metadata"]["parameters"] == peer["metadata"]["parameters"] > 0
    assert len(geco["seconds"]) == len(peer["seconds"]) == 2
    assert "| micro | 128×256 image" in result.stdout
