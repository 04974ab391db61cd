"""The table learner's pretraining: its loss, and the prior that draws its synthetic tables."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.config.schedule import Loops, draw_loops
from loopfold.data.text.windows import mix
from loopfold.kernels.gpu.graphs import to_device
from loopfold.tabular.bases import Array, expand, expand_targets
from loopfold.tabular.config import LEVELS
from loopfold.tabular.learner import MAX_COLUMNS_SEEN, TableLearner
from loopfold.training.objective import Loss, Objective

MIN_EXAMPLES, MIN_ASKED = 10, 56
ASKED_IN_BUNDLE = 336  # so that tables of every size weigh the same
CLASS_SHARE, WIDE_SHARE = 0.65, 0.06  # of the tables: those with classes, and with many columns
VALIDATED = 40  # bundles
MAX_LEVELS, MAX_CLASSES = 8, 10


_ACTIVATIONS: tuple[Callable[[Array], Array], ...] = (
    np.tanh,
    np.sin,
    np.abs,
    np.square,
    lambda x: np.maximum(x, 0),
    lambda x: np.exp(-np.square(x)),
    lambda x: np.logaddexp(2 * x, 0),
)


class Bundle(NamedTuple):
    """A bundle holds tables of one shape, and counts as one row of a batch."""

    bases: Tensor  # [tables, examples + asked, columns, bases]
    ties: Tensor  # [tables, columns]
    targets: Tensor  # [tables, examples, forms]
    answers: Tensor  # [tables, asked]: labels where the target is binary, and else z-scores
    binary: Tensor  # [tables]


class TablePrior(Objective):
    """Trains a table learner to predict the targets of freshly drawn synthetic tables."""

    model: TableLearner
    unit = "rows"
    is_regular, shapes = False, "many"  # each bundle has a shape of its own

    def batch(self, step: int, indices: range) -> list[tuple[Bundle, Loops]]:
        seeds = {row: mix(self.seed, step, row) for row in indices}
        return [
            (self._bundle(seed, row, self.batch_size), draw_loops(self.model.config, seed) or None)
            for row, seed in seeds.items()
        ]

    def forward(self, batch: list[tuple[Bundle, Loops]]) -> Loss:
        total, count = self.model.head.weight.new_zeros(()), 0
        for bundle, loops in batch:
            asked = bundle.answers.shape[1]
            total = total + self._losses(bundle, loops).sum() * asked
            count += bundle.answers.numel()
        return Loss(total, count, torch.zeros_like(total))

    @torch.no_grad()
    def validate(self, micro_batch: int) -> dict[str, float]:
        """Scores the same tables whatever the seed, so that runs can be compared."""
        bundles = tree_map_only(Tensor, lambda t: t.to(self.model.device), self._held_out)
        loops = tuple(shape.loops for shape in self.model.config.shapes if shape.looped) or None
        losses = [self._losses(bundle, loops).mean() for bundle in bundles]
        return {"loss": float(torch.stack(losses).mean())}

    @cached_property
    def _held_out(self) -> list[Bundle]:
        return [self._bundle(mix(-1, row), row, VALIDATED) for row in range(VALIDATED)]

    def _bundle(self, seed: int, stratum: int, strata: int) -> Bundle:
        """Draws a bundle, of a size log-uniform in its stratum so that each step has all sizes."""
        rng, most = np.random.default_rng(seed), self.model.config.context
        fewest = min(MIN_EXAMPLES, most)
        examples = round(fewest * (most / fewest) ** ((stratum + rng.random()) / strata))
        asked = min(max(MIN_ASKED, examples // 2), ASKED_IN_BUNDLE)
        usual = rng.lognormal(2.2, 0.7) if rng.random() > WIDE_SHARE else rng.lognormal(4, 0.6)
        columns = min(max(1, round(usual)), MAX_COLUMNS_SEEN)
        binary = rng.random(round(ASKED_IN_BUNDLE / asked)) < CLASS_SHARE
        tables = [draw_table(rng, examples + asked, columns, classes) for classes in binary]
        # Of several classes, the learner tells one from the rest.
        ys = [
            y == rng.choice(np.unique(y[:examples])) if classes else y * rng.choice([-1, 1])
            for (_, y), classes in zip(tables, binary, strict=True)
        ]
        arrays = np.stack([table.x for table in tables]), np.stack(ys).astype(float), binary
        x, y, flags = map(torch.from_numpy, arrays)
        bases, ties = expand(x.double(), examples, self.model.head.weight.dtype)
        targets, scale = expand_targets(y[:, :examples], flags, bases.dtype)
        scores = scale.standard(y[:, examples:, None])[..., 0].clamp(-10, 10)
        answers = y[:, examples:].where(flags[:, None], scores).to(bases.dtype)
        return Bundle(bases, ties, targets, answers, flags)

    def _losses(self, bundle: Bundle, loops: Loops) -> Tensor:
        """Returns each table's loss. Regression errors count by their log, as in a likelihood."""
        log_odds, mean, quantiles = self.model.from_bases(
            bundle.bases, bundle.ties, bundle.targets, bundle.binary, loops
        )
        target = bundle.answers.to(mean.dtype)
        labels = target * bundle.binary[:, None]
        entropy = F.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        squared = (mean - target).square().mean(1)
        above = target[..., None] - quantiles
        levels = to_device(torch.tensor(LEVELS, dtype=target.dtype), target.device)
        pinball = torch.maximum(levels * above, (levels - 1) * above).mean((1, 2))
        of_numbers = (squared / 0.01).log1p() / 8 + (pinball / 0.02).log1p() / 4
        return entropy.mean(1).where(bundle.binary, of_numbers)


