"""The light head, its losses and the refiner."""

import pytest
import torch
import torch.nn.functional as F

from geco import GeCo, load_config
from geco.modeling.batch import collate_samples
from geco.modeling.dense import compute_dense_losses, pixel_shuffle_channels_last
from geco.modeling.heads.light import CentroidBiasSettings, compute_centroid_logit_bias
from geco.utils.label_values import IGNORE, OUTLIER
from model_builders import MICRO_LIGHT, make_random_samples

DEFAULT_SETTINGS = CentroidBiasSettings.from_config(load_config(MICRO_LIGHT))


def build_light_model(**overrides):
    torch.manual_seed(0)
    settings = {key.replace("__", "."): value for key, value in overrides.items()}
    defaults = {"MODEL.SEM_SEG_HEAD.NUM_CLASSES": 5, "SOLVER.AMP.ENABLED": False}
    return GeCo(load_config(MICRO_LIGHT, defaults | settings))


def test_channels_last_pixel_shuffle_equals_pytorchs():
    x = torch.randn(2, 3, 5, 8)
    channels_first = x.unflatten(3, (4, 2)).mT.flatten(3).movedim(-1, 1)
    torch.testing.assert_close(
        pixel_shuffle_channels_last(x).movedim(-1, 1), F.pixel_shuffle(channels_first, 2)
    )


def test_the_losses_are_cross_entropy_and_dice_by_image_and_class():
    samples = make_random_samples(2, (32, 32), num_classes=3)
    samples[0]["sem_seg"][:5], samples[1]["sem_seg"][:, :3] = IGNORE, OUTLIER
    batch = collate_samples(samples, (32, 32), 3)
    logits = torch.randn(2, 32, 32, 4)
    cross_entropy, dice = compute_dense_losses(logits, batch, 3)

    targets = batch.labels.long().masked_fill(batch.labels == OUTLIER, 3)
    pixel_losses = F.cross_entropy(logits.movedim(-1, 1), targets, ignore_index=IGNORE, reduction="none")
    torch.testing.assert_close(cross_entropy, pixel_losses.mean())
    dice_losses = []
    for p, label in zip(logits.softmax(-1), batch.labels, strict=True):
        for index in label[label < 3].unique().tolist():
            probability, target = p[..., index] * (label != IGNORE), label == index
            dice_losses.append(
                1 - (2 * probability[target].sum() + 1) / (probability.sum() + target.sum() + 1)
            )
    torch.testing.assert_close(dice, torch.stack(dice_losses).mean())


def test_all_class_probabilities_can_be_near_zero():
    model = build_light_model().eval()
    torch.nn.init.constant_(model.sem_seg_head.classifier.bias, -20)
    assert model.predict(torch.rand(1, 3, 64, 80) * 255).class_map.max() < 1e-6


@pytest.mark.parametrize(
    ("logits", "expected"),
    [([1.0, 0, -9], 1), ([3.0, 0, -9], 0), ([-9.0, 0, 0.5], 2)],
    ids=[
        "small logit margin",
        "large logit margin",
        "class without a mean",
    ],
)
def test_centroid_bias_changes_only_uncertain_predictions(logits, expected):
    logits = torch.tensor(logits).repeat(1, 2, 2, 1)
    means, tokens = torch.tensor([[0.7, 0], [0, 0.7], [0, 0]]), torch.tensor([0.0, 5]).expand(1, 2, 2, 2)
    actual = logits + compute_centroid_logit_bias(tokens, means, DEFAULT_SETTINGS)
    assert actual.argmax(-1).unique().tolist() == [expected]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.LIGHT_HEAD.CENTROID_WEIGHT", 0.0),
        ("MODEL.LIGHT_HEAD.MAX_COSINE_MARGIN", 0.01),
        ("MODEL.REFINER.SNAP_DILATIONS", [1]),
        ("MODEL.REFINER.SNAP_RANGE_SIGMA", 5.0),
    ],
)
def test_inference_setting_changes_the_class_map_only_in_eval_mode(key, value):
    models = build_light_model(), build_light_model(**{key: value})
    images, class_means = torch.rand(1, 3, 64, 96) * 255, torch.randn(5, 32)
    for model in models:
        model.sem_seg_head.class_means = class_means
    assert torch.equal(*(model.predict(images).class_map for model in models))
    assert not torch.allclose(*(model.eval().predict(images).class_map for model in models), atol=1e-4)


@pytest.mark.parametrize("head", ["LightHead", "Mask2FormerHead"])
@pytest.mark.parametrize("stride", [1, 2])
def test_refiner_starts_as_identity_and_preserves_total_probability(head, stride):
    model = build_light_model(
        MODEL__SEM_SEG_HEAD__NAME=head, MODEL__REFINER__STRIDE=stride, TEST__SNAP_TO_EDGES=False
    ).eval()
    images = torch.rand(1, 3, 64, 96) * 255
    refined = model.predict(images)
    coarse = F.interpolate(refined.unrefined.class_map, (64 // stride, 96 // stride), mode="bilinear")
    torch.testing.assert_close(refined.class_map, coarse, atol=0.02, rtol=0.02)

    torch.nn.init.normal_(model.refiner.by_class["residual_classifier"])
    changed = model.predict(images).class_map
    assert (changed - coarse).abs().max() > 0.1
    torch.testing.assert_close(changed.sum(1), coarse.sum(1))


def test_snapping_applies_only_in_eval_mode_and_preserves_total_probability():
    baseline, snapping = build_light_model(TEST__SNAP_TO_EDGES=False), build_light_model()
    images = torch.rand(1, 3, 64, 96) * 255
    assert torch.equal(baseline.predict(images).class_map, snapping.predict(images).class_map)

    before, after = baseline.eval().predict(images), snapping.eval().predict(images)
    assert not torch.allclose(before.class_map, after.class_map, atol=1e-3)
    torch.testing.assert_close(after.class_map.sum(1), before.class_map.sum(1))
    assert torch.equal(after["logits"], before["logits"])


def test_refiner_learns_lines_that_the_head_misses():
    def draw_lines(seed):
        generator = torch.Generator().manual_seed(seed)
        is_line = torch.rand(2, 1, 64, generator=generator) < 0.08
        labels = (is_line | is_line.mT.flip(0)).to(torch.uint8)
        images = 60 + 60 * labels[:, None] + torch.randint(20, (2, 3, 64, 64), generator=generator)
        return images.to(torch.uint8), labels

    model = build_light_model(MODEL__GECO__ENABLED=False, MODEL__REFINER__STRIDE=1, MODEL__REFINER__WIDTH=24)
    optimizer = torch.optim.Adam(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 5e-3
    )
    for step in range(120):
        samples = [{"image": image, "sem_seg": label} for image, label in zip(*draw_lines(step), strict=True)]
        sum(model(samples).values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    images, target = draw_lines(1000)
    refined = model.eval().predict(images)

    def compute_iou(prediction):
        predicted = prediction.resize_maps((64, 64), ["class_map"])["class_map"].argmax(1) == 1
        return (predicted & (target == 1)).sum() / (predicted | (target == 1)).sum()

    assert compute_iou(refined) > 0.8 > 0.4 > compute_iou(refined.unrefined)
