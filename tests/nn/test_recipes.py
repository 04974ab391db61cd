"""Parts from recent looped and sparse models, and keeping documents apart."""

from dataclasses import replace
from statistics import fmean, variance

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import loopfold
from loopfold import Loop, ModelConfig, Norm, SigmaMoE, StageConfig, Trace
from loopfold.config.schedule import Auto, draw_loops
from loopfold.language.scoring import document_starts
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.training.objective import loss_of_passes
from tests.support import TINY, VOCABULARY, random_config, random_ids, randomised

FRAME = SequenceInfo(torch.tensor([0]), torch.tensor([5]), 5)
SCOPE = BlockContext(FRAME, FRAME)


def model_of(layout="1x3", **stage):
    return randomised(
        ModelConfig(layout=layout, width=8, vocab_size=VOCABULARY, stages=StageConfig(**stage))
    )


def test_the_first_state_is_random_in_training_and_zero_otherwise():
    model, ids = model_of(loop=Loop(noise=0.5)), random_ids(2, 5)
    x = model.input(ids, None, None)
    torch.manual_seed(1)
    drawn = model.trunk(x).hidden
    torch.manual_seed(1)
    first = 0.5 * torch.randn_like(x)
    assert_close(drawn, model.eval().trunk(x, initial={0: first}).hidden)
    assert_close(model.trunk(x).hidden, model.trunk(x, initial={0: 0 * x}).hidden)


def test_loop_counts_are_log_normal_poisson():
    config = model_of("1x16", loop=Loop(poisson=0.5)).config
    counts = [draw_loops(config, seed)[0] for seed in range(5000)]
    assert fmean(counts) == pytest.approx(17, rel=0.03) and 1 <= min(counts) < max(counts) == 64
    assert variance(counts) == pytest.approx(16 + 16**2 * 0.284, rel=0.1)  # exp(σ²) − 1


def test_the_pass_loss_is_the_mean_over_all_counts():
    model, ids = model_of(loop=Loop(pass_loss=True)), random_ids(2, 5)
    loss = loss_of_passes(model, model.input(ids, None, None), None, (3,), ids.flatten())
    each = [F.cross_entropy(model(ids, loops=n).logits.mT, ids) for n in (1, 2, 3)]
    assert_close(loss.total / loss.count, sum(each) / 3)


@pytest.mark.parametrize("placement", ["sandwich", "pre-post"])
def test_a_norm_on_both_sides(placement):
    block = model_of(norm=Norm(placement=placement)).trunk.stages[0].blocks[0]
    x = given = torch.randn(1, 5, 8).double()
    for name, inputs in ("attention", 3), ("feed_forward", 2):
        before, after = (getattr(block, f"{name}{end}") for end in ("_norm", "_output_norm"))
        update = getattr(block, name)(*[before(x)] * inputs, SCOPE)[0]
        x = x + after(update) if placement == "sandwich" else after(x + update)
    assert_close(block(given, SCOPE)[0], x)


def test_shared_experts_serve_every_token_also_in_decoding():
    model = (
        model_of("1e", attention=loopfold.Attention(), feed_forward=SigmaMoE(shared=2))
        .float()
        .eval()
    )
    part, x, ids = (
        model.trunk.stages[0].blocks[0].feed_forward,
        torch.randn(1, 5, 8),
        random_ids(1, 5),
    )
    with torch.no_grad():
        assert_close(model(ids, cache=model.new_cache()).logits, model(ids).logits)
        part.down.zero_()
    assert_close(
        part(x, x, SCOPE)[0], (x @ part.shared.up.weight.T).relu() @ part.shared.down.weight.T
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_part_or_fold_reads_an_earlier_document(seed):
    config = random_config(seed)
    config = replace(config, end_token=0, separate_documents=True, digit_positions=None)
    if seed % 4 == 0:
        config = replace(config, stages=[replace(stage, pool="max") for stage in config.stages])
    model, edge = randomised(config).eval(), 1 + seed % 11
    ids = 1 + random_ids(2, 20) % 22
    assert_close(model.hidden(ids, document_start=document_starts(config, ids)), model.hidden(ids))
    ids[:, edge], ids[1, edge:] = 0, ids[0, edge:]
    for loops in None, Auto(0.5):
        hidden = model.hidden(ids, loops=loops, document_start=document_starts(config, ids)).hidden
        assert_close(hidden[0, edge:], hidden[1, edge:])
        assert_close(hidden[:, :edge], model.hidden(ids, loops=loops).hidden[:, :edge])


def test_all_of_them_train_and_resume_exactly(book, tmp_path, fail_at_step):
    fields = {"loop": {"noise": 0.6, "poisson": 0.5, "pass_loss": True}, "feed_forward.shared": 1}
    options = TINY | {"layout": "1-1x2e", "data": book, "steps": 4, "save_every": 2, "set": fields}
    options |= {"norm_placement": "sandwich", "attention": "dense", "separate_documents": True}
    loopfold.train_lm(out=tmp_path / "whole", **options)
    with fail_at_step(3):
        loopfold.train_lm(out=tmp_path / "resumed", **options)
    loopfold.train_lm(out=tmp_path / "resumed", **options)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    trace = Trace()
    loopfold.load(tmp_path / "whole")(random_ids(1, 4), trace=trace)
    assert list(trace.visits[-1].routes) == ["feed_forward"]  # the attention is dense
