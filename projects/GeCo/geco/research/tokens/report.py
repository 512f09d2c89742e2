"""`geco tokens`: figures and metrics of the backbone's tokens, before and after training."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from geco.checkpoint import Checkpoint, get_stored_values, resolve_test_config
from geco.commands.arguments import (
    OneOrMore,
    PathLike,
    command,
    get_dataset_id,
    merge_arguments,
    parse_names,
    parse_path,
)
from geco.config import Overrides, load_config
from geco.data import Dataset, IntensityMapping, Record, open_dataset, sample_evenly
from geco.data.scale import WorkingScale
from geco.errors import GeCoError
from geco.inference.torch_backend import TorchBackend
from geco.modeling.backbones.pretrained import is_from_timm
from geco.research.tokens.analysis import GEOMETRY_KEYS, NUM_NEIGHBORS, compute_token_metrics, project_tokens
from geco.research.tokens.plots import FIGURE_FILES, draw_figures
from geco.research.tokens.sampling import MAX_TOKENS, TokenSample, restore_pretrained_backbone, sample_tokens
from geco.utils.console import escape_surrogates
from geco.utils.io import open_manifest
from geco.visualization.titles import make_column_titles

logger = logging.getLogger(__name__)

_PRETRAINED, _AMP_KEY = "pretrained", "SOLVER.AMP.ENABLED"


@command
def tokens(
    checkpoints: OneOrMore,
    data: str,
    output: PathLike,
    *,
    images: int = 16,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Write four figures and `tokens.json`. The reference is the first checkpoint's pretrained backbone."""
    paths = [Path(name) for name in parse_names(checkpoints, "A checkpoint")]
    output, settings = parse_path(output, "--output"), merge_arguments(overrides, device)
    if unused := [key for key in settings if key.startswith("TEST.") or (key == _AMP_KEY and settings[key])]:
        raise GeCoError(f"{unused[0]} would have no effect: tokens are computed without tiling, in float32.")
    settings[_AMP_KEY] = False  # bfloat16 rounding alone reorders neighbors
    geometry_overrides = {key: settings.pop(key) for key in GEOMETRY_KEYS if key in settings}
    dataset, input_id = open_dataset(data, "test"), get_dataset_id(data)
    if not (dataset.has_labels and dataset.classes):
        raise GeCoError(f"{data} has no class labels to color tokens by. Give --data a labeled dataset.")
    _require_same_backbone(paths)
    with open_manifest(output, "tokens", overwrite) as manifest:
        manifest.check_writable({output / name: input_id for name in ("tokens.json", *FIGURE_FILES)})
        records = sample_evenly(dataset.records, min(images, MAX_TOKENS))
        geco_cfg = load_config(get_stored_values(Checkpoint.load(paths[0])), geometry_overrides).MODEL.GECO
        titles = [_PRETRAINED, *map(escape_surrogates, make_column_titles(paths))]
        samples = _iterate_samples(paths, dataset, records, settings)
        reference, columns, metrics = next(samples), [], []
        for title, sample in zip(titles, itertools.chain([reference], samples), strict=True):
            logger.info("Projecting %d tokens of %s", len(sample.tokens), title)
            columns.append((title, project_tokens(sample, reference.tokens, len(dataset.classes), geco_cfg)))
            metrics.append(compute_token_metrics(sample.tokens, reference.tokens, sample.labels))

        models = [
            {"name": str(name), **{key: round(value, 3) for key, value in values.items()}}
            for name, values in zip([_PRETRAINED, *paths], metrics, strict=True)
        ]
        report = {"data": data, "images": len(records), "tokens": len(reference.tokens), "models": models}
        contents = draw_figures(columns, reference, dataset.classes)
        contents["tokens.json"] = f"{json.dumps(report, indent=2)}\n".encode()
        manifest.write_files({output / name: content for name, content in contents.items()}, input_id)
    _print_metrics(titles, metrics)
    logger.info("The figures and tokens.json are in %s", output)


def _iterate_samples(
    paths: Sequence[Path], dataset: Dataset, records: Sequence[Record], overrides: Overrides
) -> Iterator[TokenSample]:
    """Yield the pretrained backbone's sample, then each checkpoint's, with one model in memory at a time."""
    checkpoint = Checkpoint.load(paths[0])
    cfg = resolve_test_config(checkpoint, overrides)
    dataset = dataset.with_intensity_mapping(IntensityMapping.from_config(cfg))
    scale = WorkingScale.from_config(cfg)
    model = TorchBackend(restore_pretrained_backbone(checkpoint, cfg), cfg).network
    sample = sample_tokens(model, dataset, records, scale)
    num_classes = len(np.unique(sample.labels))
    if num_classes < 2 or len(sample.labels) <= max(num_classes, NUM_NEIGHBORS):
        raise GeCoError(
            f"{len(records)} images of {dataset.name} give {len(sample.labels)} labeled patches of "
            f"{num_classes} classes, too few to compare. Raise --images, or give another dataset."
        )
    yield sample
    for path in paths:
        del model
        checkpoint = Checkpoint.load(path)
        model = TorchBackend(checkpoint, resolve_test_config(checkpoint, overrides)).network
        yield sample_tokens(model, dataset, records, scale)


def _require_same_backbone(paths: Sequence[Path]) -> None:
    backbones = []
    for path in paths:
        cfg = resolve_test_config(Checkpoint.load(path))
        if not is_from_timm(cfg):
            raise GeCoError(f"{path} has the backbone {cfg.MODEL.BACKBONE.NAME}, which gives no tokens.")
        vit = cfg.MODEL.VIT
        width = f" of width {vit.WIDTH}" if vit.WIDTH else ""
        backbones.append(f"{vit.NAME}{width} with patches of {vit.PATCH_SIZE}")
        if backbones[-1] != backbones[0]:
            raise GeCoError(
                f"{paths[0]} is built on {backbones[0]}, but {path} on {backbones[-1]}. "
                "Run `geco tokens` once for each backbone."
            )


def _print_metrics(titles: Sequence[str], metrics: Sequence[dict[str, float]]) -> None:
    table = Table("Model", box=box.SIMPLE_HEAD)
    for heading in ("Silhouette", "Neighbors of the same class (%)", "Pretrained neighbors kept (%)"):
        table.add_column(heading, justify="right", max_width=18)
    for title, values in zip(titles, metrics, strict=True):
        silhouette, *percentages = values.values()
        table.add_row(Text(title), f"{silhouette:.3f}", *(f"{value:.1f}" for value in percentages))
    Console().print(table)
