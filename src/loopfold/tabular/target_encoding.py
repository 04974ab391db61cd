"""Turns columns with many categories into their frequencies and their effects on the target."""

from collections.abc import Iterable

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from loopfold.tabular.bases import Array, Scale, softened

FOLDS = 10
SMOOTHING = 2.0  # rows at the overall mean that are added to each category
COMMON_SHARE = 1 / 50  # of the examples; such a category also gets an indicator, for interactions


class TargetEncoding:
    """Encodes the last `coded` columns of the examples x, whose numbers stand for categories.

    The result has the other columns, the frequencies, and last `coded` effects for each target. A
    category's effect is its mean of what the other columns leave unexplained, which is far less
    noisy than its mean target. The examples' own effects are taken out of fold.
    """

    def __init__(
        self, x: Array, targets: Iterable[Array], weights: Array | None, coded: int, seed: int
    ) -> None:
        self.coded = coded
        codes = self._codes(x)
        self.counts = [np.bincount(column) for column in codes]
        self.effects: list[list[Array]] = []  # by target and column, for each category
        folds = list(KFold(min(FOLDS, len(x)), shuffle=True, random_state=seed).split(x))
        weights = np.ones(len(x)) if weights is None else weights
        features = self._frequencies(x)
        for y in targets:
            residuals, own = _residuals(x[:, :-coded], y, weights), np.zeros(codes.shape)
            effects = {}
            for column in [*range(coded), *range(coded - 1)]:  # again, once the later are known
                left, code = residuals - np.delete(own, column, 0).sum(0), codes[column]
                effects[column] = _effects(code, left, weights)
                for known, asked in folds:
                    others = _effects(code[known], left[known], weights[known])
                    own[column, asked] = _looked_up(others, code[asked])
            self.effects.append(list(effects.values()))
            features.append(own.T)
        self.examples = np.column_stack(features)

    def encode(self, new: Array) -> Array:
        """Returns new rows with the columns of `examples`."""
        codes = self._codes(new)
        effects = [effect for own in self.effects for effect in map(_looked_up, own, codes)]
        return np.column_stack([*self._frequencies(new), *effects])

    def _codes(self, x: Array) -> np.ndarray:
        return np.nan_to_num(x[:, -self.coded :].T + 1).astype(int)  # 0 is unseen

    def _frequencies(self, x: Array) -> list[Array]:
        """Returns the other columns, the common categories' indicators, and the log of counts."""
        features = [x[:, : -self.coded]]
        for codes, counts in zip(self._codes(x), self.counts, strict=True):
            common = np.flatnonzero(counts >= COMMON_SHARE * counts.sum())
            features += [codes[:, None] == common, np.log(_looked_up(counts, codes).clip(1))]
        return features


def _residuals(x: Array, y: Array, weights: Array) -> Array:
    if not x.size:
        return y
    cells = torch.from_numpy(x)[None]
    standard = softened(Scale.of(cells).standard(cells))[0].numpy()
    return y - Ridge(alpha=x.shape[1]).fit(standard, y, weights).predict(standard)


def _effects(codes: np.ndarray, y: Array, weights: Array) -> Array:
    """Returns each category's smoothed mean of y, less the overall mean.

    scikit-learn's `TargetEncoder` takes no weights. It also leaves each fold's overall mean in,
    which would tell the learner about the targets that were held out.
    """
    centred = y - np.average(y, weights=weights)
    return np.bincount(codes, weights * centred) / (np.bincount(codes, weights) + SMOOTHING)


def _looked_up(values: np.ndarray, codes: np.ndarray) -> Array:
    """Returns each code's value, or 0 for a code beyond them."""
    return np.where(codes < len(values), values.take(codes, mode="clip"), 0)
