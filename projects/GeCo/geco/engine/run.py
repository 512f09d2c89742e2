"""A complete run: the job that `launch` starts on every rank."""

import contextlib
import gc
import logging
import shlex
import signal
from collections.abc import Iterator
from dataclasses import replace

from detectron2.utils import comm

from geco.checkpoint import Checkpoint, get_stored_values
from geco.config import KEYS, Role, diff_configs
from geco.engine.curves import plot_curves
from geco.engine.loop import run_training_loop
from geco.engine.metrics import read_metrics
from geco.engine.plan import TrainingPlan
from geco.engine.request import TrainingRequest
from geco.engine.resume import get_completed_steps
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError, Interrupted
from geco.inference.segmenter import Segmenter
from geco.modeling.backbones.weights import cache_pretrained_weights
from geco.utils.console import log_to_file
from geco.utils.io import format_os_error, lock_directory

logger = logging.getLogger(__name__)
# Not a child of the `geco` logger, which prints to the console: a command prints its error itself.
_file_logger = logging.getLogger("geco_run")
_file_logger.addHandler(logging.NullHandler())


def run_training(request: TrainingRequest, device: str) -> Segmenter:
    """Train, then evaluate on the test sets."""
    with contextlib.ExitStack() as stack:
        if comm.is_main_process():  # lock before the plan reads the directory
            stack.enter_context(lock_directory(request.output_directory, "Another run is training"))
        plan = TrainingPlan(request, device)
        stack.enter_context(cache_pretrained_weights())
        stack.enter_context(_log_run(plan.run_directory))
        resumed = plan.resumed_checkpoint
        is_trained = resumed is not None and get_completed_steps(resumed) == plan.cfg.SOLVER.MAX_ITER
        trained = None if is_trained else run_training_loop(plan)
        with _add_resume_hint(plan):
            segmenter = _finalize_model(plan, trained)
            if plan.evaluation_runner.datasets:
                plan.evaluation_runner.run(segmenter, plan.run_directory.final_path, plan.extra_results)
        return segmenter


@contextlib.contextmanager
def _log_run(directory: RunDirectory) -> Iterator[None]:
    """Log to the run's `log.txt`, failures included. After an OSError, name the last good checkpoint."""
    with contextlib.ExitStack() as stack:
        try:
            try:
                if comm.is_main_process():
                    stack.enter_context(log_to_file(directory.log_path))
                yield
            except OSError as error:
                latest = directory.find_latest_checkpoint()
                status = f"The last good checkpoint is {latest}" if latest else "There is no checkpoint yet"
                raise GeCoError(
                    f"The run stopped. {format_os_error(error)}. {status}. "
                    "Fix the cause and rerun with --resume."
                ) from error
        except GeCoError as error:
            _file_logger.error("%s", error, exc_info=error.__cause__)
            raise


@contextlib.contextmanager
def _add_resume_hint(plan: TrainingPlan) -> Iterator[None]:
    """Reraise any failure after the last step with the command that finishes the run."""
    directory = plan.run_directory
    hint = (
        f"All {plan.cfg.SOLVER.MAX_ITER} steps are saved in {directory.find_latest_checkpoint()}. "
        f"To finish the run: geco train --output {shlex.quote(str(directory.path))} --resume"
    )
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"Interrupted. {hint}", signal.SIGINT) from None
    except Exception as error:
        cause = str(error) if isinstance(error, GeCoError) else f"{type(error).__name__}: {error}"
        cause = format_os_error(error) if isinstance(error, OSError) else cause
        raise GeCoError(f"The run failed after its last step. {cause.rstrip('.')}. {hint}") from error


def _finalize_model(plan: TrainingPlan, final: Checkpoint | None) -> Segmenter:
    """Write `model_final.pth` from `final`, or else the resumed checkpoint, unless it would not change."""
    cfg, resumed, directory = plan.cfg, plan.resumed_checkpoint, plan.run_directory
    if final is None:
        assert resumed is not None
        logger.info("The run in %s has completed all %d steps.", directory.path, cfg.SOLVER.MAX_ITER)
        roles = [KEYS[key].role for key in diff_configs(cfg, get_stored_values(resumed))]
        is_stale = any(role & (Role.TEST | Role.CALIBRATION) and Role.MACHINE not in role for role in roles)
        final = replace(resumed, training=None, **plan.get_resume_metadata())
        if not is_stale and resumed.path == directory.final_path:
            return Segmenter.from_checkpoint(final, cfg)
    elif plan.device.type == "cuda":
        gc.collect()  # the trainer and its hooks form a reference cycle that holds GPU memory
    segmenter = Segmenter.from_checkpoint(final, cfg)
    final = segmenter.calibrate(final, plan.train_sets)
    if comm.is_main_process():
        directory.write_file(directory.final_path, final.to_bytes())
        logger.info("Wrote %s", directory.final_path)
        directory.write_file(directory.config_path, cfg.dump().encode())
        if curves := plot_curves(read_metrics(directory.metrics_path)):
            directory.write_file(directory.curves_path, curves)
    comm.synchronize()  # any rank may read the file next
    return segmenter
