import numpy as np
import pytest
import torch
from torch.testing import assert_close

from loopfold import LoopfoldError
from loopfold.icl.functions import SHIFTS, find_task, shifted

NAMES = ["linear", "noisy-linear", "sparse-linear", "decision-tree", "relu-network"]


def weights(xs, ys):
    return torch.linalg.lstsq(xs.double(), ys.double()[..., None]).solution[..., 0]


@pytest.mark.parametrize("name", NAMES)
def test_predicting_zero_scores_one_at_every_level(name):
    task = find_task(name, 8)
    for xs, ys in (task.prompts(3000, 8, seed=0), task.reduced(3000, 8, active=2, seed=0)):
        assert xs.shape == (3000, 8, 8)
        assert ys.square().mean().item() / task.variance() == pytest.approx(1, abs=0.07)
    assert xs[..., :2].all() and not xs[..., 2:].any()


def test_each_class_has_its_form():
    def draw(name):
        return find_task(name, 8).prompts(50, 400, seed=0)

    assert ((weights(*draw("sparse-linear")).abs() > 1e-5).sum(1) == 3).all()
    xs, ys = draw("noisy-linear")
    residue = ys - (xs @ weights(xs, ys).float()[..., None])[..., 0]
    assert residue.std().item() == pytest.approx(0.1, rel=0.05)
    assert max(len(row.unique()) for row in draw("decision-tree")[1]) == 16
    for name, factor in (("decision-tree", 1), ("relu-network", 3)):
        ys = find_task(name, 8).label(torch.cat([xs[:, :5], 3 * xs[:, :5]], 1))
        assert_close(ys[:, 5:], factor * ys[:, :5], rtol=1e-4, atol=1e-4)


def test_the_papers_sparse_weights_may_fall_on_idle_dimensions():
    ys = find_task("sparse-linear", 20).truncated(2000, 2, active=5, seed=0)[1]
    assert (ys[:, 0] == 0).float().mean().item() == pytest.approx(455 / 1140, abs=0.04)


def test_a_users_class_is_seeded_measured_and_leaves_no_trace(tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np\n"
        "def slope(xs):\n"
        "    return 3 * np.random.randn(len(xs), 1) * xs[..., 0].numpy()\n"
    )
    task, state = find_task(f"{tmp_path / 'own.py'}:slope", 2), np.random.get_state()[1].copy()
    assert_close(task.prompts(4, 5, seed=1), task.prompts(4, 5, seed=1))
    assert task.variance() == pytest.approx(9, rel=0.15)
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("linaer", "did you mean linear"),
        ("quadratic", "choose from linear, .*FILE.py:FUNCTION"),
        ("none.py:f", "does not exist"),
        ("math:f", "no function named 'f'"),
        (lambda xs: xs, r"into numbers \[batch, points\]"),
        (lambda xs: xs[..., 0].log(), "not a finite"),
        (lambda xs: xs[..., 0] * 0, "only zeros"),
    ],
)
def test_a_bad_task_is_explained(task, message):
    with pytest.raises(LoopfoldError, match=message):
        find_task(task, 3).variance()


def test_each_shift_is_what_its_name_says():
    task = find_task("linear", 6)
    last = {name: shifted(name, task, 600, [0, 3, 12], seed=0)[-1] for name in SHIFTS}

    def spectrum(name):
        return torch.linalg.eigvalsh(last[name][0].flatten(0, 1).T.cov()).flip(0)

    skew = 1 / torch.arange(1, 7) ** 2
    assert_close(spectrum("skewed"), 6 * skew / skew.sum(), rtol=0.08, atol=0)
    assert_close(spectrum("half subspace"), torch.tensor([2.0] * 3 + [0] * 3), rtol=0.08, atol=1e-4)
    assert last["inputs × 3"][0].std().item() == pytest.approx(3, rel=0.03)
    assert weights(*last["weights × 2"][:2]).std().item() == pytest.approx(2, rel=0.05)
    assert last["noise"][1].var().item() == pytest.approx(6)
    for name, side in (("orthant", 1), ("opposite orthant", -1)):
        signs = last[name][0].sign()
        assert (signs[:, :-1] == signs[:, :1]).all()
        assert (signs[:, -1] == side * signs[:, 0]).all() == (side == -1)
    xs, _, counts = last["orthogonal query"]
    assert counts == [3] and (xs[:, :-1] @ xs[:, -1, :, None]).abs().max() < 1e-3
    assert xs[:, -1].square().mean().item() == pytest.approx(1, rel=0.1)
    xs, ys, _ = last["repeated query"]
    assert (xs[:, :-1] == xs[:, -1:]).all(-1).any(1).all() and (ys[:, :-1] == ys[:, -1:]).any(
        1
    ).all()
