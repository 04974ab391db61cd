"""The statistics of a study: which rate to try next, and which differences are more than noise."""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy import stats

LEVEL = 0.05

Trials = Mapping[float, float | None]  # each rate's score; None if it diverged


def best_rate(trials: Trials) -> float:
    """The rate with the lowest score, or the lowest rate if all diverged."""
    return min(sorted(trials), key=lambda rate: _or_worst(trials[rate]))


def is_bracketed(trials: Trials) -> bool:
    """Whether a lower and a higher rate than the best one have both been tried."""
    scores = [_or_worst(trials[rate]) for rate in sorted(trials)]
    return min(scores[1:-1], default=math.inf) == min(scores, default=0) < math.inf


def next_rate(trials: Trials, first: float) -> float:
    """Halves or doubles towards better scores, and then narrows the wider gap beside the best."""
    if not trials:
        return first
    best, rates = best_rate(trials), sorted(trials)
    at = rates.index(best)
    if at in (0, len(rates) - 1):
        return best / 2 if at == 0 else best * 2
    sides = rates[at - 1], rates[at + 1]
    other = max(sides, key=lambda r: (round(abs(math.log(r / best)), 1), -_or_worst(trials[r])))
    return float(f"{math.sqrt(best * other):.4g}")


def ranked(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds the statistics of each row's `scores`. A layout that diverged ranks below the rest."""
    scores = {row["layout"]: [s for s in row["scores"] if s is not None] for row in rows}
    means = {name: fmean(own) if own else None for name, own in scores.items()}
    order = sorted(rows, key=lambda row: (row["diverged"], _or_worst(means[row["layout"]])))
    names = [row["layout"] for row in order]
    return [
        row
        | {
            "score": means[name],
            "spread": stdev(scores[name]) if len(scores[name]) > 1 else None,
            "within_noise_of": [n for n in names if n != name and _alike(scores[name], scores[n])],
        }
        for name, row in zip(names, order, strict=True)
    ]


def _alike(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether Student's t-test finds no difference. Equal constants give a p-value of NaN."""
    with warnings.catch_warnings(action="ignore"):
        return min(len(a), len(b)) > 1 and not stats.ttest_ind(a, b).pvalue < LEVEL


def _or_worst(score: float | None) -> float:
    return math.inf if score is None else score
