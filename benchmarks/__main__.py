"""Time GeCo and print Markdown tables. Times are medians over the rounds, with the range in brackets."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import frame_rows, pipeline_rows
from benchmarks.model_rows import ModelBenchmark
from benchmarks.report import Report, Row
from benchmarks.workers import WorkerError, WorkerPool

GROUPS = {
    "main": ("defaults", "bfloat16", "float32", "image", "window"),
    "shapes": ("batch1", "batch3", "crop448", "crop1024", "image720", "classes150"),
    "frames": ("frame", "dashcam", "commands"),
    "memory": ("long_training", "long_evaluation"),
    "predict": ("directory", "large_image", "video"),
}
_MODEL_ROWS = (*GROUPS["main"], "compiled", "regularizer", *GROUPS["shapes"], "startup", "paper")
_PIPELINE_ROWS = ("data", "metrics", *GROUPS["memory"], *GROUPS["predict"])

type RowFunction = Callable[[], Row | Iterator[Row]]


def main(arguments: Sequence[str] | None = None) -> int:
    """Measure the requested rows, and return the exit status: 1 if a row failed."""
    args = _parse_arguments(arguments)
    report = Report(args.json)
    for device, iterate_rows in (
        (args.device, _iterate_model_rows),
        (args.device, _iterate_frame_rows),
        ("cpu", _iterate_pipeline_rows),
    ):
        with closing(WorkerPool(device)) as pool:
            for name, measure in iterate_rows(pool, args):
                try:
                    for row in [result] if isinstance(result := measure(), Row) else result:
                        report.add_row(name, row)
                except Exception as error:
                    is_remote = isinstance(error, WorkerError)
                    report.add_failure(name, str(error) if is_remote else traceback.format_exc())
    return int(any("error" in entry for entry in report.entries))


def _iterate_model_rows(pool: WorkerPool, args: argparse.Namespace) -> Iterator[tuple[str, RowFunction]]:
    benchmark = ModelBenchmark(pool, args.rounds, args.batch)
    if rows := _order_rows(args.rows, args.models):
        yield "machine", benchmark.measure_machine
    for model, name in rows if benchmark.rates else ():
        if name != "bfloat16" or "bfloat16" in benchmark.rates:
            yield f"{name} ({model})", partial(benchmark.measure_row, model, name)


def _iterate_frame_rows(pool: WorkerPool, args: argparse.Namespace) -> Iterator[tuple[str, RowFunction]]:
    with TemporaryDirectory() as directory:
        prepare = cache(partial(frame_rows.prepare_inputs, pool, Path(directory), args.light, args.frame))
        rows: dict[str, RowFunction] = {
            "frame": lambda: frame_rows.measure_frame(pool, prepare(), args.rounds),
            "dashcam": lambda: frame_rows.measure_video(pool, prepare(), args.rounds),
            "commands": lambda: frame_rows.measure_commands(pool, prepare()),
        }
        yield from ((name, rows[name]) for name in rows if name in args.rows)


def _iterate_pipeline_rows(pool: WorkerPool, args: argparse.Namespace) -> Iterator[tuple[str, RowFunction]]:
    measure_growth = partial(pipeline_rows.measure_memory_growth, pool, args.quick)
    rows: dict[str, RowFunction] = {
        "data": partial(pipeline_rows.measure_loading, pool, args.rounds),
        "metrics": partial(pipeline_rows.measure_metrics, pool, args.quick),
        "long_training": partial(pipeline_rows.measure_training_memory, pool, args.quick),
        "long_evaluation": partial(measure_growth, "build_evaluation", "images evaluated"),
        "directory": partial(pipeline_rows.measure_directory, pool, args.quick, args.rounds),
        "large_image": partial(pipeline_rows.measure_large_image, pool),
        "video": partial(measure_growth, "build_video_prediction", "video frames"),
    }
    return ((name, rows[name]) for name in rows if name in args.rows)


def _order_rows(names: Sequence[str], models: Sequence[str]) -> list[tuple[str, str]]:
    """Return (model, row name) pairs, with the main rows first in case the run is interrupted."""
    plan = [
        (models, GROUPS["main"]),
        (models, ["compiled", "regularizer"]),
        (models[-1:], ["paper"]),
        (models[:1], [*GROUPS["shapes"], "startup"]),
    ]
    return [(model, name) for sizes, rows in plan for model in sizes for name in rows if name in names]


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    groups = "; ".join(f"{group} is {', '.join(names)}" for group, names in GROUPS.items())
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"by default main, regularizer, shapes, startup, frames and, on a GPU, compiled and paper; "
        f"on request data, metrics, memory and predict ({groups})",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--quick", action="store_true", help="two rounds of main and regularizer on small; other rows shrink"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="CONFIG",
        help="by default small and large; shapes and startup use the first, and paper the last",
    )
    parser.add_argument("--light", type=Path, metavar="CKPT", help="a trained `light` for the frames rows")
    parser.add_argument("--frame", type=Path, metavar="IMAGE", help="their image; by default generated")
    parser.add_argument("--rounds", type=int, help="timed rounds per workload; by default 3")
    parser.add_argument("--batch", type=int, help="by default 2 on a CPU and 4 on a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    args = parser.parse_args(arguments)

    on_gpu = args.device == "cuda"
    default_rows = [*GROUPS["main"], "regularizer"] if args.quick else [*_MODEL_ROWS, "frames"]
    skipped_rows = ("float32",) if on_gpu else ("paper", "compiled")
    requested = args.rows or [name for name in default_rows if name not in skipped_rows]
    args.rows = [name for group in requested for name in GROUPS.get(group, [group])]
    if unknown := set(args.rows) - {*_MODEL_ROWS, *GROUPS["frames"], *_PIPELINE_ROWS}:
        parser.error(f"there is no row {', '.join(sorted(unknown))}; --help lists them")
    args.models = args.models or (["small"] if args.quick else ["small", "large"])
    args.rounds = args.rounds or (2 if args.quick else 3)
    args.batch = args.batch or (4 if on_gpu else 2)
    return args


if __name__ == "__main__":
    sys.exit(main())
