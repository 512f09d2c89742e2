"""Resolving a config against stored values and overrides."""

import numpy as np
import pytest

from geco.config import (
    Mode,
    StoredConfig,
    flatten_config,
    load_config,
    override_config,
    read_config,
    resolve_config,
)
from geco.errors import GeCoError


def make_stored_config(overrides=(), **fields):
    values = dict(flatten_config(load_config("tiny", {"INPUT.MIN_SIZE_TEST": 100, **dict(overrides)})))
    return StoredConfig(values, "model.pth", **fields)


def test_resolved_configs_are_frozen_and_loaded_ones_are_not():
    cfg = load_config("tiny")
    cfg.SOLVER.MAX_ITER = 5
    derived = override_config(cfg, {"OUTPUT_DIR": "2024"})
    assert (derived.SOLVER.MAX_ITER, derived.OUTPUT_DIR, cfg.OUTPUT_DIR) == (5, "2024", "runs/geco")
    for frozen in (derived, resolve_config(read_config("tiny"))):
        with pytest.raises(AttributeError, match="immutable"):
            frozen.SOLVER.MAX_ITER = 6


def test_configs_share_no_list():
    load_config({}).INPUT.CROP.SIZE.append(1)
    assert load_config({}).INPUT.CROP.SIZE == [512, 512]


def test_a_list_override_may_be_an_array():
    assert load_config({}, {"INPUT.RANGE": np.array([10, 4095])}).INPUT.RANGE == [10, 4095]


def test_a_test_time_scale_removes_the_limits_that_are_not_overridden():
    cfg = resolve_config(None, {"INPUT.SCALE": 2, "INPUT.MAX_SIZE_TEST": 900}, make_stored_config())
    assert (cfg.INPUT.SCALE, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST) == (2, 0, 900)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"SOLVER.BASE_LR": 1}, "SOLVER.BASE_LR is read in training"),
        ({"TEST.AUG.FLIP": False}, "without TEST.AUG.ENABLED true. Set that too"),
        ({"TEST.SNAP_TO_EDGES": True}, "without MODEL.REFINER.ENABLED true. This model lacks it"),
        ({"TEST.WINDOW": [64, 64]}, "TEST.WINDOW is fixed in model.pth"),
        ({"MODEL.VIT.WEIGHTS": "other.pth"}, "holds all its weights"),
        ({"INPUT.SCALE": 0}, "The scale is 0"),
    ],
)
def test_an_override_without_effect_is_an_error(overrides, message):
    stored = make_stored_config(fixed_keys=["TEST.WINDOW"], has_all_weights=True)
    with pytest.raises(GeCoError, match=message):
        resolve_config(None, overrides, stored, Mode.TEST)


def test_an_override_may_repeat_a_stored_value_or_come_with_its_switch():
    overrides = {"SOLVER.BASE_LR": 0.001, "TEST.AUG.FLIP": False, "TEST.AUG.ENABLED": True}
    assert resolve_config(None, overrides, make_stored_config(), Mode.TEST).TEST.AUG.FLIP is False


def test_resuming_takes_edits_and_overrides_but_keeps_earlier_overrides():
    run_values = {"SOLVER.BASE_LR": 0.5, "SOLVER.WEIGHT_DECAY": 0.5, "SOLVER.POLY_LR_POWER": 2}
    stored = make_stored_config(run_values | {"SOLVER.MAX_ITER": 70}, overridden={"SOLVER.BASE_LR": 0.1})
    config = read_config({"SOLVER.BASE_LR": 0.1, "SOLVER.WEIGHT_DECAY": 0.2})
    overrides = {"SOLVER.WARMUP_FRACTION": 0.4, "SOLVER.MAX_ITER": 0}
    solver = resolve_config(config, overrides, stored, Mode.RESUME).SOLVER
    assert (solver.BASE_LR, solver.WEIGHT_DECAY, solver.POLY_LR_POWER) == (0.5, 0.2, 2)
    assert (solver.WARMUP_FRACTION, solver.MAX_ITER) == (0.4, 70)
