"""A training command's arguments, and the run's config that follows from them."""

import os
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from geco.checkpoint import Checkpoint
from geco.config import (
    SIZE_KEYS,
    ConfigSource,
    Mode,
    Values,
    diff_configs,
    override_config,
    read_config,
    resolve_config,
)
from geco.data.catalog import parse_dataset_name
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError


@dataclass(frozen=True)
class RunSettings:
    cfg: CfgNode
    overridden: Values  # see Checkpoint.overridden
    initial_checkpoint: Checkpoint | None  # the run's latest, or else the one to fine-tune
    fits_sizes: bool  # the sizes are yet to be fitted to the training images
    keeps_crop: bool


class TrainingRequest:
    """A config, if any, and the `overrides` beside it.

    With `drop_test_sets`, a new run ignores the config's test sets, which belong to other training data.
    """

    def __init__(
        self,
        config: ConfigSource | None,
        overrides: Values,
        resume: bool,
        overwrite: bool,
        drop_test_sets: bool = False,
    ) -> None:
        self.config, self.overrides, self.resume, self.overwrite = config, overrides, resume, overwrite
        self._new_run_overrides: Values = {"DATASETS.TEST": []} if drop_test_sets else {}
        self._parsed = read_config({} if config is None else config)
        self._requested = self._parsed.values | overrides
        self.output_directory = Path(self._requested["OUTPUT_DIR"])
        self.device: str = self._requested["MODEL.DEVICE"]

    def resolve_settings(self, resumed: Checkpoint | None, device: str) -> RunSettings:
        config = None if self.config is None else self._parsed
        initial = resumed
        if resumed:
            cfg = resolve_config(config, self.overrides, resumed.stored_config, Mode.RESUME)
            cfg = override_config(cfg, self._resolve_dataset_paths(cfg, resumed))
        elif (weights := self._requested["MODEL.WEIGHTS"]) or config:
            initial = Checkpoint.load(weights) if weights else None
            stored = initial.stored_config if initial else None
            cfg = resolve_config(config, self._new_run_overrides | self.overrides, stored, Mode.FINE_TUNE)
        else:
            return self._make_restart_request().resolve_settings(None, device)

        if config:
            overridden = {key: value for key, (value, _) in diff_configs(config.values, cfg).items()}
        else:
            overridden = (resumed.overridden if resumed else {}) | dict.fromkeys(self.overrides)
        # A requested scale raises the size limits, unless sizes come with it. A complete config has sizes.
        user_keys = self._parsed.user_keys | self.overrides.keys()
        scale_keys = self.overrides.keys() if "INPUT.SCALE" in self.overrides else user_keys
        raises_limits = "INPUT.SCALE" in scale_keys and scale_keys.isdisjoint(SIZE_KEYS)
        fits_sizes = not resumed and (raises_limits or not cfg.INPUT.SCALE)
        cfg = override_config(cfg, {"OUTPUT_DIR": self.output_directory, "MODEL.DEVICE": device})
        return RunSettings(cfg, overridden, initial, fits_sizes, keeps_crop="INPUT.CROP.SIZE" in user_keys)

    def _make_restart_request(self) -> TrainingRequest:
        """Restart a run that stopped before its first checkpoint from the config that it saved."""
        config_path = RunDirectory(self.output_directory).config_path
        if not (self.resume and config_path.is_file()):
            reason = f"{self.output_directory} holds no run to resume. " if self.resume else ""
            raise GeCoError(f"{reason}Name a config: a YAML file, or a shipped one such as tiny.")
        return TrainingRequest(config_path, self.overrides, self.resume, self.overwrite)

    def _resolve_dataset_paths(self, cfg: CfgNode, resumed: Checkpoint) -> Values:
        """Resolve the stored dataset paths against the run's first working directory, if they exist there."""

        def resolve_path(name: str) -> str:
            path = os.path.join(resumed.working_folder, name)
            exists = os.path.exists(parse_dataset_name(path)[0])
            differs = os.path.realpath(path) != os.path.realpath(name)
            return path if name and exists and differs and name not in DatasetCatalog else name

        return {
            f"DATASETS.{key}": list(map(resolve_path, names))
            if isinstance(names, list)
            else resolve_path(names)
            for key, names in resumed.config["DATASETS"].items()
            if f"DATASETS.{key}" not in self.overrides and cfg.DATASETS.get(key) == names
        }
