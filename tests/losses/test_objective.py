"""The regularizer and the open-set losses inside the complete model."""

import itertools
import math
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from geco import GeCo, LossTerm, Prediction
from geco.config import load_config
from geco.data import open_dataset
from geco.data.loading.loader import TrainLoader
from geco.engine.step.micro_batch import collate_step
from geco.engine.step.trainer import Trainer
from geco.errors import GeCoError
from geco.losses.open_set import OutlierContrast, OutlierScore, compute_pixel_contrast_loss
from geco.modeling.batch import compute_patch_labels
from geco.utils.label_values import IGNORE, OUTLIER
from model_builders import build_micro_model, make_micro_config, make_random_samples, randomize_adapters

FLOOR = 1e-6  # of the squared geodesic distance


def compute_regularizer_loss(model):
    samples = make_random_samples()
    model(samples)  # fills the prototypes
    return model(samples)["loss_geco"].item() / 0.75


def add_outliers(samples):
    samples[0]["sem_seg"][8:40, 8:40] = OUTLIER
    context = torch.zeros(48, 64, dtype=torch.uint8)
    context[:24] = OUTLIER
    samples[0] |= {"context_image": samples[1]["image"][:, :48], "context_sem_seg": context}
    return samples


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_passes_agree_with_initial_adapters(mixed_precision):
    assert compute_regularizer_loss(build_micro_model(SOLVER__AMP__ENABLED=mixed_precision)) < 1.5 * FLOOR


@pytest.mark.parametrize("perturbation", ["curvature", "random"])
def test_passes_agree_at_alpha_zero_and_diverge_as_it_grows(perturbation):
    settings = {"SOLVER__AMP__ENABLED": False, "MODEL__GECO__PERTURBATION": perturbation}
    settings["MODEL__GECO__BATCH_FRACTION"] = 1  # on one image, a single sample is too noisy to rank
    losses = [
        fmean(
            compute_regularizer_loss(
                randomize_adapters(build_micro_model(seed=seed, MODEL__GECO__ALPHA=alpha, **settings))
            )
            for seed in range(4)
        )
        for alpha in (0, 0.2, 1)
    ]
    assert losses[0] < 1.5 * FLOOR
    assert losses[2] > 3 * losses[1] > 10 * FLOOR


@pytest.mark.parametrize("consistency", ["geodesic", "mse"])
def test_consistency_is_its_formula_without_the_padding(consistency):
    regularizer = build_micro_model(MODEL__GECO__CONSISTENCY=consistency).objective.regularizer
    clean, perturbed = (3 * torch.rand(2, 1, 5, 4, 4)).requires_grad_()
    is_image = torch.ones(1, 16, 16, dtype=torch.bool)
    is_image[:, 8:] = False
    p, q = (F.normalize(scores[0, :, :2], p=1, dim=0) for scores in (clean, perturbed))
    expected = (p * q).sqrt().sum(0).acos().square() if consistency == "geodesic" else (p - q).square().sum(0)
    torch.testing.assert_close(
        regularizer.compute_consistency_loss(clean, perturbed, is_image), expected.mean()
    )
    assert regularizer.compute_consistency_loss(0 * clean, perturbed, is_image).isfinite()


@pytest.mark.parametrize("perturbation", ["curvature", "random"])
def test_prefix_tokens_are_not_perturbed(perturbation):
    regularizer = build_micro_model(
        MODEL__GECO__PERTURBATION=perturbation, MODEL__GECO__ALPHA=0.5
    ).objective.regularizer
    tokens = torch.randn(2, 50, 32)
    regularizer.bank.fit(tokens.flatten(0, 1), torch.arange(100) % 5)
    gains, _ = regularizer.sample_gains(tokens, count=6, num_prefix_tokens=5)
    assert (gains[:, :, :5] == 1).all()
    assert 0.25 < (gains[:, :, 5:] - 1).std() < 0.52  # between α / 2 and α


def test_frozen_blocks_run_once_and_testing_runs_one_pass():
    model, calls = build_micro_model(MODEL__VIT__LORA__FIRST_BLOCK=2), []
    for index, block in enumerate(model.backbone.blocks):
        block.register_forward_hook(lambda *_, index=index: calls.append(index))
    model(make_random_samples())
    assert calls == [0, 1, 2, 3, 2, 3]
    calls.clear()
    model.eval()(make_random_samples(1))
    assert calls == [0, 1, 2, 3]


