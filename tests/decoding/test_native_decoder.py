"""Law 5 for generation: one native call for a token gives what the model's own code does."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import HaltingGate, LanguageModel, Loop, LoopfoldError, ModelConfig, StageConfig
from loopfold.config.schedule import Auto
from loopfold.decoding import native_decoder
from loopfold.decoding.interface import BatchRow
from loopfold.decoding.native_decoder import NativeDecoder
from loopfold.kernels.cpu import memory, native
from loopfold.nn.trunk import Trunk
from tests.support import VOCABULARY, decodable_config, random_ids, randomised

pytestmark = pytest.mark.skipif(native.supported() == ("plain",), reason="no vector build")
SMALL = ModelConfig(layout="1-1x2e/2-1", width=24, vocab_size=VOCABULARY, bigrams=31)


def decodable(seed):
    torch.manual_seed(seed)
    return randomised(decodable_config(seed), torch.float32).eval()


@torch.no_grad()
def check(model, depth=None):
    """Three rows of different lengths, in steps of one token and of several, some taken back."""
    texts, decoder = random_ids(3, 48), NativeDecoder.of(model, depth, new=1)
    expected = model.logits(model.hidden(texts, None, depth).hidden)
    rows = [BatchRow(at, texts[at, :size].tolist()) for at, size in enumerate((1, 6, 37))]
    for drafted, kept in (0, 1), (0, 1), (4, 2), (3, 4), (0, 1):
        for row in rows:
            row.draft = texts[row.number, len(row.tokens) :][: kept - 1].tolist()
            row.draft += [0] * (drafted - len(row.draft))
        for row, found in zip(rows, decoder.logits(rows).split(drafted + 1), strict=True):
            wanted = expected[row.number, len(row.tokens) - 1 :][:kept]
            assert_close(found[:kept], wanted, rtol=0, atol=1e-4 * float(expected.abs().max()))
            row.tokens = texts[row.number, : len(row.tokens) + kept].tolist()
            row.cached = len(row.tokens) - 1


@pytest.mark.parametrize("seed", range(60))
def test_any_model_gives_the_logits_of_its_full_pass(seed, monkeypatch):
    monkeypatch.setattr(native_decoder, "TOKENS_AT_ONCE", [512, 5][seed % 2])
    check(decodable(seed), depth=[None, None, 2][seed % 3])


@pytest.mark.parametrize("instructions", native.supported()[:-1])
def test_each_build_on_several_threads(instructions, monkeypatch):
    kernel = native.Kernel(instructions)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(randomised(replace(SMALL, width=200), torch.float32).eval())


@pytest.mark.parametrize(("gate", "threshold"), [(None, 0.3), (HaltingGate(), 0.2)])
def test_states_leave_their_loops_as_in_the_full_pass(gate, threshold):
    stages = StageConfig(), StageConfig(loop=Loop(inject="add", gate=gate, damping=0.2))
    model = randomised(replace(SMALL, layout="1/2-2x6", stages=stages), torch.float32).eval()
    trace = loopfold.Trace()
    model(random_ids(3, 48), loops="auto", threshold=threshold, trace=trace)
    assert len(trace.exits[1].unique()) > 1
    check(model, Auto(threshold))


def test_a_token_is_one_call_and_no_padding_is_read():
    model, mask = randomised(SMALL, torch.float32), torch.arange(9) >= torch.tensor([[0], [7]])
    spy = mock.patch.object(
        native.Kernel, "decode", autospec=True, side_effect=native.Kernel.decode
    )
    with spy as calls, mock.patch.object(Trunk, "forward", side_effect=AssertionError):
        model.generate(random_ids(2, 9), 4, attention_mask=mask, drafts=False)
    assert [len(call.args[3]) for call in calls.call_args_list] == [9 + 2, 2, 2, 2]


@pytest.mark.parametrize("seed", range(12))
def test_a_change_in_the_middle_of_a_text_takes_effect_at_the_next_token(seed):
    def generated():
        model, made = decodable(seed), []
        model.config = replace(model.config, context=16)

        def on_token(row, token):
            made.append(token)
            if len(made) == 3 + seed:
                model.trunk.stages[0].register_forward_hook(lambda *call: -call[2])

        return model.generate(random_ids(1, 5), 30, on_token=on_token)

    found = generated()
    with mock.patch.object(native_decoder, "can_bind", lambda *_: False):
        assert torch.equal(found, generated())


class Negated(LanguageModel):
    def logits(self, states, cache=None):
        return -super().logits(states, cache)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "__class__", Negated),
        lambda model: model.trunk.register_forward_pre_hook(lambda _, given: (-given[0],)),
        lambda model: setattr(model.trunk.stages[1], "norm", torch.nn.Tanh()),
        lambda model: setattr(model.trunk.stages[1].fold, "forward", lambda *given: given[:1]),
        lambda model: model.double(),
        lambda model: setattr(model.trunk, "config", replace(SMALL, layout="2-1x2e/2-1")),
    ],
)
def test_a_changed_model_runs_as_written(change):
    model = randomised(SMALL, torch.float32).eval()
    with torch.no_grad():
        assert NativeDecoder.of(model, None, 1)
        change(model)
        assert NativeDecoder.of(model, None, 1) is None


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data[3, 5].fill_(64),
        lambda weight: weight.detach().numpy().__setitem__((3, 5), 64),
        lambda weight: weight.detach().mul_(-1),
    ],
)
def test_a_kept_bfloat16_copy_follows_every_write_to_its_weight(write):
    model, ids = randomised(SMALL, torch.float32).bfloat16().float().eval(), random_ids(1, 5)
    before, weight = model.generate(ids, 20), model.head.weight
    kept = memory.KEPT[weight.untyped_storage()][0]
    assert (
        torch.equal(model.generate(ids, 20), before)
        and memory.KEPT[weight.untyped_storage()][0] is kept
    )
    write(weight)
    after = model.generate(ids, 20)
    assert torch.equal(after, copy.deepcopy(model).double().generate(ids, 20))
    assert not torch.equal(after, before)
    model.train()
    assert weight.untyped_storage() not in memory.KEPT


def test_bad_ids_and_positions_are_refused():
    stage = StageConfig(loop=Loop(positions=9))
    model = randomised(replace(SMALL, layout="1x2", stages=stage), torch.float32)
    assert model.generate(random_ids(1, 2), 8).shape == (1, 10)
    with pytest.raises(LoopfoldError, match="9 learned positions"):
        model.generate(random_ids(1, 2), 9)
    for token in -1, VOCABULARY:
        with pytest.raises(LoopfoldError, match="between 0 and 22"):
            model.generate(torch.tensor([[0, token]]))
