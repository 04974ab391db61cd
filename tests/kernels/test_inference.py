"""The native routines that run only without gradients."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from loopfold.kernels.cpu import native
from tests.support import random_encoder_config, random_ids, randomised

builds = pytest.mark.parametrize("instructions", native.supported())


@builds
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 70, 19), (130, 1100, 333)])
def test_a_bias_is_added_once(instructions, shape):
    a, b, bias = torch.randn(shape[:2]), torch.randn(shape[1:]), torch.randn(shape[2])
    assert_close(native.Kernel(instructions).matmul(a, b, bias), a @ b + bias, atol=1e-3, rtol=0)


@builds
def test_gelu_equals_torchs(instructions):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e10, 1e10, torch.nan])])
    expected = F.gelu(x.double(), approximate="tanh").float()
    assert_close(native.Kernel(instructions).gelu_tanh_(x), expected, equal_nan=True)


@builds
@pytest.mark.parametrize("seed", range(20))
def test_an_encoder_computes_the_same_without_gradients(instructions, seed, monkeypatch):
    kernel = native.Kernel(instructions)
    monkeypatch.setattr(kernel, "instructions", "any")  # so that the plain build is used too
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    config = replace(random_encoder_config(seed), context=99)
    model, tokens = randomised(config, torch.float32).eval(), [1, 5, 17, 45][seed % 4]
    mask = torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2 + 1], [1]])
    inputs = random_ids(3, tokens), mask, torch.randint(3, mask.shape) if seed % 3 else None
    with torch.no_grad():
        fast = model(*inputs).hidden
    assert_close(fast, model(*inputs).hidden, atol=1e-4, rtol=1e-3)
