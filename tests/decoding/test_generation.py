from dataclasses import replace

import pytest
import torch

from loopfold import LoopfoldError
from loopfold.config.sampling import Sampling
from loopfold.decoding import sampling, torch_decoder
from tests.support import random_config, random_ids, randomised


def greedy_without_a_cache(model, ids, count):
    ids, context = ids.tolist(), model.config.context
    first = max(0, len(ids) - context)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids[first:]])).logits[0, -1].argmax()))
        if len(ids) - first > context:
            first = len(ids) - context // 2
    return ids[-count:]


@pytest.mark.parametrize("seed", range(8))
def test_each_row_of_a_padded_batch_continues_as_it_would_alone_even_past_the_context(seed):
    model, ids = randomised(replace(random_config(seed), context=16)).eval(), random_ids(4, 20)
    place = torch.arange(20)
    mask = torch.stack([place >= 0, place >= 19, place >= 9, place < 4])
    output = model.generate(ids, 20, attention_mask=mask)
    assert torch.equal(output[:, :20], ids)
    for row, real, new in zip(ids, mask, output[:, 20:], strict=True):
        assert new.tolist() == greedy_without_a_cache(model, row[real], 20)


def test_generation_stops_at_the_end_token_and_restores_the_mode():
    model, ids = randomised(random_config(0)), random_ids(1, 3)
    free = model.generate(ids, 9)[0, 3:].tolist()
    model.config = replace(model.config, end_token=free[4])
    assert model.generate(ids, 9)[0, 3:].tolist() == free[: free.index(free[4]) + 1]
    assert model.training


def test_a_seed_repeats_a_sample():
    model, ids = randomised(random_config(1)), random_ids(2, 3)
    first, again, other = (model.generate(ids, 12, 2.0, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
    ],
)
def test_the_distribution_that_is_sampled(options, expected, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_CANDIDATES", 1)
    logits, draws = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(900, 4), torch.arange(900) / 900
    drawn = sampling.drawn(logits, Sampling(**{"temperature": 1} | options), draws.tolist())
    assert [drawn.count(token) / 900 for token in range(4)] == pytest.approx(expected, abs=0.002)


def test_a_rows_draws_do_not_depend_on_the_other_rows():
    model, ids = randomised(random_config(1)), random_ids(1, 3).expand(2, 3)
    alone, both = (model.generate(ids[:rows], 12, 2.0, seed=5) for rows in (1, 2))
    assert torch.equal(alone[0], both[0]) and not torch.equal(both[0], both[1])


def test_short_prompts_are_not_padded_to_a_long_one(monkeypatch):
    model, ids, shapes = randomised(random_config(3)).eval(), random_ids(3, 30), []
    mask = torch.arange(30) >= torch.tensor([[28], [0], [27]])
    padded = model.generate(ids, 2, attention_mask=mask)
    monkeypatch.setattr(torch_decoder, "MAX_PADDING", 20)
    model.input.register_forward_hook(lambda module, given, x: shapes.append(x.shape[:2]))
    assert torch.equal(model.generate(ids, 2, attention_mask=mask), padded)
    assert shapes == [(1, 30), (2, 3), (1, 1), (2, 1)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 0},
        {"max_new_tokens": -1},
        {"input_ids": torch.zeros(1, 0, dtype=torch.long)},
        {"input_ids": torch.tensor([[999]])},
        {"input_ids": torch.tensor([1, 2])},
        {"attention_mask": torch.zeros(1, 2)},
        {"attention_mask": torch.ones(1, 3)},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(LoopfoldError):
        randomised(random_config(0)).generate(**{"input_ids": random_ids(1, 2)} | arguments)


def test_a_prompt_is_read_in_chunks(monkeypatch):
    model, ids = randomised(random_config(3)).eval(), random_ids(3, 17)
    mask = torch.arange(17) >= torch.tensor([[0], [6], [16]])
    whole, sizes = model.generate(ids, 5, attention_mask=mask), []
    monkeypatch.setattr(torch_decoder, "TOKENS_AT_ONCE", 12)
    model.input.register_forward_hook(lambda module, given, x: sizes.append(x.shape[1]))
    assert torch.equal(model.generate(ids, 5, attention_mask=mask), whole)
    assert sizes == [4, 4, 4, 4, 1, 1, 1, 1, 1]


def test_rows_end_one_by_one_at_stop_tokens_or_when_the_watcher_says_so():
    model, ids = randomised(random_config(1)).eval(), random_ids(3, 4)
    free, seen = model.generate(ids, 12)[:, 4:].tolist(), [[], [], []]

    def on_token(row, token):
        seen[row].append(token)
        return row == 2 and len(seen[2]) == 2

    stop = free[0][3]
    output = model.generate(ids, 12, stop_tokens=[stop], on_token=on_token)[:, 4:].tolist()
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert seen == [*expected[:2], expected[2][:2]]
    assert output == [row + row[-1:] * (len(output[0]) - len(row)) for row in seen]


def test_a_cache_with_room_is_never_moved():
    model = randomised(random_config(2)).eval()
    cache = model.new_cache(30)
    model(random_ids(2, 1), cache=cache)
    first = [store.data.data_ptr() for store in cache.stores.values()]
    for _ in range(29):
        model(random_ids(2, 1), cache=cache)
    assert [store.data.data_ptr() for store in cache.stores.values()] == first
