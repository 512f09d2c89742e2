"""The rows that time the model: against the peer, and with the regularizer against without."""

import os
import platform
import re
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.flops import count_flops
from benchmarks.inputs import Job
from benchmarks.report import Row, format_duration, format_gibibytes, format_ratio
from benchmarks.workers import Measurement, WorkerError, WorkerPool, WorkloadSpec
from geco.config import load_config

_make_geco_spec, _make_peer_spec = partial(WorkloadSpec, "model_workloads"), partial(WorkloadSpec, "peer")


@dataclass
class ModelBenchmark:
    pool: WorkerPool
    rounds: int
    batch: int
    rates: dict[str, float] = field(default_factory=dict)  # FLOP/s of a matrix product, by dtype

    def measure_machine(self) -> Row:
        """Measure `rates`, which the other rows need."""
        (result,) = self.pool.measure([_make_geco_spec("build_matmul", self.pool.device)], rounds=0)
        self.rates = result.metadata["rates"]
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        cells = {
            "Machine": result.metadata["gpu"] or f"{names[0]}, {torch.get_num_threads()} threads",
            "Versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft")),
            **{f"Matrix product, {name}": f"{rate / 1e12:.3g} TFLOP/s" for name, rate in self.rates.items()},
        }
        return Row(cells, [result])

    def measure_row(self, model: str, name: str) -> Row:
        """Measure the row `name`. Shapes scale with the crop of `model`; the names assume a crop of 512."""
        crop = load_config(model).INPUT.CROP.SIZE[0]
        step = Job(model, self.pool.device, crop, self.batch, bfloat16="bfloat16" in self.rates)
        jobs = {
            "defaults": step,
            "bfloat16": step,
            "float32": replace(step, bfloat16=False),
            "image": replace(step, image=(2 * crop, 4 * crop)),
            "window": replace(step, image=(crop, crop)),
            "compiled": replace(step, compiled=True),
            "batch1": replace(step, batch=1),
            "batch3": replace(step, batch=3),
            "crop448": replace(step, crop=max(64, crop * 7 // 8)),
            "crop1024": replace(step, crop=2 * crop),
            "image720": replace(step, image=(crop * 720 // 512, crop * 1280 // 512)),
            "classes150": replace(step, classes=150),
        }
        if name == "regularizer":
            return self._measure_regularizer(step)
        if name == "startup":
            return self._measure_startup(jobs["window"])
        if name == "paper":
            return self._measure_paper_training(replace(step, batch=4, regularizer=True))
        return self._compare_with_peer(jobs[name], at_defaults=name == "defaults")

    def _measure_specs(self, *specs: WorkloadSpec, gpu_calls: int) -> list[Measurement]:
        # On a GPU the first calls compile kernels and capture graphs.
        calls, warm_ups = (gpu_calls, 3) if self.pool.device == "cuda" else (1, 1)
        return self.pool.measure(specs, self.rounds, calls, warm_ups)

    def _compare_with_peer(self, job: Job, at_defaults: bool) -> Row:
        builder = "build_training" if job.image is None else "build_inference"
        peer_spec = _make_peer_spec(builder, job)
        if at_defaults:  # GPU rows share a process, in which the allocator setting cannot be reverted
            float32_job = replace(job, bfloat16=False)
            peer_spec = _make_peer_spec(builder, float32_job, tuned_allocator=job.device == "cuda")
        calls = 20 if job.image == (job.crop, job.crop) else 3
        geco, peer = self._measure_specs(_make_geco_spec(builder, job), peer_spec, gpu_calls=calls)
        if geco.metadata != peer.metadata:
            raise WorkerError(f"GeCo and the peer train different models: {geco.metadata}, {peer.metadata}.")
        precision = "bfloat16" if job.bfloat16 else "float32"
        cells = {
            "Model": Path(job.model).stem,
            "Job": f"{_format_job(job)}, {'each at its defaults' if at_defaults else precision}",
            "GeCo": format_duration(geco.median),
            "Peer": format_duration(peer.median),
            "Peer / GeCo": format_ratio(peer, geco),
            "GeCo's memory": format_gibibytes(geco.peak_bytes),
            "Peer's memory": format_gibibytes(peer.peak_bytes),
            "Memory, GeCo / peer": f"{geco.peak_bytes / peer.peak_bytes:.2f}",
            "FLOP utilization": f"{count_flops(job) / geco.median / self.rates[precision]:.0%}",
        }
        return Row(cells, [geco, peer])

    def _measure_regularizer(self, job: Job) -> Row:
        specs = [_make_geco_spec("build_training", replace(job, regularizer=flag)) for flag in (True, False)]
        regularized, plain = self._measure_specs(*specs, gpu_calls=8)
        period, measuring_seconds = regularized.metadata["period"], regularized.metadata["measuring_seconds"]
        overhead = (measuring_seconds - regularized.median) / period
        amortized = Measurement([seconds + overhead for seconds in regularized.seconds])
        cells = {
            "Model": Path(job.model).stem,
            "Plain step": format_duration(plain.median),
            f"With the regularizer, 1 step in {period} measuring": format_duration(amortized.median),
            "Over plain": format_ratio(amortized, plain),
            "A measuring step": format_duration(measuring_seconds),
            "Local geometry": f"{regularized.metadata['geometry_seconds'] / amortized.median:.1%}",
            "Memory": format_gibibytes(regularized.peak_bytes),
        }
        return Row(cells, [regularized, plain])

    def _measure_startup(self, job: Job) -> Row:
        with TemporaryDirectory() as path:
            specs = _make_geco_spec("build_startup", job, Path(path)), _make_peer_spec("build_startup", job)
            geco, peer = self.pool.measure(specs, rounds=1, warm_ups=0)
        cells = {
            "Model": Path(job.model).stem,
            "From launch to one window's labels: GeCo": format_duration(geco.median),
            "Peer, reading no checkpoint": format_duration(peer.median),
        }
        return Row(cells, [geco, peer])

    def _measure_paper_training(self, job: Job) -> Row:
        """Time rounds of MEASURE_PERIOD steps, after a warm-up that drains the loader's queue."""
        period, num_workers = job.load_config().MODEL.GECO.MEASURE_PERIOD, min(8, os.cpu_count() or 1)
        with TemporaryDirectory() as directory:
            spec = _make_geco_spec("build_paper_training", job, Path(directory), num_workers)
            (run,) = self.pool.measure([spec], self.rounds, period, warm_ups=2 * num_workers + 4)
        cells = {
            "Model": Path(job.model).stem,
            "Job": f"{_format_job(job)}, regularizer on, {num_workers} workers reading GTA5-sized PNGs",
            "A step": format_duration(run.median),
            "Range": f"{format_duration(min(run.seconds))} to {format_duration(max(run.seconds))}",
            "40,000 steps": f"{40000 * run.median / 60:.0f} min",
            "Memory": format_gibibytes(run.peak_bytes),
        }
        return Row(cells, [run])


def _format_job(job: Job) -> str:
    if job.image is not None:
        return f"{job.image[0]}×{job.image[1]} image"
    classes = f", {job.classes} classes" if job.classes != 19 else ""
    return f"{'compiled ' * job.compiled}step, batch {job.batch}, crop {job.crop}{classes}"
