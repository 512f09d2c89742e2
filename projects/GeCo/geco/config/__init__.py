"""Configs: their schema, reading them, and resolving them against a stored model."""

from geco.config.loading import (
    CONFIG_DIR,
    ConfigSource,
    Overrides,
    Values,
    convert_to_dict,
    diff_configs,
    find_yaml,
    flatten_config,
    parse_key_value_pairs,
    read_config,
    unflatten_config,
    validate_overrides,
)
from geco.config.resolution import (
    Mode,
    StoredConfig,
    add_geco_config,
    load_config,
    override_config,
    remove_size_limits,
    resolve_config,
)
from geco.config.schema import (
    CLASS_MEANS_KEY,
    KEYS,
    NOVELTY,
    REQUIRED_SWITCHES,
    SIZE_KEYS,
    Role,
    add_config_key,
)
