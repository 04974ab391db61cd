from dataclasses import replace
from unittest import mock

import pytest
import torch

import loopfold
from loopfold.decoding import drafts
from loopfold.decoding.drafts import Drafter
from loopfold.decoding.interface import BatchRow
from loopfold.decoding.native_decoder import NativeDecoder
from loopfold.kernels.cpu import native
from tests.support import decodable_config, random_ids, randomised

needs_kernel = pytest.mark.skipif(native.supported() == ("plain",), reason="no vector build")


def drafts_along(prompt, text):
    """The draft before each token of the text, which comes whatever is drafted."""
    drafter, row, made = Drafter(1000, 1000), BatchRow(0, list(prompt), cached=1), []
    for token in text:
        drafter.propose([row])
        made.append(row.draft)
        row.tokens.append(token)
        drafter.saw_token(row, token)
    return made


def test_a_passage_is_quoted_ever_more_boldly_and_found_again_after_a_correction():
    passage = list(range(100, 160))
    made = drafts_along(passage, [*passage[:40], 7, *passage[41:]])
    assert made[0] == [] and made[30] == passage[30:45]
    assert made[41] == [] and made[46][:2] == passage[46:48]


def test_a_repetition_is_continued_past_its_match():
    assert drafts_along([1, 2], [1, 2] * 20)[-2] == ([1, 2] * 8)[:15]


def test_it_backs_off_where_guesses_are_wrong():
    text = [token for number in range(100, 200) for token in (1, 2, 3, 4, 5, number)]
    made = drafts_along([0], text)
    assert not any(made[5::6][-20:])  # where the next number would be guessed


def test_it_backs_off_where_a_draft_is_dear():
    drafter, row = Drafter(1000, 1000), BatchRow(0, [1, 2, 3, 4, 9, 1, 2, 3, 4], cached=8)
    drafter.saw_step([row], 1.0)
    for _ in range(10):
        drafter.propose([row])
        drafter.saw_step([row], 1.0 + len(row.draft))
    assert row.draft == [] and drafter.cost > drafts.FIRST_COST


@needs_kernel
@pytest.mark.parametrize("seed", range(24))
def test_the_text_is_the_same_greedy_or_drawn_alone_or_in_a_batch(seed, monkeypatch):
    monkeypatch.setattr(drafts, "FIRST_COST", 0.01)
    monkeypatch.setattr(drafts, "COSTS", (0.01, 0.01))
    model = randomised(replace(decodable_config(seed), context=24), torch.float32)
    ids, options = random_ids(1 + 2 * (seed % 2), 9), {"temperature": seed % 3 / 4, "seed": seed}
    spy = mock.patch.object(NativeDecoder, "_read", autospec=True, side_effect=NativeDecoder._read)
    with spy as calls:
        found = model.generate(ids, 50, **options)
    assert any(reading.asked > 1 for call in calls.call_args_list for reading in call.args[1])
    assert torch.equal(found, model.generate(ids, 50, drafts=False, **options))


@needs_kernel
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_tokens_that_are_checked_together_get_the_bits_of_single_steps(int8, tmp_path):
    config = loopfold.ModelConfig(layout="1-1x2e/2-1", width=200, vocab_size=23)
    loopfold.save(randomised(config, torch.float32), tmp_path)
    model, text = loopfold.load(tmp_path, int8=int8), random_ids(1, 40)[0].tolist()

    def logits(step):
        decoder, row, found = NativeDecoder.of(model, None, 40), BatchRow(0, text[:8]), []
        decoder.logits([row])
        for at in range(8, 40, step):
            row.cached, row.tokens, row.draft = at, text[: at + 1], text[at + 1 : at + step]
            found.append(decoder.logits([row]))
        return torch.cat(found)

    assert torch.equal(logits(1), logits(32))
