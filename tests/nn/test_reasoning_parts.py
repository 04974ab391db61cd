"""Stick-breaking, windows, the copy gate and digit positions, against their definitions."""

import pytest
import torch
from torch.testing import assert_close

from loopfold import (
    CopyGate,
    DigitPositions,
    EncoderConfig,
    LoopfoldError,
    ModelConfig,
    StageConfig,
    StickBreaking,
    Window,
)
from loopfold.models.inputs import DigitEmbedding
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import BlockContext, SequenceInfo
from tests.support import randomised

LENGTH, WIDTH = 7, 8


def block_of(two_sided=False, **stage):
    """With its scope, and some states."""
    encoder = EncoderConfig() if two_sided else None
    config = ModelConfig(
        layout="1", width=WIDTH, vocab_size=5, stages=StageConfig(**stage), encoder=encoder
    )
    frame = SequenceInfo(torch.tensor([0]), torch.tensor([LENGTH]), LENGTH)
    scope = BlockContext(frame, frame, "full" if two_sided else "causal")
    x = 3 * torch.randn(1, LENGTH, WIDTH, dtype=torch.float64)
    return randomised(config).trunk.stages[0].blocks[0], scope, x


@pytest.mark.parametrize("two_sided", [False, True])
def test_stick_breaking_gives_a_key_what_nearer_keys_leave(two_sided):
    block, scope, x = block_of(two_sided, attention=StickBreaking(heads=1, head_size=4))
    part, mixed = block.attention, []
    q, k, v = (linear(x)[0] for linear in (part.query, part.key, part.value))
    for i in range(LENGTH):
        keys = [j for j in range(LENGTH if two_sided else i) if j != i]
        left_over, total = 1, 0 * v[0]
        for j in sorted(keys, key=lambda j: (abs(i - j), j < i)):
            side = part.sides(x)[0, i, int(j > i)] if two_sided else 0
            chance = (q[i] @ k[j] / 2 + side).sigmoid()
            total, left_over = total + left_over * chance * v[j], left_over * (1 - chance)
        mixed.append(total)
    assert_close(part(x, x, x, scope)[0][0], part.output(torch.stack(mixed)))


@pytest.mark.parametrize(("two_sided", "seen"), [(False, [1, 2, 3]), (True, [1, 2, 3, 4, 5])])
def test_a_window_reads_only_the_nearest_states(two_sided, seen):
    block, scope, x = block_of(two_sided, attention=Window(span=3, heads=2))
    block(x.requires_grad_(), scope)[0][0, 3].sum().backward()
    assert x.grad[0].any(1).nonzero()[:, 0].tolist() == seen


def test_the_copy_gate_mixes_the_old_state_with_the_new():
    block, scope, x = block_of(copy_gate=CopyGate())
    a = block.attention_norm(x + block.attention(x, x, x, scope)[0])
    gate = block.gate_down(block.gate_up(a).relu()).sigmoid()
    new = block.feed_forward_norm(block.feed_forward(a, a, scope)[0])
    assert_close(block(x, scope)[0], (1 - gate) * x + gate * new)


def test_a_matching_head_starts_on_an_equal_state_past_all_nearer_ones():
    config = StickBreaking(heads=1, head_size=64, two_sided=True, matching_heads=1)
    part, (_, scope, _) = config.build(64, InitScales(1, 1)), block_of(two_sided=True)
    x = 8 * torch.eye(64)[None, [0, 1, 2, 3, 4, 5, 0]]
    found, wanted = part(x, x, x, scope)[0][0], part.output(part.value(x))[0]
    assert torch.cosine_similarity(found[0], wanted[-1], 0) > 0.99
    assert found[3].norm() < 0.2 * found[0].norm()


def test_shuffled_places_still_match_from_each_numbers_end():
    config = DigitPositions(tokens=(0, 1), places=9, most_offset=0, shuffled=True, from_end=True)
    table = DigitEmbedding(config, 1)
    table.weight.data = torch.arange(1.0, 10)[:, None]
    ids = torch.tensor([[1, 0, 1, 2, 0, 0, 0]]).expand(99, -1)
    mask = (torch.arange(7) < 6).expand_as(ids)
    assert table.eval().of(ids, mask, None)[0, :, 0].tolist() == [3, 2, 1, 0, 2, 1, 0]
    places = table.train().of(ids, mask, None)[..., 0]
    assert places[:, 1:3].equal(places[:, 4:6]) and (places[:, 1] != places[:, 2]).all()
    assert len(places[:, :3].unique(dim=0)) > 70


@pytest.mark.parametrize(
    "needs_both_sides",
    [
        {"stages": StageConfig(attention=StickBreaking(matching_heads=1))},
        {"digit_positions": DigitPositions(tokens=(0,), from_end=True)},
    ],
)
def test_a_causal_model_refuses_what_reads_ahead(needs_both_sides):
    with pytest.raises(LoopfoldError, match="encoder"):
        ModelConfig(layout="1", width=WIDTH, vocab_size=5, **needs_both_sides)


def test_digits_count_from_each_numbers_start_and_shift_together_in_training():
    table = DigitEmbedding(DigitPositions(tokens=(0, 1), places=9, most_offset=4), 1)
    table.weight.data = torch.arange(1.0, 10)[:, None]
    ids = torch.tensor([[1, 0, 1, 2, 0, 0]]).expand(50, -1)
    places = table.eval().of(ids, None, None)[..., 0]
    assert places[0].tolist() == [1, 2, 3, 0, 1, 2]
    shifts = (table.train().of(ids, None, None)[..., 0] - places)[:, [0, 1, 2, 4, 5]]
    assert shifts.unique(dim=0).tolist() == [[shift] * 5 for shift in range(5)]