def test_the_perturbed_pass_can_start_later_and_take_part_of_the_batch():
    model, calls = build_micro_model(MODEL__GECO__FIRST_BLOCK=3, MODEL__GECO__BATCH_FRACTION=0.5), []
    for index, block in enumerate(model.backbone.blocks):
        block.register_forward_hook(lambda _, inputs, __, index=index: calls.append((index, len(inputs[0]))))
    model(make_random_samples(4))
    assert calls == [(0, 4), (1, 4), (2, 4), (3, 4), (3, 2)]


@pytest.mark.parametrize("mode", ["frozen", "full"])
def test_the_regularizer_needs_lora(mode):
    with pytest.raises(GeCoError, match=r"MODEL\.GECO\.ENABLED"):
        build_micro_model(MODEL__VIT__MODE=mode)


def build_scenes_trainer(cfg, model, dataset_name):
    loader = TrainLoader(cfg, [open_dataset(dataset_name)])
    return Trainer(cfg, model, loader.iterate_batches(collate_fn=partial(collate_step, model)))


@pytest.mark.download
def test_regularizer_reaches_its_target_gradient_ratio():
    """The real backbone and the default regularizer, on crops small enough for a test."""
    small = {"INPUT.CROP.SIZE": (70, 70), "INPUT.MIN_SIZE_TRAIN": (70, 90), "SOLVER.IMS_PER_BATCH": 2}
    short = {
        "SOLVER.MAX_ITER": 200,
        "MODEL.GECO.MEASURE_PERIOD": 3,
        "MODEL.MASK_FORMER.TRAIN_NUM_POINTS": 256,
    }
    cfg = load_config("tiny", (small | short | {"MODEL.SEM_SEG_HEAD.NUM_CLASSES": 10}).items())
    torch.manual_seed(0)
    trainer, history = build_scenes_trainer(cfg, GeCo(cfg), "scenes_train"), []
    for _ in range(90):
        trainer.run_step()
        history.append(trainer.scalars)

    def get_late_median(name):
        return torch.tensor([step[name] for step in history[60:] if name in step]).median()

    target = trainer.cfg.MODEL.GECO.GRADIENT_SHARE
    assert get_late_median("geco/disagreement") > 100 * FLOOR
    assert get_late_median("geco/token_shift") > 0.01
    assert target / 1.5 < get_late_median("geco/gradient_share") < 1.5 * target


def test_regularizer_uses_a_separate_random_stream():
    def build_trainer(enabled):
        overrides = {
            "SOLVER__AMP__ENABLED": False,
            "MODEL__GECO__ENABLED": enabled,
            "MODEL__GECO__LOSS_WEIGHT": 0,
        }
        model = randomize_adapters(build_micro_model(10, **overrides), std=0.05)
        return build_scenes_trainer(make_micro_config(**overrides), model, "scenes_clear")

    without, weightless = build_trainer(False), build_trainer(True)
    for trainer in (without, weightless) * 3:
        trainer.run_step()
    assert without.scalars["total_loss"] == pytest.approx(weightless.scalars["total_loss"], rel=1e-4)


@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("as_background", [False, True])
@pytest.mark.parametrize("crop", ["all ignored", "one class", "one color", "all outlier", "one pixel"])
def test_degenerate_crops_give_finite_losses_and_gradients(crop, as_background, mixed_precision):
    model = randomize_adapters(
        build_micro_model(
            SOLVER__AMP__ENABLED=mixed_precision,
            MODEL__MASK_FORMER__IGNORED_AS_BACKGROUND=as_background,
            DATASETS__OUTLIERS="scenes",
        )
    )
    samples = add_outliers(make_random_samples(size=(1, 1) if crop == "one pixel" else (64, 64)))
    for sample in samples:
        if crop == "one color":
            sample["image"][:] = 77
        else:
            sample["sem_seg"][:] = {"all ignored": IGNORE, "all outlier": OUTLIER}.get(crop, 1)
    for _ in range(2):  # without prototypes, then with
        total = sum(model(samples).values())
        total.backward()
        assert total.isfinite()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_a_label_outside_the_class_list_is_named():
    samples = make_random_samples()
    samples[1]["sem_seg"][0, 0] = 5
    with pytest.raises(GeCoError, match=r"1\.png holds \[5\]"):
        build_micro_model()(samples)


class ConstantTerm(LossTerm):
    def __init__(self, outputs):
        super().__init__(None, None)
        self.outputs, self.steps = outputs, []

    def forward(self, network, batch, clean):
        return self.outputs

    def after_step(self, step):
        self.steps.append(step)


