"""The synthetic tables that the table learner is pretrained on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from loopfold.tabular.mechanisms import Array, count, log_uniform, mixed, standardised

MOST_LEVELS, MOST_CLASSES = 8, 10


class Synthetic(NamedTuple):
    x: Array  # [rows, columns], with NaN for missing values and one-hot categories
    y: Array  # [rows]: numbers, or classes from 0


class _Graph(NamedTuple):
    nodes: Array  # [rows, nodes], with the roots first
    roots: int
    clusters: Array | None  # [rows]: the cluster around whose centre the roots were drawn


def draw_table(rng: Generator, rows: int, columns: int, classes: bool) -> Synthetic:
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
    return Synthetic(_spoiled(rng, np.hstack(blocks), y), y)


def _or_zero(rng: Generator, value: Any, chance: float) -> Any:
    """`value` with probability `chance`, and otherwise zero."""
    return value if rng.random() < chance else 0 * value


def _widths(rng: Generator, columns: int) -> list[int]:
    """How many columns each feature takes."""
    chance, widths = _or_zero(rng, rng.uniform(0, 0.6), chance=0.3), list[int]()
    while left := columns - sum(widths):
        is_category = left > 2 and rng.random() < chance
        widths.append(count(rng, 3, min(left, MOST_LEVELS)) if is_category else 1)
    return widths


def _graph(rng: Generator, rows: int, size: int) -> _Graph:
    """Independent roots, then layers of nodes that are noisy functions of the earlier ones."""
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
    """[rows, outputs]: a noisy function of the columns, or sometimes of the graph's roots."""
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
    classes = 2 if rng.random() < 0.7 else count(rng, 3, MOST_CLASSES)
    if graph.clusters is not None and rng.random() < 0.6:
        wrong = rng.random(len(nodes)) < rng.uniform(0, 0.15) * rng.integers(2)
        return np.where(wrong, rng.permutation(graph.clusters), graph.clusters) % classes
    if classes == 2 or rng.random() < 0.4:
        return _binned(rng, _scores(rng, nodes, graph, 1)[:, 0], classes).astype(float)
    scores = _scores(rng, nodes, graph, classes) + rng.normal(size=classes) * rng.uniform(0, 0.6)
    return scores.argmax(1).astype(float)


def _binned(rng: Generator, values: Array, bins: int) -> np.ndarray:
    """Into bins of nearly equal shares, or of very unequal ones."""
    shares = rng.dirichlet(np.full(bins, log_uniform(rng, 1, 60)))
    edges = np.sort(values)[(shares.cumsum()[:-1] * (len(values) - 1)).astype(int)]
    return np.searchsorted(edges, values)


def _skewed(rng: Generator, node: Array) -> Array:
    if rng.random() < 0.2:
        node = np.maximum(node, rng.normal() * 0.7)
    return np.exp(node.clip(-5, 5) * rng.normal() * 0.9)


def _spoiled(rng: Generator, x: Array, y: Array) -> Array:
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
