import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from geco.evaluation.histogram import ScoreHistogram, compute_float16_bins
from geco.utils.label_values import IGNORE, OUTLIER

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]

# Transforms of a standard normal that is shifted up for outliers.
DISTRIBUTIONS = {
    "plain": lambda x: x,
    "ties": lambda x: np.round(x, 1),
    "signed zeros": lambda x: np.round(x / 4),
    "huge": lambda x: np.exp(8 * x),
    "tiny": lambda x: -np.exp(-30 - 5 * x),
    "saturated rba": lambda x: -np.tanh(expit(8 - 2 * x)),
    "crowded rba": lambda x: -0.7616 + 1e-5 * x,
    "crowded at one": lambda x: 1 + 1e-5 * x,
    "saturated eam": lambda x: expit(10 + 2 * x),
    "crowded energy": lambda x: -3.03 + 1e-4 * x,
}


def build_histogram(*images, device="cpu", **options):
    histogram = ScoreHistogram(**options)
    for scores, truth in images:
        labels = np.where(np.equal(truth, 1), OUTLIER, truth).astype(np.uint8)
        histogram.add(torch.tensor(scores, dtype=torch.float32, device=device), torch.from_numpy(labels))
    return histogram


def generate_scores(distribution):
    rng = np.random.default_rng(0)
    truth = rng.choice([0, 1, IGNORE], 150_000, p=[0.88, 0.02, 0.1])
    return DISTRIBUTIONS[distribution](rng.normal(size=len(truth)) + 2 * (truth != 0)).astype(
        np.float32
    ), truth


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([([0.9, 0.8, 0.7, 0.6, 0.4, 0.2], [1, 0, 1, 0, 0, 0])], (0.833333, 0.25, 0.875)),
        (
            [([0.9, 0.5, 0.5, 0.5, 0.5, 0.1, 0.95, 0.3], [1, 1, 1, 0, 0, 0, 255, 255])],
            (0.733333, 0.666667, 0.777778),
        ),
        ([([0.9, 0.8, 0.7], [1, 0, 0]), ([0.3, 0.2, 0.1], [1, 0, 255])], (0.75, 0.666667, 0.666667)),
        ([([0.9] * 19 + [0.5, 0.2, 0.1, 0.1, 0.1], [1] * 19 + [0, 1, 0, 0, 0])], (0.997619, 0, 0.9875)),
    ],
    ids=["steps, not trapezoids", "ties and void", "pooled images", "recall of exactly 95%"],
)
def test_small_cases(images, expected):
    assert list(build_histogram(*images).compute_metrics().values()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_metrics_are_scikit_learns_to_a_hundredth_of_a_point(distribution, device):
    scores, truth = generate_scores(distribution)
    histogram = build_histogram((scores, truth), device=device)
    scores, truth = scores[truth != IGNORE], truth[truth != IGNORE]
    false_rate, true_rate, _ = roc_curve(truth, scores, drop_intermediate=False)
    expected = {
        "AP": average_precision_score(truth, scores),
        "FPR95": false_rate[np.argmax(true_rate >= 0.95)],
        "AUROC": roc_auc_score(truth, scores),
    }
    assert histogram.compute_metrics() == pytest.approx(expected, abs=1e-4)
    assert histogram.count_pixels() == ((truth == 0).sum(), (truth == 1).sum())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("distribution", ["plain", "ties", "signed zeros", "huge", "saturated rba"])
def test_the_best_f1_threshold_is_scikit_learns_on_float16_scores(distribution, device):
    scores, truth = generate_scores(distribution)
    histogram = build_histogram((scores, truth), device=device, compute_bins=compute_float16_bins)
    flagged = compute_float16_bins(torch.from_numpy(scores)) >= histogram.find_best_f1_bin()
    rounded, is_valid = scores.clip(-65504, 65504).astype(np.float16).astype(float), truth != IGNORE
    precision, recall, thresholds = precision_recall_curve(truth[is_valid], rounded[is_valid])
    threshold = thresholds[np.argmax(precision * recall / np.maximum(precision + recall, 1e-12))]
    np.testing.assert_array_equal(flagged, rounded >= threshold)


def test_the_extremes_of_float32_have_bins():
    largest = np.finfo(np.float32).max
    histogram = build_histogram(([-largest, 0, largest], [0, 1, 0]))
    assert histogram.compute_metrics() == {"AP": 0.5, "FPR95": 0.5, "AUROC": 0.5}
