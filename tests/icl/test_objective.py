from dataclasses import astuple, replace

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import Learner, Prompt
from loopfold.config.presets import paper_learner, preset_training
from loopfold.config.recipe import Recipe
from loopfold.hardware import Hardware
from loopfold.icl.config import PAPER_CURRICULUM, CurriculumConfig, dense_learner
from loopfold.icl.functions import find_task
from loopfold.icl.objective import DIMS_BY, LOOPS_BY, MAX_LOOPS, Curriculum, InContext
from loopfold.training.step import Updater
from tests.support import gradients, randomised

PROMPT = Prompt(dims=4, examples=8, task="linear")


def test_the_windowed_loss_and_its_gradients_are_the_papers():
    model = randomised(paper_learner(PROMPT, "1x5", width=16, heads=2))
    settings = replace(PAPER_CURRICULUM, loops=5, window=3, loop_curriculum=False)
    objective = InContext(model, find_task("linear", 4), settings, batch_size=3, seed=0)
    xs, ys, *_ = batch = objective.batch(0, range(3))
    loss = objective(batch)

    model.set_loop(1, None)
    embedded, z, errors = model.input(model._tokens(xs, ys)), None, []
    for number in range(5):
        with torch.set_grad_enabled(number >= 2):
            z = model.trunk(embedded, initial=None if z is None else {0: z}).hidden
            errors.append((model.head(z)[:, ::2, 0] - ys).square())
    expected, found = torch.stack(errors[2:]).mean(), (loss.total + loss.penalty) / loss.count
    assert_close(found, expected)
    assert_close(gradients(model, found), gradients(model, expected))


@pytest.mark.parametrize(
    ("name", "step", "level"),  # dims, examples, loops, window
    [
        ("linear", 0, (5, 10, 15, 15)),
        ("linear", 1499, (5, 10, 19, 15)),
        ("linear", 10_000, (7, 14, 30, 15)),
        ("sparse-linear", 499_999, (20, 40, 20, 10)),
        ("decision-tree", 5000, (20, 30, 35, 15)),
        ("relu-network", 74_999, (19, 95, 12, 5)),
        ("openml", 500, (20, 40, 17, 15)),
    ],
)
def test_the_papers_curricula(name, step, level):
    curriculum = Curriculum(PAPER_CURRICULUM, loopfold.preset(f"looped-{name}").prompt)
    curriculum.advance(step, 0.5, probe=None)
    assert astuple(curriculum.level)[:4] == level and curriculum.draw_loops(0) == level[2]


def test_the_papers_recipe():
    recipe, budget = preset_training("standard-decision-tree")
    assert {recipe.rate_at(step, step / 500_000) for step in (0, 250_000, 499_999)} == {1e-4}
    assert (recipe.batch_size, recipe.clip, recipe.weight_decay, budget.steps) == (
        64,
        0,
        0,
        500_000,
    )


def levels(error_of_pass, **settings):
    """The level at each of 1,000 steps, for a learner whose errors are given."""
    curriculum, seen = (
        Curriculum(
            CurriculumConfig(**{"symmetric": True} | settings), Prompt(dims=20, examples=40)
        ),
        [],
    )

    def probe():
        errors = [error_of_pass(n + 1) for n in range(curriculum.level.loops)]
        return torch.tensor(errors)[:, None].expand(-1, curriculum.level.examples + 1)

    for step in range(1000):
        curriculum.advance(step, step / 1000, probe)
        seen.append(replace(curriculum.level))
    return seen


def test_dimensions_follow_the_error_but_arrive_in_any_case():
    quick, slow = (levels(lambda n, e=error: e, symmetric=False) for error in (0.1, 1.0))
    assert quick[0].dims > slow[0].dims == 3 and slow[0].examples == 6
    assert slow[int(1000 * DIMS_BY) + 25].dims == 20 and slow[-1].examples == 40


def test_loops_are_added_while_they_help():
    flat, falling = levels(lambda n: 0.1), levels(lambda n: 0.1 / n)
    assert flat[0].loops == flat[-1].loops < falling[-1].loops <= MAX_LOOPS
    assert falling[-1].window > falling[0].window
    assert falling[int(1000 * LOOPS_BY)].loops == falling[-1].loops
    assert astuple(levels(lambda n: 0.1, loops=40, window=3)[-1])[2:4] == (40, 3)
    assert levels(lambda n: 0.1, loops=40, loop_curriculum=False)[0].loops == 40


def trained(layout, micro_batch=6, symmetric=True):
    torch.manual_seed(0)
    model = Learner(dense_learner(PROMPT, layout, width=30)).double()
    objective = InContext(
        model, find_task("linear", 4), CurriculumConfig(symmetric=symmetric), 6, seed=0
    )
    recipe = Recipe(optimizer="adamw", batch_size=6)
    updater = Updater(objective, recipe, Hardware.choose("cpu"), micro_batch)
    for step in range(5):
        objective.prepare(step, step / 5)
        updater.step(step, 0.02)
    return model


@pytest.mark.parametrize("layout", ["1x2", "2", "1-1x2/2-1"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_tied_weights_make_the_order_of_coordinates_immaterial(layout, symmetric):
    model, xs, ys = trained(layout, symmetric=symmetric), torch.randn(5, 9, 4), torch.randn(5, 9)
    plain, shuffled = (model.answer(x, ys)[0] for x in (xs, xs[..., [2, 0, 3, 1]]))
    assert plain.std() > 1e-3 and torch.allclose(plain, shuffled, atol=1e-9) == symmetric


def test_passes_without_gradient_do_not_detach_the_weights_under_autocast():
    model = randomised(dense_learner(PROMPT, "1x3", width=30), torch.float32)
    model.set_loop(3, window=1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(2, 9, 4), torch.randn(2, 9)).predictions.sum()
    assert all(grad.any() for grad in gradients(model, loss))


def test_the_cut_into_micro_batches_changes_nothing():
    assert_close(trained("1x2", 4).state_dict(), trained("1x2").state_dict(), atol=1e-6, rtol=0)
