"""The files of a study's run, and whether an existing run still matches its config and data."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geco.config import KEYS, Role, diff_configs, validate_overrides
from geco.errors import GeCoError
from geco.utils.io import compute_file_digest
from geco.utils.io.plain_yaml import read_yaml

logger = logging.getLogger(__name__)

CONFIG_FILE, INPUTS_FILE = "study_config.yaml", "study_inputs.json"


@dataclass(frozen=True)
class Run:
    variant: str
    seed: int
    directory: Path
    config: dict[str, Any]
    get_fingerprint: Callable[[str], str]  # of a dataset name; the runs of a study share its cache

    @property
    def results_file(self) -> Path:
        return self.directory / "results.json"

    @property
    def log_file(self) -> Path:
        return self.directory / "console.log"

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    def compute_input_digests(self) -> dict[str, str]:
        """Return the digests of the datasets and of the initial checkpoint, by name."""
        datasets, weights = self.config["DATASETS"], self.config["MODEL"]["WEIGHTS"]
        digests = {name: self.get_fingerprint(name) for name in (*datasets["TRAIN"], *datasets["TEST"])}
        return digests | ({weights: compute_file_digest(Path(weights))} if os.path.isfile(weights) else {})

    def list_changes(self) -> list[str]:
        """Describe how the config and inputs differ from those of the stored results or checkpoints."""
        if not (self.results_file.exists() or any(self.directory.glob("*.pth"))):
            return []
        config_file, inputs_file = self.directory / CONFIG_FILE, self.directory / INPUTS_FILE
        if missing := [f"{path.name} is missing" for path in (config_file, inputs_file) if not path.exists()]:
            return missing
        stored_config = validate_overrides(read_yaml(config_file), config_file)
        if changes := [
            f"{key} was {old} and is now {new}"
            for key, (old, new) in diff_configs(stored_config, self.config).items()
            if Role.MACHINE not in KEYS[key].role
        ]:
            return changes
        try:
            stored, current = json.loads(inputs_file.read_bytes()), self.compute_input_digests()
        except GeCoError as error:  # tables can be written on a machine without the data
            logger.warning("%s is kept, though its data cannot be compared: %s", self.directory, error)
            return []
        return [f"{name} has changed" for name in current if name in stored and current[name] != stored[name]]
