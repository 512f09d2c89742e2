"""The head and its losses against transformers' Mask2Former."""

import re

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, SwinConfig
from transformers.models.mask2former.modeling_mask2former import Mask2FormerLoss

from geco.config import load_config
from geco.modeling.backbones.vit import PYRAMID_SCALES
from geco.modeling.batch import collate_samples
from geco.modeling.heads.mask2former.criterion import Criterion
from geco.modeling.heads.mask2former.head import Mask2FormerHead
from geco.modeling.heads.mask2former.matching import match_queries
from geco.modeling.heads.mask2former.queries import QueryPrediction
from geco.modeling.heads.mask2former.targets import Targets
from geco.ops.deformable import sample_deformable, sample_reference
from geco.utils.label_values import IGNORE
from model_builders import make_random_samples

WIDTH, CLASSES, SCALES = 24, 5, (4.0, 2.0, 1.0, 0.5)
PIXELS, QUERIES = "model.pixel_level_module.decoder.", "model.transformer_module."
LAYER = QUERIES + r"decoder.layers.\1."
TRANSFORMERS_KEYS = [
    (r"pixel_decoder.transformer.(encoder.layers.\d+).linear", PIXELS + r"\1.fc"),
    (r"pixel_decoder.transformer.(encoder.layers.\d+).norm1", PIXELS + r"\1.self_attn_layer_norm"),
    (r"pixel_decoder.transformer.(encoder.layers.\d+).norm2", PIXELS + r"\1.final_layer_norm"),
    (r"pixel_decoder.transformer.", PIXELS),
    (r"pixel_decoder.input_proj", PIXELS + "input_projections"),
    (r"pixel_decoder.(\w+_1).norm", PIXELS + r"\1.1"),
    (r"pixel_decoder.(\w+_1)", PIXELS + r"\1.0"),
    (r"pixel_decoder.mask_features", PIXELS + "mask_projection"),
    (r"predictor.transformer_cross_attention_layers.(\d+).multihead_attn", LAYER + "cross_attn"),
    (r"predictor.transformer_cross_attention_layers.(\d+).norm", LAYER + "cross_attn_layer_norm"),
    (r"predictor.transformer_self_attention_layers.(\d+).self_attn", LAYER + "self_attn"),
    (r"predictor.transformer_self_attention_layers.(\d+).norm", LAYER + "self_attn_layer_norm"),
    (r"predictor.transformer_ffn_layers.(\d+).linear", LAYER + "fc"),
    (r"predictor.transformer_ffn_layers.(\d+).norm", LAYER + "final_layer_norm"),
    (r"predictor.query_feat", QUERIES + "queries_features"),
    (r"predictor.query_embed", QUERIES + "queries_embedder"),
    (r"predictor.level_embed", QUERIES + "level_embed"),
    (r"predictor.decoder_norm", QUERIES + "decoder.layernorm"),
    (r"predictor.mask_embed.layers.(\d)", QUERIES + r"decoder.mask_predictor.mask_embedder.\1.0"),
    (r"predictor.class_embed", "class_predictor"),
]


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def build_paper_head(in_width, num_classes):
    shapes = dict.fromkeys(PYRAMID_SCALES, ShapeSpec(channels=in_width))
    return Mask2FormerHead(load_config("large", [("MODEL.SEM_SEG_HEAD.NUM_CLASSES", num_classes)]), shapes)


def convert_to_transformers(head):
    backbone = SwinConfig(embed_dim=WIDTH, depths=[1] * 4, num_heads=[1] * 4, out_indices=[1, 2, 3, 4])
    reference = Mask2FormerForUniversalSegmentation(
        Mask2FormerConfig(backbone_config=backbone, num_labels=CLASSES)
    )
    pixel_level = reference.model.pixel_level_module
    pixel_level.decoder = type(pixel_level.decoder)(reference.config, feature_channels=[WIDTH] * 4)
    weights = {}
    for key, value in head.state_dict().items():
        key = next(re.sub(old, new, key) for old, new in TRANSFORMERS_KEYS if re.match(old, key))
        if ".self_attn.in_proj_" in key:
            weights |= {
                key.replace("in_proj_", f"{x}_proj."): part
                for x, part in zip("qkv", value.chunk(3), strict=True)
            }
        else:
            weights[key] = value
    missing, unexpected = reference.load_state_dict(weights, strict=False)
    assert not unexpected
    assert all(key.startswith(("model.pixel_level_module.encoder.", "criterion.")) for key in missing)
    return reference.eval()


def test_head_has_the_published_number_of_parameters():
    with torch.device("meta"):
        assert sum(p.numel() for p in build_paper_head(1024, 19).parameters()) == 20_565_204


@torch.no_grad()
@pytest.mark.parametrize("grid", [(4, 6), (5, 7)])
def test_logits_equal_transformers(grid):
    head = build_paper_head(WIDTH, CLASSES)
    for parameter in head.parameters():  # a zero parameter would hide a mismatch
        parameter += 0.02 * torch.randn_like(parameter)
    reference = convert_to_transformers(head)
    maps = list(torch.randn(4, 2, WIDTH, *grid))

    mask_features, levels = head.pixel_decoder(maps, SCALES)
    actual = QueryPrediction(*head.predictor(levels, mask_features, all_layers=True), mask_features)

    pyramid = [
        F.interpolate(x, scale_factor=factor, mode="bilinear") for x, factor in zip(maps, SCALES, strict=True)
    ]
    pixels = reference.model.pixel_level_module.decoder(pyramid)
    decoded = reference.model.transformer_module(pixels.multi_scale_features, pixels.mask_features, True)
    class_logits = [
        reference.class_predictor(state.transpose(0, 1)) for state in decoded.intermediate_hidden_states
    ]
    torch.testing.assert_close(actual.class_logits, torch.stack(class_logits), atol=1e-4, rtol=0)
    masks = torch.stack([actual.compute_mask_logits(embeddings) for embeddings in actual.mask_embeddings])
    torch.testing.assert_close(masks, torch.stack(decoded.masks_queries_logits), atol=1e-4, rtol=0)


