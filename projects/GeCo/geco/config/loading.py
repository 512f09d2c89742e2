"""Reading and validating config files and overrides. Nothing in a config is ever executed."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from pydantic import ValidationError

from geco.config.schema import ADDED_DEFAULTS, KEYS, SIZE_KEYS
from geco.config.validation import format_requirement, get_adapter
from geco.errors import GeCoError
from geco.utils.devices import get_default_device
from geco.utils.io.plain_yaml import is_blank, read_yaml

CONFIG_DIR = Path(str(files("geco.configs")))

Values = dict[str, Any]  # by dotted key
ConfigSource = str | Path | Mapping[str, Any]  # a YAML file, a shipped config's name, or values
Overrides = Mapping[str, Any] | Iterable[tuple[str, Any]]  # by dotted key; a value may be unparsed text


@dataclass(frozen=True)
class ParsedConfig:
    values: Values  # of every key
    user_keys: set[str]  # that the user wrote, as opposed to those from a shipped config


def read_config(source: ConfigSource) -> ParsedConfig:
    """Merge the defaults, each `_BASE_` of `source`, and `source` itself."""
    values = _read_defaults() | validate_overrides(ADDED_DEFAULTS) | {"MODEL.DEVICE": get_default_device()}
    user_keys: set[str] = set()
    for is_shipped, layer in _iterate_layers(source):
        values = merge_layer(values, layer)
        if not is_shipped:
            user_keys.update(layer)
    return ParsedConfig(values, user_keys)


def merge_layer(values: Values, layer: Values) -> Values:
    """Merge `layer` over `values`. A key of SIZE_KEYS in `layer` turns INPUT.SCALE 0 (automatic) into 1."""
    fixes_scale = not values["INPUT.SCALE"] and any(key in layer for key in SIZE_KEYS)
    return values | ({"INPUT.SCALE": 1.0} if fixes_scale else {}) | layer


def validate_overrides(overrides: Overrides, origin: object = "the overrides") -> Values:
    """Convert each value to its key's type. Errors for an unknown key or an invalid value name `origin`."""
    values = {}
    for key, value in flatten_config(overrides) if isinstance(overrides, Mapping) else overrides:
        if key in KEYS:
            try:
                values[key] = get_adapter(KEYS[key].annotation).validate_python(value)
            except ValidationError as error:
                requirement = format_requirement(error.errors()[0])
                raise GeCoError(f"{key} is {value!r} in {origin}, but must be {requirement}.") from error
        elif not (members := [known for known in KEYS if known.startswith(f"{key}.")]):
            hint = "Base-GeCo.yaml lists the keys; a custom key needs --import."
            if matches := difflib.get_close_matches(key.upper(), KEYS, n=1):
                hint = f"Did you mean {matches[0]}?"
            raise GeCoError(f"Unknown config key {key} in {origin}. {hint}")
        elif value is not None:  # None is a group whose lines are all commented out
            raise GeCoError(f"{key} in {origin} is a group. Set one of its keys, such as {members[0]}.")
    return values


def parse_key_value_pairs(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Parse Detectron2's `KEY VALUE KEY VALUE ...` arguments as overrides."""
    if len(arguments) % 2:
        raise GeCoError(f"Overrides are KEY VALUE pairs, but `{' '.join(arguments)}` has an odd length.")
    return list(zip(arguments[::2], arguments[1::2], strict=True))


def find_yaml(name: str | Path, kind: str, list_shipped: Callable[[], list[str]]) -> Path:
    """Find a user's file, or else a shipped one. `kind` and `list_shipped` serve the error message."""
    for path in (Path(name), CONFIG_DIR / f"{name}.yaml", CONFIG_DIR / name):
        if os.path.isfile(path):
            return path
    raise GeCoError(f"No {kind} {name}. Pass a YAML file or one of: {', '.join(list_shipped())}.")


def list_shipped_configs() -> list[str]:
    """List the names that every command accepts instead of a config file."""
    names = (path.relative_to(CONFIG_DIR).with_suffix("").as_posix() for path in CONFIG_DIR.rglob("*.yaml"))
    return sorted(name for name in names if "Base-" not in name and not name.startswith("studies/"))


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested `values` as (dotted key, value) pairs, with tuples as lists."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def unflatten_config(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *groups, leaf = key.split(".")
        node = nested
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = value
    return nested


def convert_to_dict(cfg: CfgNode) -> dict[str, Any]:
    """Convert `cfg` to built-in types, which `torch.load(weights_only=True)` accepts."""
    return yaml.safe_load(cfg.dump())


def diff_configs(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key that `first` and `second` have in common and disagree on."""
    other = dict(flatten_config(second))
    return {
        key: (value, other[key]) for key, value in flatten_config(first) if other.get(key, value) != value
    }


@cache
def _read_defaults() -> Values:
    return validate_overrides(read_yaml(CONFIG_DIR / "Base-GeCo.yaml"))


def _iterate_layers(source: ConfigSource, children: tuple[str, ...] = ()) -> Iterator[tuple[bool, Values]]:
    """Yield (is_shipped, values) for each `_BASE_` from the root down, and then for `source` itself."""
    if isinstance(source, Mapping):
        # GeCo reads few of Detectron2's keys. The others are accepted at their defaults.
        defaults = dict(flatten_config(get_cfg())) if isinstance(source, CfgNode) else {}
        pairs = flatten_config(source)
        pairs = ((key, value) for key, value in pairs if key in KEYS or defaults.get(key, ()) != value)
        yield False, validate_overrides(pairs, "the config")
        return
    path = find_yaml(source, "config", list_shipped_configs)
    real_path = os.path.realpath(path)
    if real_path in children:
        raise GeCoError(f"{path} inherits from itself. Point _BASE_ at another config.")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise GeCoError(f"{path} is not a config: expected `KEY: value` lines, such as `_BASE_: tiny`.")
    if not is_blank(base := values.pop("_BASE_", None)):
        sibling = path.parent / str(base)
        name = sibling if os.path.isfile(sibling) else str(base)
        try:
            parent = find_yaml(name, "config", list_shipped_configs)
        except GeCoError as error:
            raise GeCoError(f"_BASE_ in {path}: {error}") from error
        yield from _iterate_layers(parent, (*children, real_path))
    pairs = ((key, None if is_blank(value) else value) for key, value in flatten_config(values))
    yield Path(real_path).is_relative_to(CONFIG_DIR.resolve()), validate_overrides(pairs, path)
