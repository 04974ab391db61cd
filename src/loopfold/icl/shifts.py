"""Prompts from another distribution than that of training (Garg et al., 2022)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.icl.functions import FunctionTask, seeded

SCALES = (0.333, 0.5, 2, 3)


class Shift(NamedTuple):
    inputs: Callable[[Tensor], Tensor] = torch.clone  # changes standard xs [batch, points, dims]
    y_scale: float = 1
    noisy: bool = False
    of_query: bool = False  # the last point is drawn differently from the examples


def _stretched(xs: Tensor, factors: Tensor) -> Tensor:
    """Along the axes of one random rotation, keeping the inputs' mean square."""
    dims = xs.shape[2]
    axes = torch.linalg.svd(torch.randn(dims, dims)).U
    return xs @ (axes * factors * (dims / factors.square().sum()).sqrt()) @ axes.T


def _skewed(xs: Tensor) -> Tensor:
    return _stretched(xs, 1 / torch.arange(1, xs.shape[2] + 1))


def _half_subspace(xs: Tensor) -> Tensor:
    return _stretched(xs, (torch.arange(xs.shape[2]) < xs.shape[2] / 2).float())


def _orthant(xs: Tensor, opposite: bool = False) -> Tensor:
    signs = torch.randn(len(xs), 1, xs.shape[2]).sign()
    query = -signs * xs[:, -1:].abs() if opposite else xs[:, -1:]
    return torch.cat([signs * xs[:, :-1].abs(), query], 1)


def _orthogonal_query(xs: Tensor) -> Tensor:
    context, query = xs[:, :-1], xs[:, -1:]
    span = torch.linalg.qr(context.mT).Q
    rest = query - query @ span @ span.mT
    return torch.cat([context, rest * (query.norm(dim=-1) / rest.norm(dim=-1))[..., None]], 1)


def _repeated_query(xs: Tensor) -> Tensor:
    chosen = torch.randint(xs.shape[1] - 1, (len(xs),))
    return torch.cat([xs[:, :-1], xs[torch.arange(len(xs)), chosen][:, None]], 1)


SHIFTS = {
    "skewed": Shift(_skewed),
    "half subspace": Shift(_half_subspace),
    "noise": Shift(noisy=True),
    **{f"inputs × {scale}": Shift(partial(torch.mul, other=scale)) for scale in SCALES},
    **{f"weights × {scale}": Shift(y_scale=scale) for scale in SCALES},
    "orthant": Shift(_orthant, of_query=True),
    "opposite orthant": Shift(partial(_orthant, opposite=True), of_query=True),
    "orthogonal query": Shift(_orthogonal_query, of_query=True),
    "repeated query": Shift(_repeated_query, of_query=True),
}


def shifted(
    name: str, task: FunctionTask, batch: int, counts: list[int], seed: int
) -> list[tuple[Tensor, Tensor, list[int]]]:
    """Prompts, each set with the numbers of examples at which it is to be scored.

    Where the query is unlike the examples, only the last point counts, so each number needs a set.
    """
    shift, groups = SHIFTS[name], [counts]
    if shift.of_query:
        groups = [[k] for k in counts if k > 0 and (k < task.dims or name != "orthogonal query")]
    sets = []
    for group in groups:
        with seeded(seed):
            xs = shift.inputs(torch.randn(batch, group[-1] + 1, task.dims))
            ys = shift.y_scale * task.label(xs)
            if shift.noisy:
                ys += torch.randn(ys.shape)
                ys = ys * task.variance() ** 0.5 / ys.std()
        sets.append((xs, ys, group))
    return sets
