"""The decoding step that a GPU replays, shown without one."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from loopfold import LanguageModel, Loop, LoopfoldError, ModelConfig, StageConfig
from loopfold.decoding import torch_decoder
from loopfold.kernels import experts
from tests.graphs import Recorded
from tests.support import VOCABULARY, random_config, random_ids, randomised


@pytest.fixture
def replaying(monkeypatch):
    def start():
        monkeypatch.setattr(torch_decoder, "can_replay", lambda *_: True)
        monkeypatch.setattr(torch_decoder, "Graph", Recorded)
        Recorded.replays = 0

    return start


@pytest.mark.parametrize("seed", range(12))
def test_replayed_steps_give_the_same_tokens(seed, replaying, monkeypatch):
    """Rows differ in length, one ends early, the cache grows, and the context fills up."""
    monkeypatch.setattr(torch_decoder, "MAX_RESERVED", 4)
    model, ids = randomised(replace(random_config(seed), context=32)), random_ids(3, 7)
    mask = torch.arange(7) >= torch.tensor([[0], [3], [6]])

    def generated(rows):
        made = iter(range(1000))
        ends = lambda row, token: row == 1 and next(made) == 9  # noqa: E731
        return model.generate(
            ids[:rows], 30, 1.0, attention_mask=mask[:rows], seed=0, on_token=ends
        )

    expected = generated(1 + 2 * (seed % 2))
    replaying()
    assert torch.equal(generated(1 + 2 * (seed % 2)), expected) and Recorded.replays > 3


@pytest.mark.parametrize("seed", range(6))
def test_a_step_runs_on_fake_tensors(seed, monkeypatch):
    model = LanguageModel(random_config(seed)).eval()
    cache, strides = model.new_cache(32), sorted({shape.stride for shape in model.config.shapes})
    with torch.no_grad():
        model(random_ids(2, 5), cache=cache)
        monkeypatch.setattr(experts, "uses_triton", lambda *_: seed % 2)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            cache.lengths = mode.from_tensor(cache.lengths)
            for due in (strides, [1]):
                logits = torch_decoder.fixed_step(
                    model, random_ids(2, 1), cache, frozenset(due), None
                )
                assert logits.shape == (2, VOCABULARY)


def test_a_replay_does_not_run_past_a_table_of_positions(replaying):
    stage = StageConfig(loop=Loop(positions=9))
    model = randomised(ModelConfig(layout="1x2", width=8, vocab_size=VOCABULARY, stages=stage))
    replaying()
    assert model.generate(random_ids(1, 2), 8).shape == (1, 10)
    with pytest.raises(LoopfoldError, match="9 learned positions"):
        model.generate(random_ids(1, 2), 9)


def test_a_failed_recording_is_named_and_decoding_goes_on(replaying, monkeypatch, caplog):
    model, ids = randomised(random_config(0)), random_ids(1, 3)
    expected = model.generate(ids, 20)
    replaying()
    monkeypatch.setattr(torch_decoder, "Graph", lambda *_: torch.empty(1 << 58))
    assert torch.equal(model.generate(ids, 20), expected)
    assert caplog.text.count("without a CUDA graph") == 1


def test_replaying_ends_when_the_model_changes(replaying):
    def generated():
        torch.manual_seed(0)
        model, tokens = randomised(ModelConfig(layout="1x2", width=8, vocab_size=VOCABULARY)), []

        def on_token(row, token):
            tokens.append(token)
            if len(tokens) == 6:
                model.head.weight.data = -model.head.weight.data

        return model.generate(random_ids(1, 2), 12, on_token=on_token)

    expected = generated()
    replaying()
    assert torch.equal(generated(), expected) and Recorded.replays == 4
