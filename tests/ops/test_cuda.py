"""The GPU's fast paths against their references. Graph capture is also tested on a CPU, with a fake."""

import contextlib
import functools
import json
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from geco import Segmenter, train
from geco.data import open_dataset
from geco.data.loading.loader import TrainLoader
from geco.data.outliers import ShapeOutliers
from geco.engine.step.gradients import GraphedGradientComputer
from geco.engine.step.micro_batch import collate_step
from geco.ops import cuda_graphs, deformable
from model_builders import MICRO, MICRO_LIGHT, build_micro_model, make_micro_config, randomize_adapters


class FakeGraph(TorchDispatchMode):
    """A fake CUDA graph: it replays operators on the same tensors, without the surrounding Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert "_local_scalar_dense" not in str(operator), "A captured graph cannot read a value back."
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, result))
        return result

    def register_generator_state(self, generator):
        pass

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, recorded in self.calls:
            if torch.Tag.inplace_view not in operator.tags:
                for output, value in zip(
                    tree_leaves(recorded), tree_leaves(operator(*arguments, **options)), strict=True
                ):
                    if isinstance(output, torch.Tensor) and output is not value:
                        output.data.copy_(value)


class FakeStream:
    def __init__(self, device):
        self.device = device

    def wait_stream(self, other):
        pass


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replace CUDA graphs and streams with fakes, and return the list of streams in use."""
    streams = []
    monkeypatch.setenv("GECO_PLAIN_PATHS", "1")  # the CPU's fast paths call SciPy, which cannot be replayed
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", functools.cache(FakeStream))
    for name, replacement in {
        "CUDAGraph": FakeGraph,
        "graph": lambda graph, pool, stream, capture_error_mode: streams.append(stream) or graph,
        "stream": lambda stream: streams.append(stream) or contextlib.nullcontext(),
        "graph_pool_handle": object,
        "current_device": lambda: 0,
        "current_stream": lambda: FakeStream(None),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    return streams


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"SOLVER__AMP__ENABLED": True},
        {"MODEL__VIT__ADAPTER": "rein", "MODEL__VIT__ACTIVATION_CHECKPOINTING": True},
        {"MODEL__VIT__NAME": "eva02_large_patch14_224", "MODEL__GECO__PERTURBATION": "random"},
        {"MODEL__VIT__NAME": "vit_small_patch16_dinov3"},
        {"MODEL__VIT__ADAPTER": "soma", "MODEL__VIT__LORA__TRAIN_BIAS": True},
        {"MODEL__SEM_SEG_HEAD__NAME": "LightHead", "MODEL__REFINER__ENABLED": True},
    ],
    ids=["float32", "mixed", "rein", "eva02", "dinov3", "soma", "light"],
)
def test_a_replay_follows_new_weights_samples_noise_prototypes_and_lambda(device, options, request):
    if device == "cpu":
        request.getfixturevalue("fake_cuda")
    settings = {"DATASETS__OUTLIERS": "scenes", "SOLVER__AMP__ENABLED": False} | options
    model = randomize_adapters(build_micro_model(10, **settings)).to(device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    regularizer, graphed = model.objective.regularizer, GraphedGradientComputer(model, parameters)
    loader = TrainLoader(make_micro_config(**settings), [open_dataset("scenes_clear")], ShapeOutliers())
    tolerance = 5e-2 if model.compute_dtype == torch.bfloat16 and device == "cuda" else 2e-3
    for step in range(3):
        with torch.no_grad():
            for parameter in parameters:
                parameter += 0.1 * torch.randn_like(parameter)
            regularizer.weight *= 5
            regularizer.bank.fit(torch.randn(200, 32, device=device), torch.arange(200, device=device) % 10)
        model.objective.outlier_score.before_step(10 + 4 * step, 100)
        samples = loader.load_samples(step)
        (micro_batch,) = collate_step(model, samples)
        replayed = list_outputs(graphed(micro_batch, step, ("loss_geco",)))
        replayed = [{name: tensor.clone() for name, tensor in outputs.items()} for outputs in replayed]
        graphed._seed_generators(step)
        batch = graphed.pad_classes(micro_batch.batch).to(device)
        eager = graphed._run_backward(model.compute_losses(batch), ("loss_geco",))
        assert eager.loss_gradients["loss_geco"].norm() > 1e-3
        for actual, expected in zip(replayed, list_outputs(eager), strict=True):
            assert actual.keys() == expected.keys()
            for name, value in expected.items():
                assert (actual[name] - value).float().norm() <= tolerance * value.float().norm(), name
    assert len(graphed._graphs) == 1


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_large_patch14_224"])
def test_rotary_table_is_built_without_host_tensors(name, monkeypatch):
    """CUDA graph capture forbids a copy from the host. The meta device simulates the GPU."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which rejects meta
    backbone = build_micro_model(MODEL__VIT__NAME=name).backbone.to("meta")
    with FakeGraph() as graph:
        backbone.compute_rotary_embedding((4, 6))
    tensors = [leaf for leaf in tree_leaves(graph.calls) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def list_outputs(result):
    return {"gradient": result.gradient}, result.loss_gradients, result.losses, *result.diagnostics


def test_warm_up_and_capture_use_one_stream_per_gpu(fake_cuda, monkeypatch):
    for index in (0, 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        cuda_graphs.CapturedGraph(lambda: torch.ones(2) + 1, None)
    assert [stream.device for stream in fake_cuda] == [0, 0, 1, 1] and len(set(fake_cuda)) == 2


def test_kernel_build_failure_falls_back_to_the_reference_and_warns_once(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    kernel = types.SimpleNamespace(TritonSampling=types.SimpleNamespace(apply=fail))
    monkeypatch.setitem(sys.modules, "geco.ops.deformable_triton", kernel)
    values, positions, weights = (
        torch.empty(1, 4, 1, *shape, device="meta") for shape in ((8,), (1, 2), (1,))
    )
    for _ in range(2):
        assert deformable.sample_deformable(values, positions, weights, [(2, 2)]).shape == values.shape
    assert caplog.text.count("Failed to find C compiler") == 1


def test_fast_paths_equal_the_reference_paths(micro_checkpoint, monkeypatch):
    image, results = open_dataset("scenes_fog").read(open_dataset("scenes_fog").records[0])[0], []
    for plain in "01":
        monkeypatch.setenv("GECO_PLAIN_PATHS", plain)
        results.append(
            Segmenter.load(micro_checkpoint, overrides={"SOLVER.AMP.ENABLED": False})(image).anomaly
        )
        monkeypatch.setattr(deformable, "BagSampling", None)
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("config", [MICRO, MICRO_LIGHT], ids=["mask2former", "light"])
def test_a_gpu_run_resumes_and_scores_as_on_a_cpu(config, tmp_path):
    settings = {"MODEL.DEVICE": "cuda", "OUTPUT_DIR": tmp_path, "DATASETS.TEST": ["scenes_unknown"]}
    train(config, overrides=settings | {"SOLVER.MAX_ITER": 4})
    train(config, overrides=settings | {"SOLVER.MAX_ITER": 8}, resume=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert {"mIoU", "AP"} <= results["scenes_unknown"].keys()

    on_cpu, on_gpu = (
        Segmenter.load(tmp_path / "model_final.pth", device, [("SOLVER.AMP.ENABLED", False)])
        for device in ("cpu", "cuda")
    )
    scenes = open_dataset("scenes_fog")
    for record in scenes.records[:4]:  # the later ones replay a graph
        image = scenes.read(record)[0]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            np.testing.assert_allclose(on_gpu(image).anomaly, on_cpu(image).anomaly, atol=1e-2)