def test_outputs_are_split_into_losses_scalars_and_tensors():
    model = build_micro_model(MODEL__GECO__ENABLED=False)
    outputs = {"loss_constant": torch.tensor(2.0), "constant/scalar": 3.0, "constant/tensor": torch.ones(4)}
    model.objective.constant = term = ConstantTerm(outputs)
    assert outputs.keys() & model(make_random_samples()).keys() == {"loss_constant"}
    (step,) = term.steps
    assert [list(values) for values in step.diagnostics] == [["constant/scalar"], ["constant/tensor"]]
    notes = {name: value.tolist() for name, value in step.notes.items()}
    assert notes == {"constant/scalar": 3, "constant/tensor": [1, 1, 1, 1]}


@pytest.mark.parametrize("name", ["loss_geco", "geco/disagreement", "geco/tokens"])
def test_a_duplicate_output_name_is_rejected(name):
    model = build_micro_model()
    model.objective.constant = ConstantTerm({name: torch.zeros(())})
    with pytest.raises(GeCoError, match=f"{name}. Rename it in ConstantTerm"):
        model(make_random_samples())


def test_a_patch_takes_its_majority_label():
    labels = torch.tensor([[[1, 1, 255, 255], [1, 2, 255, 3], [0, 4, 2, 2], [4, 4, 2, 2]]], dtype=torch.uint8)
    assert compute_patch_labels(labels, 2).tolist() == [[1, 255, 4, 2]]


def test_contrastive_loss_at_its_known_values():
    one = torch.tensor(1)
    assert compute_pixel_contrast_loss(torch.eye(2)[[0, 0, 0, 0]][:, None], one).item() == pytest.approx(
        math.log(3)
    )
    assert compute_pixel_contrast_loss(torch.eye(2)[[0, 1, 0, 1]][:, None], one).item() == pytest.approx(
        9.0796e-5, rel=1e-3
    )


def test_contrastive_loss_equals_its_definition_on_the_valid_pixels():
    torch.manual_seed(0)
    embeddings = F.normalize(torch.randn(4, 5, 6), dim=-1)
    pixels = list(itertools.product(range(4), range(3)))
    terms = []
    for anchor, positive in itertools.permutations(pixels, 2):
        if anchor[0] < 2 and positive[0] % 2 == anchor[0] % 2:
            margins = [
                embeddings[anchor] @ (embeddings[k] - embeddings[positive])
                for k in pixels
                if k[0] % 2 != anchor[0] % 2
            ]
            terms.append(math.log(1 + sum(math.exp(margin / 0.1) for margin in margins)))
    assert compute_pixel_contrast_loss(embeddings, torch.tensor(3)).item() == pytest.approx(
        sum(terms) / len(terms), rel=1e-5
    )


def test_contrastive_pools_are_sampled_by_label():
    losses = OutlierContrast(make_micro_config(), build_micro_model())
    losses.projection = torch.nn.Identity()
    labels = torch.tensor([[[OUTLIER, 3, 0, IGNORE]]], dtype=torch.uint8)
    features = torch.tensor([[1.0, 0], [0, 1], [0, 1], [-1, -1]]).T[None, :, None]
    assert losses.compute_loss(features, labels, features, labels).item() == pytest.approx(
        9.0796e-5, rel=1e-3
    )


def test_score_loss_affects_only_outliers_and_ramps_up():
    losses, class_map = (
        OutlierScore(make_micro_config(), None),
        torch.tensor([[0.82, 9], [0.39, 9]])[None, :, None],
    )
    labels = torch.tensor([[[OUTLIER, 0]]], dtype=torch.uint8)
    for progress, ramp in [(0.05, 0), (0.15, 0.5), (0.9, 1)]:
        losses.before_step(round(100 * progress), 100)
        loss = losses(None, SimpleNamespace(labels=labels), Prediction(class_map))["loss_score"]
        assert loss.item() == pytest.approx(ramp * 0.5 * (5 + 1.046430) ** 2)


def test_a_batch_without_outliers_trains_as_without_them():
    samples = add_outliers(make_random_samples())
    samples[0]["sem_seg"] = make_random_samples()[0]["sem_seg"]
    results = []
    for outliers in ("scenes", ""):
        model = build_micro_model(DATASETS__OUTLIERS=outliers, MODEL__GECO__ENABLED=False)
        torch.manual_seed(1)
        results.append({name: loss.item() for name, loss in model(samples).items()})
    assert results[0] == results[1] | {"loss_score": 0, "loss_contrastive": 0}
