from copy import deepcopy
from dataclasses import astuple

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold.config.recipe import Recipe
from loopfold.data.text.store import Mixture, open_store
from loopfold.hardware import Hardware
from loopfold.language.objective import NextToken
from loopfold.training.optimizers import Muon
from loopfold.training.step import Updater, read_results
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_quick_step_is_about_the_polar_factor_of_each_experts_gradient(dtype):
    grad = torch.randn(3, 8, 25) * torch.logspace(0, -1.5, 8)[:, None]
    moved = stepped(lambda w: Muon(w, 1, 0, dtype, True), [torch.zeros_like(grad)], [[grad]])[0]
    left, _, right = torch.linalg.svd(grad, full_matrices=False)
    assert torch.linalg.matrix_norm(moved + left @ right, 2).max() < 0.33


def test_muon_leaves_an_expert_without_gradient_alone():
    start, grad = torch.randn(2, 4, 6), torch.randn(2, 4, 6) * torch.tensor([0, 1])[:, None, None]
    moved = stepped(lambda w: Muon(w, 0.1, 0, torch.bfloat16), [start], [[grad]])[0]
    assert torch.equal(moved[0], start[0]) and not torch.equal(moved[1], start[1])


@pytest.mark.parametrize("micro_batch", [1, 3, 4])
def test_accumulated_steps_equal_the_textbook_loop(micro_batch, trained):
    def objective():
        torch.manual_seed(0)
        model = randomised(loopfold.load(trained).config)
        return NextToken(
            model, Mixture([open_store(trained / "tokens")]), batch_size=4, seed=0, context=32
        )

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
        (result,) = read_results([updater.step(step, 0.01)])
        assert astuple(result)[:4] == pytest.approx((loss.item(), 128, norm.item(), 0.01), rel=1e-4)
    assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_that_is_not_finite_changes_nothing(optimizer, trained, monkeypatch):
    model = randomised(loopfold.load(trained).config, torch.float32)
    objective = NextToken(
        model, Mixture([open_store(trained / "tokens")]), batch_size=4, seed=0, context=32
    )
    updater = Updater(objective, Recipe(optimizer=optimizer), Hardware.choose("cpu"), 8)
    updater.step(0, 0.01)
    before, head_loss = deepcopy(updater.state_dict()), objective.head_loss
    monkeypatch.setattr(objective, "head_loss", lambda *given: head_loss(*given) * torch.inf)
    assert not read_results([updater.step(1, 0.01)])[0].finite
    after = updater.state_dict()
    assert_close(after["objective"], before["objective"], rtol=0, atol=0)
    for ours, theirs in zip(after["optimizers"], before["optimizers"], strict=True):
        assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


def test_running_out_of_memory_halves_the_micro_batch(book, tmp_path, monkeypatch, caplog):
    forward, options = NextToken.forward, TINY | {"data": book, "steps": 3}

    def cramped(self, batch):
        loss = forward(self, batch)
        if len(batch.windows) > 1:
            loss.total.backward()  # which must leave no trace
            torch.empty(1 << 58)
        return loss

    monkeypatch.setattr(NextToken, "forward", cramped)
    halved = loopfold.train_lm(out=tmp_path / "halved", **options)
    asked = loopfold.train_lm(out=tmp_path / "asked", micro_batch=1, **options)
    assert halved["bits_per_byte"] == asked["bits_per_byte"]
    assert [message[-16:] for message in caplog.messages if "memory" in message] == [
        "--micro-batch 2.",
        "--micro-batch 1.",
    ]


def test_running_out_of_memory_with_one_row_names_the_remedy(book, tmp_path, monkeypatch):
    monkeypatch.setattr(Updater, "gradients", lambda *_: torch.empty(1 << 58))
    with pytest.raises(loopfold.LoopfoldError, match="repeat the command with --recompute"):
        loopfold.train_lm(data=book, out=tmp_path, steps=1, **TINY)
