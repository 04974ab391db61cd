"""What several budgets say together: where rankings cross, and who gets to a score sooner.

Between two budgets, a score is taken to be linear in the logarithm of the budget.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from loopfold.config.options import Result


def ladder_result(rungs: Sequence[Result], unit: str, baseline: str, finished: bool) -> Result:
    """`rungs` are the results of the studies so far, each with its budget, from the smallest."""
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
    """By layout: when it has the baseline's score of the greatest budget, or None if never."""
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
