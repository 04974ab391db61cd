"""Features for the columns that have too many categories to give each an indicator."""

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from loopfold.tabular.input_map import Scale, softened
from loopfold.tabular.mechanisms import Array

FOLDS = 10
SMOOTHING = 2.0  # rows at the overall mean that are added to each category
COMMON_SHARE = 1 / 50  # of the examples; such a category also gets an indicator, for interactions


def with_statistics(x: Array, y: Array, coded: int, seed: int) -> Array:
    """`x` with features in place of its last `coded` columns, which number categories.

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
    """Each row's category mean, from the other folds for an example and from all for a new row.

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
    """An indicator for each common category, and the log of each category's count."""
    counts = np.bincount(codes[:n], minlength=codes.max() + 1)
    common = np.flatnonzero(counts >= COMMON_SHARE * n)
    return np.column_stack([codes[:, None] == common, np.log(counts[codes].clip(1))])
