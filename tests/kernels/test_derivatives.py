"""Every derivative but a plain backward pass, against finite differences of the float64 model."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, grad
from torch.testing import assert_close

from loopfold import MLP, Attention, Convolution, ModelConfig, StageConfig
from loopfold.kernels import dense
from loopfold.kernels.rowwise import cross_entropy
from tests.support import VOCABULARY, random_ids, randomised

STAGES = [
    StageConfig(attention=Convolution(span=2), feed_forward=MLP(activation="relu2")),
    StageConfig(),
    StageConfig(attention=Attention(heads=2, key_heads=1, head_size=4)),  # left to torch's kernel
]
CONFIG = ModelConfig(layout="1-1x3e/2-1", width=8, vocab_size=VOCABULARY, stages=STAGES)


class Problem:
    def __init__(self, model, ids, direction):
        self.model, self.ids, self.weights = model, ids, tuple(model.parameters())
        self.direction = tuple(v.to(self.weights[0]) for v in direction)

    def loss(self, *weights, ids=None):
        ids = self.ids if ids is None else ids
        named = dict(zip(dict(self.model.named_parameters()), weights, strict=True))
        output = func.functional_call(self.model, named, ids)
        return cross_entropy(output.logits.flatten(0, 1).to(weights[0]), ids.flatten())

    def gradient(self, step=0.0, ids=None):
        moved = [w + step * v for w, v in zip(self.weights, self.direction, strict=True)]
        return flat(grad(self.loss(*moved, ids=ids), moved))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def close(found, expected, tolerance=1e-3):
    assert_close(found.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.fixture(scope="module")
def problems():
    """In float32 and in float64, with the slope and the Hessian's product along one direction."""
    torch.manual_seed(0)
    model, ids = randomised(CONFIG), random_ids(2, 6)
    direction = [torch.randn_like(weight) for weight in model.parameters()]
    exact = Problem(model, ids, direction)
    slope = exact.gradient() @ flat(direction)
    curvature = (exact.gradient(1e-7) - exact.gradient(-1e-7)) / 2e-7
    return Problem(copy.deepcopy(model).float(), ids, direction), exact, slope, curvature


@pytest.fixture(params=[False, True], ids=["torch's dense layers", "native dense layers"])
def dense_layers(request, monkeypatch):
    monkeypatch.setattr(dense, "beats_blas", lambda: request.param)
    monkeypatch.setattr(dense, "MIN_ROWS", 1)


def differentiated_twice(problem):
    first = grad(problem.loss(*problem.weights), problem.weights, create_graph=True)
    return flat(grad(first, problem.weights, problem.direction))


@pytest.mark.parametrize("recompute", [False, True])
def test_second_derivatives(problems, recompute, dense_layers, monkeypatch):
    fast, exact, _, curvature = problems
    monkeypatch.setattr(fast.model.trunk, "recompute", recompute)
    close(differentiated_twice(fast), curvature)
    close(differentiated_twice(exact), curvature)
    close(flat(functional.hvp(fast.loss, fast.weights, fast.direction)[1]), curvature)
    gradient = func.grad(lambda weights: fast.loss(*weights))
    close(flat(func.jvp(gradient, (fast.weights,), (fast.direction,))[1]), curvature)


def test_second_derivatives_in_mixed_precision(problems):
    fast, *_ = problems
    with torch.autocast("cpu", torch.bfloat16):
        found = differentiated_twice(fast)
        gradient = func.grad(lambda weights: fast.loss(*weights))
        expected = flat(func.vjp(gradient, fast.weights)[1](fast.direction)[0])
    close(found, expected, 0.05)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_directional_derivatives(problems, with_gradients, dense_layers):
    fast, _, slope, _ = problems
    close(functional.jvp(fast.loss, fast.weights, fast.direction)[1], slope)
    with forward_ad.dual_level(), torch.set_grad_enabled(with_gradients):
        duals = map(forward_ad.make_dual, fast.weights, fast.direction)
        close(forward_ad.unpack_dual(fast.loss(*duals)).tangent, slope)


def test_batched_gradients(problems, dense_layers):
    fast, exact, *_ = problems
    expected = torch.stack([exact.gradient(ids=row[None]) for row in exact.ids])

    def by_row(*weights):
        return torch.stack([fast.loss(*weights, ids=row[None]) for row in fast.ids])

    of_row = func.grad(lambda weights, row: fast.loss(*weights, ids=row[None]))
    for found in (
        functional.jacobian(by_row, fast.weights, vectorize=True),
        func.jacrev(lambda weights: by_row(*weights))(fast.weights),
        func.vmap(of_row, (None, 0))(fast.weights, fast.ids),
    ):
        close(torch.cat([part.flatten(1) for part in found], 1), expected)
