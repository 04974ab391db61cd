from itertools import count, islice

import pytest
import torch
from torch.testing import assert_close

from loopfold import Loop, LoopfoldError, ModelConfig, StageConfig
from loopfold.nn.cache import Slot, StageCache
from loopfold.nn.halting import turn
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.nn.stage import Trace
from tests.support import VOCABULARY, random_config, random_ids, randomised


def loops(config):
    return any(config.has_passes(i) and shape.loops > 1 for i, shape in enumerate(config.shapes))


LOOPED = list(islice((seed for seed in count() if loops(random_config(seed))), 12))


def build(layout, dtype=torch.float64):
    stage = StageConfig(loop=Loop(inject="add"))
    config = ModelConfig(layout=layout, width=12, vocab_size=VOCABULARY, stages=stage)
    return randomised(config, dtype).eval()


def auto(model, ids, threshold, mask=None, cache=None):
    trace = Trace()
    return model(ids, mask, "auto", cache, threshold=threshold, trace=trace).logits, trace.exits


def splitting_threshold(model, ids):
    """The one under which the states' exits vary most."""

    def variety(threshold):
        passes = auto(model, ids, threshold)[1].values()
        return sum(float(own.float().std()) for own in passes)

    return max((0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.2, 1.4), key=variety)


def test_the_rule_written_out_token_by_token():
    model, ids = build("2x6"), random_ids(1, 12)
    threshold, store, states, passes = splitting_threshold(model, ids), StageCache(6, 2, 12), [], []
    for at, entry in enumerate(model.input(ids, None, None).split(1, 1)):
        frame, z = SequenceInfo(torch.tensor([at]), torch.tensor([1]), 1, cached=True), 0 * entry
        for number in range(6):
            before, z = z if number else entry, z + entry
            for index, block in enumerate(model.trunk.stages[0].blocks):
                z = block(z, BlockContext(frame, frame, slot=Slot(store, number, index)))[0]
            if (z / z.norm() - before / before.norm()).norm() < threshold:
                break
        store.data[number:, ..., at, :] = store.data[number, ..., at, :].clone()
        states.append(z)
        passes.append(number + 1)
    logits, exits = auto(model, ids, threshold)
    assert exits[0][0].tolist() == passes and len(set(passes)) > 1
    assert_close(logits, model.head(model.trunk.norm(torch.cat(states, 1))))


@pytest.mark.parametrize("seed", LOOPED)
def test_one_call_one_token_at_a_time_and_a_padded_batch_all_agree(seed):
    torch.manual_seed(seed)
    model, ids = randomised(random_config(seed)).eval(), random_ids(3, 14)
    threshold, mask = (
        splitting_threshold(model, ids),
        torch.arange(14) >= torch.tensor([[0], [3], [8]]),
    )
    whole, exits = auto(model, ids, threshold, mask)
    cache = model.new_cache()
    steps = [auto(model, ids[:, [t]], threshold, mask[:, [t]], cache)[0] for t in range(14)]
    assert_close(torch.cat(steps, 1)[mask], whole[mask])
    for row in range(3):
        alone, own = auto(model, ids[row, mask[row]][None], threshold)
        assert_close(alone[0], whole[row, mask[row]])
        assert all(torch.equal(own[s][0], exits[s][row, : own[s].shape[1]]) for s in own)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_native_path_makes_the_same_exits(rows):
    model, ids = build("1-2x6/2-1x5", torch.float32), random_ids(rows, 16)
    threshold, cache = splitting_threshold(model, ids), model.new_cache()
    with torch.no_grad():
        parts = ids.split([5, *[1] * 11], 1)
        steps = [model(part, None, "auto", cache, threshold=threshold).logits for part in parts]
    assert_close(torch.cat(steps, 1), auto(model, ids, threshold)[0], atol=1e-4, rtol=1e-4)


def test_the_ends_of_the_dial_are_fixed_counts_and_states_that_left_are_not_computed():
    model, ids = build("1-1x5-1"), random_ids(1, 20)
    assert_close(auto(model, ids, 0)[0], model(ids).logits)
    assert_close(auto(model, ids, 3)[0], model(ids, loops=1).logits)
    model(ids, loops="auto", threshold=splitting_threshold(model, ids), trace=(trace := Trace()))
    computed = sum(visit.state.shape[1] for visit in trace.visits if visit.step.stage == 1)
    assert computed == trace.exits[1].sum() < 5 * 20


def test_a_turn_ignores_length():
    a, b = torch.tensor([[[3.0, 0], [1, 1]]]), torch.tensor([[[0, 5.0], [4, 4]]])
    assert turn(a, b)[0].tolist() == pytest.approx([2**0.5, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("2", {"loops": "auto"}, "needs a stage with x"),
        ("1x2", {"threshold": 0.1}, "is for loops auto"),
        ("1x2", {"loops": "auto", "threshold": -1}, "at least 0"),
        ("1x2", {"loops": "auto", "threshold": "low"}, "must be a number"),
    ],
)
def test_bad_settings(layout, options, message):
    with pytest.raises(LoopfoldError, match=message):
        build(layout)(random_ids(1, 2), **options)
