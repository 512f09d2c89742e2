"""A study's metrics as Markdown, as CSV and in the terminal."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from geco.evaluation.results import MEAN, METRICS
from geco.research.study.definition import MetricKey
from geco.research.study.statistics import Comparison, estimate_mean, shorten_dataset_name
from geco.utils.io import format_csv

TABLE_FILES = ("summary.md", "summary.csv", "classes.md", "classes.csv", "runs.csv")


def format_tables(comparison: Comparison) -> dict[str, bytes]:
    """Return the contents of TABLE_FILES: `summary` by dataset, `classes` by class and `runs` by seed."""
    runs = (
        (variant, seed, *key, value)
        for variant in comparison.study.configs
        for key in comparison.list_keys(*METRICS, "IoU")
        for seed, value in comparison.get_values(variant, key).items()
    )
    introduction = list(_format_introduction(comparison))
    texts = {
        "summary.md": "\n\n".join([*introduction, *_format_dataset_sections(comparison)]) + "\n",
        "summary.csv": format_csv(_iterate_csv_rows(comparison, *METRICS)),
        "classes.md": "\n\n".join([*introduction, *_format_class_sections(comparison)]) + "\n",
        "classes.csv": format_csv(_iterate_csv_rows(comparison, "IoU")),
        "runs.csv": format_csv([("variant", "seed", "dataset", "metric", "class", "value"), *runs]),
    }
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def print_summary(comparison: Comparison) -> None:
    """Print one table per metric and dataset. If there is a mean mIoU, omit the datasets' mIoU."""
    study, keys = comparison.study, comparison.list_keys(*METRICS)
    if (mean_key := (MEAN, "mIoU", "")) in keys:
        keys = [key for key in keys if key == mean_key or key[1] != "mIoU"]
    for key in keys:
        table = Table(title=Text(f"{key[1]} (%), {shorten_dataset_name(key[0])}"), box=box.SIMPLE_HEAD)
        for heading in ("Variant", "Mean ± std", f"Minus {study.baseline} [95% interval]"):
            table.add_column(Text(heading), overflow="fold")
        for variant in study.configs:
            cells = _format_mean(comparison, variant, key), _format_difference(comparison, variant, key)
            table.add_row(Text(variant), *map(Text, cells))
        Console().print(table)


def _format_introduction(comparison: Comparison) -> Iterator[str]:
    study = comparison.study
    yield f"# {_escape_markdown(study.name)}"
    yield (
        "Measured metrics are in percent: the mean ± the standard deviation over the seeds "
        f"{', '.join(map(str, study.seeds))}. A difference is from the baseline, "
        f"{_escape_markdown(study.baseline)}, paired by seed, with its 95% t interval in brackets. "
        "(n=…) marks a value from fewer seeds."
    )
    if study.published:
        source = _escape_markdown(study.published_source)
        yield f"Columns marked *quoted* were not measured here. Source: {source}"
    if unfinished := [
        f"{_escape_markdown(variant)} (seed {seed})"
        for variant, seed in itertools.product(study.configs, study.seeds)
        if (variant, seed) not in comparison.finished_runs
    ]:
        yield f"**Not finished:** {', '.join(unfinished)}."


def _format_dataset_sections(comparison: Comparison) -> Iterator[str]:
    variants = list(comparison.study.configs)
    for metric in METRICS:
        if keys := comparison.list_keys(metric):
            yield f"## {metric}" + (" (lower is better)" if metric == "FPR95" else "")
            if keys[-1][0] == MEAN:
                names = ", ".join(map(shorten_dataset_name, comparison.mean_datasets))
                yield f"The mean is over {_escape_markdown(names)}."
            columns = [(shorten_dataset_name(key[0]), [(name, key) for name in variants]) for key in keys]
            yield from _format_table_pair(comparison, "Variant", variants, columns)


def _format_class_sections(comparison: Comparison) -> Iterator[str]:
    all_keys = comparison.list_keys("IoU")
    for dataset in dict.fromkeys(key[0] for key in all_keys):
        keys = [key for key in all_keys if key[0] == dataset]
        yield f"## IoU on {_escape_markdown(shorten_dataset_name(dataset))}"
        columns = [(variant, [(variant, key) for key in keys]) for variant in comparison.study.configs]
        yield from _format_table_pair(comparison, "Class", [key[2] for key in keys], columns)


def _format_table_pair(
    comparison: Comparison,
    row_heading: str,
    row_names: Sequence[str],
    columns: Sequence[tuple[str, Sequence[tuple[str, MetricKey]]]],
) -> Iterator[str]:
    """Yield a table of means and one of differences. A column is a heading and a (variant, key) per row."""
    means, differences = [[row_heading, *row_names]], [["Difference", *row_names]]
    for heading, cells in columns:
        means.append([heading, *(_format_mean(comparison, *cell) for cell in cells)])
        differences.append([heading, *(_format_difference(comparison, *cell) for cell in cells)])
        published = [comparison.get_published(*cell) for cell in cells]
        if any(value is not None for value in published):
            means.append([f"{heading}, quoted", *("-" if x is None else str(x) for x in published)])
    for table in (means, differences):
        header, *rows = zip(*table, strict=True)
        lines = [list(map(_escape_markdown, header)), ["---", *["---:"] * (len(header) - 1)]]
        lines += [[_escape_markdown(name), *values] for name, *values in rows]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_mean(comparison: Comparison, variant: str, key: MetricKey) -> str:
    count, mean, std, _, _ = estimate_mean(comparison.get_values(variant, key).values())
    if not count:
        return "-"
    return f"{mean:.2f}" + (f" ± {std:.2f}" if count > 1 else "") + _format_seed_count(comparison, count)


def _format_difference(comparison: Comparison, variant: str, key: MetricKey) -> str:
    count, mean, _, low, high = estimate_mean(comparison.compute_differences(variant, key))
    if not count:
        return "baseline" if variant == comparison.study.baseline else "-"
    interval = f" [{low:+.2f}, {high:+.2f}]" if count > 1 else ""
    return f"{mean:+.2f}{interval}{_format_seed_count(comparison, count)}"


def _format_seed_count(comparison: Comparison, count: int) -> str:
    return f" (n={count})" if count < len(comparison.study.seeds) else ""


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _iterate_csv_rows(comparison: Comparison, *metrics: str) -> Iterator[Sequence[Any]]:
    difference_columns = "pairs", "difference", "difference_low", "difference_high"
    yield "variant", "dataset", "metric", "class", "seeds", "mean", "std", *difference_columns, "published"
    for variant, key in itertools.product(comparison.study.configs, comparison.list_keys(*metrics)):
        count, mean, std, _, _ = estimate_mean(comparison.get_values(variant, key).values())
        pairs, difference, _, low, high = estimate_mean(comparison.compute_differences(variant, key))
        published = comparison.get_published(variant, key)
        yield variant, *key, count, mean, std, pairs, difference, low, high, published
