"""Law 5 for windows, documents and stick-breaking, none of which may hold a square."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import loopfold
from loopfold import EncoderConfig, ModelConfig, StageConfig, StickBreaking, Window
from loopfold.kernels import attention
from loopfold.kernels.attention import Spacing, ranged_attention, stick_breaking
from loopfold.kernels.cpu import native
from loopfold.kernels.key_ranges import KeyRanges
from tests.support import VOCABULARY, random_ids, randomised

lengths = pytest.mark.parametrize("length", [1, 17, 64, 150])


@pytest.fixture(params=[*native.supported(), "portable"])
def path(request, monkeypatch):
    kernel = None if request.param == "portable" else native.Kernel(request.param)
    monkeypatch.setattr(native, "vectorised", lambda *_: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 40)


def compare(ours, by_hand, *inputs):
    def results(function, dtype):
        own = [x.to(dtype).requires_grad_() for x in inputs]
        out = function(*own)
        grad = torch.arange(out.numel()).sin().view(out.shape).to(dtype)
        return [x.float() for x in (out, *torch.autograd.grad(out, own, grad))]

    assert_close(
        results(ours, torch.float32), results(by_hand, torch.float64), rtol=1e-4, atol=1e-4
    )


@lengths
@pytest.mark.parametrize(("behind", "ahead"), [(0, 0), (9, 0), (40, 5), (999, 0)])
def test_softmax_over_ranges(path, length, behind, ahead):
    own, seen = torch.arange(length)[None], torch.rand(2, length) < 0.7
    starts = own.where(torch.rand(2, length) < 0.03, 0).cummax(1).values
    ranges = KeyRanges(starts.maximum(own - behind).int(), own + ahead + 1, seen, (behind, ahead))
    mask = (own[:, None] >= ranges.first[..., None]) & (own[:, None] <= own[..., None] + ahead)

    read = mask & (seen[:, None] | ~(mask & seen[:, None]).any(-1, keepdim=True))

    def by_hand(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (q @ k.mT / 12**0.5).exp() * read[:, None]
        return weights / weights.sum(-1, keepdim=True).clamp_min(1e-100) @ v

    inputs = torch.randn(2, 4, length, 12), *torch.randn(2, 2, 2, length, 12)
    compare(lambda *given: ranged_attention(*given, ranges), by_hand, *inputs)


def broken_by_hand(scores, v, seen, rank):
    """`rank` [queries, keys] is lower for a nearer key."""
    chances = scores.sigmoid() * seen
    nearer = (rank[:, :, None] < rank[:, None]).double()
    left = torch.einsum("bhqk,qkj->bhqj", (1 - chances).log(), nearer).exp()
    return chances * left @ v


@lengths
def test_stick_breaking_within_documents(path, length):
    own = torch.arange(length)
    starts, back = own.where(torch.rand(2, length) < 0.03, 0).cummax(1).values, own[:, None] - own
    seen, ranges = (back > 0) & (own >= starts[:, None, :, None]), KeyRanges(starts, own[None] + 1)
    q, k, v = torch.randn(3, 2, 2, length, 12)
    compare(
        lambda *given: stick_breaking(*given, ranges),
        lambda q, k, v: broken_by_hand(q @ k.mT / 12**0.5, v, seen, back),
        *(q - 1, k + 1, v),  # so that far keys get some weight
    )


@lengths
def test_two_sided_stick_breaking(path, length):
    own, real = torch.arange(length), torch.arange(length) < torch.tensor([[length], [length // 2]])
    back, ranges = own[:, None] - own, KeyRanges.of_all(length, real)

    def by_hand(q, k, v, sides):
        scores = q @ k.mT / 12**0.5 + sides[..., :1].where(back > 0, sides[..., 1:])
        seen = (back != 0) & real[:, None, None]
        return broken_by_hand(scores, v, seen, back.abs() + (back > 0) / 2)

    def ours(q, k, v, sides):
        return stick_breaking(q, k, v, ranges, sides, Spacing(own[None], own, True))

    compare(ours, by_hand, *torch.randn(3, 2, 2, length, 12), torch.randn(2, 2, length, 2) - 4)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.size = max(
            [self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))]
        )
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("encoder", [None, EncoderConfig()])
@pytest.mark.parametrize("part", [Window(span=8), StickBreaking()])
def test_no_square_of_the_length_is_made(part, encoder, dtype):
    config = ModelConfig(layout="1", width=8, encoder=encoder, stages=StageConfig(attention=part))
    with Largest() as largest:
        trunk = loopfold.Trunk(config).to(dtype)
        trunk(torch.randn(1, 1024, 8, dtype=dtype)).hidden.sum().backward()
    assert largest.size <= 1024**2 / 4


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("part", [Window(span=3), StickBreaking()])
def test_a_folded_encoder_gives_the_same_on_the_kernel_in_bands_and_by_positions(part, apart):
    encoder = EncoderConfig(separate_cls=apart, query_only=True)
    stage, sizes = StageConfig(attention=part), {"width": 16, "vocab_size": VOCABULARY}
    model = randomised(ModelConfig(layout="1-2/2-1", encoder=encoder, stages=stage, **sizes)).eval()
    ids, mask = random_ids(2, 170), torch.arange(170) < torch.tensor([[170], [31]])
    expected = model.encode(ids, mask).hidden
    short = model.encode(ids[1:, :31]).hidden
    assert_close(expected[1:, :31], short)
    assert_close(model.float().encode(ids, mask).hidden, expected.float(), rtol=1e-3, atol=1e-3)
