"""Hooks that run between training steps: logging, checkpointing and evaluation."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean, median
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from geco.engine.metrics import MetricsWriter
from geco.errors import Interrupted
from geco.utils.console import make_progress_bar

logger = logging.getLogger(__name__)


@dataclass
class LoggingHook(HookBase):
    """Updates the progress bar, and writes means over PERIOD steps to `metrics` and the log."""

    PERIOD = 20
    LOG_INTERVAL_SECONDS = 30
    ESTIMATE_STEP_COUNT = 5

    metrics: MetricsWriter

    def before_train(self) -> None:
        self.history: defaultdict[str, list[float]] = defaultdict(list)
        self.first_durations: list[float] = []
        self.bar = make_progress_bar()
        self.task = self.bar.add_task(
            "Training", completed=self.trainer.start_iter, total=self.trainer.max_iter
        )
        self.bar.start()
        self.logged_at = time.monotonic()

    def before_step(self) -> None:
        self.started_at = time.monotonic()

    def after_step(self) -> None:
        step, total, now = self.trainer.steps_done, self.trainer.max_iter, time.monotonic()
        for name, value in {**self.trainer.scalars, "time": now - self.started_at}.items():
            self.history[name].append(value)
        self.bar.update(self.task, completed=step)
        if len(self.first_durations) < self.ESTIMATE_STEP_COUNT:
            self.first_durations.append(now - self.started_at)
            if len(self.first_durations) == self.ESTIMATE_STEP_COUNT:  # the median excludes the warmup
                minutes = math.ceil(median(self.first_durations) * (total - step) / 60)
                estimate = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
                logger.info("Training is expected to take about %s.", estimate)
        if step % self.PERIOD and step < total:
            return
        means = {name: fmean(values) for name, values in self.history.items()}
        self.history.clear()
        self.metrics.write_scalars(step - 1, means)
        loss, seconds = means["total_loss"], means["time"]
        self.bar.update(self.task, description=f"Training, loss {loss:.2f}")
        if now - self.logged_at >= self.LOG_INTERVAL_SECONDS or step == total:
            self.logged_at, eta = now, timedelta(seconds=round(seconds * (total - step)))
            logger.info("Step %d/%d: loss %.2f, %.3f s/step, ETA %s", step, total, loss, seconds, eta)

    def after_train(self) -> None:
        self.bar.stop()


@dataclass
class CheckpointHook(HookBase):
    """Saves at multiples of `periods`, after `minutes` without a checkpoint (0 disables), and at the end.

    After `request_stop` on any rank, all ranks save and raise `Interrupted` at the end of the step.
    """

    save_checkpoint: Callable[[], None]
    periods: Sequence[int]
    minutes: float
    signal_number: int = 0

    def before_train(self) -> None:
        self.saved_step, self.saved_at = self.trainer.steps_done, time.monotonic()

    def after_step(self) -> None:
        step = self.trainer.steps_done
        is_due = any(step % period == 0 for period in (*self.periods, self.trainer.max_iter) if period)
        if is_due or 0 < 60 * self.minutes < time.monotonic() - self.saved_at:
            self.save_pending()
        if signal_number := max(comm.all_gather(self.signal_number)):
            self.save_pending()
            comm.synchronize()  # when one rank exits, a launcher kills the others, even the one that saves
            message = f"Saved and stopped after step {step}. Rerun with --resume to continue."
            raise Interrupted(message, signal_number)

    def request_stop(self, signal_number: int) -> None:
        self.signal_number = signal_number

    def save_pending(self) -> None:
        """Save a checkpoint, unless the current step already has one."""
        if self.trainer.steps_done > self.saved_step:
            self.save_checkpoint()
            self.saved_step, self.saved_at = self.trainer.steps_done, time.monotonic()


@dataclass
class EvalHook(HookBase):
    """Evaluates every `period` steps (0 disables), for monitoring only: no checkpoint is selected by it."""

    evaluate_model: Callable[[], Mapping[str, Any]]
    period: int
    metrics: MetricsWriter | None

    def after_step(self) -> None:
        step = self.trainer.steps_done
        if not self.period or step % self.period or step == self.trainer.max_iter:
            return
        results = {
            f"{dataset}/{name}": value
            for dataset, entry in self.evaluate_model().items()
            for name, value in entry.items()
            if isinstance(value, float)
        }
        if self.metrics and results:
            summary = ", ".join(f"{name} {value:.1f}" for name, value in results.items())
            logger.info("Step %d: %s", step, summary)
            self.metrics.write_scalars(step - 1, {f"test/{name}": value for name, value in results.items()})
