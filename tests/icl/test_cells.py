"""The default learner, which has a state for each cell."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import loopfold
from loopfold import LoopfoldError, Prompt, Trunk
from loopfold.config.cost import cost
from loopfold.icl.cells import x_scale
from loopfold.icl.config import CELL_CURRICULUM, cell_learner
from loopfold.icl.functions import find_task
from loopfold.icl.objective import InContext
from tests.support import gradients, randomised

PROMPT = Prompt(dims=3, examples=8, frequencies=2)


def learner(layout="1x3", prompt=PROMPT):
    return randomised(cell_learner(prompt, layout, width=8, heads=3)).eval()


def problem(examples=8, dims=3, queries=5):
    return torch.randn(examples, dims), torch.randn(examples), torch.randn(queries, dims)


@pytest.mark.parametrize("layout", ["1x3", "2", "1-2x2"])
def test_the_order_of_examples_and_of_coordinates_is_immaterial(layout):
    model, (xs, ys, queries) = learner(layout), problem()
    expected, rows, columns = model.predict(xs, ys, queries), torch.randperm(8), [2, 0, 1]
    assert expected.std() > 1e-3
    assert_close(model.predict(xs[rows][:, columns], ys[rows], queries[:, columns]), expected)


@pytest.mark.parametrize("loops", [None, "auto"])
def test_predict_reads_the_examples_once_and_answers_each_query_as_if_alone(loops):
    model, (xs, ys, queries) = learner(), problem(queries=40)
    alone = torch.stack([model.predict(xs, ys, query, loops) for query in queries])
    with mock.patch.object(Trunk, "forward", autospec=True, side_effect=Trunk.forward) as calls:
        assert_close(model.predict(xs, ys, queries, loops), alone)
    assert [call.args[1].shape[:2] for call in calls.call_args_list] == [(1, 48)]


def test_entry_k_of_a_forward_pass_has_seen_k_examples():
    model, (xs, ys, _) = learner(), problem()
    found = model(xs[None], ys[None]).predictions[0]
    assert_close(found, torch.stack([model.predict(xs[:k], ys[:k], xs[k]) for k in range(8)]))
    assert found[0] == 0


def test_a_loop_equals_its_steps_written_out_and_a_batch_its_prompts():
    model, xs, ys = learner(), torch.randn(4, 9, 3).double(), torch.randn(4, 9).double()
    by_pass = model.by_pass(xs, ys, 3)
    assert_close(by_pass, torch.stack([model.answer(xs, ys, n)[0] for n in (1, 2, 3)]))
    singly = [model.answer(x[None], y[None])[0][0] for x, y in zip(xs, ys, strict=True)]
    assert_close(by_pass[-1], torch.stack(singly))
    plain = gradients(model, model.unchecked(xs, ys, None, None).predictions.sum())
    model.trunk.recompute = True
    assert_close(gradients(model, model.unchecked(xs, ys, None, None).predictions.sum()), plain)


@pytest.mark.parametrize(("of_x", "of_y"), [(1, 1e-20), (1, 1e20), (1e-6, 2), (1e6, 1), (2, 2)])
def test_x_and_y_may_have_any_scale(of_x, of_y):
    model, (xs, ys, queries) = learner().float(), problem(examples=40)
    spread = xs.square().mean().sqrt()
    xs, queries = xs / spread, queries / spread
    found = model.predict(xs * of_x, ys * of_y, queries * of_x) / of_y
    assert_close(found, model.predict(xs, ys, queries), rtol=1e-3, atol=1e-4)


def test_x_is_rescaled_only_where_it_is_unlike_that_of_training():
    xs = torch.randn(200, 40, 20)
    assert (x_scale(xs) == 1).float().mean() > 0.999
    units = torch.logspace(-3, 3, 20)
    assert ((x_scale(xs * units) / units).log().abs() < 1).all()


def test_it_takes_other_sizes_than_training_had_up_to_its_limits():
    model = learner().float()
    assert model.predict(*problem(examples=100, dims=7)).isfinite().all()
    assert model.predict(np.zeros((4, 2)), np.zeros(4), np.ones((1, 2))) == 0
    with pytest.raises(LoopfoldError, match="up to 8,192 examples"):
        model.predict(*problem(examples=8193))


def test_the_planned_size_is_the_real_one():
    model = learner("1-1x2", replace(PROMPT, examples=40))
    planned = cost(model.config)
    assert planned.parameters == sum(weight.numel() for weight in model.parameters())
    with FlopCounterMode(display=False) as counter:
        model.unchecked(torch.randn(1, 41, 3), torch.randn(1, 41), None, None)
    assert planned.macs_per_token == pytest.approx(counter.get_total_flops() / 2 / 41, rel=0.05)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, "cells"),
        ({"task": lambda xs: xs.sum(-1)}, "cells"),
        ({"set": "loop.damping=0.2"}, "cells"),
        ({"symmetric": False}, "packed"),
        ({"layout": "1x2e"}, "packed"),
        ({"set": "attention.kind=stick-breaking"}, "packed"),
    ],
)
def test_it_is_the_default_unless_an_option_needs_the_dense_learner(options, tokens, tmp_path):
    loopfold.train_icl(dims=2, steps=1, out=tmp_path, **options)
    assert loopfold.load(tmp_path).prompt.tokens == tokens


def test_noise_is_said_to_teach_nothing(tmp_path, caplog):
    result = loopfold.train_icl(
        task=lambda xs: torch.randn(xs.shape[:2]), dims=2, steps=20, out=tmp_path
    )
    assert result["error"] == pytest.approx(1, abs=0.15) and "are of no use" in caplog.text


def test_a_run_that_diverges_says_so_and_keeps_its_best_model(tmp_path, caplog):
    errors = iter([{"error": 0.2}, *[{"error": 1.1}] * 9])
    with mock.patch.object(InContext, "validate", lambda *_: next(errors)):
        result = loopfold.train_icl(dims=4, steps=4, save_every=1, out=tmp_path)
    assert (result["best_step"], result["error"]) == (1, 0.2) and "diverged" in caplog.text


def test_a_short_run_validates_once_and_plots_the_same_prompts(tmp_path):
    result = loopfold.train_icl(dims=2, steps=10, loops=8, out=tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text().count("valid_error") == 1
    by_loops = dict(json.loads((tmp_path / "probe.json").read_text())["by_loops"])
    assert max(by_loops) == 14 and by_loops[8] == pytest.approx(result["error"], rel=1e-4)


def test_the_plot_of_passes_takes_fewer_prompts_when_time_is_up():
    objective = InContext(learner(), find_task("linear", 3), CELL_CURRICULUM, 4, seed=0)
    with mock.patch.object(objective.model, "by_pass", wraps=objective.model.by_pass) as calls:
        assert objective.figures(end=0)["by_loops"]
    assert [len(call.args[0]) for call in calls.call_args_list] == [32]


def test_a_study_shows_the_error_of_each_pass_beside_unshared_blocks(tmp_path):
    options = {"objective": "icl", "dims": 2, "steps": 3, "seeds": 1, "out": tmp_path}
    loopfold.compare(["1x3", "3"], **options)
    probe = json.loads((tmp_path / "runs/1x3/seed-0/probe.json").read_text())
    assert [passes for passes, _ in probe["by_loops"]] == [1, 2, 3, 4, 5, 6]
    loopfold.write_report(tmp_path, figures="svg")
    rows = (tmp_path / "figures/quality-against-loops.csv").read_text("utf-8-sig").splitlines()
    assert {row.split(",")[0] for row in rows[1:]} == {"1x3", "3"}
