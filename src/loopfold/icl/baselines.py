"""The classical learners that an in-context learner is compared with."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfold.icl.functions import HIDDEN_UNITS, seeded

# From xs [batch, k, dims] and ys [batch, k], with k ≥ 1, to y at the queries [batch, dims].
Fit = Callable[[Tensor, Tensor, Tensor], Tensor]


def _least_squares(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Minimum-norm. Float32 inputs leave noise in their null space, which `rcond` cuts off."""
    solved = torch.linalg.lstsq(xs.double(), ys.double()[..., None], rcond=1e-6, driver="gelsd")
    return (solved.solution[..., 0] * queries).sum(-1).float()


def _averaging(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    return ((xs * ys[..., None]).mean(1) * queries).sum(-1)


def _neighbours(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    distances = (xs - queries[:, None]).square().sum(-1)
    return ys.gather(1, distances.topk(min(3, xs.shape[1]), largest=False).indices).mean(1)


def _network(xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """A two-layer ReLU network for each prompt, all trained side by side."""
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


def _each(fit_one: Callable[..., Any], xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    """Fits every prompt separately, as numpy arrays."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        answers = threads.map(fit_one, xs.numpy(), ys.numpy(), queries[:, None].numpy())
        return torch.tensor([float(answer[0]) for answer in answers])


def _on_signs(fit: Fit, xs: Tensor, ys: Tensor, queries: Tensor) -> Tensor:
    return fit(xs.sign(), ys, queries.sign())


def _lasso(x: Any, y: Any, query: Any) -> Any:
    from sklearn.linear_model import Lasso

    model = Lasso(alpha=0.01, fit_intercept=False, max_iter=100_000)
    return query @ model.fit(x.astype(float), y.astype(float)).coef_


def _greedy_tree(depth: int, x: Any, y: Any, query: Any) -> Any:
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(max_depth=depth, random_state=0).fit(x, y).predict(query)


def _xgboost(x: Any, y: Any, query: Any) -> Any:
    import xgboost

    settings = {"max_depth": 4, "eta": 0.1, "tree_method": "exact", "nthread": 1}
    return xgboost.train(settings, xgboost.DMatrix(x, y, nthread=1), 50).inplace_predict(query)


def _logistic_regression(x: Any, y: Any, query: Any) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if y.min() == y.max():
        return 2 * y - 1
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y).decision_function(query)


logistic_regression: Fit = partial(_each, _logistic_regression)  # gives log-odds


class Baseline(NamedTuple):
    fit: Fit
    tasks: tuple[str, ...] = ()  # those on which it runs by default; empty means all
    parts: int | None = None  # if slow, it is fitted at this many evenly spaced numbers of examples
    needs: str | None = None  # an optional package


_TREE = ("decision-tree",)
_DEEP_TREE = partial(_each, partial(_greedy_tree, 4))
BASELINES = {
    "least-squares": Baseline(_least_squares),
    "averaging": Baseline(_averaging),
    "3-nn": Baseline(_neighbours),
    "lasso": Baseline(partial(_each, _lasso), ("sparse-linear",), 8),
    "greedy-tree": Baseline(partial(_each, partial(_greedy_tree, 2)), _TREE, 4),
    "greedy-tree-signs": Baseline(partial(_on_signs, _DEEP_TREE), _TREE, 4),
    "xgboost": Baseline(partial(_each, _xgboost), _TREE, 4, "xgboost"),
    "xgboost-signs": Baseline(partial(_on_signs, partial(_each, _xgboost)), _TREE, 4, "xgboost"),
    "network": Baseline(_network, ("relu-network",), 4),
}


def errors_at(fit: Fit, xs: Tensor, ys: Tensor, k: int) -> Tensor:
    """Each prompt's squared error at point k, after fitting the k examples before it."""
    predictions = fit(xs[:, :k], ys[:, :k], xs[:, k]) if k else 0
    return (predictions - ys[:, k]).square()
