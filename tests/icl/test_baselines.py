from itertools import product

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from loopfold.icl import baselines
from loopfold.icl.baselines import BASELINES, errors_at
from loopfold.icl.functions import find_task


def error(name, task_name, k, rows, dims=6):
    task = find_task(task_name, dims)
    xs, ys = task.prompts(rows, k + 1, seed=0)
    return errors_at(BASELINES[name].fit, xs, ys, k).mean().item() / task.variance()


@pytest.mark.parametrize("k", [0, 2, 5, 6, 12])
def test_least_squares_and_averaging_score_what_theory_says(k):
    assert error("least-squares", "linear", k, 8000) == pytest.approx(max(0, 1 - k / 6), abs=0.04)
    assert error("averaging", "linear", k, 8000) == pytest.approx(7 / k if k else 1, rel=0.15)


@pytest.mark.parametrize("k", [1, 2, 9])
def test_neighbours_equal_scikit_learns(k):
    xs, ys = find_task("linear", 4).prompts(5, k + 1, seed=0)
    expected = [
        KNeighborsRegressor(min(3, k)).fit(x[:k], y[:k]).predict(x[k:])[0]
        for x, y in zip(xs.numpy(), ys.numpy(), strict=True)
    ]
    assert BASELINES["3-nn"].fit(xs[:, :k], ys[:, :k], xs[:, k]).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "task", "k", "dims"),
    [
        ("lasso", "sparse-linear", 12, 20),
        ("greedy-tree", "decision-tree", 80, 2),
        ("greedy-tree-signs", "decision-tree", 80, 3),
        ("xgboost", "decision-tree", 80, 3),
        ("xgboost-signs", "decision-tree", 80, 3),
        ("network", "relu-network", 40, 3),
    ],
)
def test_each_specialist_beats_least_squares_on_its_task(name, task, k, dims):
    with torch.no_grad():
        assert error(name, task, k, 24, dims) < 0.7 * error("least-squares", task, k, 24, dims)


def test_the_posterior_of_trees_is_the_mean_of_those_that_fit(monkeypatch):
    monkeypatch.setattr(baselines, "TREE_DEPTH", 2)
    x = np.array([[1, 1, 1], [1, 1, -1], [-1, 1, 1], [-1, -1, 1]])
    y = np.array([2.0, 2.0, -1.0, -1.0])

    def leaves(tests, rows):
        first = (rows[:, tests[0]] > 0).astype(int)
        return 2 * first + (rows[np.arange(len(rows)), np.array(tests[1:])[first]] > 0)

    for query in np.array(list(product([-1, 1], repeat=3)))[:, None]:
        answers = []
        for tests in product(range(3), repeat=3):
            own = leaves(tests, x)
            if ((own[:, None] == own) == (y[:, None] == y)).all():
                answers.append(dict(zip(own, y, strict=True)).get(leaves(tests, query)[0], 0))
        found = BASELINES["tree-posterior"].fit(*map(torch.tensor, (x[None], y[None], query)))
        assert found.item() == pytest.approx(np.mean(answers))
