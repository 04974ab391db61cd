"""Cuts a table into leaves of similar rows, by randomised trees.

The learner was trained on small tables, and resolves finer structure in a small part of a large
one. A tree only chooses the examples that a new row reads, and the learner then predicts from them.
"""

from warnings import catch_warnings

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor, ExtraTreeClassifier

from loopfold.tabular.bases import Array, Scale, softened

MIN_LEAF, MAX_LEAF = 100, 700  # bounds on the rows that a leaf should have
GROWTH = 1.5  # times the square root of the examples
TRIED_COLUMNS = 0.7  # the share that a split chooses among
SAMPLED = 2000  # rows from which the columns' scale and the noise are estimated
NOISE_TREES, NOISE_CLASSES = 20, 32


class Trees:
    """Cuts the examples x and y in `count` ways, of which the first `whole` have a single leaf.

    Leaves are larger for more examples, more columns and a noisier target, and a small table is not
    cut at all. The examples must be in a random order, since the first ones serve as a sample.
    """

    def __init__(
        self, x: Array, y: Array, classifies: bool, count: int, whole: int, seed: int
    ) -> None:
        self.count = count
        self.trees: list[BaseDecisionTree] = []
        size = min(MAX_LEAF, max(MIN_LEAF, 2 * x.shape[1], GROWTH * len(y) ** 0.5))
        if len(y) < 2.5 * size or count == whole:
            return
        self.scale = Scale.of(torch.from_numpy(x[None, :SAMPLED]))
        z = self._standard(x)
        size = round(max(size, MAX_LEAF * _noise(z[:SAMPLED], y[:SAMPLED], classifies, seed) ** 2))
        if not classifies:  # the learner follows a trend anyway, so the cuts go where it ends
            y = y - Ridge(alpha=z.shape[1]).fit(z, y).predict(z)
        random = np.random.RandomState(seed)
        self.trees = [_tree(classifies, size, random).fit(z, y) for _ in range(count - whole)]

    def leaves(self, x: Array) -> list[dict[int, np.ndarray]]:
        """Returns, for each way, the indices of the rows of x in each leaf that has some."""
        whole = [{0: np.arange(len(x))}] * (self.count - len(self.trees))
        if not self.trees:
            return whole
        z = self._standard(x)
        return whole + [_grouped(tree.apply(z, check_input=False)) for tree in self.trees]

    def _standard(self, x: Array) -> np.ndarray:
        """Returns softened z-scores, so that outliers do not draw all random splits."""
        z = np.empty(x.shape, np.float32)
        for rows in (slice(first, first + SAMPLED) for first in range(0, len(x), SAMPLED)):
            z[rows] = softened(self.scale.standard(torch.from_numpy(x[rows])))[0].numpy()
        return z


def _tree(classifies: bool, size: int, random: np.random.RandomState) -> BaseDecisionTree:
    """Returns a tree for leaves of about `size` to three times as many rows.

    Classes are cut at random thresholds. The best ones lie on the boundaries between classes, which
    the tree would then draw in the learner's place.
    """
    shared = {"max_features": TRIED_COLUMNS, "random_state": random}
    if not classifies:
        return DecisionTreeRegressor(min_samples_leaf=size, **shared)
    return ExtraTreeClassifier(
        criterion="entropy", min_samples_leaf=size // 3, min_samples_split=size * 5 // 2, **shared
    )


def _noise(x: np.ndarray, y: Array, classifies: bool, seed: int) -> float:
    """Returns the share of the target's variance that a small forest cannot predict."""
    if classifies:
        classes, counts = np.unique(y, return_counts=True)
        y = (y[:, None] == classes[np.argsort(-counts, kind="stable")[:NOISE_CLASSES]]).astype(
            float
        )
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
