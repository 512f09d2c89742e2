import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from geco.geometry import (
    LocalGeometry,
    PrototypeBank,
    curvature_guided_noise,
    geodesic_distance,
    local_geometry,
    nearest_prototypes,
    tangent_space,
)

few_examples = settings(derandomize=True, max_examples=25, deadline=None)


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def make_unit_vectors(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


def make_full_mask(offsets):
    return torch.ones(offsets.shape[:2], dtype=torch.bool)


@few_examples
@given(seed=st.integers(0, 999), classes=st.integers(1, 30), sharpness=st.sampled_from([0.1, 3, 100]))
def test_distance_is_symmetric_and_within_a_right_angle(seed, classes, sharpness):
    torch.manual_seed(seed)
    p, q = (sharpness * torch.randn(2, 7, classes)).softmax(-1)
    distance = geodesic_distance(p, q)
    assert torch.equal(distance, geodesic_distance(q, p))
    assert ((distance >= 0) & (distance <= math.pi / 2)).all()
    arccos = (p.double() * q.double()).sqrt().sum(-1).clamp_max(1).acos()
    torch.testing.assert_close(distance.double(), arccos, atol=1.5e-3, rtol=0)


def test_distance_of_equal_and_disjoint_distributions():
    p, q = torch.tensor([0.25, 0.75, 0, 0]), torch.tensor([0, 0, 0.5, 0.5])
    assert geodesic_distance(p, p).item() == pytest.approx(1e-3, rel=0.15)
    assert geodesic_distance(p, q).item() == pytest.approx(math.pi / 2)


@pytest.mark.parametrize("noise_scale", [1.0, 1e-2, 1e-4])
def test_gradient_is_equation_10(noise_scale):
    logits = torch.randn(9, 6, dtype=torch.float64)
    p, q = logits.softmax(-1).requires_grad_(), (logits + noise_scale * torch.randn_like(logits)).softmax(-1)
    distance = geodesic_distance(p, q)
    (gradient,) = torch.autograd.grad(distance.square().sum(), p)
    overlap = (p * q).sqrt().sum(-1)
    expected = -(distance / (1 - overlap**2 + 1e-6).sqrt())[:, None] * (q / p).sqrt()
    torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("other", [[1.0, 0, 0], [0, 1.0, 0], [1 - 1e-7, 1e-7, 1e-30]])
def test_gradient_is_finite_at_equal_peaks_and_exact_zeros(other, dtype):
    p, q = (torch.tensor(values, dtype=dtype, requires_grad=True) for values in ([1.0, 0, 0], other))
    (geodesic_distance(p, q).square() + geodesic_distance(q, q).square()).backward()
    assert p.grad.isfinite().all()
    assert q.grad.isfinite().all()


def test_curvature_is_zero_on_a_plane_and_grows_as_it_bends():
    frame = torch.linalg.qr(torch.randn(20, 20)).Q
    flat = torch.randn(50, 16, 2)
    curvatures = []
    for bend in (0, 0.03, 0.1, 0.3):
        offsets = torch.cat([flat, bend * flat.square()], dim=-1) @ frame[:4]
        curvatures.append(tangent_space(offsets, make_full_mask(offsets), 2)[1].mean().item())
    assert curvatures[0] < 1e-5
    assert curvatures == sorted(set(curvatures))


def test_basis_and_curvature_agree_with_an_svd():
    offsets = torch.randn(200, 16, 40) * 0.8 ** torch.arange(40)
    is_neighbor = torch.arange(16) < torch.randint(8, 17, (200, 1))
    basis, curvature = tangent_space(offsets, is_neighbor, 4)

    _, singular_values, directions = torch.linalg.svd(offsets * is_neighbor[..., None], full_matrices=False)
    projection = directions[:, :4].mT @ directions[:, :4]
    residual_fraction = (offsets - offsets @ projection).square().sum(-1) / offsets.square().sum(-1)
    is_unique = singular_values[:, 4] < 0.99 * singular_values[:, 3]
    assert is_unique.float().mean() > 0.9
    torch.testing.assert_close((basis.mT @ basis)[is_unique], projection[is_unique], atol=1e-3, rtol=0)
    expected = (residual_fraction * is_neighbor).sum(-1) / is_neighbor.sum(-1)
    torch.testing.assert_close(curvature[is_unique], expected[is_unique], atol=1e-3, rtol=0)
    torch.testing.assert_close(basis @ basis.mT, torch.eye(4).expand(200, 4, 4), atol=1e-4, rtol=0)


def test_noise_has_the_expected_norm_and_normal_ratio():
    basis = torch.linalg.qr(torch.randn(101, 64, 4)).Q.mT
    curvature = torch.linspace(0, 1, 101)
    noise = curvature_guided_noise(LocalGeometry(basis, curvature, None), alpha=0.5, beta=0.2, count=3)

    torch.testing.assert_close(noise.norm(dim=-1), (0.5 / (1 + curvature) * 8).expand(3, -1))
    tangent = torch.einsum("lnd,nkd,nke->lne", noise, basis, basis)
    normal_ratio = (noise - tangent).norm(dim=-1) / tangent.norm(dim=-1)
    torch.testing.assert_close(normal_ratio, 0.2 * (curvature < 0.5).expand(3, -1), atol=1e-4, rtol=0)
    assert F.cosine_similarity(noise[0], noise[1], dim=-1).mean().abs() < 0.15


@pytest.mark.parametrize("kind", ["none", "one", "duplicates", "the tokens themselves"])
def test_degenerate_prototypes_give_finite_results(kind):
    tokens, prototypes = make_unit_vectors(12, 32), torch.zeros(20, 32)
    if kind == "one":
        prototypes[3] = make_unit_vectors(32)
    elif kind == "duplicates":
        prototypes[:] = make_unit_vectors(32)
    elif kind == "the tokens themselves":
        tokens[:] = prototypes[:] = make_unit_vectors(32)
    geometry = local_geometry(tokens, prototypes)
    assert ((geometry.curvature >= 0) & (geometry.curvature <= 1)).all()
    assert (geometry.basis.norm(dim=-1) < 1.001).all()
    assert (curvature_guided_noise(geometry).norm(dim=-1) < 0.5 * 32**0.5 + 1e-3).all()


@pytest.mark.parametrize("radius", [0.1, 0.75, 1.0, 2.0])
def test_neighborhood_is_the_ball_with_a_clamped_count(radius):
    tokens, prototypes = make_unit_vectors(40, 4), make_unit_vectors(90, 4)
    prototypes[::3] = 0
    nearest, is_neighbor, _ = nearest_prototypes(tokens, prototypes, radius, 8, 16)
    distances = torch.cdist(tokens, prototypes)
    distances[:, ::3] = math.inf
    for indices, is_selected, row in zip(nearest, is_neighbor, distances, strict=True):
        assert indices[is_selected].tolist() == row.argsort()[: (row <= radius).sum().clamp(8, 16)].tolist()


def test_radius_and_bank_size_each_change_the_geometry():
    tokens, labels = torch.randn(600, 8) + 1, torch.randint(3, (600,))

    def estimate_curvature(per_class, radius):
        bank = PrototypeBank(3, 8, per_class)
        bank.fit(tokens, labels)
        return local_geometry(tokens, bank.prototypes, radius=radius).curvature

    assert (estimate_curvature(50, 0.75) - estimate_curvature(50, 0.25)).abs().mean() > 0.01
    assert (estimate_curvature(50, 0.75) - estimate_curvature(10, 0.75)).abs().mean() > 0.01


def test_fit_finds_a_fixed_point_of_k_means_in_each_class():
    centers = make_unit_vectors(2, 3, 16)
    tokens = (centers[:, :, None] + 0.02 * torch.randn(2, 3, 30, 16)).flatten(1, 2)
    bank = PrototypeBank(2, 16, 3)
    bank.fit(tokens.flatten(0, 1), torch.arange(2).repeat_interleave(90), iterations=30)
    for class_tokens, prototypes in zip(F.normalize(tokens, dim=-1), bank.prototypes, strict=True):
        cluster = torch.cdist(class_tokens, prototypes).argmin(-1)
        means = torch.stack([class_tokens[cluster == index].mean(0) for index in range(3)])
        torch.testing.assert_close(prototypes, F.normalize(means, dim=-1))


def test_update_has_momentum_skips_unlabeled_tokens_and_fills_late_classes():
    bank = PrototypeBank(2, 3, 2)
    x, y, z = torch.eye(3)
    bank.update(torch.stack([5 * x, y, z]), torch.tensor([0, 0, 255]))
    assert torch.equal(bank.prototypes, torch.stack([x, y, 0 * x, 0 * x]).view(2, 2, 3))

    near_x = torch.tensor([0.8, 0, 0.6])
    bank.update(torch.stack([near_x, z]), torch.tensor([0, 1]))
    moved = F.normalize(0.9 * x + 0.1 * near_x, dim=0)
    torch.testing.assert_close(bank.prototypes, torch.stack([moved, y, z, 0 * x]).view(2, 2, 3))


def test_a_class_with_few_tokens_gets_each_of_them_once():
    tokens, bank = make_unit_vectors(5, 8), PrototypeBank(1, 8, 50)
    bank.fit(tokens, torch.zeros(5, dtype=torch.long))
    assert bank.prototypes[0].any(-1).sum() == 5


def test_zero_prototypes_per_class_means_one_mean():
    tokens, bank = make_unit_vectors(30, 8), PrototypeBank(1, 8, 0)
    bank.fit(tokens, torch.zeros(30, dtype=torch.long))
    torch.testing.assert_close(bank.prototypes[0], F.normalize(tokens.mean(0, keepdim=True), dim=-1))


def test_geometry_ignores_the_callers_autocast():
    tokens, prototypes = make_unit_vectors(10, 16), make_unit_vectors(30, 16)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = local_geometry(tokens, prototypes)
    assert torch.equal(under_autocast.curvature, local_geometry(tokens, prototypes).curvature)


def test_geometry_needs_only_torch():
    code = (
        "import sys, geco.geometry; sys.exit(bool({'detectron2', 'timm', 'peft', 'cv2'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_training_loop_in_the_docs_regularizes_another_model():
    adapter, classifier = torch.nn.Linear(16, 16), torch.nn.Linear(16, 3)

    def model(images, gain):
        tokens = images + gain * adapter(images)
        return tokens, classifier(tokens).softmax(-1)

    batches = [(torch.randn(60, 16), torch.randint(3, (60,)))]
    names = {"num_classes": 3, "width": 16, "device": "cpu", "task_loss": lambda *_: 0}
    markdown = (Path(__file__).parents[2] / "docs/method.md").read_text()
    exec(markdown.split("```python")[1].split("```")[0], names | {"model": model, "batches": batches})
    assert adapter.weight.grad.norm() > 1e-4
