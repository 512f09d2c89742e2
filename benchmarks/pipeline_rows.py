"""The rows for data loading, metrics, memory growth and `predict`. They always run on the CPU.

With `quick`, a row takes a tenth of the pixels and steps, and fewer images.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from benchmarks.report import Row, format_duration, format_gibibytes, format_ratio
from benchmarks.workers import Measurement, WorkerPool, WorkloadSpec

_make_spec = partial(WorkloadSpec, "pipeline_workloads")


def measure_loading(pool: WorkerPool, rounds: int) -> Row:
    # Sixteen calls read each of the eight pairs twice.
    tasks = ("build_loading",), ("build_decoding",)
    loading, decoding = _measure_tasks(pool, *tasks, rounds=rounds, calls=16, warm_ups=8)
    cells = {
        "A GTA5-sized PNG pair: load, map and augment": format_duration(loading.median),
        "Decode alone": format_duration(decoding.median),
        "Ratio": format_ratio(loading, decoding),
    }
    return Row(cells, [loading, decoding])


def measure_metrics(pool: WorkerPool, quick: bool) -> Row:
    pixel_count = 5_000_000 if quick else 50_000_000
    specs = [_make_spec(name, pixel_count) for name in ("build_histogram_metrics", "build_sklearn_metrics")]
    geco, sklearn = pool.measure(specs, rounds=1, warm_ups=0)
    difference = max(abs(geco.metadata[name] - value) for name, value in sklearn.metadata.items())
    cells = {
        f"AP, FPR95 and AUROC of {pixel_count:,} pixels: GeCo": format_duration(geco.median),
        "scikit-learn": format_duration(sklearn.median),
        "Ratio": format_ratio(sklearn, geco),
        "Largest difference": f"{100 * difference:.4f} points",
    }
    return Row(cells, [geco, sklearn])


def measure_training_memory(pool: WorkerPool, quick: bool) -> Row:
    steps = 200 if quick else 2000
    (run,) = _measure_tasks(pool, ("build_long_training", steps))
    cells = {
        f"Memory after step {step:,}": _format_mebibytes(run.metadata["resident"][step - 1])
        for step in (steps // 10, steps // 4, steps // 2, 3 * steps // 4, steps)
    }
    return Row(cells, [run])


def measure_memory_growth(pool: WorkerPool, quick: bool, builder: str, unit: str) -> Row:
    count = 2 if quick else 10
    short, long = _measure_tasks(pool, (builder, count), (builder, 10 * count))
    cells = {
        "Job": f"{count} {unit}",
        "Peak memory": _format_mebibytes(short.peak_bytes),
        "With 10 times as many": _format_mebibytes(long.peak_bytes),
    }
    return Row(cells, [short, long])


def measure_directory(pool: WorkerPool, quick: bool, rounds: int) -> Row:
    count = 2 if quick else 20
    tasks = ("build_directory_prediction", count), ("build_model_inference", count)
    command, model = _measure_tasks(pool, *tasks, rounds=rounds, warm_ups=1)
    cells = {
        f"`predict` with overlays, tiny, {count} JPEGs of 720×1280": format_duration(command.median),
        "Loading and running the model alone": format_duration(model.median),
        "Ratio": format_ratio(command, model),
    }
    return Row(cells, [command, model])


def measure_large_image(pool: WorkerPool) -> Row:
    (run,) = _measure_tasks(pool, ("build_directory_prediction", 1, (3648, 5472)))
    duration, memory = format_duration(run.median), format_gibibytes(run.peak_bytes)
    return Row({"`predict`, tiny, 20 megapixels": duration, "Peak memory": memory}, [run])


def _measure_tasks(
    pool: WorkerPool, *tasks: tuple[Any, ...], rounds: int = 1, calls: int = 1, warm_ups: int = 0
) -> list[Measurement]:
    """Measure `tasks`: each is a builder's name and the arguments that follow its temporary directory."""
    with TemporaryDirectory() as root:
        specs = [_make_spec(name, Path(mkdtemp(dir=root)), *arguments) for name, *arguments in tasks]
        return pool.measure(specs, rounds, calls, warm_ups)


def _format_mebibytes(byte_count: int) -> str:
    return f"{byte_count / 2**20:.0f} MiB"
