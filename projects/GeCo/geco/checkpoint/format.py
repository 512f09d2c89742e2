"""One file of tensors and built-in types, which opens without running any code from it."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from geco.checkpoint.migrations import MIGRATIONS, select_head_state
from geco.config import CLASS_MEANS_KEY, StoredConfig, flatten_config
from geco.errors import GeCoError
from geco.utils.io import write_atomically

FORMAT_VERSION = len(MIGRATIONS) + 1
_VERSION_KEY = "geco_format_version"
_BACKBONE_HINT = (
    "If these are backbone weights, pass them as `--set MODEL.VIT.WEIGHTS FILE`; "
    "if it is the authors' checkpoint, run `geco convert` on it."
)


@dataclass
class Checkpoint:
    """Each field but `path` is a top-level key of the file. Detectron2's checkpointer reads `model`."""

    model: dict[str, Tensor]
    config: dict[str, Any]
    class_names: list[str]
    class_colors: list[list[int]]
    backbone: dict[str, str] | None  # `name` and `sha256` of the published weights; None if `model` has all
    unknown_thresholds: dict[str, float] = field(default_factory=dict)  # by anomaly score
    typical_scores: dict[str, float] = field(default_factory=dict)  # each score's median on known pixels
    novelty: dict[str, Tensor] = field(default_factory=dict)  # the fitted tensors of that score
    data: dict[str, str] = field(default_factory=dict)  # a fingerprint of each training set
    training: dict[str, Any] | None = None  # the state for resuming
    # For each key that an option replaced, the config file's value; None if unknown.
    overridden: dict[str, Any] = field(default_factory=dict)
    working_folder: str = ""  # the directory that the config's paths are relative to
    path: Path | None = None

    @property
    def stored_config(self) -> StoredConfig:
        return StoredConfig(
            dict(flatten_config(self.config)),
            self.path or "the checkpoint",
            self.overridden,
            has_novelty=bool(self.novelty),
            has_all_weights=self.backbone is None,
        )

    def replace_novelty(self, novelty: dict[str, Tensor]) -> Checkpoint:
        """Return a copy with the `novelty` tensors, and with their class means in the head."""
        model = {key: value for key, value in self.model.items() if key != CLASS_MEANS_KEY}
        return replace(self, model=model | select_head_state(novelty), novelty=novelty)

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        content = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "path"}
        buffer = io.BytesIO()  # through memory, so that a full disk is a plain OSError
        torch.save({_VERSION_KEY: FORMAT_VERSION, **content}, buffer)
        return buffer.getvalue()

    @classmethod
    def load(cls, path: str | Path) -> Checkpoint:
        path = Path(path)
        content = _read_content(path)
        if not isinstance(content, dict) or _VERSION_KEY not in content:
            raise GeCoError(f"{path} is a PyTorch file, but not a GeCo checkpoint. {_BACKBONE_HINT}")
        version = content.pop(_VERSION_KEY)
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise GeCoError(
                f"{path} comes from a newer release of GeCo: it has format version {version}, "
                f"and this release reads up to {FORMAT_VERSION}. Upgrade GeCo."
            )
        try:
            for source_version in range(version, FORMAT_VERSION):
                content = MIGRATIONS[source_version](content)
            return cls(**content, path=path)
        except (TypeError, KeyError, AttributeError) as error:
            raise GeCoError(f"{path} has been edited ({error}). Use the file as GeCo wrote it.") from error


def _read_content(path: Path) -> Any:
    if not path.is_file():
        hint = f"Did you mean {path / 'model_final.pth'}?" if path.is_dir() else "Check the path."
        raise GeCoError(f"There is no checkpoint file {path}. {hint}")
    with path.open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise GeCoError(f"{path} is not a GeCo checkpoint. {_BACKBONE_HINT}")
    try:
        with verify_archive(path):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise GeCoError(
            f"{path} is not a GeCo checkpoint: it holds Python objects, which are never loaded. "
            + _BACKBONE_HINT
        ) from error


@contextmanager
def verify_archive(path: Path) -> Iterator[None]:
    """Verify the CRCs at `path`, which torch.load does not. Also report a failed read in the block."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        message = f"{path} is truncated or damaged, or is not a PyTorch file. Copy or download it again."
        raise GeCoError(message) from error
