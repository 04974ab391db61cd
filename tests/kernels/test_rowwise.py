"""Law 5 for the row-wise maps: in float32 each runs natively, and in float64 as it is defined."""

import pytest
import torch
from torch.testing import assert_close

from loopfold.kernels import rowwise
from loopfold.kernels.cpu import native

WIDTHS = pytest.mark.parametrize("width", [1, 7, 48, 83])


@pytest.fixture(autouse=True, params=native.supported())
def build(request, monkeypatch):
    kernel = native.Kernel(request.param)
    monkeypatch.setattr(native, "vectorised", lambda x, *_: x.dtype == torch.float32 and kernel)


def results(function, dtype, *given):
    inputs = [x.to(dtype).detach().requires_grad_() for x in given]
    out = function(*inputs)
    slope = torch.arange(out.numel(), dtype=dtype).cos().view_as(out)
    return [x.float() for x in (out, *torch.autograd.grad(out, inputs, slope))]


def check(function, *given):
    found, exact = (results(function, dtype, *given) for dtype in (torch.float32, torch.float64))
    assert_close(found, exact, rtol=1e-3, atol=1e-4)


@WIDTHS
def test_rms_norm(width):
    x = torch.randn(3, width, 11).transpose(1, 2) + 0.5
    x[0, 0] = 0
    check(lambda x, weight: rowwise.rms_norm(x, weight, 1e-2), x, torch.randn(width))


@pytest.mark.parametrize("eps", [None, 1e-6])
@pytest.mark.parametrize(("rows", "pairs", "size"), [(1, 2, 5), (3, 20, 41), (1, 32, 64)])
def test_heads_are_scaled_and_turned(rows, pairs, size, eps):
    angles = torch.randn(rows, 6, 1, pairs)

    def place(x):
        return rowwise.qk_norm_and_rope(x, eps, (angles.cos().to(x), angles.sin().to(x)))

    check(place, torch.randn(3, 6, 2, size))


@WIDTHS
@pytest.mark.parametrize(("states", "span"), [(1, 4), (9, 1), (9, 4)])
def test_convolution(states, span, width):
    check(rowwise.convolve, torch.randn(3, states, width), torch.randn(span, width))


@WIDTHS
def test_squared_relu(width):
    check(rowwise.squared_relu, torch.randn(width, 30).T)


@WIDTHS
def test_cross_entropy_leaves_out_ignored_targets(width):
    targets = torch.randint(width, (20,)).index_fill(0, torch.tensor([3, 19]), rowwise.IGNORED)
    check(lambda logits: rowwise.cross_entropy(logits, targets), 10 * torch.randn(20, width))


def test_nan_is_not_hidden_and_a_bad_target_is_refused():
    logits = torch.randn(2, 40)
    with pytest.raises(IndexError):
        rowwise.cross_entropy(logits, torch.tensor([0, 40]))
    logits[1, 5] = torch.nan
    assert rowwise.cross_entropy(logits, torch.tensor([0, 1])).isnan()
    assert rowwise.squared_relu(logits)[1, 5].isnan()


def test_the_thread_count_changes_no_bit():
    x, weight, taps = torch.randn(4, 300, 64), torch.randn(64), torch.randn(4, 64)
    before, found = torch.get_num_threads(), []

    def both(x, weight, taps):
        return rowwise.convolve(rowwise.rms_norm(x, weight, 1e-5), taps)

    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(both, torch.float32, x, weight, taps))
    torch.set_num_threads(before)
    assert_close(*found, rtol=0, atol=0)


def test_an_empty_batch_gives_zero_gradients(monkeypatch):
    monkeypatch.undo()
    _, _, of_weight = results(
        rowwise.convolve, torch.float32, torch.ones(0, 5, 8), torch.ones(4, 8)
    )
    assert not of_weight.any()
