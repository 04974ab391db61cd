"""Which rows of a table are copies of one another, and so must share a fold."""

import numpy as np
import pandas as pd

from loopfold.tabular.columns import Column
from loopfold.tabular.features import Reading, encode

MOST_STEPS = 20  # a column of numbers or dates with more values is a measurement
FILLED = 0.75  # the chance that a row of independently drawn cells is already in the table
FEWEST_GROUPS = 10


def copy_groups(readings: dict[Column, Reading], rows: np.ndarray) -> np.ndarray:
    """A number for each of the `rows`, which is the same for those that have the same features.

    In a table of a few categories, every combination recurs by chance, and will do so in new rows
    too. Those are no copies, and to hold out a whole combination would score another task.
    """
    codes = [_numbered(encode([column], [own])[rows]) for column, own in readings.items()]
    groups = _numbered(np.column_stack(codes))
    firsts = np.unique(groups, return_index=True)[1]
    is_measured = any(
        reading["kind"] != "categories" and own.max() >= MOST_STEPS
        for reading, own in zip(readings.values(), codes, strict=True)
    )
    chances = np.prod([np.bincount(own)[own[firsts]] / len(own) for own in codes], axis=0)
    are_categories = all(reading["kind"] == "categories" for reading in readings.values())
    is_filled = chances.sum() >= FILLED or (are_categories and len(firsts) < FEWEST_GROUPS)
    return np.arange(len(groups)) if is_filled and not is_measured else groups


def _numbered(rows: np.ndarray) -> np.ndarray:
    """Equal rows get equal numbers, from 0. A gap equals a gap."""
    return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(rows + 0.0), index=False))[0]
