"""Merging a config, the values stored with a model, and overrides into one frozen config."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from detectron2.config import CfgNode

from geco.config.loading import (
    ConfigSource,
    Overrides,
    ParsedConfig,
    Values,
    diff_configs,
    merge_layer,
    read_config,
    unflatten_config,
    validate_overrides,
)
from geco.config.schema import KEYS, NOVELTY, REQUIRED_SWITCHES, SIZE_KEYS, Role
from geco.errors import GeCoError

logger = logging.getLogger(__name__)

_CLASS_KEYS = ("MODEL.SEM_SEG_HEAD.NUM_CLASSES", "MODEL.SEM_SEG_HEAD.CLASS_NAMES")
# Chosen anew for each training set.
_DATA_KEYS = (*_CLASS_KEYS, "INPUT.RANGE", "INPUT.BANDS", "INPUT.MIRRORED_CLASSES", "SOLVER.COMPILE")
_SCALED_KEYS = (*SIZE_KEYS, "INPUT.CROP.SIZE", "TEST.WINDOW", "TEST.ONE_PASS_PIXELS")


class Mode(Enum):
    """What a stored config is used for, which decides the keys that it supplies."""

    TEST = auto()  # all but the overridden test-time keys
    BUILD = auto()  # those that the config leaves unset, and those that calibration depends on
    FINE_TUNE = auto()  # the architecture, or without a config the whole recipe
    RESUME = auto()  # all but those that the user has changed since


@dataclass(frozen=True)
class StoredConfig:
    """The config of a checkpoint or an exported file."""

    values: Mapping[str, Any]  # by dotted key, as stored
    path: object
    overridden: Mapping[str, Any] = field(default_factory=dict)  # see Checkpoint.overridden
    has_novelty: bool = True
    has_all_weights: bool = False
    fixed_keys: Collection[str] = ()  # that an exported graph cannot change

    @cached_property
    def portable_values(self) -> Values:
        """The validated values, without the device and without a backbone file that this machine lacks."""
        # A plug-in's key is unknown unless its module is imported, and then nothing reads it either.
        known = {key: value for key, value in self.values.items() if key in KEYS and key != "MODEL.DEVICE"}
        values = validate_overrides(known, self.path)
        if not os.path.isfile(values.get("MODEL.VIT.WEIGHTS", "")):
            values["MODEL.VIT.WEIGHTS"] = ""
        return values


def resolve_config(
    config: ParsedConfig | None,
    overrides: Overrides = (),
    stored: StoredConfig | None = None,
    mode: Mode = Mode.TEST,
) -> CfgNode:
    """Return a frozen config: `overrides` over `config` (or the defaults), completed from `stored` by `mode`.

    Raises a GeCoError for a value that contradicts `stored`, or that would have no effect on it.
    """
    parsed, overrides = config or read_config({}), validate_overrides(overrides)
    values = merge_layer(parsed.values, overrides)
    if stored:
        match mode:
            case Mode.TEST:
                values |= _select_test_values(stored, remove_size_limits(overrides))
            case Mode.BUILD:
                values |= _select_unset_values(stored, values)
            case Mode.FINE_TUNE:
                values |= _select_fine_tuning_values(stored, values, config, overrides)
            case Mode.RESUME:
                values |= _select_resumed_values(stored, config, overrides)
        if mode is not Mode.RESUME:  # a resumed run lists these with its other conflicts
            _require_architecture(stored, values)
        values["MODEL.VIT.PRETRAINED"] = not stored.has_all_weights
    cfg = CfgNode(unflatten_config(values))
    cfg.freeze()
    return cfg


def load_config(source: ConfigSource, overrides: Overrides = ()) -> CfgNode:
    """Load a validated, mutable config: the defaults, then `source` after its bases, then `overrides`."""
    cfg = resolve_config(read_config(source), overrides)
    cfg.defrost()
    return cfg


def add_geco_config(cfg: CfgNode) -> None:
    """Add GeCo's keys and defaults to Detectron2's `get_cfg()`."""
    cfg.set_new_allowed(True)
    cfg.merge_from_other_cfg(load_config({}))
    cfg.set_new_allowed(False)


def override_config(cfg: CfgNode, overrides: Overrides) -> CfgNode:
    """Return a frozen copy of `cfg` in which only the keys of `overrides` differ."""
    cfg = cfg.clone()
    for key, value in validate_overrides(overrides).items():
        *groups, leaf = key.split(".")
        reduce(getitem, groups, cfg)[leaf] = value
    cfg.freeze()
    return cfg


def remove_size_limits(overrides: Values) -> Values:
    """Extend test-time `overrides` so that an INPUT.SCALE holds at any size, unless they set limits."""
    if "INPUT.SCALE" not in overrides:
        return overrides
    if overrides["INPUT.SCALE"] == 0:
        raise GeCoError("The scale is 0. Pass a factor of the image size, such as 1, or omit it.")
    return {"INPUT.MIN_SIZE_TEST": 0, "INPUT.MAX_SIZE_TEST": 0, "INPUT.TYPICAL_SIZE": []} | overrides


def _select_test_values(stored: StoredConfig, overrides: Values) -> Values:
    for key, value in overrides.items():
        if value != stored.values.get(key):
            _require_effect(stored, key, {**stored.values, **overrides})
    if overrides.get("TEST.ANOMALY_SCORE") == NOVELTY and not stored.has_novelty:
        raise GeCoError(f"{stored.path} lacks the score {NOVELTY}. Run `geco calibrate` on it first.")
    test_overrides = {key: value for key, value in overrides.items() if Role.TEST in KEYS[key].role}
    return stored.portable_values | test_overrides


def _require_effect(stored: StoredConfig, key: str, values: Values) -> None:
    """Raise if inference would ignore a change of `key` to its entry in `values`."""
    role, switch = KEYS[key].role, REQUIRED_SWITCHES.get(key)
    if Role.TEST not in role:
        remedy = "Resume its finished run with that setting" if Role.CALIBRATION in role else "Omit it"
        raise GeCoError(f"{key} is read in training, and would not change a trained model. {remedy}.")
    if key in stored.fixed_keys:
        raise GeCoError(f"{key} is fixed in {stored.path}. Export the checkpoint again with that setting.")
    if switch and not values.get(switch):
        remedy = "Set that too" if Role.TEST in KEYS[switch].role else "This model lacks it, so omit the key"
        raise GeCoError(f"{key} has no effect without {switch} true. {remedy}.")
    if key == "MODEL.VIT.WEIGHTS" and values[key] and stored.has_all_weights:
        raise GeCoError(f"{stored.path} holds all its weights, so {key} has no effect. Omit it.")


def _select_unset_values(stored: StoredConfig, values: Values) -> Values:
    chosen_keys = () if values["INPUT.SCALE"] else (*SIZE_KEYS, "INPUT.TYPICAL_SIZE")  # training chose them
    return {
        key: value
        for key, value in stored.portable_values.items()
        if key in chosen_keys or values[key] == KEYS[key].unset or KEYS[key].role == Role.CALIBRATION
    }


def _select_fine_tuning_values(
    stored: StoredConfig, values: Values, config: ParsedConfig | None, overrides: Values
) -> Values:
    inherited = dict(stored.portable_values)
    if config:
        keys = [key for key in inherited if Role.ARCHITECTURE in KEYS[key].role]
    else:
        excluded_roles = Role.INPUTS | Role.MACHINE
        keys = [key for key in inherited if not (KEYS[key].role & excluded_roles or key in _DATA_KEYS)]
        if not stored.has_novelty:
            keys.remove("TEST.ANOMALY_SCORE")
        if overrides.keys().isdisjoint(SIZE_KEYS):
            inherited |= _reset_scale(stored)
    user_keys = {*overrides, *(config.user_keys if config else ())}
    selected = {
        key: inherited[key]
        for key in (*keys, "MODEL.VIT.WEIGHTS")
        if key not in user_keys or values[key] == KEYS[key].unset
    }
    replaced = [key for key, value in selected.items() if values[key] not in (value, KEYS[key].unset)]
    if config and replaced:
        logger.info("Taken from %s instead of the config: %s.", stored.path, ", ".join(replaced))
    return selected


def _reset_scale(stored: StoredConfig) -> Values:
    """Return the values that undo `choose_scale`, so that it applies to new data with the original sizes."""
    original = {key: value for key in _SCALED_KEYS if (value := stored.overridden.get(key)) is not None}
    # Without FOLLOW_SMALL_IMAGES, as in the paper's configs, training would ignore the chosen factor.
    return original | {"INPUT.SCALE": 0.0, "INPUT.FOLLOW_SMALL_IMAGES": True}


def _select_resumed_values(stored: StoredConfig, config: ParsedConfig | None, overrides: Values) -> Values:
    """Select the run's values, but for `overrides` and the keys edited in `config` since the run began."""
    selected = {key: value for key, value in stored.portable_values.items() if key not in _CLASS_KEYS}
    file_values, user_keys = (config.values, config.user_keys) if config else ({}, set())
    for key, (file_value, run_value) in diff_configs(file_values, selected).items():
        if file_value == KEYS[key].unset:
            continue
        is_solver_key = Role.SOLVER in KEYS[key].role
        was_overridden = key in stored.overridden and stored.overridden[key] in (None, file_value)
        # These defaults may differ between releases.
        is_default = (is_solver_key or key == "TEST.ANOMALY_SCORE") and key not in user_keys
        if not (was_overridden or is_default):
            selected[key] = file_value
        elif is_solver_key and key not in overrides:
            logger.info("The run keeps its stored %s of %s. To change that, use --set.", key, run_value)
    overridden_keys = {key for key, value in overrides.items() if value != KEYS[key].unset}
    return {key: value for key, value in selected.items() if key not in overridden_keys}


def _require_architecture(stored: StoredConfig, values: Values) -> None:
    conflicts = [
        f"{key} is {actual} in the config and {expected} in the checkpoint"
        for key, (actual, expected) in diff_configs(values, stored.portable_values).items()
        if Role.ARCHITECTURE in KEYS[key].role
    ]
    if conflicts:
        raise GeCoError(
            f"{stored.path} does not fit the config: {'; '.join(conflicts)}. "
            "Use the config that it was trained with."
        )
