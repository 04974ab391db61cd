"""The statistics of a study: the next rate to try, the ranking, and what several budgets say."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from loopfold.config.options import Result

LEVEL = 0.05

Trials = Mapping[float, float | None]  # each rate's score; None if it diverged


def best_rate(trials: Trials) -> float:
    """Returns the rate with the lowest score, or the lowest rate if all diverged."""
    return min(sorted(trials), key=lambda rate: _or_worst(trials[rate]))


def is_bracketed(trials: Trials) -> bool:
    """Returns whether a lower and a higher rate than the best one have both been tried."""
    scores = [_or_worst(trials[rate]) for rate in sorted(trials)]
    return min(scores[1:-1], default=math.inf) == min(scores, default=0) < math.inf


def next_rate(trials: Trials, first: float) -> float:
    """Returns the rate to try next: half or twice the best, or one between it and another."""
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
    """Returns whether Student's t-test finds no difference. Equal constants count as alike."""
    with warnings.catch_warnings(action="ignore"):
        return min(len(a), len(b)) > 1 and not stats.ttest_ind(a, b).pvalue < LEVEL


def _or_worst(score: float | None) -> float:
    return math.inf if score is None else score


def ladder_result(rungs: Sequence[Result], unit: str, baseline: str, finished: bool) -> Result:
    """Returns where rankings cross between budgets, and which layout reaches a score sooner.

    `rungs` are the results of the studies so far, each with its budget, from the smallest. Between
    two budgets, a score is taken to be linear in the logarithm of the budget.
    """
    return {
        "unit": unit,
        "baseline": baseline,
        "finished": finished,
        "budgets": list(rungs),
        "crossings": list(_crossings(rungs)),
        "time_to_baseline": _times(rungs, baseline) if rungs else {},
    }


def _rows(rung: Result) -> dict[str, Result]:
    return {row["layout"]: row for row in rung["ranking"] if row["score"] is not None}


def _crossings(rungs: Sequence[Result]) -> Iterator[Result]:
    for low, high in pairwise(rungs):
        before, after = _rows(low), _rows(high)
        for ahead, behind in combinations([name for name in after if name in before], 2):
            then, now = (rows[ahead]["score"] - rows[behind]["score"] for rows in (before, after))
            if now < 0 < then:  # a ranking has the lowest score first
                is_clear = all(
                    rows[ahead]["spread"] is not None
                    and behind not in rows[ahead]["within_noise_of"]
                    for rows in (before, after)
                )
                yield {
                    "layout": ahead,
                    "overtakes": behind,
                    "budget": _between(low["budget"], high["budget"], then / (then - now)),
                    "beyond_noise": is_clear,
                }


def _times(rungs: Sequence[Result], baseline: str) -> dict[str, Result | None]:
    """Returns when each layout reaches the baseline's score at the greatest budget, or None."""
    if (goal := _rows(rungs[-1]).get(baseline)) is None:
        return {}
    found: dict[str, Result | None] = {}
    for name in (row["layout"] for row in rungs[-1]["ranking"]):
        own = [rows[name] for rows in map(_rows, rungs) if name in rows]
        at = next((n for n, row in enumerate(own) if row["score"] <= goal["score"]), None)
        if at is None:
            found[name] = None
            continue
        seconds = own[at]["seconds"]
        if at > 0:
            low, high = own[at - 1], own[at]
            share = (low["score"] - goal["score"]) / (low["score"] - high["score"])
            seconds = _between(low["seconds"], seconds, share)
        found[name] = {"seconds": seconds, "share": seconds / goal["seconds"], "at_most": at == 0}
    return found


def _between(low: float, high: float, share: float) -> float:
    return low ** (1 - share) * high**share
