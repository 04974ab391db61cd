"""Random functions from some columns to others: the edges of the table prior's graphs."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[np.float64]
# Takes inputs [rows, n], how much each matters [n], and the number of outputs.
Mechanism = Callable[[Generator, Array, Array, int], Array]

_ACTIVATIONS: tuple[Callable[[Array], Array], ...] = (
    np.tanh,
    np.sin,
    np.abs,
    np.square,
    lambda x: np.maximum(x, 0),
    lambda x: np.exp(-np.square(x)),
    lambda x: np.logaddexp(2 * x, 0),
)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def count(rng: Generator, low: int, high: int) -> int:
    """From low to high, with the small ones likelier."""
    return min(int(log_uniform(rng, low, high + 1)), high)


def standardised(x: Array) -> Array:
    x = x - x.mean(0)
    return (x / (np.sqrt(np.square(x).mean(0)) + 1e-9)).clip(-8, 8)


def linear(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """A random linear map. Each output depends on all inputs, or mostly on a few."""
    matrix = rng.normal(size=(len(weights), outputs)) * weights[:, None]
    if outputs > 1:
        matrix *= np.abs(rng.normal(size=matrix.shape)) ** rng.choice([0, 2, 6])
    return standardised(x @ (matrix / np.abs(matrix).max(0)))


def network(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    for _ in range(2 if rng.random() < 0.3 else 1):
        units = count(rng, 2, 24)
        inner = linear(rng, x, weights, units) * log_uniform(rng, 0.5, 2)
        x = standardised(_activated(rng, inner + rng.normal(size=units) * 0.7))
        weights = np.ones(units)
    return linear(rng, x, weights, outputs)


def additive(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """A curve of each input, summed."""
    inner = x * rng.uniform(0.5, 2, x.shape[1]) + rng.normal(size=x.shape[1])
    return linear(rng, standardised(_activated(rng, inner)), weights, outputs)


def products(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    terms = count(rng, 1, 8)
    pairs = x[:, _drawn(rng, weights, (2, terms))] + rng.normal(size=(2, terms))
    pairs = np.sin(pairs * rng.uniform(0.5, 1.3)) if rng.random() < 0.4 else pairs
    return linear(rng, standardised(pairs.prod(1)), np.ones(terms), outputs)


def trees(rng: Generator, x: Array, weights: Array, outputs: int) -> Array:
    """A sum of decision trees, with thresholds at the values of random rows."""
    total, rows = np.zeros((len(x), outputs)), np.arange(len(x))
    for _ in range(count(rng, 1, 6)):
        depth, node = int(rng.integers(1, 5)), np.ones(len(x), int)
        asked = _drawn(rng, weights, (1 << depth,))
        thresholds = x[rng.integers(len(x), size=len(asked)), asked]
        for _ in range(depth):
            node = 2 * node + (x[rows, asked[node]] > thresholds[node])
        total += rng.normal(size=(2 << depth, outputs))[node]
    return standardised(total)


def mixed(rng: Generator, x: Array, weights: Array, outputs: int, linear_chance: float) -> Array:
    """A linear function, another kind, or a blend of the two."""
    straight = linear(rng, x, weights, outputs)
    if rng.random() < linear_chance:
        return straight
    kinds: tuple[Mechanism, ...] = network, network, network, trees, trees, additive, products
    share = min(1, rng.uniform(0.05, 1.4))
    bent = kinds[rng.integers(len(kinds))](rng, x, weights, outputs)
    return standardised(np.sqrt(share) * bent + np.sqrt(1 - share) * straight)


def _activated(rng: Generator, x: Array) -> Array:
    return _ACTIVATIONS[rng.integers(len(_ACTIVATIONS))](x)


def _drawn(rng: Generator, weights: Array, shape: tuple[int, ...]) -> NDArray[np.int64]:
    return rng.choice(len(weights), shape, p=weights / weights.sum())
