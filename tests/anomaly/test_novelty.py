"""The novelty score, on tokens whose geometry is known."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from geco import Prediction, load_config
from geco.anomaly.fit import fit_tensors
from geco.anomaly.novelty import Novelty, NoveltyInputs
from geco.anomaly.settings import NoveltySettings

SETTINGS = NoveltySettings.from_config(load_config("light"))
AXES = torch.eye(32)
LABELS = (torch.arange(16) // 8).expand(16, 16)  # class 0 on the left, and 1 on the right


def make_inputs(centers, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = F.normalize(centers + 0.12 * torch.randn(1, 16, 16, 32, generator=generator), dim=-1)
    uncertainty = torch.randn(1, 1, 16, 16, generator=generator)
    return NoveltyInputs(
        tokens, F.one_hot(LABELS, 3).float()[None], uncertainty, torch.zeros(1, 1, 16, 16), True
    )


def compute_smoothed_distances(novelty, centers):
    inputs = make_inputs(centers)
    return novelty.smooth_by_similarity(novelty.compute_distances(inputs), inputs)[0, 0]


@pytest.fixture(scope="module")
def windows():
    return [make_inputs(AXES[LABELS], seed) for seed in range(1, 9)]


@pytest.fixture(scope="module")
def novelty(windows):
    return Novelty(fit_tensors(windows, [LABELS] * 8, SETTINGS), SETTINGS)


def test_an_unknown_object_scores_highest_under_a_domain_shift(novelty):
    centers = AXES[LABELS] + 0.35 * AXES[5]
    centers[2:5, 2:5] = AXES[9]
    unshifted, shifted = (compute_smoothed_distances(novelty, values) for values in (AXES[LABELS], centers))
    uncorrected = 1 - (make_inputs(centers).tokens[0] @ novelty.prototypes.T).amax(-1)
    assert shifted[8:].mean() - unshifted.mean() < 0.3 * (uncorrected[8:].mean() - unshifted.mean())
    assert shifted[2:5, 2:5].min() > 1.5 * shifted[8:].max()


def test_an_entirely_unknown_image_is_anomalous_although_the_head_is_confident(novelty):
    unknown, known = (compute_smoothed_distances(novelty, AXES[offset + LABELS]) for offset in (9, 0))
    assert unknown.min() > known.max()


def test_the_weighted_uncertainty_is_scale_invariant(novelty, windows):
    scaled = [window._replace(uncertainty=10 * window.uncertainty) for window in windows]
    weight = fit_tensors(scaled, [LABELS] * 8, SETTINGS)["uncertainty_weight"]
    torch.testing.assert_close(10 * weight, novelty.uncertainty_weight)


def test_uncertainty_spreads_within_an_object_only(novelty):
    centers = AXES[LABELS].clone()
    centers[2:6, 2:6] = AXES[9]

    def compute_scores(logits):
        prediction = Prediction(F.one_hot(LABELS, 3).float().movedim(-1, 0)[None], logits=logits)
        prediction.features = {"last": centers.movedim(-1, 0)[None]}
        return F.avg_pool2d(novelty(prediction, torch.ones(1, 3, 224, 224)), 7)[0, 0]

    confident = torch.zeros(1, 3, 16, 16)
    uncertain = confident.clone()
    uncertain[..., 2:4, 2:6] = -10
    increase = (compute_scores(uncertain) - compute_scores(confident)) / (10 * novelty.uncertainty_weight)
    assert increase[4, 3] > 0.25 and increase[8:].abs().max() < 0.01


def test_with_every_step_disabled_the_score_is_the_cosine_distance(novelty):
    disabled = ("image_shift_area", "smoothing_temperature", "upsample_sigma")
    settings = replace(SETTINGS, **dict.fromkeys(disabled, 0), upsample_factor=1)
    tensors = dict(novelty.named_buffers()) | {"uncertainty_weight": torch.zeros(())}
    inputs = make_inputs(AXES[LABELS] + 0.35 * AXES[5])
    prediction = Prediction(inputs.probabilities.movedim(-1, 1))
    prediction.features = {"last": inputs.tokens.movedim(-1, 1)}
    actual = Novelty(tensors, settings)(prediction, torch.ones(1, 3, 224, 224))
    torch.testing.assert_close(actual[:, 0], 1 - (inputs.tokens @ novelty.prototypes.T).amax(-1))


@pytest.mark.parametrize(("height", "width"), [(224, 215), (219, 224), (100, 150)])
def test_padding_does_not_raise_the_score_at_the_image_edges(novelty, height, width):
    images = torch.zeros(1, 3, 224, 224)
    images[..., :height, :width] = 1
    is_padded = F.max_pool2d(1 - images[:, :1], 14)
    tokens = torch.lerp(novelty.prototypes[0].view(1, -1, 1, 1), AXES[9].view(1, -1, 1, 1), is_padded / 2)
    certainty = F.interpolate(1 - is_padded, scale_factor=4) * torch.eye(3)[0].view(1, 3, 1, 1)
    prediction = Prediction(certainty, logits=5 * certainty)
    prediction.features = {"last": tokens}
    scores = novelty(prediction, images)[0, 0, : height // 2, : width // 2]
    torch.testing.assert_close(scores, scores[:1, :1].expand_as(scores))


def test_without_labels_there_is_nothing_to_fit(windows):
    assert fit_tensors(windows[:1], [torch.full_like(LABELS, 255)], SETTINGS) == {}
