"""Fast paths, each next to its reference implementation."""

import os

import torch


def use_fast_paths() -> bool:
    """Return False during an export, or if GECO_PLAIN_PATHS=1 is set."""
    return os.environ.get("GECO_PLAIN_PATHS", "0") == "0" and not torch.compiler.is_exporting()
