"""The trainer's input: collated once by the loader, or a list of dicts for an overridden `forward`."""

from unittest import mock

import torch

from geco import GeCo
from geco.data import open_dataset
from geco.data.loading.loader import TrainLoader
from geco.data.outliers import ShapeOutliers
from geco.engine.step.micro_batch import collate_step
from geco.engine.step.trainer import Trainer
from run_builders import assert_identical, make_run_config


class InvertingGeCo(GeCo):
    def forward(self, batched_inputs):
        for sample in batched_inputs:
            sample["image"] = sample["image"].bitwise_not()
        return super().forward(batched_inputs)


def build_inputs(model_type):
    overrides = {"SOLVER__IMS_PER_BATCH": 4, "SOLVER__ACCUMULATION_STEPS": 2, "SOLVER__MAX_ITER": 1}
    cfg = make_run_config([], "", MODEL__SEM_SEG_HEAD__NUM_CLASSES=10, **overrides)
    torch.manual_seed(0)
    return model_type(cfg), TrainLoader(cfg, [open_dataset("scenes_clear")], ShapeOutliers()).load_samples(0)


def run_step(model, samples):
    trainer = Trainer(model.cfg, model, iter([collate_step(model, samples)]))
    trainer.run_step()
    return trainer.scalars, trainer.gradient


def test_every_micro_batch_is_collated_once():
    model, samples = build_inputs(GeCo)
    with mock.patch.object(model, "collate", wraps=model.collate) as collate:
        run_step(model, samples)
    assert collate.call_count == 2


def test_an_overridden_forward_can_modify_its_samples_in_place():
    actual = run_step(*build_inputs(InvertingGeCo))
    model, samples = build_inputs(GeCo)
    expected = run_step(model, [sample | {"image": 255 - sample["image"]} for sample in samples])
    assert_identical(actual, expected)