class Synthetic(NamedTuple):
    x: Array  # [rows, columns], with NaN for missing values and one-hot categories
    y: Array  # [rows]: numbers, or classes from 0


class _Graph(NamedTuple):
    nodes: Array  # [rows, nodes], with the roots first
    roots: int
    clusters: Array | None  # [rows]: the cluster around whose centre the roots were drawn


def draw_table(rng: Generator, rows: int, columns: int, classes: bool) -> Synthetic:
    """Draws a table whose columns are nodes of a random causal graph, with a noisy target."""
    widths = _widths(rng, columns)
    hidden = _or_zero(rng, count(rng, 1, 4), chance=0.4)
    graph = _graph(rng, rows, len(widths) + hidden)
    nodes = graph.nodes[:, rng.permutation(graph.nodes.shape[1])]  # the hidden ones come last
    blocks = []
    steps, skews = (_or_zero(rng, rng.random(), chance) for chance in (0.4, 0.5))
    for index, width in enumerate(widths):
        if width > 1:
            levels = rng.permutation(width)[_binned(rng, nodes[:, index], width)]
            blocks.append(np.eye(width)[levels])
            nodes[:, index] = standardised(rng.normal(size=width)[levels])
        elif rng.random() < steps:
            levels = _binned(rng, nodes[:, index], count(rng, 2, 10))
            nodes[:, index] = standardised(levels.astype(float))
            blocks.append(nodes[:, index, None].copy())
        else:
            node = nodes[:, index, None].copy()
            blocks.append(_skewed(rng, node) if rng.random() < skews else node)
    y = _classes(rng, nodes, graph) if classes else _numbers(rng, nodes, graph)
    return Synthetic(_corrupted(rng, np.hstack(blocks), y), y)


def _widths(rng: Generator, columns: int) -> list[int]:
    """Draws how many columns each feature takes, which is several for one-hot categories."""
    chance, widths = _or_zero(rng, rng.uniform(0, 0.6), chance=0.3), list[int]()
    while left := columns - sum(widths):
        is_category = left > 2 and rng.random() < chance
        widths.append(count(rng, 3, min(left, MAX_LEVELS)) if is_category else 1)
    return widths


