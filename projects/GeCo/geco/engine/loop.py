"""The training loop: builds the model, the loader, the trainer and its hooks from a plan."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from detectron2.utils import comm

from geco.anomaly.scores import require_score_inputs
from geco.checkpoint import Checkpoint, make_config_for_loading
from geco.data.loading.loader import TrainLoader
from geco.engine.fine_tuning import load_for_fine_tuning
from geco.engine.hooks import CheckpointHook, EvalHook, LoggingHook
from geco.engine.metrics import MetricsWriter
from geco.engine.plan import TrainingPlan
from geco.engine.signals import handle_stop_signals
from geco.engine.step.micro_batch import collate_step
from geco.engine.step.trainer import Trainer
from geco.errors import GeCoError
from geco.evaluation.loop import Results, evaluate_datasets
from geco.inference.segmenter import Segmenter
from geco.meta_arch import GeCo, build_model
from geco.modeling import skip_weight_init
from geco.utils.devices import count_available_cores

logger = logging.getLogger(__name__)

_INITIALIZATION_BATCHES = 8  # passed to `LossTerm.before_training`


def run_training_loop(plan: TrainingPlan) -> Checkpoint:
    """Train up to SOLVER.MAX_ITER, and return the EMA weights. Every rank calls this."""
    cfg, model = plan.cfg, _load_model(plan).to(plan.device)
    state = plan.resumed_checkpoint.training if plan.resumed_checkpoint else None
    loader = TrainLoader(cfg, plan.train_sets, plan.outliers, comm.get_rank(), comm.get_world_size())
    iterate_batches = partial(loader.iterate_batches, collate_fn=partial(collate_step, model))
    batches = iterate_batches(state["steps_done"] if state else 0, _get_worker_count(plan))
    trainer = Trainer(cfg, model, batches)
    if state:
        trainer.load_state_dict(state)
    else:
        trainer.initialize_objective(itertools.islice(iterate_batches(), _INITIALIZATION_BATCHES))
    _log_summary(plan, trainer)

    # Also saves before every evaluation, so that a failing one loses no step.
    periods = cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD
    save_checkpoint = partial(_save_checkpoint, plan, trainer)
    checkpoint_hook = CheckpointHook(save_checkpoint, periods, cfg.SOLVER.CHECKPOINT_MINUTES)
    with (
        contextlib.closing(batches),
        handle_stop_signals(checkpoint_hook.request_stop),
        _open_metrics(plan, trainer.steps_done) as metrics,
    ):
        eval_hook = EvalHook(partial(_evaluate_model, plan, trainer), cfg.TEST.EVAL_PERIOD, metrics)
        trainer.register_hooks([LoggingHook(metrics) if metrics else None, checkpoint_hook, eval_hook])
        try:
            trainer.train(trainer.steps_done, cfg.SOLVER.MAX_ITER)
        except GeCoError:  # such as an unreadable file or a non-finite loss: a failed step changes no state
            checkpoint_hook.save_pending()
            raise
    return _make_checkpoint(plan, trainer)


def _load_model(plan: TrainingPlan) -> GeCo:
    cfg, checkpoint = plan.cfg, plan.initial_checkpoint
    if checkpoint:
        cfg = make_config_for_loading(cfg, checkpoint, use_checkpoint_classes=False)
    torch.default_generator.manual_seed(cfg.SEED)
    with skip_weight_init(checkpoint is not None):
        model = build_model(cfg)
    require_score_inputs(cfg, model.eval().list_map_names())
    if plan.resumed_checkpoint:
        model.load_state_dict(plan.resumed_checkpoint.model)
    elif checkpoint:
        load_for_fine_tuning(model, checkpoint)
    return model


def _get_worker_count(plan: TrainingPlan) -> int:
    if plan.cfg.DATALOADER.NUM_WORKERS >= 0:
        return plan.cfg.DATALOADER.NUM_WORKERS
    return 0 if plan.device.type == "cpu" else min(8, count_available_cores() - 1)


def _log_summary(plan: TrainingPlan, trainer: Trainer) -> None:
    logger.info(
        "Training %.1f million parameters on %d images of %d classes: steps %d to %d, on %s in %s",
        len(trainer.gradient) / 1e6,
        sum(len(dataset.records) for dataset in plan.train_sets),
        len(plan.classes),
        trainer.steps_done + 1,
        plan.cfg.SOLVER.MAX_ITER,
        plan.device,
        str(trainer.model.compute_dtype).removeprefix("torch."),
    )


@contextlib.contextmanager
def _open_metrics(plan: TrainingPlan, start_step: int) -> Iterator[MetricsWriter | None]:
    """Prepare the run directory for more steps. Yield None on other ranks than the main one."""
    if not comm.is_main_process():
        yield None
        return
    directory = plan.run_directory
    directory.remove_stale_outputs(plan.config_source)
    directory.write_file(directory.config_path, plan.cfg.dump().encode())
    with contextlib.closing(MetricsWriter(directory, start_step)) as metrics:
        yield metrics


def _evaluate_model(plan: TrainingPlan, trainer: Trainer) -> Results:
    datasets = [dataset for dataset in plan.evaluation_runner.datasets if dataset.has_labels]
    if not datasets:
        return {}
    segmenter = Segmenter.from_checkpoint(_make_checkpoint(plan, trainer), plan.cfg)
    return evaluate_datasets(segmenter, datasets)


def _save_checkpoint(plan: TrainingPlan, trainer: Trainer) -> None:
    if comm.is_main_process():
        checkpoint = replace(_make_checkpoint(plan, trainer), training=trainer.state_dict())
        plan.run_directory.save_checkpoint(checkpoint, trainer.steps_done, plan.cfg.SOLVER.CHECKPOINTS_KEPT)


def _make_checkpoint(plan: TrainingPlan, trainer: Trainer) -> Checkpoint:
    vit, backbone = trainer.model.vit, None
    if vit and vit.has_frozen_pretrained_weights:
        backbone = {"name": plan.cfg.MODEL.VIT.NAME, "sha256": bytes(vit.checksum.tolist()).hex()}
    return Checkpoint(
        model=trainer.get_ema_state_dict(),
        class_names=plan.class_names,
        class_colors=[list(map(int, semantic_class.color)) for semantic_class in plan.classes],
        backbone=backbone,
        data=plan.fingerprints,
        **plan.get_resume_metadata(),
    )
