"""Runs a table learner on tables of any size, averaging over samples and sign flips of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from scipy.special import log_expit, softmax
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder
from torch import Tensor

from loopfold.tabular.config import NORMAL_QUANTILES
from loopfold.tabular.learner import (
    MAX_COLUMNS_SEEN,
    Array,
    Scale,
    TableLearner,
    expand,
    moments,
    softened,
)

EXAMPLES_FACTOR = 2  # one member reads up to this many times the examples of training
NEW_ROWS_AT_ONCE = 4096
RARE_SHARE = 1 / 8  # of sampled examples, reserved for the rarer class of a binary target
STRONGEST_SHARE = 3 / 4  # of sampled columns, reserved for those most related to the target
EXACT_UP_TO = 256  # examples; up to here float64 is no slower, and its rounding is negligible
FOLDS = 10  # of target encoding
SMOOTHING = 2.0  # rows at the overall mean that are added to each category
COMMON_SHARE = 1 / 50  # of the examples; such a category also gets an indicator, for interactions


class _View(NamedTuple):
    """A view is the sample of the table that one member sees, with the signs that it flips."""

    rows: np.ndarray
    columns: np.ndarray
    signs: Array  # of the columns
    sign: int  # of the target
    odds: float  # added to the log-odds, to correct for oversampling the rarer class


def canonical_order(x: Array, y: Array) -> np.ndarray:
    """Sorts the rows by a hash, so that no sample depends on the order that they came in."""
    odd = np.random.default_rng(0).integers(1 << 62, size=x.shape[1] + 1, dtype=np.uint64) | 1
    bits = np.nan_to_num(np.column_stack([x, y]) + 0.0, nan=np.inf).view(np.uint64)
    bits ^= bits >> np.uint64(29)
    return np.argsort(bits @ odd, kind="stable")


@dataclass
class Ensemble:
    """An ensemble predicts from the examples x and y, with one member for each permutation."""

    model: TableLearner
    x: Array  # [examples, columns]
    y: Array  # [examples]: numbers, or classes from 0
    loops: int | None
    permutations: int
    seed: int
    coded: int = 0  # the last columns, whose numbers stand for categories

    def __post_init__(self) -> None:
        self.model.to(torch.float64 if len(self.y) <= EXACT_UP_TO else torch.float32)
        gaps = np.isnan(self.x)
        differs = np.fmax.reduce(self.x) > np.fmin.reduce(self.x)
        self.varying = np.flatnonzero(differs | (gaps.any(0) & ~gaps.all(0)))

    def probabilities(self, new: Array, classes: int) -> Array:
        """Returns [new rows, classes]. More than two classes are predicted one-vs-rest."""
        if classes == 1 or not len(self.varying):
            return np.tile(np.bincount(self.y.astype(int)) / len(self.y), (len(new), 1))
        if classes == 2:
            odds = self._average(new, self.y, binary=True)
            return np.exp(log_expit(np.hstack([-odds, odds])))
        targets = ((self.y == one).astype(float) for one in range(classes))
        each = [self._average(new, y, binary=True) for y in targets]
        return softmax(log_expit(np.hstack(each)), axis=1)

    def distribution(self, new: Array, levels: Array) -> tuple[Array, Array]:
        """Returns the means [new rows] and the quantiles [new rows, levels]."""
        column = torch.from_numpy(self.y)[None, :, None]
        scale = Scale.of(column)
        y = scale.standard(column).flatten().numpy()
        if not y.any():
            return np.full(len(new), self.y[0]), np.full((len(new), len(levels)), self.y[0])
        if len(self.varying):
            out = self._average(new, y, binary=False)
            # Between the learner's levels, and beyond them, the tails are taken to be normal.
            lines = make_interp_spline(NORMAL_QUANTILES, np.sort(out[:, 1:]), k=1, axis=1)
            out = np.hstack([out[:, :1], lines([NormalDist().inv_cdf(p) for p in levels])])
        else:
            out = np.tile([0, *np.quantile(y, levels)], (len(new), 1))
        out = np.nan_to_num(scale.original(torch.from_numpy(out))[0].numpy())
        return out[:, 0], out[:, 1:]

    def _average(self, new: Array, y: Array, binary: bool) -> Array:
        """Averages the members' log-odds [new rows, 1], or their means beside their quantiles."""
        if self.coded:
            x = _target_encoded(np.vstack([self.x, new]), y, self.coded, self.seed)
            return replace(self, x=x[: len(y)], coded=0)._average(x[len(y) :], y, binary)
        runs = (self._run(view, new, y, binary) for view in self._views(y, binary))
        return sum(runs, np.zeros(())) / self.permutations

    @torch.inference_mode()
    def _run(self, view: _View, new: Array, y: Array, binary: bool) -> Array:
        examples, parts = self.x[np.ix_(view.rows, view.columns)], []
        flipped = 1 - y[view.rows] if binary else -y[view.rows]
        targets = torch.from_numpy(y[view.rows] if view.sign > 0 else flipped)[None]
        for first in range(0, len(new), NEW_ROWS_AT_ONCE):
            x = np.vstack([examples, new[first : first + NEW_ROWS_AT_ONCE, view.columns]])
            cells = torch.from_numpy(x * view.signs)[None]
            out = self.model(cells, targets, torch.tensor([binary]), self.loops)
            if binary:
                part = view.sign * out.log_odds.mT.double() + view.odds
            else:
                quantiles = out.quantiles if view.sign > 0 else out.quantiles.flip(-1)
                both = torch.cat([out.mean[..., None], quantiles], -1)
                part = view.sign * out.scale.original(both)[0]
            parts.append(part.numpy())
        return np.vstack(parts)

    def _views(self, y: Array, binary: bool) -> Iterator[_View]:
        """Yields each member's view. The first four flip the target, the columns, both or none."""
        rng = np.random.default_rng(self.seed)
        order = rng.permutation(len(y))
        for number in range(self.permutations):
            rows, odds = self._rows(order, y, binary, number)
            columns = self._columns(rows, y, rng)
            signs = np.full(len(columns), -1.0 if number in (1, 2) else 1.0)
            signs = signs if number < 4 else rng.choice([-1.0, 1.0], len(columns))
            yield _View(rows, columns, signs, (-1) ** number, odds)

    def _rows(
        self, order: np.ndarray, y: Array, binary: bool, number: int
    ) -> tuple[np.ndarray, float]:
        """Returns a view's rows and odds. Of too many examples, each takes the next slice."""
        most = EXAMPLES_FACTOR * self.model.config.context
        if len(y) <= most:
            return np.arange(len(y)), 0.0
        if not binary:
            return _next(order, most, number), 0.0
        yes, no = order[y[order] == 1], order[y[order] == 0]
        kept = max(1, round(RARE_SHARE * most))
        count = max(round(most * len(yes) / len(y)), min(len(yes), kept))
        count = min(count, most - min(len(no), kept))
        rows = np.concatenate([_next(yes, count, number), _next(no, most - count, number)])
        return rows, float(np.log(len(yes) / count * (most - count) / len(no)))

    def _columns(self, rows: np.ndarray, y: Array, rng: np.random.Generator) -> np.ndarray:
        """Returns a view's columns: of too many, those most related to y and some at random."""
        if len(self.varying) <= MAX_COLUMNS_SEEN:
            return self.varying
        target = torch.from_numpy(y[rows] - y[rows].mean())[None]
        groups = np.array_split(self.varying, len(self.varying) // 32)
        strengths = [_strength(torch.from_numpy(self.x[np.ix_(rows, g)]), target) for g in groups]
        ranked = self.varying[torch.cat(strengths).argsort(descending=True, stable=True).numpy()]
        kept = round(STRONGEST_SHARE * MAX_COLUMNS_SEEN)
        drawn = rng.choice(ranked[kept:], MAX_COLUMNS_SEEN - kept, replace=False)
        return np.concatenate([ranked[:kept], drawn])


def _next(rows: np.ndarray, count: int, number: int) -> np.ndarray:
    return rows.take(np.arange(count) + number * count, mode="wrap")


def _strength(x: Tensor, target: Tensor) -> Tensor:
    return moments(expand(x[None], len(x), x.dtype)[0], target)[0].abs().amax(-1)


def _target_encoded(x: Array, y: Array, coded: int, seed: int) -> Array:
    """Returns `x` with target encodings in place of its last `coded` columns.

    The first rows of `x` are the examples, whose targets are `y`. A category's effect is its mean
    of what the other columns leave unexplained, which is far less noisy than its mean target.
    """
    n = len(y)
    plain, codes = x[:, :-coded], np.nan_to_num(x[:, -coded:] + 1).astype(int)  # 0 is unseen
    residuals, effects = _residuals(plain[:n], y), np.zeros(codes.shape)
    for column in [*range(coded), *range(coded - 1)]:  # again, once the later effects are known
        others = np.delete(effects[:n], column, 1).sum(1)
        effects[:, column] = _cross_fitted(codes[:, [column]], residuals - others, seed)
    return np.column_stack([plain, *(_frequencies(column, n) for column in codes.T), effects])


def _residuals(x: Array, y: Array) -> Array:
    if not x.size:
        return y
    cells = torch.from_numpy(x)[None]
    standard = softened(Scale.of(cells).standard(cells))[0].numpy()
    return y - Ridge(alpha=x.shape[1]).fit(standard, y).predict(standard)


def _cross_fitted(codes: np.ndarray, y: Array, seed: int) -> Array:
    """Returns each row's category mean: of the other folds for an example, or else of all.

    The encoder's own `fit_transform` leaves each fold's overall mean in, and that would tell the
    learner about the targets that were held out.
    """
    n, means = len(y), np.zeros(len(codes))
    folds = KFold(FOLDS, shuffle=True, random_state=seed).split(y)
    for known, asked in [*folds, (np.arange(n), np.arange(n, len(codes)))]:
        encoder = TargetEncoder(target_type="continuous", smooth=SMOOTHING)
        encoder.fit(codes[known], y[known])
        means[asked] = np.ravel(encoder.transform(codes[asked])) - encoder.target_mean_
    return means


def _frequencies(codes: np.ndarray, n: int) -> Array:
    """Returns an indicator for each common category, and the log of each category's count."""
    counts = np.bincount(codes[:n], minlength=codes.max() + 1)
    common = np.flatnonzero(counts >= COMMON_SHARE * n)
    return np.column_stack([codes[:, None] == common, np.log(counts[codes].clip(1))])
