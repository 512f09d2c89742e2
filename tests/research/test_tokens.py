import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ortho_group

from geco.checkpoint import Checkpoint
from geco.config import convert_to_dict
from geco.data import open_dataset
from geco.data.scale import WorkingScale
from geco.errors import GeCoError
from geco.modeling.backbones import vit
from geco.research.tokens.analysis import compute_token_metrics, project_tokens
from geco.research.tokens.report import tokens as draw_tokens
from geco.research.tokens.sampling import (
    MAX_PATCHES,
    MAX_TOKENS,
    Example,
    TokenSample,
    restore_pretrained_backbone,
    sample_tokens,
)
from model_builders import build_micro_model, make_micro_config


def make_clustered_tokens(count=120, width=16):
    """Return `count` unit vectors around three axes, and each one's axis index."""
    labels = np.arange(count) % 3
    tokens = np.eye(width)[labels] + np.random.default_rng(0).normal(scale=0.05, size=(count, width))
    return (tokens / np.linalg.norm(tokens, axis=1, keepdims=True)).astype(np.float32), labels


def save_with_random_adapters(source, path, std):
    checkpoint = Checkpoint.load(source)
    torch.manual_seed(0)
    for key, tensor in checkpoint.model.items():
        if "lora_B" in key:
            tensor.normal_(std=std)
        elif key.endswith(("scale1", "scale2")):
            tensor.fill_(1)
    checkpoint.save(path)
    return path


def test_a_rotation_keeps_all_neighbors_and_a_shuffle_keeps_them_by_chance():
    tokens, labels = make_clustered_tokens()
    rotated = compute_token_metrics(tokens @ ortho_group.rvs(16, random_state=0), tokens, labels)
    assert rotated["neighbors_kept"] == rotated["neighbors_of_same_class"] == 100
    assert rotated["silhouette"] > 0.9
    shuffled = compute_token_metrics(np.random.default_rng(1).permutation(tokens), tokens, labels)
    assert shuffled["neighbors_kept"] == pytest.approx(100 * 10 / 119, abs=3)
    assert shuffled["neighbors_of_same_class"] == pytest.approx(100 / 3, abs=5)
    assert shuffled["silhouette"] < 0.05


def test_clusters_get_their_majority_class_and_maps_are_rotation_invariant():
    tokens, labels = make_clustered_tokens()

    def project_points(points):
        sample = TokenSample(points, labels, [Example(None, None, points.reshape(10, 12, -1))])
        return project_tokens(sample, tokens, 3, make_micro_config().MODEL.GECO)

    plain, rotated = (
        project_points(tokens),
        project_points(tokens @ ortho_group.rvs(16, random_state=0).astype("f")),
    )
    assert (plain.clusters[0].ravel() == labels).all()
    for name in ("components", "clusters", "curvature"):
        np.testing.assert_allclose(getattr(rotated, name), getattr(plain, name), atol=2e-3)


def test_large_images_give_a_bounded_sample(monkeypatch):
    dataset = open_dataset("scenes_clear")
    label = np.zeros((1500, 2000), np.uint8)
    label[:100] = 255
    monkeypatch.setattr(dataset, "read", lambda _: (np.zeros((1500, 2000, 3), np.uint8), label))
    model = build_micro_model(INPUT__MIN_SIZE_TEST=4000, INPUT__MAX_SIZE_TEST=4000).eval()
    sample = sample_tokens(model, dataset, dataset.records[:4], WorkingScale.from_config(model.cfg))
    assert len(sample.tokens) == MAX_TOKENS
    assert not sample.labels.any()
    assert [example.tokens[..., 0].size for example in sample.examples] == pytest.approx(
        [MAX_PATCHES] * 3, rel=0.05
    )


def test_the_command_distinguishes_adapted_tokens_from_pretrained_ones(micro_checkpoint, tmp_path, capsys):
    adapted = save_with_random_adapters(micro_checkpoint, tmp_path / "[b]$_$.pth", std=1)
    unadapted = save_with_random_adapters(micro_checkpoint, tmp_path / "unadapted.pth", std=0)
    draw_tokens([adapted, unadapted], "scenes_unknown", tmp_path / "out", images=3)

    pretrained, first, second = json.loads((tmp_path / "out" / "tokens.json").read_text())["models"]
    assert first["name"] == str(adapted)
    assert first["neighbors_kept"] < 90
    assert second | {"name": "pretrained"} == pretrained
    assert adapted.stem in capsys.readouterr().out
    for name in ("tsne", "pca", "clusters", "curvature"):
        with Image.open(tmp_path / "out" / f"{name}.png") as figure:
            assert np.asarray(figure.convert("L")).std() > 10


def test_checkpoints_on_different_backbones_are_rejected(micro_checkpoint, tmp_path):
    other = Checkpoint.load(micro_checkpoint)
    other.config["MODEL"]["VIT"]["PATCH_SIZE"] = 14
    other.save(tmp_path / "other.pth")
    with pytest.raises(GeCoError, match="patches of 14"):
        draw_tokens([micro_checkpoint, tmp_path / "other.pth"], "scenes_fog", tmp_path)


def test_a_fully_tuned_model_is_compared_with_the_published_weights(micro_checkpoint, monkeypatch):
    cfg = make_micro_config(MODEL__VIT__MODE="full", MODEL__VIT__PRETRAINED=True)
    published = vit.create_vit(make_micro_config().MODEL.VIT)
    monkeypatch.setattr(vit, "create_vit", lambda keys: published if keys.PRETRAINED else None)
    tuned = replace(Checkpoint.load(micro_checkpoint), config=convert_to_dict(cfg))
    weights = restore_pretrained_backbone(tuned, cfg).model
    assert torch.equal(weights["backbone.blocks.0.fc1.weight"], published.blocks[0].mlp.fc1.weight)
