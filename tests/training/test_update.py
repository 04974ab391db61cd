from dataclasses import astuple
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold.config.recipe import Recipe
from loopfold.data.store import open_store
from loopfold.training.hardware import Hardware
from loopfold.training.muon import Muon
from loopfold.training.next_token import NextToken
from loopfold.training.update import Updater
from tests.support import TINY, randomised


def stepped(make_optimizer, weights, grads):
    weights = [weight.clone().requires_grad_() for weight in weights]
    optimizer = make_optimizer(weights)
    for step in grads:
        for weight, grad in zip(weights, step, strict=True):
            weight.grad = grad.clone()
        optimizer.step()
    return torch.stack(weights)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
def test_muon_moves_each_expert_as_torchs_muon_moves_a_matrix(shape):
    start, grads = torch.randn(3, *shape), torch.randn(4, 3, *shape)
    ours = stepped(lambda w: Muon(w, 0.1, 0.1, torch.float32), [start], grads[:, None])[0]
    theirs = stepped(
        lambda w: torch.optim.Muon(w, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"), start, grads
    )
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's iterates in bfloat16


def test_muon_leaves_an_expert_without_gradient_alone():
    start, grad = torch.randn(2, 4, 6), torch.randn(2, 4, 6) * torch.tensor([0, 1])[:, None, None]
    moved = stepped(lambda w: Muon(w, 0.1, 0, torch.bfloat16), [start], [[grad]])[0]
    assert torch.equal(moved[0], start[0]) and not torch.equal(moved[1], start[1])


@pytest.mark.parametrize("micro_batch", [1, 3, 4])
def test_accumulated_steps_equal_the_textbook_loop(micro_batch, trained):
    def objective():
        torch.manual_seed(0)
        model = randomised(loopfold.load(trained).config)
        return NextToken(model, open_store(trained / "tokens"), batch_size=4, seed=0, context=32)

    ours, plain = objective(), objective()
    recipe = Recipe(optimizer="adamw", batch_size=4, clip=0.1, weight_decay=0.1)
    updater = Updater(ours, recipe, Hardware.choose("cpu"), micro_batch)
    adamw = torch.optim.AdamW(plain.parameters(), 0.01, recipe.betas, weight_decay=0.1)
    for step in range(3):
        windows = plain.batch(step, range(4)).windows
        logits, aux_loss = plain.model(windows[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:])
        (loss + aux_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        adamw.step()
        adamw.zero_grad()
        assert astuple(updater.step(step, 0.01)) == pytest.approx(
            (loss.item(), 128, norm.item(), 0.01), rel=1e-4
        )
    assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)


def test_compiled_blocks_have_no_graph_break_in_mixed_precision(book, tmp_path, monkeypatch):
    whole_graph = partial(torch.compile, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", whole_graph)
    options = TINY | {"data": book, "steps": 2, "precision": "bfloat16", "recompute": True}
    compiled, plain = (
        loopfold.train_lm(out=tmp_path / str(wanted), compile=wanted, **options)
        for wanted in (True, False)
    )
    assert compiled["bits_per_byte"] == pytest.approx(plain["bits_per_byte"], rel=0.01)


def test_running_out_of_memory_names_the_remedy(book, tmp_path, monkeypatch):
    monkeypatch.setattr(Updater, "gradients", lambda *_: torch.empty(1 << 58))
    with pytest.raises(loopfold.LoopfoldError, match="command with --micro-batch 2, --recompute"):
        loopfold.train_lm(data=book, out=tmp_path, steps=1, **TINY)
