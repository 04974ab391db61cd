from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import Loop, LoopfoldError, ModelConfig, SigmaMoE, StageConfig, SwitchHead
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.nn.stage import Trace
from tests.support import VOCABULARY, gradients, loss_of, random_ids, randomised


def build(layout, dtype=torch.float64, **stage):
    stages = StageConfig(**stage)
    return randomised(
        ModelConfig(layout=layout, width=12, vocab_size=VOCABULARY, stages=stages), dtype
    )


def frame(size):
    return SequenceInfo(torch.tensor([0]), torch.tensor([size]), size)


def saved_numbers(model, **keywords):
    """How much autograd keeps for the backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        model.eval()(random_ids(2, 9), **keywords)
    return sum(sizes)


def test_the_window_cuts_the_gradient_before_its_passes():
    model, ids = build("1x5", loop=Loop(window=2)), random_ids(2, 7)
    entry, block = model.input(ids, None, None), model.trunk.stages[0].blocks[0]
    z = torch.zeros_like(entry)
    for number in range(5):
        z = block((z.detach() if number <= 3 else z) + entry, BlockContext(frame(7), frame(7)))[0]
    expected = model.head(model.trunk.norm(z)).sin().sum()
    assert_close(gradients(model, loss_of(model(ids))), gradients(model, expected))


def test_the_window_and_recomputation_bound_what_is_kept():
    windowed, plain = build("1-1x8e-1", loop=Loop(window=2)), build("1-1x8e-1")
    assert saved_numbers(windowed, loops=32) == saved_numbers(windowed, loops=8)
    whole = saved_numbers(plain)
    plain.trunk.recompute = True
    assert saved_numbers(plain) < whole / 10


def test_loop_counts_are_drawn_in_training_only():
    model = build("1x4", loop=Loop(min_loops=2))

    def passes():
        model(random_ids(1, 3), trace=(trace := Trace()))
        return len(trace.passes)

    assert {passes() for _ in range(30)} == {2, 3, 4}
    model.eval()
    assert {passes() for _ in range(5)} == {4}


def test_a_loop_can_go_on_from_a_given_state():
    trunk, x, trace = build("2x3", loop=Loop(inject="add")).trunk, torch.randn(2, 5, 12), Trace()
    expected = trunk(x.double(), trace=trace).hidden
    assert_close(trunk(x.double(), loops=2, initial={0: trace.passes[0][1]}).hidden, expected)
    assert [(v.step.block, v.step.number) for v in trace.visits[:3]] == [(0, 0), (1, 0), (0, 1)]


def test_a_block_with_a_context_stream_and_each_visibility():
    block, x = build("1e").trunk.stages[0].blocks[0], torch.randn(2, 6, 12).double()
    full = block(x, BlockContext(frame(6), frame(6), "full"))[0]
    assert_close(
        block(x[:, :2], BlockContext(frame(2), frame(6), "full"), context=x)[0], full[:, :2]
    )
    assert_close(block(x, BlockContext(frame(6), frame(6)))[0][:, -1], full[:, -1])
    first_four = (torch.arange(6) < 4).expand(2, 6)
    assert_close(
        block(x, BlockContext(frame(6), frame(6), first_four))[0],
        block(x, BlockContext(frame(6), frame(4), "full"), context=x[:, :4])[0],
    )


def test_a_folded_stage_runs_only_on_its_own_tokens_in_decoding():
    model, ran = build("1-1/3-1").eval(), []
    cache = model.new_cache()
    for _ in range(7):
        model(random_ids(1, 1), cache=cache, trace=(trace := Trace()))
        ran.append(any(visit.step.stage == 1 for visit in trace.visits))
    assert ran == [token % 3 == 0 for token in range(7)]


def test_a_cache_keeps_its_rows_and_loops():
    model, ids = build("1x2").eval(), random_ids(2, 4)
    cache = model.new_cache()
    model(ids[:, :3], loops=3, cache=cache)
    with pytest.raises(LoopfoldError, match="filled with loops"):
        model(ids, loops=2, cache=cache)
    with pytest.raises(LoopfoldError, match="holds 2 rows"):
        model(ids[:1], cache=cache)
    last = model(ids[:, 3:], torch.ones(2, 4), cache=cache).logits
    assert_close(last, model(ids, loops=3).logits[:, 3:])


def test_two_forward_passes_before_one_backward():
    model, a, b = build("1x3e"), random_ids(2, 5), random_ids(3, 8)
    together = gradients(model, loss_of(model(a)) + loss_of(model(b)))
    apart = zip(*(gradients(model, loss_of(model(ids))) for ids in (a, b)), strict=True)
    assert_close(together, tuple(first + second for first, second in apart))


def test_the_balancing_loss_is_zero_without_experts_and_in_evaluation():
    ids = random_ids(2, 5)
    assert build("2")(ids).aux_loss == build("2e").eval()(ids).aux_loss == 0
    assert build("2e")(ids).aux_loss < 0


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_expert_dropout_is_finite_and_the_same_when_recomputed(rate):
    model = build(
        "1x3e",
        attention=SwitchHead(experts=3, active=2, expert_dropout=rate),
        feed_forward=SigmaMoE(experts=4, active=3, expert_dropout=rate),
    )
    ids, found = random_ids(2, 9), []
    for model.trunk.recompute in (False, True):
        torch.manual_seed(1)
        found.append(gradients(model, loss_of(model(ids))))
    assert_close(*found)
    assert all(grad.isfinite().all() for grad in found[0])
    assert not torch.equal(model(ids).logits, model.eval()(ids).logits)


def test_a_row_of_padding_and_a_collapsed_router_stay_finite():
    model, mask = build("1-1e/2-1", torch.float32), torch.tensor([[1, 1, 1], [0, 0, 0]])
    model.trunk.stages[1].blocks[0].feed_forward.router.weight.data *= 1e4
    grads = gradients(model, loss_of(model(random_ids(2, 3), mask)))
    assert all(grad.isfinite().all() for grad in grads)


def test_autocast():
    model, ids = build("1-1x2e/2-1", torch.float32, pool="linear"), random_ids(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        output, cached = model(ids), model(ids, cache=model.new_cache())
    assert all(grad.isfinite().all() for grad in gradients(model, loss_of(output)))
    assert (output.logits - model(ids).logits).abs().median() < 0.05
    assert_close(cached.logits, output.logits)


def test_the_whole_model_compiles_into_one_graph():
    model, ids = build("1-1x2e/2-1", torch.float32), random_ids(2, 9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, loss_of(compiled(ids))), gradients(model, loss_of(model(ids))))


def test_moeuts_initialisation():
    config = replace(loopfold.preset("moeut-44m"), layout="1x16e")
    block = loopfold.LanguageModel(config).trunk.stages[0].blocks[0]
    attention, feed_forward, scale = block.attention, block.feed_forward, (2 / 16) ** 0.5
    for weight, fan_in in (
        (attention.query.weight, 412),
        (attention.value_experts, 412),
        (attention.value_router.weight, 412),
        (attention.output_experts, 4 * 82),
        (feed_forward.router.weight, 412),
        (feed_forward.up, 412),
        (feed_forward.down, 155 * 128),
    ):
        assert weight.std().item() == pytest.approx(scale / fan_in**0.5, rel=0.03)
    assert feed_forward.router.weight.norm(dim=1).std() < 1e-6

    unit = loopfold.LanguageModel(replace(config, init="moeut-unit-experts"))
    values = unit.trunk.stages[0].blocks[0].attention.value_experts
    assert values.norm(dim=0).std() < 1e-6
    assert values.std().item() == pytest.approx(scale / 412**0.5, rel=0.03)
