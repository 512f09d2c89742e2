"""Validation of a study file, and its resolution into one config per variant."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from geco.config import (
    CONFIG_DIR,
    Overrides,
    convert_to_dict,
    find_yaml,
    flatten_config,
    load_config,
    validate_overrides,
)
from geco.config.validation import Document, validate_document
from geco.data.benchmarks.layouts import get_datasets_root
from geco.errors import GeCoError
from geco.evaluation.results import MEAN, METRICS
from geco.meta_arch import check_registered_names
from geco.utils.io.plain_yaml import is_blank, read_yaml

_RESERVED_KEYS = {"SEED": "List the seeds under `seeds`", "OUTPUT_DIR": "Use --output"}

type MetricKey = tuple[str, str, str]  # dataset, metric, and class name ("" unless the metric is IoU)
type _Optional[T] = Annotated[T | None, BeforeValidator(lambda value: None if is_blank(value) else value)]
type _Mapping[T] = Annotated[dict[str, T], BeforeValidator(lambda value: {} if is_blank(value) else value)]
type _Percentage = Annotated[float, Field(ge=0, le=100, allow_inf_nan=False)]


class _Sweep(Document):
    key: str
    values: list[Any] = Field(min_length=1)


class _Metrics(Document):
    mIoU: _Percentage | None = None
    AP: _Percentage | None = None
    FPR95: _Percentage | None = None
    AUROC: _Percentage | None = None
    IoU: _Mapping[_Percentage] = Field({})


class _Published(Document):
    source: str = Field(min_length=1)
    figures: _Mapping[_Mapping[_Optional[_Metrics]]] = Field({})  # by variant, then by dataset


class _StudyFile(Document):
    base: str = Field(min_length=1)
    set: _Mapping[Any] = Field({})
    train: Any = None  # config values, which load_config validates
    test: Any = None
    variants: _Mapping[_Mapping[Any]] = Field({})
    sweep: _Optional[_Sweep] = None
    baseline: str | None = None
    seeds: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    mean: Any = Field([])  # one dataset name or several
    published: _Optional[_Published] = None


@dataclass(frozen=True)
class Study:
    """A resolved study file. Variants are identified by name."""

    name: str
    configs: dict[str, dict[str, Any]]  # complete, except for SEED and OUTPUT_DIR
    sweep_variants: list[str]
    baseline: str
    seeds: list[int]
    mean_datasets: tuple[str, ...]  # empty: every dataset with an mIoU
    published: dict[str, dict[MetricKey, float]]
    published_source: str


def load_study(source: str | Path, overrides: Overrides = ()) -> Study:
    """Load `source`, a study file or a shipped study's name. `overrides` apply last to every variant."""
    path = find_yaml(source, "study", list_shipped_studies)
    document = validate_document(_StudyFile, read_yaml(path), path)
    cli_overrides = validate_overrides(overrides)
    try:
        return _resolve_study(path, document, cli_overrides)
    except GeCoError as error:
        raise GeCoError(f"{path}: {error}") from error


def list_shipped_studies() -> list[str]:
    return sorted(f"studies/{path.stem}" for path in (CONFIG_DIR / "studies").glob("*.yaml"))


def make_directory_name(variant: str) -> str:
    """Return a name for `variant` that is safe on case-insensitive file systems and has no separator."""
    return re.sub(r"[^\w.+-]+", "_", variant.casefold()).strip("._") or "variant"


def iterate_metrics(results: Mapping[str, Any]) -> Iterator[tuple[MetricKey, float]]:
    """Yield the metrics of `results`, shaped like `results.json`, skipping classes without an IoU."""
    for dataset, entry in results.items():
        yield from (((dataset, metric, ""), entry[metric]) for metric in METRICS if metric in entry)
        class_ious = entry.get("IoU", {})
        yield from (((dataset, "IoU", name), iou) for name, iou in class_ious.items() if iou is not None)


