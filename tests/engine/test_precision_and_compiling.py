"""float16 with loss scaling, here on a CPU, and `SOLVER.COMPILE`."""

import signal

import pytest
import torch

from geco.engine import auto_config, plan
from geco.engine.step import gradients, trainer
from geco.errors import GeCoError, Interrupted
from geco.modeling import network
from geco.ops import compiling
from model_builders import make_micro_config, make_random_samples
from run_builders import assert_identical, raise_signal_in_step, run_short_training, write_blocks_dataset
from run_ranks import build_trainer, compute_gradient

LIGHT = {"MODEL__SEM_SEG_HEAD__NAME": "LightHead", "MODEL__REFINER__ENABLED": True}


@pytest.fixture
def float16(monkeypatch):
    monkeypatch.setattr(network, "select_half_dtype", lambda _: torch.float16)


@pytest.fixture
def data(tmp_path):
    return write_blocks_dataset(tmp_path / "data")


def run_one_step(**overrides):
    run = build_trainer([make_random_samples(2)], **LIGHT, **overrides)
    run.run_step()
    return run


@pytest.mark.parametrize("scale", [2.0**12, 2.0**30])
def test_float16_gives_float32s_gradient_also_after_an_overflow(float16, monkeypatch, scale):
    monkeypatch.setattr(gradients, "MAX_LOSS_SCALE", scale)
    run, expected = run_one_step(), compute_gradient(make_random_samples(2), **LIGHT)
    assert (run.model.compute_dtype, run.steps_done) == (torch.float16, 1)
    assert 2**10 < run.gradient_computer.loss_scale < 2**25
    assert (run.gradient - expected).norm() < 0.02 * expected.norm()


def test_a_non_finite_loss_keeps_the_loss_scale(float16):
    samples = [sample | {"image": sample["image"] * torch.nan} for sample in make_random_samples(2)]
    run = build_trainer([samples], MODEL__GECO__ENABLED=False, **LIGHT)
    with pytest.raises(GeCoError, match="not finite"):
        run.run_step()
    assert run.gradient_computer.loss_scale == gradients.MAX_LOSS_SCALE


def test_a_run_in_float16_resumes_exactly(float16, data, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LOSS_SCALE_GROWTH_INTERVAL", 2)
    uninterrupted = run_short_training(data, tmp_path / "uninterrupted", SOLVER__MAX_ITER=4)
    with raise_signal_in_step(2, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path / "resumed", SOLVER__MAX_ITER=4)
    assert_identical(
        run_short_training(data, tmp_path / "resumed", True, SOLVER__MAX_ITER=4).model, uninterrupted.model
    )


def test_a_compiled_step_gives_the_eager_gradient(monkeypatch):
    monkeypatch.setattr("geco.ops.layers._PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    if not compiling.can_compile(torch.device("cpu")):
        pytest.skip("needs a C++ compiler")
    plain = {
        "MODEL__GECO__ENABLED": False,
        "DATASETS__OUTLIERS": "",
        "MODEL__VIT__LORA__FIRST_BLOCK": 3,
        **LIGHT,
    }
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = compute_gradient(make_random_samples(2), SOLVER__COMPILE="always", **plain)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    torch.testing.assert_close(
        compiled, compute_gradient(make_random_samples(2), **plain), atol=1e-5, rtol=1e-3
    )


def test_without_a_compiler_a_run_trains_as_before(data, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "can_compile", lambda _: False)
    requested = run_short_training(data, tmp_path / "requested", SOLVER__COMPILE="always")
    assert "without compiling" in (tmp_path / "requested/log.txt").read_text()
    assert_identical(requested.model, run_short_training(data, tmp_path / "plain").model)


@pytest.mark.parametrize(
    ("device", "graphs", "steps", "choice"),
    [
        ("cuda", False, 5000, "always"),
        ("cuda", False, 600, "never"),
        ("cuda", True, 5000, "never"),
        ("cpu", False, 5000, "never"),
    ],
)
def test_auto_compiles_long_runs_on_a_gpu_without_graphs(monkeypatch, device, graphs, steps, choice):
    monkeypatch.setattr(auto_config, "can_compile", lambda _: True)
    cfg = make_micro_config(SOLVER__CUDA_GRAPHS=graphs, SOLVER__MAX_ITER=steps)
    assert auto_config.choose_compile_mode(cfg, torch.device(device)) == {"SOLVER.COMPILE": choice}


def test_a_resumed_run_keeps_its_choice(data, tmp_path, monkeypatch):
    with raise_signal_in_step(2, signal.SIGTERM), pytest.raises(Interrupted):
        run_short_training(data, tmp_path / "run")
    monkeypatch.setattr(plan, "choose_compile_mode", lambda *_: {"SOLVER.COMPILE": "always"})
    assert run_short_training(data, tmp_path / "run", True).config["SOLVER"]["COMPILE"] == "never"
