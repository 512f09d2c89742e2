"""sIoU, PPV and F1 on cases whose results are derived manually."""

import numpy as np
import pytest
import torch

from geco.evaluation.anomaly import ThresholdEvaluator
from geco.evaluation.components import ComponentEvaluator, compute_component_scores
from geco.utils.label_values import IGNORE, OUTLIER


def parse_label(*rows):
    return np.array(
        [[{".": 0, "x": OUTLIER, "?": IGNORE}[character] for character in row] for row in rows], np.uint8
    )


def parse_mask(*rows):
    return np.array([[character == "#" for character in row] for row in rows])


@pytest.mark.parametrize(
    ("label", "prediction", "min_areas", "sious", "ppvs"),
    [
        (["xxxx...."], ["..####.."], (1, 1), [2 / 6], [2 / 4]),
        (
            ["xx.xxx.."],
            ["#######."],
            (1, 1),
            [2 / 4, 3 / 5],
            [5 / 7],
        ),  # no penalty for covering the other component
        (["xxxxx..."], ["#..###.."], (1, 1), [3 / 6], [1, 2 / 3]),  # detected in two parts
        (["xxxxx..."], ["#..###.."], (2, 1), [2 / 6], [2 / 3]),  # a small component is dropped
        (["xxx..x.."], [".######."], (1, 2), [2 / 6], [2 / 5]),  # a small true component is void
        (["xx??...."], ["####..#."], (1, 1), [1], [1, 0]),
        (["x..", ".x."], ["...", ".#."], (1, 1), [1 / 2], [1]),  # corners connect
        (["xx.."], ["...."], (1, 1), [0], []),
        (["...."], ["...."], (1, 1), [], []),
    ],
)
def test_one_image(label, prediction, min_areas, sious, ppvs):
    scores = compute_component_scores(parse_mask(*prediction), parse_label(*label), *min_areas)
    assert [values.tolist() for values in scores] == [pytest.approx(sious), pytest.approx(ppvs)]


def evaluate_images(evaluator, *images):
    for label, scores in images:
        sample = {"file_name": "a", "sem_seg": torch.from_numpy(parse_label(label))}
        evaluator.process(
            [sample], [{"anomaly": torch.tensor([[int(character) - 5.0 for character in scores]])}]
        )
    return evaluator.evaluate()


IMAGES = ("xxxxx....?", "9997711119"), ("xxxxx.....", "7711111171"), ("x.........", "1111111111")


def test_a_dataset_is_thresholded_at_its_best_pixel_f1():
    # From 7 up. The sIoUs are 1, 0.4 and 0, and the PPVs 1, 1 and 0.
    up_to_40, above = 2 * 2 / (2 * 2 + 1 + 1), 2 * 1 / (2 * 1 + 2 + 1)
    expected = {"sIoU": 140 / 3, "PPV": 200 / 3, "F1": 100 * (4 * up_to_40 + 7 * above) / 11}
    assert evaluate_images(ComponentEvaluator((1, 1)), *IMAGES) == pytest.approx(expected, abs=0.01)


def test_the_fractions_that_exceed_the_threshold():
    expected = {"false_alarms": 100 / 18, "detected": 700 / 11}
    assert evaluate_images(ThresholdEvaluator(0), *IMAGES) == pytest.approx(expected, abs=0.01)
