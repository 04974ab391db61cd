import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from loopfold.kernels.attention import attention
from loopfold.kernels.cpu import native
from loopfold.kernels.key_ranges import KeyRanges

builds = pytest.mark.parametrize("instructions", native.supported())


def causal(kernel, q, k, v, grad):
    ranges = KeyRanges.causal(q.shape[1], q.device)
    return kernel.attention("softmax", ranges, q, k, v, None, grad)[:3]


def exact(q, k, v, grad):
    inputs = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, is_causal=True)
    grads = torch.autograd.grad(out, inputs, grad.double().transpose(1, 2))
    return [x.transpose(1, 2).float() for x in (out, *grads)]


@builds
@pytest.mark.parametrize("sharpness", [1, 8])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 7, 2, 5), (2, 41, 3, 24), (1, 130, 2, 44)])
def test_each_build_equals_torch(instructions, shape, sharpness):
    kernel, (q, k, v, grad) = native.Kernel(instructions), torch.randn(4, *shape)
    q = q * sharpness
    found = causal(kernel, q, k, v, None) + causal(kernel, q, k, v, grad)
    assert_close(found, exact(q, k, v, grad), rtol=1e-4, atol=1e-4 * sharpness)


@builds
def test_the_future_has_no_weight_and_nan_is_not_hidden(instructions):
    kernel, (q, k, v) = native.Kernel(instructions), torch.randn(3, 1, 9, 1, 8)
    before = causal(kernel, q, k, v, None)[0]
    k[:, 5], v[:, 6] = torch.nan, 1e30
    after = causal(kernel, q, k, v, None)[0]
    assert after[:, :5].equal(before[:, :5]) and after[:, 5:].isnan().all()


def test_autograd_goes_through_it():
    q, k, v, grad = torch.randn(4, 2, 20, 3, 8)
    inputs = [x.transpose(1, 2).requires_grad_() for x in (q, k, v)]
    out = attention(*inputs, None)
    found = out, *torch.autograd.grad(out, inputs, grad.transpose(1, 2))
    assert_close([x.transpose(1, 2) for x in found], exact(q, k, v, grad), rtol=1e-4, atol=1e-4)
