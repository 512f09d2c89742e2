"""GeCo's workloads for `model_rows`, through the interfaces that its commands use."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from PIL import Image

from benchmarks.inputs import Job, patch_random_initializers, write_gta5
from benchmarks.workers import Workload, measure_call_seconds
from geco.checkpoint import Checkpoint
from geco.config import convert_to_dict, diff_configs, load_config
from geco.data import open_dataset
from geco.data.loading.loader import TrainLoader
from geco.engine.step.micro_batch import collate_step
from geco.engine.step.trainer import Trainer
from geco.inference.segmenter import Segmenter
from geco.losses.regularizer import Regularizer, estimate_local_geometry
from geco.meta_arch import GeCo
from geco.modeling.backbones.vit import Pyramid
from geco.modeling.batch import compute_patch_labels
from geco.ops.cuda_graphs import CapturedGraph
from geco.utils.devices import has_native_bfloat16


def build_training(job: Job) -> Workload:
    """Time steps that do not measure the regularizer's gradient share, and one that does as metadata."""
    cfg, batches = job.load_config(), job.generate_batches()
    model = _build_model(cfg)
    trainer = Trainer(cfg, model, (collate_step(model, batch) for batch in itertools.cycle(batches)))
    if not job.regularizer:
        return Workload(trainer.run_step, get_metadata=lambda: {"parameters": len(trainer.gradient)})
    trainer.initialize_objective([collate_step(model, batches[0])])
    period = cfg.MODEL.GECO.MEASURE_PERIOD

    def run_step(step_index: int) -> None:
        trainer.steps_done = step_index
        trainer.run_step()

    def get_metadata() -> dict[str, Any]:
        calls = 3 if job.device == "cuda" else 1
        return {
            "period": period,
            "measuring_seconds": measure_call_seconds(partial(run_step, period - 1), calls),
            "geometry_seconds": _measure_geometry_seconds(trainer, batches[0]),
        }

    return Workload(partial(run_step, 0), get_metadata=get_metadata)


def build_paper_training(job: Job, directory: Path, num_workers: int) -> Workload:
    """Time consecutive steps, fed by the training loader."""
    write_gta5(directory)
    cfg = job.load_config()
    paper_values = diff_configs(load_config("Base-Paper"), load_config({}))
    cfg = load_config(cfg, {key: value for key, (value, _) in paper_values.items()})
    model = _build_model(cfg)
    loader = TrainLoader(cfg, [open_dataset("gta5")]).iterate_batches(
        num_workers=num_workers, collate_fn=partial(collate_step, model)
    )
    trainer = Trainer(cfg, model, loader)
    trainer.initialize_objective([next(loader)])
    return Workload(trainer.run_step, close=loader.close)


def build_inference(job: Job) -> Workload:
    with patch_random_initializers():
        segmenter = Segmenter.from_checkpoint(make_random_checkpoint(job), job.load_config())
    image, warm_up = job.generate_images()
    return Workload(partial(segmenter.labels, image), partial(segmenter.labels, warm_up))


def build_startup(job: Job, directory: Path) -> Workload:
    """Time a new interpreter that loads a checkpoint and segments one window."""
    with patch_random_initializers():
        make_random_checkpoint(job).save(directory / "model.pth")
    Image.fromarray(job.generate_images()[0]).save(directory / "window.png")
    code = f"from geco import Segmenter; Segmenter.load('model.pth', {job.device!r})('window.png')"
    return Workload(partial(subprocess.run, [sys.executable, "-c", code], cwd=directory, check=True))


def build_matmul(device: str) -> Workload:
    """Measure the peak FLOP/s of a large matrix product, in each dtype that `device` supports natively."""
    on_gpu = device == "cuda"
    side, rates = 8192 if on_gpu else 2048, {}
    for name in ["float32", "bfloat16"] if has_native_bfloat16(torch.device(device)) else ["float32"]:
        a, b, product = torch.randn(3, side, side, device=device).to(getattr(torch, name))
        multiply = partial(torch.mm, a, b.T, out=product)
        rates[name] = 2 * side**3 / min(measure_call_seconds(multiply, 4 if on_gpu else 1) for _ in range(8))
    metadata = {"rates": rates, "gpu": torch.cuda.get_device_name() if on_gpu else None}
    return Workload(lambda: None, get_metadata=lambda: metadata)


def make_random_checkpoint(job: Job) -> Checkpoint:
    cfg = job.load_config()
    names = [f"class {index}" for index in range(job.classes)]
    colors = torch.randint(256, (job.classes, 3)).tolist()
    return Checkpoint(GeCo(cfg).get_trained_state_dict(), convert_to_dict(cfg), names, colors, backbone=None)


def _build_model(cfg: CfgNode) -> GeCo:
    with patch_random_initializers():
        model = GeCo(cfg)
    # The trainer then stores the frozen weights as it does for a pretrained model.
    model.backbone.has_frozen_pretrained_weights = True
    return model.to(cfg.MODEL.DEVICE)


@torch.no_grad()
def _measure_geometry_seconds(trainer: Trainer, samples: list[dict[str, Any]]) -> float:
    """Time the neighbor search, PCA and prototype update on the tokens of `samples`, as in a step."""
    model, regularizer = trainer.model, trainer.model.objective.regularizer
    batch = model.collate(samples).to(model.device)
    features = model.encode(model.normalize_images(batch.images))
    assert isinstance(regularizer, Regularizer) and isinstance(features, Pyramid)
    tokens, bank = features.tokens().flatten(0, 1), regularizer.bank
    search: Callable[[], object] = partial(
        estimate_local_geometry, bank.prototypes, tokens, regularizer.settings
    )
    search()
    if model.device.type == "cuda" and trainer.cfg.SOLVER.CUDA_GRAPHS:
        search = CapturedGraph(search, torch.cuda.graph_pool_handle())

    def run_geometry() -> None:
        search()
        bank.update(tokens, compute_patch_labels(batch.labels, model.backbone.patch_size).flatten())

    run_geometry()
    return measure_call_seconds(run_geometry, 5)
