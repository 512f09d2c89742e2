"""The `geco` command. A subcommand is imported only when it runs, so that `--help` is instant."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import geco
from geco.command import run_command

_DATA = "a registered name such as cityscapes_val, a directory, or DIRECTORY:SPLIT"
_CHECKPOINT = "a GeCo checkpoint, such as model_final.pth"
_MODEL = f"{_CHECKPOINT}, or an exported .onnx file"
IMPORT_OPTION: dict[str, Any] = {
    "dest": "modules",
    "action": "append",
    "default": [],
    "metavar": "MODULE",
    "help": "first import this module or .py file, which registers custom components",
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_build_parser().parse_args(arguments))
    run_command(partial(_dispatch_command, **options), requires_stdout=options["command"] == "check")


def _dispatch_command(command: str, modules: list[str], **options: Any) -> None:
    """Import `modules`, then call the function of `command`, whose parameters are named like `options`."""
    from geco.utils.registry import import_modules

    import_modules(modules)
    function: Callable[..., object]
    match command:
        case "check":
            function = _run_check
        case "compare":
            from geco.commands.compare import compare as function
        case "convert":
            from geco.commands.convert import convert as function
        case "study":
            from geco.research.study.runs import study as function
        case "tokens":
            from geco.research.tokens.report import tokens as function
        case _:  # the functions of the public API
            function = getattr(geco, "evaluate" if command == "eval" else command)
    function(**options)


def _run_check(data: str, output: str | None, overwrite: bool, as_json: bool) -> None:
    from geco.commands.check import check_dataset

    report = check_dataset(data, output, overwrite)
    if as_json:
        print(json.dumps(report.to_json()))
    else:
        report.print()
    if not report.is_usable:
        sys.exit(1)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="geco",
        description="Semantic segmentation that generalizes to unseen domains and detects unknown objects.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=version("geco-seg"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def add_command(
        name: str, summary: str, output: str = "DIR", has_model: bool = True
    ) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--import", **IMPORT_OPTION)
        subparser.add_argument("--output", required=name != "check", metavar=output, help="output path")
        subparser.add_argument("--overwrite", action="store_true", help="replace conflicting output files")
        if has_model:
            subparser.add_argument(
                "--set",
                dest="overrides",
                nargs=2,
                action="append",
                default=[],
                metavar=("KEY", "VALUE"),
                help="override a config key",
            )
            subparser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        return subparser.add_argument

    dataset_list = {"nargs": "+", "action": "extend", "metavar": "DATA"}
    count = {"type": _parse_count, "metavar": "N"}
    num_gpus = {**count, "default": 1, "help": "processes, one per GPU"}
    scale = {"type": float, "metavar": "F", "help": "resize images by the factor F, with no size limit"}

    add = add_command("train", "Train a model, then evaluate it.")
    add("config", nargs="?", metavar="CFG", help="a YAML file or a shipped config: light, tiny, small, ...")
    add("--train", **dataset_list, help=_DATA)
    add("--test", **dataset_list, help="datasets to evaluate on at the end")
    add("--outliers", metavar="COCO_DIR", help="objects to paste in for outlier exposure")
    add("--weights", metavar="CKPT", help="fine-tune this checkpoint")
    add("--scale", **scale)
    add("--resume", action="store_true", help="continue the run in DIR, if there is one")
    add("--num-gpus", **num_gpus)

    add = add_command("eval", "Evaluate a checkpoint on labeled datasets.")
    add("checkpoint", metavar="CKPT", help=_MODEL)
    add("data", **dataset_list, help=_DATA)
    add("--scale", **scale)
    add("--num-gpus", **num_gpus)

    add = add_command("predict", "Segment images, directories and videos.")
    add("checkpoint", metavar="CKPT", help=_MODEL)
    add("inputs", nargs="+", metavar="INPUT", help="images, directories or videos")
    add("--scale", **scale)
    add("--anomaly", action="store_true", help="also write anomaly scores, and mark unknown regions")
    add("--overlays-only", action="store_true", help="write no labels and no score maps")
    add("--every", **count, default=1, help="segment every N-th frame of a video")

    add = add_command("calibrate", "Set the unknown threshold from target-domain images.", output="CKPT2")
    add("checkpoint", metavar="CKPT", help=_CHECKPOINT)
    add("images", nargs="+", metavar="IMAGES", help="files or directories without unknown objects")
    add("--scale", **scale)

    add = add_command("check", "Validate a dataset, list its problems and draw samples.", has_model=False)
    add("data", metavar="DATA", help=_DATA)
    add("--json", dest="as_json", action="store_true", help="print the report as JSON")

    add = add_command("export", "Export to ONNX, for a window or a full frame.", output="MODEL.onnx")
    add("checkpoint", metavar="CKPT", help=_CHECKPOINT)
    add("--size", type=_parse_count, nargs=2, metavar=("H", "W"), help="export a graph from frames to labels")
    add("--int8", action="store_true", help="quantize, unless too many labels would change")
    add("--images", nargs="+", metavar="DIR", help="images to verify the exported file on")
    add("--scale", **scale)

    add = add_command("convert", "Convert a checkpoint of the authors' release.", "CKPT", has_model=False)
    add("source", metavar="AUTHORS.pth")

    add = add_command("study", "Run an ablation or a sweep over seeds, and tabulate it.")
    add("study", metavar="STUDY.yaml", help="a study file, or a shipped one such as studies/components")
    add("--jobs", **count, default=1, help="runs to train at once")

    add = add_command("tokens", "Draw the token geometry of the pretrained backbone and of checkpoints.")
    add("checkpoints", nargs="+", metavar="CKPT", help=_CHECKPOINT)
    add("--data", required=True, metavar="DATA", help=_DATA)
    add("--images", **count, default=16, help="images to sample tokens from (default: 16)")

    add = add_command("compare", "Draw images, ground truth and predictions side by side.")
    add("columns", nargs="+", metavar="CKPT_OR_LABEL_DIR")
    add("--data", required=True, **dataset_list, help=_DATA)
    add("--images", **count, default=4, help="images to draw from each dataset (default: 4)")
    add("--worst", action="store_true", help="draw the first checkpoint's lowest-mIoU images")
    return parser
