import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import HaltingGate, Loop, LoopfoldError, ModelConfig, StageConfig
from loopfold.nn.stage import Trace
from loopfold.training.objective import loss_of_passes
from tests.support import TINY, VOCABULARY, gradients, loss_of, random_ids, randomised

COUNTS = [2, 5, 1, 2]


def build(layout, **loop):
    stage = StageConfig(loop=Loop(inject="add", **loop))
    return randomised(ModelConfig(layout=layout, width=12, vocab_size=VOCABULARY, stages=stage))


@pytest.mark.parametrize("layout", ["2x3", "1-1x3e/2-1x2"])
def test_each_row_may_have_its_own_count_and_then_costs_no_more(layout):
    model, ids, trace = build(layout), random_ids(4, 9), Trace()
    mask = torch.arange(9) < torch.tensor([[9], [4], [9], [6]])
    batch = model(ids, mask, torch.tensor(COUNTS), trace=trace)
    alone = [model(i[m][None], loops=n) for i, m, n in zip(ids, mask, COUNTS, strict=True)]
    batch = batch._replace(logits=batch.logits[mask], aux_loss=4 * batch.aux_loss)
    assert_close(batch.logits, torch.cat([one.logits[0] for one in alone]))
    assert_close(gradients(model, loss_of(batch)), gradients(model, sum(map(loss_of, alone))))
    last = trace.visits[-1].step
    visits = [v for v in trace.visits if (v.step.stage, v.step.block) == (last.stage, last.block)]
    assert sum(len(visit.state) for visit in visits) == sum(COUNTS)


def test_counts_for_each_row_decode_as_the_full_pass():
    model, ids, counts = build("1-1x3/2-1x2").eval(), random_ids(4, 9), torch.tensor(COUNTS)
    cache = model.new_cache()
    steps = [model(part, loops=counts, cache=cache).logits for part in ids.split([4, 1, 1, 3], 1)]
    assert_close(torch.cat(steps, 1), model(ids, loops=counts).logits)
    with pytest.raises(LoopfoldError, match="4 loop counts are given for 2 rows"):
        model(ids[:2], loops=counts)


def chances_of_stopping(model, ids):
    model(ids, trace=(trace := Trace()))
    return [model.trunk.stages[0].odds(state, state, 0).sigmoid() for _, state in trace.passes]


def test_the_gates_loss_is_the_expected_loss_less_the_entropy():
    model, ids, targets = build("1x3", gate=HaltingGate(entropy=0.1)), *random_ids(2, 6)[:, None]
    a, b, _ = chances_of_stopping(model, ids)
    masses = torch.cat([a, (1 - a) * b, (1 - a) * (1 - b)])
    logits = torch.cat([model(ids, loops=n).logits for n in (1, 2, 3)])
    losses = -logits.log_softmax(-1)[:, range(6), targets[0]]
    loss = loss_of_passes(model, model.input(ids, None, None), None, None, targets[0])
    assert_close(loss.total, (masses * losses).sum())
    assert_close(loss.penalty, 0.1 * (masses * masses.log()).sum())


def test_a_state_leaves_once_the_gate_has_probably_stopped_it():
    model, ids, trace = build("1x9", gate=HaltingGate()).eval(), random_ids(8, 1), Trace()
    going_on = (1 - torch.stack(chances_of_stopping(model, ids))).cumprod(0)
    model(ids, loops="auto", threshold=0.1, trace=trace)
    expected = 1 + (going_on[:-1] >= 0.1).sum(0)
    assert torch.equal(trace.exits[0], expected) and len(expected.unique()) > 1


def test_a_language_model_learns_its_gate(book, tmp_path):
    options = TINY | {"layout": "1-1x3", "experts": None, "halting_gate": True}
    loopfold.train_lm(data=book, out=tmp_path, steps=5, **options)
    assert loopfold.load(tmp_path).trunk.stages[-1].gate.weight.any()
    with pytest.raises(LoopfoldError, match="takes no halting gate"):
        loopfold.plan("1x3-1", halting_gate=True)
