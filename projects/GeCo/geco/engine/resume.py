"""Finding a run's latest checkpoint, and checking that the requested run may continue from it."""

import logging
import os
from contextlib import suppress
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from geco.checkpoint import Checkpoint, get_stored_values
from geco.config import CLASS_MEANS_KEY, KEYS, Role, diff_configs
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError

logger = logging.getLogger(__name__)


def load_resume_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    """Load the latest checkpoint in `directory`, as the main process sees it.

    If `model_final.pth` has the same weights, return that one, with the latest one's training state.
    """
    path = comm.all_gather(directory.find_latest_checkpoint())[0]
    if path is None:
        return None
    if not os.path.lexists(path):
        raise GeCoError(f"This machine has no {path}. To resume, all machines must share that directory.")
    try:
        latest = Checkpoint.load(path)
    except GeCoError as error:
        if earlier := directory.list_checkpoints()[:-1]:
            raise GeCoError(f"{error} Or delete it, to resume from {earlier[-1].name}.") from error
        raise
    with suppress(GeCoError):  # a missing or damaged final model is written again
        final = Checkpoint.load(directory.final_path)
        if final.model.keys() - {CLASS_MEANS_KEY} == latest.model.keys() - {CLASS_MEANS_KEY} and all(
            torch.equal(weight, final.model.get(name, weight)) for name, weight in latest.model.items()
        ):
            return replace(final, training=latest.training)
    return latest


def get_completed_steps(checkpoint: Checkpoint) -> int:
    training = checkpoint.training
    return training["steps_done"] if training else checkpoint.config["SOLVER"]["MAX_ITER"]


def check_same_run(cfg: CfgNode, fingerprints: dict[str, str], checkpoint: Checkpoint) -> None:
    """Raise for other data, classes or architecture than those of `checkpoint`. Log solver changes."""
    changes = diff_configs(cfg, get_stored_values(checkpoint))
    completed_steps = get_completed_steps(checkpoint)
    messages = {key: f"{key} is {new!r} and was {old!r}" for key, (new, old) in changes.items()}
    conflicts = [messages[key] for key in changes if _is_conflict(key, *changes[key], checkpoint)]
    current, stored = fingerprints.values(), checkpoint.data.values()
    # A stored fingerprint may end before the label digest, which no migration can compute.
    if len(current) != len(stored) or not all(map(str.startswith, current, stored, strict=True)):
        current_text, stored_text = map(_format_fingerprints, (fingerprints, checkpoint.data))
        conflicts.append(f"the training data is {current_text} and was {stored_text}")
    if completed_steps > cfg.SOLVER.MAX_ITER:
        conflicts.append(f"it has done {completed_steps} steps, more than SOLVER.MAX_ITER")
    elif completed_steps < cfg.SOLVER.MAX_ITER and checkpoint.training is None:
        conflicts.append(messages["SOLVER.MAX_ITER"] + ", and the file holds no optimizer state")
    elif completed_steps == cfg.SOLVER.MAX_ITER:
        conflicts += [
            f"{message}, but no step is left without a higher SOLVER.MAX_ITER"
            for key, message in messages.items()
            if KEYS[key].role == Role.SOLVER and key != "SOLVER.MAX_ITER"
        ]
    if conflicts:
        raise GeCoError(
            f"Cannot resume from {checkpoint.path}: {'; '.join(conflicts)}. To continue with the stored "
            "settings, pass only --output and --resume; or train into another directory."
        )
    for key, message in messages.items():
        if KEYS[key].role & (Role.SOLVER | Role.TRAINING):
            logger.warning("Resuming with a change: %s.", message)


def _is_conflict(key: str, new: object, old: object, checkpoint: Checkpoint) -> bool:
    """Return whether changing `key` makes it another run. A dataset's path does not, since data may move."""
    if key == "DATASETS.OUTLIERS":
        return not (new and old)
    if key == "MODEL.WEIGHTS":
        old_path = os.path.join(checkpoint.working_folder, str(old))
        return bool(new) and (not old or os.path.realpath(str(new)) != os.path.realpath(old_path))
    if key == "INPUT.RANGE":  # a run without a range may be given one
        return bool(old)
    return bool(KEYS[key].role & (Role.ARCHITECTURE | Role.TRAINING))


def _format_fingerprints(fingerprints: dict[str, str]) -> str:
    return ", ".join(f"{name} ({fingerprint})" for name, fingerprint in fingerprints.items()) or "unknown"
