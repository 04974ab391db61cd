"""Predicts a row with an unknown category as the mixture of the categories that it might have.

The learner has no example of such a row, so its own answer would be arbitrary, and often certain.
"""

from collections.abc import Callable

import numpy as np

from loopfold.tabular.bases import Array

SAMPLED = 2048  # examples, which tell how frequent the categories are
STAND_INS = 32  # for each row, of which only the distinct ones are predicted
ROWS_AT_ONCE = 512
MIN_SINGLES = 16  # So many categories with one example each show the learner what a new one is.


class UnknownCategories:
    """Fills gaps with the examples' categories, in the columns where no example has a gap.

    Those are the indicators, and the last `coded` columns, whose numbers stand for categories.
    """

    def __init__(self, x: Array, coded: int, seed: int) -> None:
        is_closed = ((x == 0) | (x == 1)).all(0) & x.any(0) & ~x.all(0)
        for column in range(x.shape[1] - coded, x.shape[1]):
            counts = np.unique(x[:, column], return_counts=True)[1]
            is_closed[column] = (counts == 1).sum() < MIN_SINGLES
        self.columns = np.flatnonzero(is_closed)
        rows = np.random.default_rng(seed).permutation(len(x))[:SAMPLED]
        self.sample = x[np.ix_(rows, self.columns)]

    def predict(
        self, new: Array, answer: Callable[[Array], Array], mix: Callable[[Array], Array]
    ) -> Array:
        """Returns `answer(new)`, which is [rows, outputs], but mixed for rows with such a gap.

        `mix` turns the answers [rows, stand-ins, outputs] into [rows, outputs].
        """
        gaps = np.isnan(new[:, self.columns])
        out = answer(new)
        if not gaps.any():
            return out
        patterns, pattern_of = np.unique(gaps, axis=0, return_inverse=True)
        for number in np.flatnonzero(patterns.any(1)):
            rows, unknown = np.flatnonzero(pattern_of == number), patterns[number]
            fills, stand_ins = self._stand_ins(unknown)
            for some in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
                filled = np.repeat(new[some], len(fills), 0)
                filled[:, self.columns[unknown]] = np.tile(fills, (len(some), 1))
                out[some] = mix(answer(filled).reshape(len(some), len(fills), -1)[:, stand_ins])
        return out

    def _stand_ins(self, unknown: np.ndarray) -> tuple[Array, np.ndarray]:
        """Returns distinct cells for these columns, and indices of them that are as frequent."""
        cells = self.sample[:, unknown]
        evenly = (2 * np.arange(STAND_INS) + 1) * len(cells) // (2 * STAND_INS)
        return np.unique(cells[np.lexsort(cells.T)[evenly]], axis=0, return_inverse=True)
