"""`geco study`: train each variant with each seed, and compare them."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
import yaml

from geco.commands.arguments import PathLike, command, merge_arguments, parse_path
from geco.config import Overrides
from geco.data import open_dataset
from geco.data.fingerprint import compute_content_fingerprint
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError
from geco.research.study.definition import Study, load_study, make_directory_name
from geco.research.study.plots import PLOT_FILES, draw_plots
from geco.research.study.reuse import CONFIG_FILE, INPUTS_FILE, Run
from geco.research.study.statistics import Comparison
from geco.research.study.tables import TABLE_FILES, format_tables, print_summary
from geco.utils.io import OutputManifest, lock_directory
from geco.utils.registry import IMPORTED_MODULES

logger = logging.getLogger(__name__)

TRAIN_COMMAND = (sys.executable, "-m", "geco", "train")
_POLL_SECONDS = 0.05


@command
def study(
    study: PathLike,
    output: PathLike,
    *,
    jobs: int = 1,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Train the unfinished runs of `study`, `jobs` at a time, and write its tables and plots to `output`.

    `overwrite` replaces edited tables, and retrains the runs whose config or data has changed.
    """
    if jobs < 1:
        raise GeCoError(f"--jobs is {jobs}, but must be at least 1.")
    definition = load_study(os.fspath(study), merge_arguments(overrides, device))
    output = parse_path(output, "--output")
    runs = list(_iterate_runs(definition, output))
    with lock_directory(output, "A study is still running"):
        manifest = OutputManifest(output, "study", overwrite)
        manifest.check_writable({output / name: definition.name for name in (*TABLE_FILES, *PLOT_FILES)})
        pending = _prepare_pending_runs(runs, overwrite)
        logger.info("%d of the %d runs of %s are pending.", len(pending), len(runs), definition.name)

        def write_reports(with_plots: bool = False) -> Comparison:
            comparison = _compare_runs(definition, runs)
            files = format_tables(comparison) | (draw_plots(comparison) if with_plots else {})
            stale_plots = [output / name for name in PLOT_FILES if name not in files]
            manifest.write_files({output / name: files[name] for name in files}, definition.name, stale_plots)
            return comparison

        try:
            _train_runs(pending, jobs, overwrite, on_finish=write_reports)
        finally:
            comparison = write_reports(with_plots=True)
    print_summary(comparison)
    logger.info("The tables and plots are in %s. Start with summary.md.", output)
    if failed := [run for run in pending if not run.results_file.exists()]:
        raise GeCoError(
            f"{len(failed)} of {len(runs)} runs did not finish. The same command retries them.\n"
            + "\n".join(f"{run} ({run.log_file}): {_read_last_line(run.log_file)}" for run in failed)
        )


def _iterate_runs(study: Study, output: Path) -> Iterator[Run]:
    """Yield the runs seed by seed, baseline first, so that an interrupted study has complete pairs."""
    get_fingerprint = cache(lambda name: compute_content_fingerprint(open_dataset(name)))
    for seed in study.seeds:
        for variant in dict.fromkeys((study.baseline, *study.configs)):
            directory = output / "runs" / make_directory_name(variant) / f"seed{seed}"
            config = study.configs[variant] | {"SEED": seed, "OUTPUT_DIR": str(directory)}
            yield Run(variant, seed, directory, config, get_fingerprint)


def _prepare_pending_runs(runs: Sequence[Run], overwrite: bool) -> list[Run]:
    """Return the unfinished and outdated `runs`. Clear the outdated ones, which requires `overwrite`."""
    outdated = [(run, changes) for run in runs if (changes := run.list_changes())]
    if outdated and not overwrite:
        run, changes = outdated[0]
        raise GeCoError(
            f"{run.directory} holds a run that does not match the study: {'; '.join(changes)}. "
            "Use another --output, or add --overwrite to retrain such runs."
        )
    outdated_runs = [run for run, _ in outdated]
    pending = [run for run in runs if run in outdated_runs or not run.results_file.exists()]
    for run in pending:
        run.compute_input_digests()  # opens the datasets, so that a missing one fails before any run
        with lock_directory(run.directory, "A run of an earlier study is still training"):
            pass  # a run outlives a killed study
    for run in outdated_runs:
        run_directory = RunDirectory(run.directory)
        run_directory.open_manifest(is_resumed=False, overwrite=True, weights="")
        run_directory.remove_stale_outputs()
    return pending


def _train_runs(runs: Sequence[Run], jobs: int, overwrite: bool, on_finish: Callable[[], object]) -> None:
    queue = list(runs)
    running: dict[subprocess.Popen, Run] = {}
    try:
        while queue or running:
            while queue and len(running) < jobs:
                run = queue.pop(0)
                running[_start_run(run, jobs, overwrite)] = run
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                run = running.pop(process)
                if run.results_file.exists():
                    logger.info("Finished %s.", run)
                    on_finish()
                else:
                    logger.warning("%s ended without results: %s", run, _read_last_line(run.log_file))
    finally:
        # Ctrl-C reaches the subprocesses too. A second signal could interrupt their checkpoints.
        for process, run in running.items():
            logger.info("Waiting for %s to stop.", run)
            process.wait()


def _start_run(run: Run, jobs: int, overwrite: bool) -> subprocess.Popen:
    contents = {
        run.directory / CONFIG_FILE: yaml.safe_dump(run.config).encode(),
        run.directory / INPUTS_FILE: json.dumps(run.compute_input_digests()).encode(),
    }
    OutputManifest(run.directory, "study", overwrite, adopt=True).write_files(contents, "")
    logger.info("Training %s. Its log is %s.", run, run.log_file)
    arguments = [*TRAIN_COMMAND, str(run.directory / CONFIG_FILE), "--output", str(run.directory), "--resume"]
    arguments += ["--overwrite"] * overwrite + [f"--import={name}" for name in IMPORTED_MODULES]
    # Parallel runs with one thread per core would oversubscribe the CPU.
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))} if jobs > 1 else {}
    with run.log_file.open("ab") as log:
        return subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=threads | dict(os.environ)
        )


def _compare_runs(study: Study, runs: Sequence[Run]) -> Comparison:
    results = {}
    for run in runs:
        try:
            results[run.variant, run.seed] = json.loads(run.results_file.read_bytes())
        except FileNotFoundError:
            continue
        except ValueError as error:
            raise GeCoError(f"{run.results_file} is corrupt ({error}). Delete it and run again.") from error
    return Comparison(study, results)


def _read_last_line(log_file: Path) -> str:
    return log_file.read_text(errors="replace").strip().rpartition("\n")[2]
