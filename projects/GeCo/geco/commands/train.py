"""`geco train`."""

from functools import partial

from geco.commands.arguments import OneOrMore, PathLike, command, merge_arguments, parse_names, parse_path
from geco.config import ConfigSource, Overrides
from geco.engine.launch import ProcessLayout, launch
from geco.engine.request import TrainingRequest
from geco.engine.run import run_training
from geco.engine.run_directory import RunDirectory
from geco.inference.segmenter import Segmenter


@command
def train(
    config: ConfigSource | None = None,
    *,
    output: PathLike | None = None,
    train: OneOrMore | None = None,
    test: OneOrMore | None = None,
    outliers: PathLike | None = None,
    weights: PathLike | None = None,
    resume: bool = False,
    scale: float | None = None,
    overwrite: bool = False,
    num_gpus: int | ProcessLayout = 1,
    device: str | None = None,
    overrides: Overrides = (),
) -> Segmenter:
    """Train a model, evaluate it on the test sets, and return its Segmenter.

    Args:
        config: a YAML file, a shipped config's name, or a config. Optional with `resume` or `weights`.
        output: the run directory; by default the config's OUTPUT_DIR.
        train, test: datasets, as registered names or directories. `train` drops the config's test sets.
        outliers: a COCO directory whose objects are pasted in for outlier exposure.
        weights: a checkpoint to fine-tune.
        resume: continue the run in `output`, if there is one.
        overwrite: replace files in `output`; without `resume`, an entire run.
        scale: resize images by this factor for the model, with no size limit.
        overrides: config values by dotted key.
    """
    overrides = merge_arguments(
        overrides,
        device,
        scale,
        **{
            "--output": ("OUTPUT_DIR", None if output is None else parse_path(output, "--output")),
            "--train": ("DATASETS.TRAIN", None if train is None else parse_names(train, "--train")),
            "--test": ("DATASETS.TEST", None if test is None else parse_names(test, "--test")),
            "--outliers": ("DATASETS.OUTLIERS", outliers),
            "--weights": ("MODEL.WEIGHTS", None if weights is None else parse_names(weights, "--weights")[0]),
        },
    )
    request = TrainingRequest(config, overrides, resume, overwrite, drop_test_sets=train is not None)
    return launch(partial(run_training, request), request.device, num_gpus) or Segmenter.load(
        RunDirectory(request.output_directory).final_path, request.device
    )
