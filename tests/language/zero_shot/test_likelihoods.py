import random
from dataclasses import replace

import pytest
import torch

from loopfold.language.scoring import log_likelihoods
from tests.support import VOCABULARY, random_config, randomised


def score(model, pairs):
    return log_likelihoods(model, pairs, None, lambda share, status: None)


def plain(model, context, continuation):
    ids = torch.tensor(context + continuation)[-(model.config.context + 1) :]
    scores = model(ids[None, :-1]).logits[0, -len(continuation) :].log_softmax(-1).detach()
    chosen = scores[range(len(continuation)), continuation]
    return pytest.approx(float(chosen.sum()), rel=1e-5, abs=1e-5), scores.argmax(
        -1
    ).tolist() == continuation


@pytest.mark.parametrize("seed", range(6))
def test_shared_and_lone_contexts_score_as_plain_passes(seed):
    model, rng = randomised(replace(random_config(seed), context=16)).eval(), random.Random(seed)
    pairs = []
    for size, choices in [(1, 3), (2, 2), (5, 1), (9, 4), (7, 2), (30, 3)]:
        context = rng.choices(range(VOCABULARY), k=size)
        pairs += [
            (context, rng.choices(range(VOCABULARY), k=rng.randint(1, 6))) for _ in range(choices)
        ]
    pairs.append(([1, 2], model.generate(torch.tensor([[1, 2]]), 3)[0, 2:].tolist()))
    assert score(model, pairs) == [plain(model, *pair) for pair in pairs]


def test_a_shared_context_is_read_once():
    model, read = randomised(random_config(0)).eval(), []
    model.input.register_forward_hook(lambda module, given, x: read.append(given[0].numel()))
    score(model, [(list(range(20)), [choice, 1]) for choice in range(4)])
    assert read == [19, 4 * 2]


def test_a_continuation_past_the_context_is_scored_in_halves_and_an_empty_one_is_certain():
    model, ids = randomised(replace(random_config(0), context=8)).eval(), list(range(13))
    halves = [plain(model, ids[:at], ids[at : at + 4])[0].expected for at in (1, 5, 9)]
    found = score(model, [(ids[:1], ids[1:]), ([1], [])])
    assert found[0][0] == pytest.approx(sum(halves), rel=1e-5) and found[1] == (0, True)
