"""Training on datasets that label different classes, where `background` is a partial label."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import geco
from dataset_builders import save_image, write_dataset
from geco.checkpoint import Checkpoint
from geco.data import merge_classes, open_dataset, remap_classes
from geco.data.loading.loader import TrainLoader
from geco.modeling.batch import collate_samples
from geco.modeling.dense import compute_dense_losses
from geco.modeling.heads.mask2former.criterion import Criterion
from geco.modeling.heads.mask2former.queries import QueryPrediction
from geco.modeling.heads.mask2former.targets import Targets
from geco.utils.label_values import IGNORE, OUTLIER
from model_builders import MICRO_LIGHT, build_micro_model, make_random_samples
from run_builders import BACKBONE, skip_plot_and_calibration
from training_input_builders import make_small_config

CLASS_COUNT, BACKGROUND, MISSING_CLASSES = 5, 1, [2, 4]


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def make_samples():
    """The dataset of the first sample lacks MISSING_CLASSES, and that of the second labels every class."""
    partial, complete = make_random_samples()
    partial["sem_seg"][:] = BACKGROUND
    for row, value in enumerate([0, 3, IGNORE, OUTLIER]):
        partial["sem_seg"][16 * row : 16 * row + 16, :16] = value
    complete["sem_seg"][:16] = BACKGROUND
    return [
        partial | {"missing_classes": MISSING_CLASSES, "background_class": BACKGROUND},
        complete | {"missing_classes": [], "background_class": BACKGROUND},
    ]


@pytest.mark.parametrize("logit_count", [CLASS_COUNT, CLASS_COUNT + 1], ids=["refiner", "light head"])
def test_dense_losses_equal_the_marginal_losses(logit_count):
    samples = make_samples()
    logits = torch.randn(2, 64, 64, logit_count, requires_grad=True)
    actual = compute_dense_losses(logits, collate_samples(samples, (64, 64), CLASS_COUNT), CLASS_COUNT)

    cross_entropy, dice_losses = 0, []
    for probabilities, sample in zip(logits.softmax(-1), samples, strict=True):
        label = sample["sem_seg"]
        is_counted = (label < CLASS_COUNT) | ((label == OUTLIER) & (logit_count > CLASS_COUNT))
        for value in label[is_counted].unique().tolist():
            candidates = [value, *sample["missing_classes"]] if value == BACKGROUND else [value]
            marginal = probabilities[..., -1] if value == OUTLIER else probabilities[..., candidates].sum(-1)
            mask = label == value
            cross_entropy -= marginal[mask].log().sum() / (2 * 64 * 64)
            if value != OUTLIER:
                overlap, area = marginal[mask].sum(), marginal[is_counted].sum()
                dice_losses.append(1 - (2 * overlap + 1) / (area + mask.sum() + 1))
    expected = cross_entropy, torch.stack(dice_losses).mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(sum(losses), logits) for losses in (actual, expected)))


@pytest.mark.parametrize("ignored_as_background", [False, True])
def test_the_background_mask_is_the_posterior_of_the_candidate_classes(ignored_as_background):
    samples = make_samples()
    batch, class_map = (
        collate_samples(samples, (64, 64), CLASS_COUNT),
        torch.rand(2, CLASS_COUNT, 64, 64) + 0.1,
    )
    labels = torch.stack([sample["sem_seg"] for sample in samples])
    complete = Targets.from_labels(labels, batch.classes, ignored_as_background)
    actual = Targets.from_labels(batch.annotated_labels, batch.classes, ignored_as_background)
    actual = actual.with_partial_labels(batch, class_map)

    expected = complete.masks.clone()
    posterior = class_map[0, BACKGROUND] / class_map[0, [BACKGROUND, *MISSING_CLASSES]].sum(0)
    expected[0, batch.classes[0].tolist().index(BACKGROUND)] *= posterior
    torch.testing.assert_close(actual.masks, expected)
    torch.testing.assert_close(actual.ignored, complete.ignored)


def test_an_unmatched_query_may_have_a_missing_class_only_outside_labeled_pixels():
    sample = make_samples()[0]
    sample["sem_seg"][:, :32] = 0
    batch = collate_samples([sample], (64, 64), CLASS_COUNT)
    # Queries 0 and 1 are matched. Query 2 lies on the background, 3 on class 0, and 4 half on each.
    mask_logits = torch.full((1, 5, 64, 64), -30.0)
    for index, (start, stop) in enumerate([(0, 32), (32, 64), (40, 64), (0, 24), (16, 48)]):
        mask_logits[0, index, :, start:stop] = 30
    class_logits = torch.randn(1, 1, 5, CLASS_COUNT + 1)
    queries = QueryPrediction(class_logits, torch.eye(5)[None, None], mask_logits)
    targets = Targets.from_labels(batch.annotated_labels, batch.classes, False)
    targets = targets.with_partial_labels(batch, queries.class_map)
    criterion = Criterion(class_weight=1, no_object_weight=1, num_points=50_000)
    actual = criterion.compute_losses(queries, targets, torch.tensor([[[0, 1]]]), batch.num_masks)["loss_ce"]

    p = class_logits[0, 0].softmax(-1)
    unmatched = p[2:, -1] + torch.tensor([1, 0, 0.5]) * p[2:, MISSING_CLASSES].sum(-1)
    expected = -torch.cat([p[[0, 1], [0, BACKGROUND]], unmatched]).log().mean()
    assert actual.item() == pytest.approx(expected.item(), abs=0.005)


class LabelRecorder(geco.LossTerm):
    def forward(self, network, batch, clean):
        self.labels = batch.labels
        return {}


def test_loss_terms_get_labels_sampled_from_the_posterior_and_prototypes_no_imputed_object():
    model, samples = build_micro_model(CLASS_COUNT), make_samples()
    del model.objective.segmentation
    model.objective.recorder = LabelRecorder(model.cfg, model)
    batch = model.collate(samples)
    prediction = model.predict(batch.images, batch.is_image)
    scores = torch.tensor([0.9, 0.1, 0.6, 0.9, 0.3])
    prediction._maps["class_map"] = scores[:, None, None].expand(2, -1, *prediction.class_map.shape[2:])
    is_partial, histogram = samples[0]["sem_seg"] == BACKGROUND, 0
    for _ in range(8):
        diagnostics = model.objective(model, batch, prediction)[1]
        labels = model.objective.recorder.labels[:, :64, :64]
        histogram += labels[0][is_partial].bincount(minlength=CLASS_COUNT)
    expected = torch.tensor([0, 0.1, 0.6, 0, 0.3])
    torch.testing.assert_close(histogram / histogram.sum(), expected, atol=0.04, rtol=0)
    assert torch.equal(labels[0][~is_partial], samples[0]["sem_seg"][~is_partial])
    assert torch.equal(labels[1], samples[1]["sem_seg"])
    token_labels = diagnostics.tensors["geco/token_labels"].view(2, -1)[0]
    assert set(token_labels.tolist()) == {0, 3, OUTLIER, IGNORE}


def load_samples(directory, descriptions, label, **overrides):
    datasets = [
        open_dataset(write_dataset(directory / str(index), description, label))
        for index, description in enumerate(descriptions)
    ]
    classes = merge_classes(datasets)
    loader = TrainLoader(
        make_small_config(SEED=0, SOLVER__IMS_PER_BATCH=24, **overrides),
        [remap_classes(dataset, classes) for dataset in datasets],
    )
    return loader.load_samples(0)


def test_a_flip_swaps_the_missing_classes(tmp_path):
    descriptions = ["classes: [background, left eye]", "classes: [background, right eye]"]
    label = np.tile(np.uint8([0, 1]), (8, 4))
    samples = load_samples(tmp_path, descriptions, label, INPUT__MIRRORED_CLASSES=[0, 2, 1])
    actual = {
        (Path(sample["file_name"]).parts[-3], sample["sem_seg"].max().item(), *sample["missing_classes"])
        for sample in samples
    }
    assert actual == {("0", 1, 2), ("0", 2, 1), ("1", 2, 1), ("1", 1, 2)}


@pytest.mark.parametrize(
    ("descriptions", "expected"),
    [
        (["[background, car]", "[car, Background]"], set()),
        (["[road, car]", "[road, person]"], set()),
        (["[car, _background_]", "[road, person]"], {"0"}),
        (["[background, car]", "[person, car, background]"], {"0"}),
        (["[{name: background, includes: [person]}, car]", "[background, person]"], {"0", "1"}),
    ],
)
def test_only_the_background_of_a_dataset_that_lacks_a_class_is_partial(tmp_path, descriptions, expected):
    label = np.tile(np.uint8([0, 1]), (8, 4))
    samples = load_samples(tmp_path, [f"classes: {classes}" for classes in descriptions], label)
    batch = collate_samples(samples, (32, 32), 4)
    names = [Path(sample["file_name"]).parts[-3] for sample in samples]
    assert {name for name, mask in zip(names, batch.is_partial, strict=False) if mask.any()} == expected
    assert batch.has_partial_labels == ("person" in descriptions[1])


def draw_blocks(rng):
    """Return an image whose red, green and blue blocks are background, car and person, and its label."""
    label = np.kron(rng.choice(3, size=(4, 4), p=[0.5, 0.25, 0.25]), np.ones((16, 16), int))
    image = 150 * F.one_hot(torch.from_numpy(label), 3).numpy() + rng.integers(100, size=(64, 64, 3))
    return image.astype(np.uint8), label


def test_a_class_is_learned_although_a_larger_dataset_labels_it_as_background(tmp_path):
    rng = np.random.default_rng(0)
    for class_index, name, image_count in [(1, "car", 24), (2, "person", 6)]:
        for index in range(image_count):
            image, label = draw_blocks(rng)
            save_image(tmp_path / name / f"images/{index}.png", image)
            save_image(tmp_path / name / f"labels/{index}.png", np.uint8(label == class_index))
        (tmp_path / name / "dataset.yaml").write_text(f"classes: [background, {name}]")
    overrides = {
        "SEED": 0,
        "MODEL.VIT.NAME": BACKBONE,
        "MODEL.GECO.ENABLED": False,
        "INPUT.COLOR_AUG_SSD": False,
        "INPUT.RARE_CLASS_PROBABILITY": 0.0,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 60,
    }
    datasets = [tmp_path / "car", tmp_path / "person"]
    with skip_plot_and_calibration():
        segmenter = geco.train(MICRO_LIGHT, train=datasets, output=tmp_path / "run", overrides=overrides)
    images, labels = zip(*(draw_blocks(rng) for _ in range(4)), strict=True)
    actual, expected = np.stack([segmenter(image).labels for image in images]), np.stack(labels)
    recalls = [(actual[expected == index] == index).mean() for index in range(3)]
    assert min(recalls) > 0.8

    # The unit tokens of one color have a mean of norm 0.95. With objects in the background's, it is 0.5.
    datasets = [open_dataset(path) for path in datasets]
    datasets = [remap_classes(dataset, merge_classes(datasets)) for dataset in datasets]
    checkpoint = segmenter.calibrate(Checkpoint.load(tmp_path / "run/model_final.pth"), datasets)
    assert checkpoint.novelty["means"].norm(dim=1).min() > 0.8
