"""The function classes that are learnt in context, and the prompts that are drawn from them.

There are the looped paper's five classes, a user's own, and the distribution shifts of Garg et al.
(2022), whose prompts are unlike those of training.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.errors import LoopfoldError, first_line, require
from loopfold.user_code import resolve_task

log = logging.getLogger(__name__)


# Takes xs [batch, points, dims], draws a function for each prompt, and returns ys [batch, points].
FunctionClass = Callable[[Tensor], Any]

SPARSITY, TREE_DEPTH, HIDDEN_UNITS, NOISE = 3, 4, 100, 0.1
SCALES = (0.333, 0.5, 2, 3)  # of the inputs or the weights, in shifted prompts


def linear(xs: Tensor) -> Tensor:
    return (xs * torch.randn(len(xs), 1, xs.shape[2])).sum(-1)


def noisy_linear(xs: Tensor) -> Tensor:
    return linear(xs) + NOISE * torch.randn(xs.shape[:2])


def sparse_linear(xs: Tensor) -> Tensor:
    ranks = torch.rand(len(xs), 1, xs.shape[2]).argsort(-1)
    return linear(xs * (ranks < SPARSITY))


def decision_tree(xs: Tensor) -> Tensor:
    inner = 2**TREE_DEPTH - 1
    tested = torch.randint(xs.shape[2], (len(xs), inner))
    node = torch.zeros(xs.shape[:2], dtype=torch.long)  # numbered level by level
    for _ in range(TREE_DEPTH):
        node = 2 * node + 1 + (xs.gather(2, tested.gather(1, node)[..., None])[..., 0] > 0)
    return torch.randn(len(xs), inner + 1).gather(1, node - inner)


def relu_network(xs: Tensor) -> Tensor:
    hidden = (xs @ torch.randn(len(xs), xs.shape[2], HIDDEN_UNITS)).relu()
    return linear(hidden) * (2 / HIDDEN_UNITS) ** 0.5


_BUILT_IN: dict[str, tuple[FunctionClass, Callable[[int], float]]] = {  # with y's mean square
    "linear": (linear, float),
    "noisy-linear": (noisy_linear, float),
    "sparse-linear": (sparse_linear, lambda dims: min(dims, SPARSITY)),
    "decision-tree": (decision_tree, lambda dims: 1),
    "relu-network": (relu_network, float),
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fixes what torch and numpy draw on the CPU, and then restores their states."""
    state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(state)


@dataclass(frozen=True)
class FunctionTask:
    """A task is a function class with inputs from N(0, I)."""

    name: str
    function: FunctionClass
    dims: int

    @cache  # noqa: B019, as there are few tasks and they are small
    def variance(self, active: int | None = None) -> float:
        """Returns the error of predicting zero, by which every reported error is divided."""
        active = active or self.dims
        if self.name in _BUILT_IN:
            return _BUILT_IN[self.name][1](active)
        with seeded(0):
            mean_square = float(self.label(self._inputs(1024, 16, active)).double().square().mean())
        require(mean_square or active < self.dims, f"the task {self.name} gave only zeros")
        return mean_square or self.variance()

    def identity(self) -> str:
        """Returns the name, with a checksum of a user's function, since lambdas share a name."""
        if self.name in _BUILT_IN:
            return self.name
        first, second = (self.prompts(16, 16, seed=0)[1].flatten() for _ in range(2))
        if not first.equal(second):
            log.warning(
                "The task %s draws from a generator of its own, so its runs can be neither "
                "repeated nor resumed. Use torch's or numpy's global one.",
                self.name,
            )
        return f"{self.name} ({first @ torch.arange(256).cos():.3g})"

    def prompts(self, batch: int, points: int, seed: int) -> tuple[Tensor, Tensor]:
        """Draws xs [batch, points, dims] and ys [batch, points], with a function for each row."""
        return self.truncated(batch, points, self.dims, seed)

    def truncated(self, batch: int, points: int, active: int, seed: int) -> tuple[Tensor, Tensor]:
        """Draws the paper's easier prompts, whose inputs are 0 after the first `active` entries."""
        with seeded(seed):
            xs = self._inputs(batch, points, active)
            return xs, self.label(xs)

    def reduced(self, batch: int, points: int, active: int, seed: int) -> tuple[Tensor, Tensor]:
        """Draws easier prompts whose functions use only `active` entries, with y at full scale."""
        own = FunctionTask(self.name, self.function, active) if self.name in _BUILT_IN else self
        xs, ys = own.truncated(batch, points, active, seed)
        scale = (self.variance() / self.variance(active)) ** 0.5
        return F.pad(xs, (0, self.dims - own.dims)), ys * scale

    def label(self, xs: Tensor) -> Tensor:
        """Draws a function for each prompt, and returns its checked ys [batch, points]."""
        ys = self.function(xs.clone())
        wanted = (
            f"the task {self.name} must turn xs [batch, points, dims] into numbers [batch, points]"
        )
        try:
            ys = torch.as_tensor(ys if isinstance(ys, Tensor) else np.array(ys, np.float32))
        except (TypeError, ValueError) as error:
            raise LoopfoldError(f"{wanted}: {first_line(error)}") from None
        require(ys.shape == xs.shape[:2], f"{wanted}, but {list(xs.shape)} gave {list(ys.shape)}")
        ys = ys.detach().to("cpu", torch.float32)
        if not ys.isfinite().all():
            problem = f"the task {self.name} gave a y that is not a finite float32"
            hint = "; the curriculum sets some of x to 0, and --curriculum none does not"
            raise LoopfoldError(problem if xs[..., -1].any() else problem + hint)
        return ys

    def _inputs(self, batch: int, points: int, active: int) -> Tensor:
        return F.pad(torch.randn(batch, points, active), (0, self.dims - active))


def is_built_in(name: str | None) -> bool:
    """Says whether a task is one of ours, and so can be found again by its name."""
    return name in _BUILT_IN


def find_task(task: str | FunctionClass, dims: int) -> FunctionTask:
    """Returns the task of a built-in name, a callable, `file.py:name` or `module:name`."""
    name, function = resolve_task(task, _BUILT_IN)
    return FunctionTask(name, function or _BUILT_IN[name][0], dims)


class Shift(NamedTuple):
    """A shift says how prompts differ from those of training."""

    inputs: Callable[[Tensor], Tensor] = torch.clone  # changes standard xs [batch, points, dims]
    y_scale: float = 1
    noisy: bool = False
    of_query: bool = False  # the last point is drawn differently from the examples


def _stretched(xs: Tensor, factors: Tensor) -> Tensor:
    """Stretches the inputs along the axes of one random rotation, keeping their mean square."""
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
    """Returns sets of shifted prompts, each with the numbers of examples to score it at.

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
