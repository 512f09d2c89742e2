import pytest
import torch
import torch.nn.functional as F

from geco.ops.attention import compute_attention
from geco.ops.layers import GroupNorm, linear


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("queries", "keys", "masked"), [(17, 17, False), (1100, 1100, False), (9, 300, True)]
)
def test_attention_and_its_gradients_equal_the_formula(dtype, tolerance, queries, keys, masked):
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, 3, 16).to(dtype).requires_grad_() for length in (queries, keys, keys)]
    q, k, v = exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    mask = torch.rand(2, queries, keys) < (0.3 if masked else 1)
    scores = torch.einsum("bqad,bnad->baqn", q, k) / 4 + mask[:, None].log()
    expected = torch.einsum("baqn,bnad->bqad", scores.softmax(-1), v).flatten(2)

    output = compute_attention(*inputs, mask if masked else None)

    upstream = torch.randn_like(output)
    results = output, *torch.autograd.grad(output, inputs, upstream)
    references = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for result, reference in zip(results, references, strict=True):
        assert (result - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("shape", [(7, 5), (2, 3, 4, 5)])
def test_linear_and_its_gradients_equal_pytorchs(shape, trained, monkeypatch):
    monkeypatch.setattr("geco.ops.layers._PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()  # not contiguous
    weight, bias = torch.randn(6, 5, requires_grad=trained), torch.randn(6, requires_grad=trained)
    outputs = linear(x, weight, bias), F.linear(x, weight, bias)
    inputs, upstream = [x, weight, bias] if trained else [x], torch.randn_like(outputs[1])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in outputs))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(3, 4, 5, 7), (1, 16, 6, 1), (2, 32, 2, 3), (2, 16, 1, 1)])
def test_group_norm_and_its_gradients_equal_pytorchs(shape, layout, dtype, tolerance):
    torch.manual_seed(0)
    norm = GroupNorm(4, shape[1])
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = (2 + torch.randn(shape)).to(dtype, memory_format=layout).requires_grad_()
    inputs = x, norm.weight, norm.bias
    exact = [tensor.detach().double().contiguous().requires_grad_() for tensor in inputs]
    output, expected = norm(x), F.group_norm(exact[0], 4, *exact[1:])

    upstream = torch.randn(shape).to(dtype)
    results = output, *torch.autograd.grad(output, inputs, upstream)
    references = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for result, reference in zip(results, references, strict=True):
        assert (result - reference).norm() < tolerance * reference.norm()
