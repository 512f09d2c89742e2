"""The checkpoint format, its migrations, and the configs that load a checkpoint."""

from geco.checkpoint.format import FORMAT_VERSION, Checkpoint
from geco.checkpoint.migrations import rename_legacy_tensors
from geco.checkpoint.model_config import (
    extract_test_overrides,
    get_stored_values,
    make_config_for_loading,
    resolve_model_config,
    resolve_score_name,
    resolve_test_config,
    set_classes,
    uses_fallback_score,
)
