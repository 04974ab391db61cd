"""Cuts a table into leaves of similar rows, by trees with randomised splits.

The learner was trained on small tables, and resolves finer structure in a small part of a large
one. A tree only chooses the examples that a new row reads, and the learner then predicts from them.
"""

from warnings import catch_warnings

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from loopfold.tabular.bases import Array

MIN_LEAF, NOISY_LEAF = 100, 700  # the fewest rows in a leaf, without noise and with only noise
ROWS_PER_COLUMN = 2  # in a leaf, up to NOISY_LEAF rows
TRIED_COLUMNS = 0.7  # the share that a split chooses among, so that trees differ on categories too
SAMPLED = 2000  # rows from which ranks and the noise are estimated
NOISE_TREES = 20


class Trees:
    """Holds `count` trees of the examples x and y, or none if one leaf should have them all.

    The examples must be in a random order, since the first ones serve as a sample.
    """

    def __init__(self, x: Array, y: Array, classifies: bool, count: int, seed: int) -> None:
        self.count, self.trees = count, []
        self.ordered = np.sort(x[:SAMPLED].T)
        fewest = np.clip(ROWS_PER_COLUMN * x.shape[1], MIN_LEAF, NOISY_LEAF)
        if len(y) < 2 * fewest:
            return
        ranks = self._ranks(x)
        noise = _noise(ranks[:SAMPLED], y[:SAMPLED], classifies, seed)
        fewest = max(int(fewest), round(NOISY_LEAF * noise**2))
        kind = ExtraTreeClassifier if classifies else ExtraTreeRegressor
        random = np.random.RandomState(seed)
        for _ in range(count):
            tree = kind(
                criterion="entropy" if classifies else "squared_error",
                min_samples_leaf=fewest,
                max_features=TRIED_COLUMNS,
                random_state=random,
            )
            self.trees.append(tree.fit(ranks, y))

    def leaves(self, x: Array) -> list[dict[int, np.ndarray]]:
        """Returns, for each tree, the indices of the rows of x in each leaf that has some."""
        if not self.trees:
            return [{0: np.arange(len(x))}] * self.count
        ranks = self._ranks(x)
        return [_grouped(tree.apply(ranks, check_input=False)) for tree in self.trees]

    def _ranks(self, x: Array) -> np.ndarray:
        """Ranks each column, with gaps last, so that outliers do not draw the random splits."""
        ranks = np.empty(x.shape, np.float32)
        for column, ordered in enumerate(self.ordered):
            ranks[:, column] = ordered.searchsorted(x[:, column])
        return ranks


def _noise(x: np.ndarray, y: Array, classifies: bool, seed: int) -> float:
    """Returns the share of the target's variance that a small forest cannot predict."""
    if classifies:
        classes, counts = np.unique(y, return_counts=True)
        y = (y[:, None] == classes[np.argsort(-counts, kind="stable")[:32]]).astype(float)
    forest = ExtraTreesRegressor(
        NOISE_TREES, min_samples_leaf=2, bootstrap=True, oob_score=True, random_state=seed
    )
    with catch_warnings(action="ignore"):  # about a row that happens to be in every tree's sample
        errors = forest.fit(x, y).oob_prediction_.reshape(y.shape) - y
    return min(1.0, np.square(errors).mean() / max(y.var(0).mean(), 1e-12))


def _grouped(leaves: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(leaves, kind="stable")
    names, firsts = np.unique(leaves[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, firsts[1:]), strict=True))
