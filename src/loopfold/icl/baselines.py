"""The classical learners that an in-context learner is scored beside."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.errors import require, suggest
from loopfold.icl.functions import HIDDEN_UNITS, TREE_DEPTH, seeded

log = logging.getLogger(__name__)

# From xs [batch, k, dims] and ys [batch, k], with k ≥ 1, to y at the queries [batch, dims].
Fit = Callable[[Tensor, Tensor, Tensor], Tensor]


class Baseline(NamedTuple):
    """A baseline is a classical learner that is fitted to each prompt's examples."""

    fit: Fit
    tasks: tuple[str, ...] = ()  # those on which it runs by default; empty means all
    parts: int | None = None  # if slow, it is fitted at this many evenly spaced numbers of examples
    needs: str | None = None  # an optional package
    least: float = 0  # It is too slow with fewer examples than this for each dimension.


def _least_squares(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Fits with minimum norm. `rcond` cuts off the float32 noise in the inputs' null space."""
    solved = torch.linalg.lstsq(xs.double(), ys.double()[..., None], rcond=1e-6, driver="gelsd")
    return (solved.solution[..., 0] * queries).sum(-1).float()


def _averaging(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    return ((xs * ys[..., None]).mean(1) * queries).sum(-1)


def _neighbours(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    distances = (xs - queries[:, None]).square().sum(-1)
    return ys.gather(1, distances.topk(min(3, xs.shape[1]), largest=False).indices).mean(1)


def _relu_kernel(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Returns the posterior mean for a ReLU network of infinite width (Cho and Saul, 2009)."""
    points = torch.cat([xs, queries[:, None]], 1).double()
    norms = points.norm(dim=-1, keepdim=True) * points.norm(dim=-1)[:, None]
    angles = (points @ points.mT / norms).clamp(-1, 1).acos()
    kernel = norms * (angles.sin() + (torch.pi - angles) * angles.cos())
    ridged = kernel[:, :-1, :-1] + 1e-6 * torch.eye(xs.shape[1])
    return (kernel[:, -1, :-1] * torch.linalg.solve(ridged, ys.double())).sum(-1).float()


def _network(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Trains a two-layer ReLU network for each prompt, all side by side."""
    prompts, k, dims = xs.shape
    shapes = (dims, HIDDEN_UNITS), (1, HIDDEN_UNITS), (HIDDEN_UNITS, 1), (1, 1)
    with seeded(0), torch.enable_grad():
        weights = [
            ((2 * torch.rand(prompts, *shape) - 1) / fan_in**0.5).requires_grad_()
            for shape, fan_in in zip(shapes, (dims, dims, HIDDEN_UNITS, HIDDEN_UNITS), strict=True)
        ]
        first, first_bias, second, second_bias = weights

        def network(x: Tensor) -> Tensor:
            return (first_bias.baddbmm(x, first).relu() * second.mT).sum(-1) + second_bias[..., 0]

        optimizer = torch.optim.Adam(weights, 5e-3, fused=True)
        for _ in range(1000):
            batch = torch.randperm(k)[:10]
            (network(xs[:, batch]) - ys[:, batch]).square().mean(1).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return network(queries[:, None])[:, 0].detach()


def _each(fit_one: Callable[..., np.ndarray], xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Fits every prompt separately, as numpy arrays."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        answers = threads.map(fit_one, xs.numpy(), ys.numpy(), queries[:, None].numpy())
        return torch.tensor([float(answer[0]) for answer in answers])


def _on_signs(fit: Fit, xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    return fit(xs.sign(), ys, queries.sign())


def _lasso(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import Lasso

    model = Lasso(alpha=0.01, fit_intercept=False, max_iter=100_000)
    return query @ model.fit(x.astype(float), y.astype(float)).coef_


def greedy_tree(depth: int) -> Fit:
    """Returns the learner that grows a regression tree of this depth."""
    return partial(_each, partial(_tree, depth))


def _tree(depth: int, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(max_depth=depth, random_state=0).fit(x, y).predict(query)


def _xgboost(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    import xgboost

    params = {"max_depth": 4, "eta": 0.1, "tree_method": "exact", "nthread": 1}
    return xgboost.train(params, xgboost.DMatrix(x, y, nthread=1), 50).inplace_predict(query)


def _tree_posterior(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Returns the mean of all trees that fit the examples, which is the best possible prediction.

    Examples with equal y share a leaf. A set of such leaves is a bit mask, and a test may go on a
    coordinate only if each leaf lies wholly on one side of it.
    """
    values, leaf_of = np.unique(y, return_inverse=True)
    if len(values) > 2**TREE_DEPTH:
        return np.zeros(1)
    bits, goes_right = 1 << leaf_of, (query[0] > 0).tolist()
    # For each coordinate, the leaves with an example on its left, and those with one on its right.
    sides = [[int(np.bitwise_or.reduce(bits[s])) for s in (~right, right)] for right in x.T > 0]

    @cache
    def subtree(leaves: int, depth: int) -> tuple[float, float]:
        """Returns the chance that a random subtree separates the leaves, and its mean answer."""
        if leaves.bit_count() > 2**depth:
            return 0, 0
        if not leaves or not depth:
            return 1, values[leaves.bit_length() - 1] if leaves else 0
        total = weighted = 0.0
        for (left, right), is_right in zip(sides, goes_right, strict=True):
            if not leaves & left & right:
                halves = subtree(leaves & left, depth - 1), subtree(leaves & right, depth - 1)
                chance = halves[0][0] * halves[1][0]
                total, weighted = total + chance, weighted + chance * halves[is_right][1]
        return total / len(sides), weighted / total if total else 0

    return np.array([subtree(2 ** len(values) - 1, TREE_DEPTH)[1]])


def logistic_regression(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Returns each query's log-odds, for prompts whose y is 0 or 1."""
    return _each(_log_odds, xs, ys, queries)


def _log_odds(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if y.min() == y.max():
        return 2 * y - 1
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y).decision_function(query)


_TREE = ("decision-tree",)
BASELINES = {
    "least-squares": Baseline(_least_squares),
    "averaging": Baseline(_averaging),
    "3-nn": Baseline(_neighbours),
    "lasso": Baseline(partial(_each, _lasso), ("sparse-linear",), 8),
    "greedy-tree": Baseline(greedy_tree(2), _TREE, 4),
    "greedy-tree-signs": Baseline(partial(_on_signs, greedy_tree(4)), _TREE, 4),
    "xgboost": Baseline(partial(_each, _xgboost), _TREE, 4, "xgboost"),
    "xgboost-signs": Baseline(partial(_on_signs, partial(_each, _xgboost)), _TREE, 4, "xgboost"),
    "tree-posterior": Baseline(partial(_each, _tree_posterior), _TREE, 4, least=2.5),
    "relu-kernel": Baseline(_relu_kernel, ("relu-network",), 4),
    "network": Baseline(_network, ("relu-network",), 4),
}


def errors_at(fit: Fit, xs: Tensor, ys: Tensor, k: int) -> Tensor:
    """Returns each prompt's squared error at point k, after fitting the k examples before it."""
    predictions = fit(xs[:, :k], ys[:, :k], xs[:, k]) if k else 0
    return (predictions - ys[:, k]).square()


def choose_baselines(task: str, names: tuple[str, ...] | None = None) -> dict[str, Baseline]:
    """Returns the named baselines, or else the task's usual ones whose packages are installed."""
    usual = [name for name, b in BASELINES.items() if not b.tasks or task in b.tasks]
    groups, chosen = {"all": list(BASELINES), "none": []}, {}
    for name in usual if names is None else chain(*(groups.get(n, [n]) for n in names)):
        known = [*BASELINES, *groups]
        require(name in BASELINES, f"unknown baseline {name!r}; {suggest(name, known)}")
        package = BASELINES[name].needs
        if package is None or find_spec(package):
            chosen[name] = BASELINES[name]
        else:
            require(
                name not in (names or ()),
                f"the baseline {name} needs a package; pip install {package}",
            )
            log.warning("Left out the baseline %s; pip install %s to have it.", name, package)
    return chosen
