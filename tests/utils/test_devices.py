import pytest
import torch

from geco.errors import GeCoError
from geco.utils.devices import get_default_device, resolve_device

BINARIES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), BINARIES, "cpu"),
        ((7, 5), BINARIES, "cuda"),
        ((8, 9), BINARIES, "cuda"),
        ((9, 0), BINARIES, "cuda"),
        ((12, 0), BINARIES, "cpu"),
        ((12, 0), [*BINARIES, "compute_100"], "cuda"),
        ((9, 4), ["gfx90a", "gfx942"], "cuda"),
    ],
)
def test_gpu_without_kernels_falls_back_to_the_cpu(capability, architectures, expected, monkeypatch, caplog):
    name = f"GPU {capability} among {len(architectures)}"
    for function, value in {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": name,
        "get_arch_list": architectures,
    }.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)
    assert get_default_device() == get_default_device() == expected
    assert caplog.text.count(f"no kernels for the {name}") == (expected == "cpu")
    if expected == "cpu":
        with pytest.raises(GeCoError, match="no kernels"):
            resolve_device("cuda")
