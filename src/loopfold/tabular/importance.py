"""Measures how much the table learner's predictions depend on each column."""

import numpy as np
import pandas as pd

from loopfold.tabular.bases import Array
from loopfold.tabular.ensemble import Ensemble, Examples, Settings
from loopfold.tabular.learner import TableLearner

SAMPLED = 1280  # examples, with those that are held out
MIN_ASKED, MAX_ASKED = 16, 256  # rows that are held out, and predicted again for each column
ASKED_IN_ALL = 4096  # for all columns together, unless that leaves each too few
COLUMNS_AT_ONCE = 32
MAX_ADDED = 64  # rows with the targets that a sample lacks


def with_rare_targets(sample: np.ndarray, y: np.ndarray, classifies: bool) -> np.ndarray:
    """Adds rows to a sample that lacks a class, or whose numbers are all the same."""
    present = pd.unique(y[sample])
    if not classifies and len(present) > 1:
        return sample
    return np.append(sample, np.flatnonzero(~pd.Series(y).isin(present))[:MAX_ADDED])


def importances(
    model: TableLearner, examples: Examples, settings: Settings, sources: np.ndarray, columns: int
) -> Array:
    """Returns each column's share of the change in predictions when it is shuffled among rows.

    `sources` has the column from which each feature of the examples was made. One member reads a
    sample of the examples, and predicts others. The change is squared, and needs no targets, so a
    few rows measure it. All shares are 0 if no column changes anything.
    """
    changes, n = np.zeros(columns), len(examples.y)
    count = min(n // 2, max(2, n // 4), np.clip(ASKED_IN_ALL // columns, MIN_ASKED, MAX_ASKED))
    if count < 2 or not len(sources):
        return changes
    order = np.random.default_rng(settings.seed).permutation(n)
    sample = with_rare_targets(order[count:SAMPLED], examples.y, bool(examples.classes))
    asked, known = examples.only(order[:count]), examples.only(sample)
    ensemble = Ensemble(model, known, settings._replace(members=1))
    usual = ensemble.expectations(asked.x)
    read = np.unique(sources[ensemble.columns_read()])
    for some in (read[at : at + COLUMNS_AT_ONCE] for at in range(0, len(read), COLUMNS_AT_ONCE)):
        shuffled = np.where(sources == some[:, None, None], np.roll(asked.x, 1, 0), asked.x)
        said = ensemble.expectations(shuffled.reshape(-1, len(sources)))
        squares = np.square(said.reshape(len(some), count, -1) - usual).sum(2)
        changes[some] = np.average(squares, 1, asked.weights)
    changes[changes < 1e-10] = 0  # rounding alone
    return changes / (changes.sum() or 1)
