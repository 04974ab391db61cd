"""Prompts unlike those of training (Garg et al., 2022)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from loopfold.icl.functions import FunctionTask, seeded

SCALES = (0.333, 0.5, 2, 3)

# Turns standard inputs [batch, points, dims] into a prompt's xs and ys.
Shift = Callable[[FunctionTask, Tensor], tuple[Tensor, Tensor]]


def _stretched(task: FunctionTask, xs: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Along the axes of one random rotation, keeping the inputs' mean square."""
    axes = torch.linalg.svd(torch.randn(task.dims, task.dims)).U
    xs = xs @ (axes * factors * (task.dims / factors.square().sum()).sqrt()) @ axes.T
    return xs, task.label(xs)


def _skewed(task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    return _stretched(task, xs, 1 / torch.arange(1, task.dims + 1))


def _half_subspace(task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    return _stretched(task, xs, (torch.arange(task.dims) < task.dims / 2).float())


def _scaled_inputs(scale: float, task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    return scale * xs, task.label(scale * xs)


def _scaled_weights(scale: float, task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    return xs, scale * task.label(xs)


def _noise(task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    ys = task.label(xs) + torch.randn(xs.shape[:2])
    return xs, ys * task.variance() ** 0.5 / ys.std()


def _orthant(opposite: bool, task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    signs = torch.randn(len(xs), 1, task.dims).sign()
    query = -signs * xs[:, -1:].abs() if opposite else xs[:, -1:]
    return _asking(task, signs * xs[:, :-1].abs(), query)


def _orthogonal_query(task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    context, query = xs[:, :-1], xs[:, -1:]
    span = torch.linalg.qr(context.mT).Q
    rest = query - query @ span @ span.mT
    return _asking(task, context, rest * (query.norm(dim=-1) / rest.norm(dim=-1))[..., None])


def _repeated_query(task: FunctionTask, xs: Tensor) -> tuple[Tensor, Tensor]:
    chosen = torch.randint(xs.shape[1] - 1, (len(xs),))
    return _asking(task, xs[:, :-1], xs[torch.arange(len(xs)), chosen][:, None])


def _asking(task: FunctionTask, context: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    xs = torch.cat([context, query], 1)
    return xs, task.label(xs)


_OF_ALL_POINTS: dict[str, Shift] = {
    "skewed": _skewed,
    "half subspace": _half_subspace,
    "noise": _noise,
    **{f"inputs × {scale}": partial(_scaled_inputs, scale) for scale in SCALES},
    **{f"weights × {scale}": partial(_scaled_weights, scale) for scale in SCALES},
}
_OF_THE_QUERY: dict[str, Shift] = {
    "orthant": partial(_orthant, False),
    "opposite orthant": partial(_orthant, True),
    "orthogonal query": _orthogonal_query,
    "repeated query": _repeated_query,
}
SHIFTS = _OF_ALL_POINTS | _OF_THE_QUERY


def shifted(
    name: str, task: FunctionTask, rows: int, counts: list[int], seed: int
) -> list[tuple[Tensor, Tensor, list[int]]]:
    """Prompts, each set with the numbers of examples at which it is to be scored.

    Where the query is unlike the examples, only the last point counts, so each number needs a set.
    """
    groups = [counts]
    if name in _OF_THE_QUERY:
        groups = [[k] for k in counts if k > 0 and (k < task.dims or name != "orthogonal query")]
    sets = []
    for group in groups:
        with seeded(seed):
            sets.append((*SHIFTS[name](task, torch.randn(rows, group[-1] + 1, task.dims)), group))
    return sets
