"""From windows to an image's scores, labels and anomaly scores."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from geco.anomaly.scores import Score
from geco.config import load_config
from geco.data.scale import WorkingScale
from geco.modeling.heads.mask2former.queries import QueryPrediction
from geco.ops import labels as label_ops
from geco.ops.labels import upsample_argmax
from geco.tiling.pipeline import InferencePipeline
from geco.tiling.windows import SlidingWindows
from model_builders import SCORE_NAMES

CPU = torch.device("cpu")
sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))
few_examples = settings(derandomize=True, max_examples=30, deadline=None)


@pytest.mark.parametrize(
    ("config", "size", "rows", "columns"),
    [
        ("large", (1024, 2048), [0, 341, 512], [0, 341, 682, 1023, 1364, 1536]),
        ("large", (720, 1280), [0, 208], [0, 341, 682, 768]),
        ("large", (300, 853), [0], [0, 341]),
        ("gta5/geco_dinov2_l_1024", (1024, 2048), [0], [0, 683, 1024]),
    ],
)
def test_window_offsets_match_the_published_protocol(config, size, rows, columns):
    sliding = SlidingWindows.from_config(load_config(config))
    assert [[span.start for span in sliding.compute_spans(size[axis], axis)] for axis in (0, 1)] == [
        rows,
        columns,
    ]


def test_images_are_shrunk_to_the_test_scale_and_never_enlarged():
    scale = WorkingScale.from_config(load_config("large"))
    fitted = [scale(size) for size in [(3000, 4000), (4096, 1000), (720, 1280), (1, 9000)]]
    assert fitted == [(1024, 1365), (2048, 500), (720, 1280), (1, 2048)]


@few_examples
@given(size=sizes, flip=st.booleans())
def test_stitching_a_pointwise_model_reproduces_the_image(size, flip):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    scores = SlidingWindows((16, 24), 1 / 3, flip=flip)(lambda x: {"same": x.float()}, image, size, CPU)[
        "same"
    ]
    np.testing.assert_allclose(scores.permute(1, 2, 0), image, rtol=1e-6)


def test_the_novelty_map_is_blended_without_seams():
    def model(pixels):
        offsets = torch.arange(len(pixels)).remainder(2).float().view(-1, 1, 1, 1).expand(-1, 1, 32, 32)
        return {"novelty": offsets, "class_map": offsets}

    cfg = load_config("large", {"TEST.WINDOW": [32, 32], "TEST.WINDOW_OVERLAP": 0.5})
    pipeline = InferencePipeline(lambda pixels, _: model(pixels), CPU, cfg, 1)
    maps = pipeline.predict_maps(np.zeros((32, 96, 3), np.uint8), [Score("novelty")], (32, 96))
    assert maps["class_map"].diff().abs().max() == 0.5
    assert maps["novelty"].diff().abs().max() <= 1 / 16 + 1e-6


def test_scales_and_flips_are_averaged():
    def predict_column_indices(x):
        return {"x": torch.arange(x.shape[-1]).float().expand(len(x), 1, x.shape[-2], -1).clone()}

    scores = SlidingWindows((99, 99), 0, 0, (1, 2), True)(
        predict_column_indices, np.zeros((4, 10, 3), np.uint8), (4, 10), CPU
    )
    torch.testing.assert_close(scores["x"], torch.full((1, 4, 10), (4.5 + 9.5) / 2))


@few_examples
@given(source=sizes, size=sizes, blobs=st.integers(2, 70), max_boundary_fraction=st.sampled_from([-1, 1]))
def test_labels_equal_the_argmax_of_resized_scores(source, size, blobs, max_boundary_fraction):
    scores = torch.rand(1, 4, blobs, blobs, generator=torch.Generator().manual_seed(0))
    scores = F.interpolate(scores, source, mode="bilinear")[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_ops, "_MAX_SCORES_PER_CHUNK", 700)
        patch.setattr(label_ops, "_MAX_BOUNDARY_FRACTION", max_boundary_fraction)
        labels = upsample_argmax(scores, size)
    resized = F.interpolate(scores[None], size, mode="bilinear")[0]
    torch.testing.assert_close(resized.gather(0, labels[None].long())[0], resized.amax(0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("grid", "patch"), [((4, 5), 16), ((9, 4), 14), ((20, 32), 16)])
def test_masks_are_resized_before_the_sigmoid(device, grid, patch):
    torch.manual_seed(0)
    parts = torch.randn(1, 2, 7, 4), torch.randn(1, 2, 7, 8), torch.randn(2, 8, 4 * grid[0], 4 * grid[1])
    logits, embeddings, features = (part.to(device) for part in parts)
    size = (patch * grid[0], patch * grid[1])
    masks = F.interpolate(torch.einsum("bqd,bdhw->bqhw", embeddings[0], features), size, mode="bilinear")
    expected = torch.einsum("bqc,bqhw->bchw", logits[0].softmax(-1)[..., :-1], masks.sigmoid())
    torch.testing.assert_close(
        QueryPrediction(logits, embeddings, features).resize_maps(size, ["class_map"])["class_map"], expected
    )


def test_anomaly_scores_on_a_worked_example():
    probabilities = torch.tensor([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2]])
    masks = torch.tensor([0.9, 0.5]).logit()
    queries = QueryPrediction(probabilities.log()[None, None], masks.view(1, 1, 2, 1), torch.ones(1, 1, 4, 4))
    p = 1 / (1 + math.exp(0.39 - 0.82))
    expected = {
        "rba": -1.046430,
        "max_logit": -0.82,
        "msp": 1 - p,
        "entropy": -p * math.log2(p) - (1 - p) * math.log2(1 - p),
        "energy": -1.321084,
        "eam": -0.02,
    }
    scores = {
        name: Score(name)(queries.resize_maps((16, 16), ["class_map", "claim"]))[0, 0, 0].item()
        for name in SCORE_NAMES
    }
    assert scores == pytest.approx(expected, abs=1e-5)
