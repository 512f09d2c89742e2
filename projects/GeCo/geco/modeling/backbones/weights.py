"""Downloading and reading the pretrained weights of a backbone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from timm.models import PretrainedCfg, load_state_dict
from torch import Tensor

from geco.errors import GeCoError

type StateDict = dict[str, Tensor]

# Checkpoints store the checksum of these weights, so a later upload must not replace them.
PINNED_REVISIONS = {
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_large_patch14_dinov2.lvd142m": "4741e1cafbf45415e77074bb0cb42dba76c8684a",
}
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # the HTTP client passes milliseconds to poll(2), as a C int

_weight_cache: ContextVar[dict[tuple[str, str], StateDict] | None] = ContextVar("weight_cache", default=None)


@contextmanager
def cache_pretrained_weights() -> Iterator[None]:
    """Read each backbone at most once in this context. Its models share the tensors, read-only."""
    with _weight_cache.set({}):
        yield


def load_pretrained_weights(name: str, pretrained: PretrainedCfg, path: str, is_frozen: bool) -> StateDict:
    """Return the state dict of the timm model `name`, from the file `path` or, if that is empty, the hub.

    `is_frozen` promises that the caller never writes to the tensors, so that the cache may share them.
    """
    cache = _weight_cache.get()
    if cache is None or not is_frozen:
        cache = {}
    if (name, path) not in cache:
        cache[name, path] = _read_weights(path or _fetch_weights(name, pretrained))
    return dict(cache[name, path])


def _read_weights(path: str) -> StateDict:
    if not Path(path).is_file():
        raise GeCoError(f"MODEL.VIT.WEIGHTS: no file {path}. Leave the key empty to download the weights.")
    try:
        return load_state_dict(path, weights_only=True)
    except Exception as error:  # torch and safetensors each have several ways to reject a file
        raise GeCoError(
            f"{path} is truncated or not a weights file. Delete it and download it again."
        ) from error


def _fetch_weights(name: str, pretrained: PretrainedCfg) -> str:
    """Return the path of the weights in the Hugging Face cache. A cache hit makes no request."""
    if not pretrained.hf_hub_id:
        raise GeCoError(f"{name} has no weights on huggingface.co. Set MODEL.VIT.WEIGHTS to a file.")
    repository, _, revision = pretrained.hf_hub_id.partition("@")
    # Unlike an argument, this setting takes precedence over the environment variable of its name.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    pickled = pretrained.hf_hub_filename or "pytorch_model.bin"
    safetensors = pickled.replace("pytorch_model.bin", "model.safetensors")

    def download(filename: str, local_files_only: bool = False) -> str:
        pinned = revision or PINNED_REVISIONS.get(repository)
        return hf_hub_download(repository, filename, revision=pinned, local_files_only=local_files_only)

    try:
        for filename in (safetensors, pickled):
            with suppress(LocalEntryNotFoundError):
                return download(filename, local_files_only=True)
        with suppress(RemoteEntryNotFoundError):
            return download(safetensors)
        return download(pickled)
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        raise GeCoError(
            f"Could not download the backbone from https://huggingface.co/{repository} "
            f"({type(error).__name__}). Check the connection, or copy its weights file here "
            "and add `--set MODEL.VIT.WEIGHTS FILE`."
        ) from error