def make_random_queries(batch=2, layers=3, count=9):
    parts = (
        torch.randn(layers, batch, count, CLASSES + 1),
        torch.randn(layers, batch, count, 8),
        torch.randn(batch, 8, 16, 16),
    )
    return QueryPrediction(*(part.requires_grad_() for part in parts))


def compute_losses(criterion, queries, samples):
    batch = collate_samples(samples, samples[0]["sem_seg"].shape, CLASSES)
    targets = Targets.from_labels(batch.labels, batch.classes, criterion.ignored_as_background)
    assignment = match_queries(criterion.compute_matching_costs(queries, targets), batch.classes)
    return criterion.compute_losses(queries, targets, assignment, batch.num_masks)


def compute_gradients(loss, queries):
    return torch.autograd.grad(loss, [queries.class_logits, queries.mask_embeddings, queries.mask_features])


def test_losses_and_gradients_equal_transformers_on_the_same_points(monkeypatch):
    queries, samples = make_random_queries(), make_random_samples()
    samples[0]["sem_seg"][:20] = IGNORE
    samples[1]["sem_seg"] %= 2  # fewer masks than the other image
    points = {count: torch.rand(count, 2) for count in (200, 600, 50)}
    monkeypatch.setattr(torch, "rand", lambda rows, count, _, **__: points[count].repeat(rows, 1, 1))

    actual = compute_losses(Criterion(num_points=200, ignored_as_background=True), queries, samples)

    reference = Mask2FormerLoss(Mask2FormerConfig(num_labels=CLASSES, train_num_points=200), {})
    classes = [torch.tensor([c for c in range(CLASSES) if c in sample["sem_seg"]]) for sample in samples]
    masks = [
        (sample["sem_seg"] == ids[:, None, None]).float()
        for sample, ids in zip(samples, classes, strict=True)
    ]
    layers = [
        reference(queries.compute_mask_logits(embeddings), logits, masks, classes)
        for embeddings, logits in zip(queries.mask_embeddings, queries.class_logits, strict=True)
    ]
    names = {
        "loss_ce": ("loss_cross_entropy", 2),
        "loss_mask": ("loss_mask", 5),
        "loss_dice": ("loss_dice", 5),
    }
    expected = {
        name: factor * torch.stack([layer[key] for layer in layers]) for name, (key, factor) in names.items()
    }
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(compute_gradients(sum(losses.values()).sum(), queries) for losses in (actual, expected))
    )


def test_predictions_on_ignored_pixels_change_no_loss():
    queries, samples = make_random_queries(), make_random_samples()
    for sample in samples:
        sample["sem_seg"][32:] = IGNORE
    changed = queries.mask_features.detach().clone()
    changed[:, :, 9:] = torch.randn(2, 8, 7, 16)  # row 8 still reaches labeled pixels, bilinearly

    def compute_total_loss(features, as_background):
        torch.manual_seed(1)
        criterion = Criterion(num_points=200, ignored_as_background=as_background)
        return sum(
            compute_losses(
                criterion, QueryPrediction(queries.class_logits, queries.mask_embeddings, features), samples
            ).values()
        )

    torch.testing.assert_close(
        compute_total_loss(changed, False), compute_total_loss(queries.mask_features, False)
    )
    assert not torch.allclose(
        compute_total_loss(changed, True), compute_total_loss(queries.mask_features, True)
    )


def test_a_fully_ignored_image_has_zero_gradient():
    queries, samples = make_random_queries(), make_random_samples()
    samples[1]["sem_seg"][:] = IGNORE
    class_grad, embedding_grad, feature_grad = compute_gradients(
        sum(compute_losses(Criterion(num_points=50), queries, samples).values()).sum(), queries
    )
    for gradient in (class_grad.transpose(0, 1), embedding_grad.transpose(0, 1), feature_grad):
        assert gradient[0].any()
        assert not gradient[1].any()


def test_more_classes_than_queries_leaves_the_rest_unmatched():
    costs = torch.tensor([[[[5.0, 1, 9], [2, 0, 9]]]])
    assert match_queries(costs, torch.tensor([[0, 1, 2]])).tolist() == [[[1, 0, -1]]]
    assert (
        sum(
            compute_losses(
                Criterion(num_points=50), make_random_queries(count=2), make_random_samples()
            ).values()
        )
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("heads", "depth"), [(2, 8), (3, 12)])
def test_fused_deformable_sampling_equals_grid_sample(device, heads, depth):
    sizes = [(1, 2), (3, 5), (7, 4)]
    values = torch.randn(2, 45, heads, depth)
    positions = 2 + 4 * torch.randn(2, 45, heads, 12, 2)  # many lie outside their level
    positions[0, 0] *= 1e12
    weights = torch.randn(2, 45, heads, 12).softmax(-1)
    inputs = [tensor.to(device).requires_grad_() for tensor in (values, positions, weights)]
    upstream = torch.randn_like(inputs[0])

    fused, reference = sample_deformable(*inputs, sizes), sample_reference(*inputs, sizes)

    torch.testing.assert_close(fused, reference)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, upstream) for output in (fused, reference))
    )
