"""What a reasoner's report shows of longer problems."""

import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from loopfold.config.schedule import loop_counts
from loopfold.nn.decoding.causal import evaluating
from loopfold.nn.halting import Watching, turn
from loopfold.reasoning.model import Reasoner, matches
from loopfold.reasoning.symbols import Problem

PASS_FACTORS = 1 / 12, 1 / 6, 1 / 3, 1 / 2, 3 / 4, 1, 1.5, 2, 3, 4.5  # of the written count
MOST_SHOWN = 64  # states and passes, in the picture of one problem


def length_figures(
    model: Reasoner, groups: Mapping[int, Sequence[Problem]], end: float
) -> dict[str, Any]:
    """`groups` go from short to long, and none but the first is begun after the time `end`."""
    written = max(loop_counts(model.config, None), default=0)
    counts = sorted({math.ceil(factor * written) for factor in PASS_FACTORS}) if written else []
    rows: list[dict[str, Any]] = []
    for length, group in groups.items():
        if rows and time.monotonic() > end:
            break
        solved = model.solutions(group, "auto")
        rows.append(
            {
                "length": length,
                "accuracy": fmean(matches(group, solved)),
                "passes": fmean(one.passes for one in solved),
                "by_passes": [fmean(matches(group, model.solutions(group, n))) for n in counts],
            }
        )
    small = [group[0] for group in groups.values() if len(model.encode(group[0])[0]) <= MOST_SHOWN]
    return {
        "lengths": rows,
        "pass_counts": counts,
        "trained_length": model.problems.max_length,
        "spread": _spread(model, small[-1]) if model.looped and small else [],
    }


def _spread(model: Reasoner, problem: Problem) -> list[list[float]]:
    """[passes, sequence]: how far each state is from where it ends."""
    states: list[torch.Tensor] = []
    ids = torch.tensor([model.encode(problem)[0]], device=model.device)
    passes = min(model.solutions([problem], "auto")[0].passes, MOST_SHOWN)
    with evaluating(model):
        rule = {model.looped[-1]: Watching(states.append)}
        model.trunk(model.input(ids, None, None), loops=passes, halting=rule)
    distances = turn(torch.cat(states), states[-1]).float().nan_to_num()
    return [[round(value, 2) for value in row] for row in distances.tolist()]
