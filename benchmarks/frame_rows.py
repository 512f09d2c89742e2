"""The rows for a finished model: a 720p frame, a video, and each command from launch to result."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.report import Row, format_duration, format_ratio
from benchmarks.workers import WorkerPool, WorkloadSpec

_make_spec = partial(WorkloadSpec, "frame_workloads")

_SMALL_SCALE = 0.3063  # 221×392, within 16×28 patches
_VARIANTS = {
    "`tiny`, PyTorch": ("tiny", None, "labels"),
    "`light`, PyTorch": ("light", None, "labels"),
    "`light`, PyTorch, with the anomaly score": ("light", None, "scores"),
    "`light`, exported": ("light", None, "exported"),
    "`light`, exported as int8": ("light", None, "int8"),
    "`light` at scale 0.3, PyTorch": ("light", _SMALL_SCALE, "labels"),
    "`light` at scale 0.3, exported": ("light", _SMALL_SCALE, "exported"),
    "`light` at scale 0.3, exported as int8": ("light", _SMALL_SCALE, "int8"),
}
_COMMANDS = {
    "`predict`, one image": "predict light.pth dataset/images/0.png --output one",
    "`predict`, 20 images": "predict light.pth dataset/images --output many",
    "`eval`, 20 images": "eval light.pth dataset --output scores",
    "`calibrate`, 20 images": "calibrate light.pth dataset/images --output calibrated.pth",
    "`check`, 20 images": "check dataset",
    "`export`": "export light.pth --size 120 160 --output small.onnx",
    "`predict`, one image, exported": "predict small.onnx dataset/images/0.png --output exported",
    "`train`, one step": "train --weights light.pth --train dataset --set SOLVER.MAX_ITER 1 --output run",
}


def prepare_inputs(pool: WorkerPool, directory: Path, light: Path | None, image: Path | None) -> Path:
    """Fill `directory` with the models and data that the other functions read, and return it."""
    pool.measure([_make_spec("prepare_inputs", directory, light, image)], rounds=0, warm_ups=0)
    return directory


def measure_frame(pool: WorkerPool, directory: Path, rounds: int) -> Iterator[Row]:
    specs = [
        _make_spec("build_frame_inference", directory, name, pool.device, scale, mode)
        for name, scale, mode in _VARIANTS.values()
    ]
    results = pool.measure([*specs, WorkloadSpec("eomt", "build_frame_inference", pool.device)], rounds)
    for title, result in zip([*_VARIANTS, "EoMT"], results, strict=True):
        cells = {
            "A 720p frame to labels": title,
            "Time": format_duration(result.median),
            "Against `tiny`": format_ratio(results[0], result),
            "Against EoMT": format_ratio(results[-1], result),
        }
        yield Row(cells, [result])


def measure_video(pool: WorkerPool, directory: Path, rounds: int) -> Iterator[Row]:
    builders = "build_video_prediction", "build_video_inference"
    specs = [_make_spec(builder, directory, pool.device) for builder in builders]
    command, model = pool.measure(specs, min(rounds, 2), warm_ups=0)
    cells = {
        "`predict` with `light`, 30 frames of 720p video": format_duration(command.median),
        "Loading and running the model alone": format_duration(model.median),
        "Ratio": format_ratio(command, model),
    }
    yield Row(cells, [command, model])


def measure_commands(pool: WorkerPool, directory: Path) -> Iterator[Row]:
    for title, command_line in _COMMANDS.items():
        (result,) = pool.measure([_make_spec("build_command", directory, command_line)], rounds=1, warm_ups=0)
        cells = {"`light` on images of 160×120": title, "From launch": format_duration(result.median)}
        yield Row(cells, [result])
