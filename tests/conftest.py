import os
import tempfile

import pytest

# Tests run in parallel, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves
# Keep dataset scans out of the user's cache, but reuse the downloaded weights in it.
os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name


@pytest.fixture(scope="session")
def micro_checkpoint(tmp_path_factory):
    """`model_final.pth` of a few training steps of the micro config. Treat its directory as read-only."""
    from geco import train
    from model_builders import make_micro_config

    output = tmp_path_factory.mktemp("micro_run")
    train(make_micro_config(OUTPUT_DIR=output))
    return output / "model_final.pth"


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