def _graph(rng: Generator, rows: int, size: int) -> _Graph:
    """Draws independent roots, then layers of nodes that are noisy functions of earlier ones."""
    roots = size if rng.random() < 0.3 else int(np.ceil(size * rng.uniform(0.05, 0.8)))
    nodes, clusters = _roots(rng, rows, roots), None
    if rng.random() < 0.25:
        centres = rng.normal(size=(count(rng, 2, 16), roots)) * rng.exponential(size=roots)
        clusters = rng.integers(len(centres), size=rows)
        spreads = np.exp(rng.normal(size=centres.shape) * rng.uniform(0, 0.6))
        nodes = nodes * spreads[clusters] + centres[clusters] * log_uniform(rng, 0.3, 3)
    nodes = standardised(nodes)
    while left := size - nodes.shape[1]:
        new = int(rng.integers((left + 1) // 2, left + 1)) if left > 3 else left
        noise = log_uniform(rng, 0.1, 1) * np.exp(rng.normal(size=new) * 0.6)
        layer = mixed(rng, nodes, np.ones(nodes.shape[1]), new, linear_chance=0.55)
        nodes = np.hstack([nodes, standardised(layer + noise * rng.normal(size=(rows, new)))])
    return _Graph(nodes, roots, None if clusters is None else clusters.astype(float))


def _roots(rng: Generator, rows: int, roots: int) -> Array:
    normal, uniform = rng.normal(size=(rows, roots)), rng.uniform(-1.7, 1.7, (rows, roots))
    kinds = np.stack([normal, uniform, np.exp(0.6 * normal), np.sinh(normal)])
    one_kind = np.full(roots, rng.integers(2))
    chosen = one_kind if rng.random() < 0.6 else rng.integers(len(kinds), size=roots)
    return kinds[chosen, :, np.arange(roots)].T


def _scores(rng: Generator, nodes: Array, graph: _Graph, outputs: int) -> Array:
    """Returns [rows, outputs], a noisy function of the columns or sometimes of the roots."""
    is_cause = graph.roots < nodes.shape[1] and rng.random() < 0.25
    causes = graph.nodes[:, : graph.roots] if is_cause else nodes
    size = causes.shape[1]
    weights = np.exp(rng.normal(size=size) * rng.uniform(0, 1))
    if rng.random() < 0.55:  # the others are irrelevant
        weights[rng.permutation(size)[count(rng, 1, size) :]] = 0
    signal = mixed(rng, causes, weights, outputs, linear_chance=0.25)
    if rng.random() <= 0.015:  # a target that is pure noise
        signal *= 0
    noise = rng.normal(size=signal.shape) if rng.random() < 0.7 else rng.laplace(size=signal.shape)
    if rng.random() < 0.3:
        by = signal if rng.random() < 0.5 else nodes[:, rng.integers(nodes.shape[1]), None]
        noise = standardised(noise * np.exp(by.clip(-3, 3) * rng.normal() * 0.4))
    return standardised(signal + noise * log_uniform(rng, 0.06, 2))


def _numbers(rng: Generator, nodes: Array, graph: _Graph) -> Array:
    y, kind = _scores(rng, nodes, graph, 1)[:, 0], rng.random()
    if kind < 0.25:
        return np.exp(y.clip(-4, 4) * rng.uniform(0.1, 0.9))
    if kind < 0.32:
        return np.maximum(y, rng.uniform(-1.5, 0.5))
    return np.round(y * rng.uniform(1, 3)) if kind < 0.4 else y


def _classes(rng: Generator, nodes: Array, graph: _Graph) -> Array:
    classes = 2 if rng.random() < 0.7 else count(rng, 3, MAX_CLASSES)
    if graph.clusters is not None and rng.random() < 0.6:
        wrong = rng.random(len(nodes)) < rng.uniform(0, 0.15) * rng.integers(2)
        return np.where(wrong, rng.permutation(graph.clusters), graph.clusters) % classes
    if classes == 2 or rng.random() < 0.4:
        return _binned(rng, _scores(rng, nodes, graph, 1)[:, 0], classes).astype(float)
    scores = _scores(rng, nodes, graph, classes) + rng.normal(size=classes) * rng.uniform(0, 0.6)
    return scores.argmax(1).astype(float)


def _binned(rng: Generator, values: Array, bins: int) -> np.ndarray:
    """Puts the values into bins of nearly equal shares, or of very unequal ones."""
    shares = rng.dirichlet(np.full(bins, log_uniform(rng, 1, 60)))
    edges = np.sort(values)[(shares.cumsum()[:-1] * (len(values) - 1)).astype(int)]
    return np.searchsorted(edges, values)


def _skewed(rng: Generator, node: Array) -> Array:
    if rng.random() < 0.2:
        node = np.maximum(node, rng.normal() * 0.7)
    return np.exp(node.clip(-5, 5) * rng.normal() * 0.9)


def _corrupted(rng: Generator, x: Array, y: Array) -> Array:
    """Adds noise columns, outliers, and missing values, which may depend on x or y."""
    rows, columns = x.shape
    if rng.random() < 0.15:
        noise = rng.random(columns) < rng.uniform(0, 0.5)
        x[:, noise] = x[rng.permutation(rows)][:, noise]
    if rng.random() < 0.1:
        x[rng.random(x.shape) < 0.005] *= log_uniform(rng, 3, 100)
    if rng.random() < 0.2:
        rates = rng.uniform(0, 0.5, columns) * (rng.random(columns) < rng.random())
        cause = _or_zero(rng, standardised(x if rng.random() < 0.5 else y[:, None]), chance=0.5)
        x[rng.random(x.shape) < rates * (1 + np.tanh(cause * rng.normal(size=columns)))] = np.nan
    return x * rng.choice([-1, 1], columns)


def mixed(rng: Generator, x: Array, weights: Array, outputs: int, linear_chance: float) -> Array:
    """Applies a random function to x [rows, n]: a linear one, another kind, or a blend.

    `weights` [n] say how much each input matters. The result is [rows, outputs].
    """
    straight = linear(rng, x, weights, outputs)
    if rng.random() < linear_chance:
        return straight
    kinds = network, network, network, trees, trees, additive, products
    share = min(1, rng.uniform(0.05, 1.4))
    bent = kinds[rng.integers(len(kinds))](rng, x, weights, outputs)
    return standardised(np.sqrt(share) * bent + np.sqrt(1 - share) * straight)


def linear(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """Applies a random linear map. Each output depends on all inputs, or mostly on a few."""
    matrix = rng.normal(size=(len(weights), outputs)) * weights[:, None]
    if outputs > 1:
        matrix *= np.abs(rng.normal(size=matrix.shape)) ** rng.choice([0, 2, 6])
    return standardised(x @ (matrix / np.abs(matrix).max(0)))


def network(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """Applies a random MLP with one or two hidden layers."""
    for _ in range(2 if rng.random() < 0.3 else 1):
        units = count(rng, 2, 24)
        inner = linear(rng, x, weights, units) * log_uniform(rng, 0.5, 2)
        x = standardised(_activated(rng, inner + rng.normal(size=units) * 0.7))
        weights = np.ones(units)
    return linear(rng, x, weights, outputs)


def additive(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """Sums a random curve of each input."""
    inner = x * rng.uniform(0.5, 2, x.shape[1]) + rng.normal(size=x.shape[1])
    return linear(rng, standardised(_activated(rng, inner)), weights, outputs)


def products(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """Sums products of random pairs of inputs."""
    terms = count(rng, 1, 8)
    pairs = x[:, _drawn(rng, weights, (2, terms))] + rng.normal(size=(2, terms))
    pairs = np.sin(pairs * rng.uniform(0.5, 1.3)) if rng.random() < 0.4 else pairs
    return linear(rng, standardised(pairs.prod(1)), np.ones(terms), outputs)


def trees(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """Sums random decision trees, whose thresholds are the values of random rows."""
    total, rows = np.zeros((len(x), outputs)), np.arange(len(x))
    for _ in range(count(rng, 1, 6)):
        depth, node = int(rng.integers(1, 5)), np.ones(len(x), int)
        asked = _drawn(rng, weights, (1 << depth,))
        thresholds = x[rng.integers(len(x), size=len(asked)), asked]
        for _ in range(depth):
            node = 2 * node + (x[rows, asked[node]] > thresholds[node])
        total += rng.normal(size=(2 << depth, outputs))[node]
    return standardised(total)


def _activated(rng: Generator, x: Array) -> Array:
    return _ACTIVATIONS[rng.integers(len(_ACTIVATIONS))](x)


def _drawn(rng: Generator, weights: Array, shape: tuple[int, ...]) -> NDArray[np.int64]:
    return rng.choice(len(weights), shape, p=weights / weights.sum())


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def count(rng: Generator, low: int, high: int) -> int:
    """Draws a whole number from low to high, with the small ones likelier."""
    return min(int(log_uniform(rng, low, high + 1)), high)


def _or_zero(rng: Generator, value: Any, chance: float) -> Any:
    """Returns `value` with probability `chance`, and otherwise zero."""
    return value if rng.random() < chance else 0 * value


def standardised(x: Array) -> Array:
    x = x - x.mean(0)
    return (x / (np.sqrt(np.square(x).mean(0)) + 1e-9)).clip(-8, 8)
