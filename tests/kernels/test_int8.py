import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from loopfold import LoopfoldError
from loopfold.kernels import int8, reference
from loopfold.kernels.cpu import native
from loopfold.kernels.int8 import Int8Weight


@pytest.fixture(params=[*native.supported(), "portable"])
def path(request, monkeypatch):
    kernel = None if request.param == "portable" else native.Kernel(request.param)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (70, 45), (3, 33, 17)])
def test_every_path_rounds_alike_and_within_half_a_step(path, shape, dtype, monkeypatch):
    monkeypatch.setattr(int8, "WEIGHTS_AT_ONCE", 1000)
    weight = torch.randn(shape).to(dtype)
    small = Int8Weight.of(weight)
    assert (small.dequantize() - weight).abs().max() <= 0.51 * weight.float().abs().max() / 127
    monkeypatch.setattr(native, "kernel", lambda: None)
    assert Int8Weight.of(weight).codes.equal(small.codes)


def test_an_outlier_spoils_only_its_own_block(path):
    weight = torch.randn(2, 64)
    weight[0, 0], weight[1] = 1e6, 0
    assert_close(Int8Weight.of(weight).dequantize()[:, 32:], weight[:, 32:], rtol=0, atol=0.02)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 45, 70), (200, 96, 333)])
def test_a_product_equals_its_definition(path, shape):
    rows, inputs, outputs = shape
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    x[0], weight[0] = -9, -9  # the largest codes of all, whose sums could saturate
    small = Int8Weight.of(weight)
    expected = F.linear(int8.rounded(x).double(), small.dequantize().double(), bias.double())
    assert_close(int8.linear(x, small, bias), expected.float(), rtol=1e-5, atol=1e-4)


def test_nan_is_not_hidden(path):
    x, weight = torch.randn(3, 40), torch.randn(5, 40)
    x[1, 7], x[2, 39], weight[4, 3] = torch.nan, torch.inf, torch.nan
    spoilt = int8.linear(x, Int8Weight.of(weight), None).isnan()
    assert spoilt.tolist() == [[False] * 4 + [True], [True] * 5, [True] * 5]


@pytest.mark.parametrize("tokens", [1, 1500])
@pytest.mark.parametrize(("columns", "hidden"), [(40, 0), (40, 40), (80, 40)])
def test_experts_are_near_those_in_float32(path, columns, hidden, tokens):
    x, chosen, gates = (
        torch.randn(tokens, 45),
        torch.randint(4, (3 * tokens,)),
        torch.rand(3 * tokens),
    )
    weights = torch.randn(5, 45, columns), torch.randn(5, hidden, 21) if hidden else None
    small = (None if weight is None else Int8Weight.of(weight) for weight in weights)
    expected = reference.expert_product(x, chosen, gates, *weights, tokens)
    found = int8.expert_product(x, chosen, gates, *small, tokens)
    assert (found - expected).norm() < 0.025 * expected.norm()


def test_a_weight_can_be_read_and_not_changed():
    small, ids = Int8Weight.of(torch.randn(37, 45)), torch.tensor([[36, 0], [16, 16]])
    assert F.embedding(ids, small).equal(small.dequantize()[ids])
    assert small.norm() == small.dequantize().norm()
    for change in (small.zero_, small.half, lambda: small[0], lambda: small.data.mul_(2)):
        with pytest.raises(LoopfoldError, match="without int8=True"):
            change()