def _resolve_study(path: Path, document: _StudyFile, cli_overrides: dict[str, Any]) -> Study:
    variants, aliases = list(document.variants.items()), {}
    if sweep := document.sweep:
        for value in sweep.values:
            alias = ",".join(map(str, _wrap_in_list(value)))
            aliases[alias] = f"{sweep.key.rpartition('.')[2]}={alias}"
            variants.append((aliases[alias], {sweep.key: value}))
    if not variants:
        raise GeCoError("A study needs `variants` or a `sweep`.")
    _require_unique((make_directory_name(name) for name, _ in variants), "Variant")
    _require_unique(document.seeds, "Seed")
    mean_datasets = tuple(_expand_variables(_wrap_in_list(document.mean)))
    _require_unique(mean_datasets, "Under `mean`,")

    base = sibling if os.path.isfile(sibling := path.parent / document.base) else document.base
    datasets = document.model_dump(include={"train", "test"}, exclude_unset=True)
    shared = [(f"DATASETS.{key.upper()}", names) for key, names in datasets.items()]
    shared += flatten_config(document.set)
    configs = {}
    for name, values in variants:
        overrides = [(key, _expand_variables(value)) for key, value in (*shared, *flatten_config(values))]
        configs[name] = _load_variant_config(name, base, [*overrides, *cli_overrides.items()])
    for first, second in itertools.combinations(configs, 2):
        if configs[first] == configs[second]:
            raise GeCoError(
                f"{first} and {second} have the same config. Remove one, or the --set that equates them."
            )
    for dataset, config in itertools.product(mean_datasets, configs.values()):
        if dataset not in (tested := config["DATASETS"]["TEST"]):
            raise GeCoError(f"`mean` lists {dataset}, which is not a test set: {', '.join(tested)}.")

    def resolve_variant(name: str, key: str) -> str:
        if name not in configs and name not in aliases:
            raise GeCoError(f"`{key}` names {name}, which is not one of the variants: {', '.join(configs)}.")
        return name if name in configs else aliases[name]

    published = document.published
    return Study(
        name=path.stem,
        configs=configs,
        sweep_variants=list(aliases.values()),
        baseline=resolve_variant(document.baseline or variants[0][0], "baseline"),
        seeds=document.seeds,
        mean_datasets=mean_datasets,
        published={
            resolve_variant(name, "published"): _flatten_published(results)
            for name, results in (published.figures if published else {}).items()
        },
        published_source=published.source if published else "",
    )


def _load_variant_config(variant: str, base: str | Path, overrides: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, _ in overrides:
        if key in _RESERVED_KEYS:
            raise GeCoError(f"The study sets {key} for each run. {_RESERVED_KEYS[key]}.")
    try:
        cfg = load_config(base, overrides)
        check_registered_names(cfg)
    except GeCoError as error:
        raise GeCoError(f"Variant {variant}: {error}") from error
    for key in ("train", "test"):
        if not cfg.DATASETS[key.upper()]:
            raise GeCoError(f"Variant {variant} has no data to {key} on. List it under `{key}`.")
    return convert_to_dict(cfg)


def _flatten_published(results: Mapping[str, _Metrics | None]) -> dict[MetricKey, float]:
    entries = {name: entry.model_dump(exclude_unset=True) for name, entry in results.items() if entry}
    if invalid_keys := entries.get(MEAN, {}).keys() - {"mIoU"}:
        raise GeCoError(f"`published` has {min(invalid_keys)} under `{MEAN}`, which takes only mIoU.")
    return dict(iterate_metrics({_expand_variables(name): entry for name, entry in entries.items()}))


def _expand_variables(value: Any) -> Any:
    """Substitute environment variables in `value`, a scalar or a nested list."""
    if isinstance(value, list):
        return [_expand_variables(item) for item in value]
    try:
        return Template(str(value)).substitute(os.environ, DETECTRON2_DATASETS=str(get_datasets_root()))
    except (KeyError, ValueError) as error:
        raise GeCoError(f"{value} uses a variable that is not set. Export it, or write $$ for $.") from error


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _require_unique(items: Iterable[Any], description: str) -> None:
    if duplicates := [item for item, count in Counter(map(str, items)).items() if count > 1]:
        raise GeCoError(f"{description} {duplicates[0]} appears twice. Remove or rename one.")
