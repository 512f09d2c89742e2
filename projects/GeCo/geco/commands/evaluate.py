"""`geco eval`."""

import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from geco.commands.arguments import OneOrMore, PathLike, command, merge_arguments, parse_names, parse_path
from geco.config import Overrides
from geco.data import open_dataset
from geco.engine.launch import ProcessLayout, launch
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError
from geco.evaluation.loop import EvaluationRunner, Results
from geco.inference.segmenter import Segmenter
from geco.utils.io import open_manifest, require_writable


@command
def evaluate(
    checkpoint: PathLike,
    data: OneOrMore,
    output: PathLike | None = None,
    *,
    scale: float | None = None,
    overwrite: bool = False,
    num_gpus: int | ProcessLayout = 1,
    device: str | None = None,
    overrides: Overrides = (),
) -> Results:
    """Evaluate a checkpoint or an exported model on datasets, and return the content of `results.json`.

    Args:
        data: registered dataset names or directories.
        output: the directory for `results.json` (its `inference/` if it contains a run), or None.
        scale: resize images by this factor for the model, with no size limit.
        overrides: test-time config values by dotted key.
    """
    path, dataset_names = parse_path(checkpoint, "The checkpoint"), parse_names(data, "A dataset's name")
    directory = None if output is None else parse_path(output, "--output")
    if not dataset_names:
        raise GeCoError("There is nothing to evaluate on. Name a dataset, or set DATASETS.TEST.")
    arguments = {
        "CKPT": ("MODEL.WEIGHTS", path),
        "DATA": ("DATASETS.TEST", dataset_names),
        "--output": ("OUTPUT_DIR", directory),
    }
    overrides = merge_arguments(overrides, device, scale, **arguments)
    for key, value in arguments.values():
        if value is not None:
            del overrides[key]
    with ExitStack() as stack:
        if directory is None:
            if any(open_dataset(name).server for name in dataset_names):
                raise GeCoError("An unlabeled test split produces a submission archive. Pass `output`.")
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        elif RunDirectory(directory).has_run():
            directory /= "inference"
        job = partial(_run_evaluation, path, dataset_names, directory, overwrite, overrides)
        results = launch(job, overrides.pop("MODEL.DEVICE", None), num_gpus)
        return json.loads((directory / "results.json").read_bytes()) if results is None else results


def _run_evaluation(
    path: Path,
    dataset_names: list[str],
    directory: Path,
    overwrite: bool,
    overrides: dict[str, Any],
    device: str,
) -> Results:
    with ExitStack() as stack:
        manifest = None
        if comm.is_main_process():
            require_writable([directory / "results.json"])
            manifest = stack.enter_context(open_manifest(directory, "eval", overwrite))
        runner = EvaluationRunner(dataset_names, manifest)
        segmenter = Segmenter.load(path, device, overrides)
        runner.validate(segmenter.classes)
        return runner.run(segmenter, path)
