"""The files of a training run."""

import os
from pathlib import Path

from geco.checkpoint import Checkpoint
from geco.errors import GeCoError
from geco.evaluation.tables import list_written_tables
from geco.utils.io import OutputManifest, backup_file, has_manifest

_INPUT_ID = "this run"  # stored in the manifest; constant, because a directory holds one run


class RunDirectory:
    """The methods that write require the directory's lock, and a previous call of `open_manifest`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.final_path = self.path / "model_final.pth"
        self.config_path = self.path / "config.yaml"
        self.log_path = self.path / "log.txt"  # append-only, so it is not in the manifest
        self.metrics_path = self.path / "metrics.json"
        self.curves_path = self.path / "curves.png"
        self.results_path = self.path / "results.json"

    def list_checkpoints(self) -> list[Path]:
        """Return the resumable checkpoints, oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))

    def find_latest_checkpoint(self) -> Path | None:
        """Return the newest resumable checkpoint, or else the final one, if it exists."""
        fallback = self.final_path if os.path.lexists(self.final_path) else None
        return max(self.list_checkpoints(), default=fallback)

    def has_run(self) -> bool:
        """Return whether a run has started here, even one without a checkpoint."""
        return self.find_latest_checkpoint() is not None or has_manifest(self.path, "train")

    def open_manifest(self, is_resumed: bool, overwrite: bool, weights: str) -> OutputManifest:
        """Raise unless the run may write its files. `weights` is an input, which it must not replace."""
        if not (is_resumed or overwrite) and (latest := self.find_latest_checkpoint()):
            raise GeCoError(
                f"{self.path} already holds a run, with {latest}. Add --resume to continue it, "
                "choose another --output, or add --overwrite to replace it."
            )
        self._manifest = OutputManifest(self.path, "train", overwrite, adopt=is_resumed)
        self._replaces_run = overwrite and not is_resumed
        paths = [self.config_path, self.metrics_path, self.curves_path, self.final_path]
        targets = dict.fromkeys(paths if is_resumed else paths + self.list_checkpoints(), _INPUT_ID)
        self._manifest.check_writable(targets, [Path(weights)] if weights and not is_resumed else [])
        return self._manifest

    def remove_stale_outputs(self, config: object = None) -> None:
        """Remove earlier results and a replaced run. Back up `config` if it is a user's `config.yaml`."""
        manifest = self._manifest
        manifest.write_files({}, _INPUT_ID, [*list_written_tables(manifest), self.results_path], backup=True)
        is_input = isinstance(config, str | Path) and Path(config).resolve() == self.config_path.resolve()
        if is_input and not manifest.is_unmodified(self.config_path, _INPUT_ID):
            backup_file(self.config_path)
        if self._replaces_run:
            manifest.write_files({}, _INPUT_ID, [*self.list_checkpoints(), self.final_path, self.curves_path])

    def write_file(self, path: Path, content: bytes | memoryview) -> None:
        self._manifest.write_files({path: content}, _INPUT_ID, append_only=path == self.metrics_path)

    def save_checkpoint(self, checkpoint: Checkpoint, steps_done: int, keep_count: int) -> None:
        """Write `checkpoint`, then delete those that the run wrote before the last `keep_count`."""
        self.write_file(newest := self.path / f"model_{steps_done:07d}.pth", checkpoint.to_bytes())
        for stale_path in [path for path in self.list_checkpoints() if path <= newest][:-keep_count]:
            if self._manifest.is_unmodified(stale_path, _INPUT_ID):
                stale_path.unlink()
