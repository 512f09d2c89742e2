"""The job of two ranks under `torchrun`. Each saves its results for `test_distributed_runs.py`."""

import signal
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from detectron2.utils import comm

from geco import GeCo, evaluate, train
from geco.engine.launch import launch
from geco.engine.step.micro_batch import collate_step
from geco.engine.step.trainer import Trainer
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE, OUTLIER
from model_builders import make_random_samples
from run_builders import (
    call_before_step,
    corrupt_next_batch,
    make_run_config,
    raise_signal_in_step,
    run_short_training,
)


def build_trainer(batches, **overrides):
    cfg = make_run_config(
        [], "", MODEL__SEM_SEG_HEAD__NUM_CLASSES=5, SOLVER__MAX_ITER=len(batches), **overrides
    )
    torch.manual_seed(0)
    model = GeCo(cfg)
    return Trainer(cfg, model, (collate_step(model, samples) for samples in batches))


def compute_gradient(samples, **overrides):
    """Return one step's gradient. The prototypes are empty, so they cannot depend on the split."""
    trainer = build_trainer([samples], SOLVER__AMP__ENABLED=False, **overrides)
    trainer.run_step()
    return trainer.gradient


def _train_unbalanced(rank):
    """Train with no outlier on rank 1, and only ignored pixels in its first two steps."""
    batches = [make_random_samples(1, seed=2 * step + rank) for step in range(4)]
    for step, (sample,) in enumerate(batches):
        if rank == 0:
            sample["sem_seg"][:24, :24] = OUTLIER
        elif step < 2:
            sample["sem_seg"].fill_(IGNORE)
        objects = (sample["sem_seg"] == OUTLIER) * sample["sem_seg"]
        sample |= {"context_image": sample["image"].flip(0), "context_sem_seg": objects}  # as on every rank
    trainer = build_trainer(batches)
    trainer.initialize_objective([collate_step(trainer.model, batches[0])])
    start = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train(0, len(batches))
    return {"start": start, "end": trainer.model.state_dict(), "ema": trainer.ema.values}


def _get_error_message(event, data, output):
    """Return the error message of a run in which `event` affects only rank 1."""
    with event if comm.get_rank() == 1 else nullcontext(), pytest.raises(GeCoError) as raised:
        run_short_training(data, output)
    comm.synchronize()
    return str(raised.value)


def _run_job(cfg, _device):
    rank, directory, (data,) = comm.get_rank(), Path(cfg.OUTPUT_DIR).parent, cfg.DATASETS.TRAIN
    results = {
        "unbalanced": _train_unbalanced(rank),
        "gradient": compute_gradient([make_random_samples(2)[rank]]),
        "results": train(cfg) and evaluate(f"{cfg.OUTPUT_DIR}/model_final.pth", cfg.DATASETS.TEST),
        "not finite": _get_error_message(
            call_before_step(3, corrupt_next_batch), data, directory / "not_finite"
        ),
        "stopped": _get_error_message(raise_signal_in_step(3, signal.SIGTERM), data, directory / "resumed"),
    }
    run_short_training(data, directory / "resumed", resume=True)
    torch.save(results, directory / f"rank{rank}.pth")


if __name__ == "__main__":
    data, directory = sys.argv[1:]
    cfg = make_run_config(data, f"{directory}/uninterrupted", DATASETS__TEST=[data, f"{directory}/anomalies"])
    launch(partial(_run_job, cfg), "cpu")
