"""What a run's report shows of the model itself, measured on held-out data once training ends.

It steers the trunk with hooks while the objective validates, so it serves every objective.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import loop_counts
from loopfold.errors import LoopfoldError
from loopfold.nn.stage import Discarded, Trace, VisitRecord
from loopfold.nn.trunk import named_arguments
from loopfold.training.objective import Objective

MAX_ROUTED_VISITS = 96


def probe(objective: Objective, rows: int, score: float, seconds: float) -> dict[str, Any]:
    """`score` is the model's own. No further loop count is begun after `seconds`."""
    visits = _Visits(objective.trunk.config)
    # Only the first forward call is traced, and the states of its passes are not kept.
    trace = Trace(visits, Discarded())
    stop = objective.trunk.register_forward_hook(_stop)
    with suppress(_Seen), stop, _steered(objective, trace=trace):
        objective.held_out_scores(rows)
    end = time.monotonic() + seconds
    return {
        "metric": objective.metric,
        "by_loops": _by_loops(objective, rows, score, end),
        "state_norms": visits.norms,
        "expert_use": visits.use,
        "samples": objective.samples(),
        "neutral_samples": True,
        **objective.figures(end),
    }


def _by_loops(objective: Objective, rows: int, score: float, end: float) -> list[list[float]]:
    written = loop_counts(objective.trunk.config, None)
    if not (written and objective.sweeps_loops):
        return []
    most = max(written)
    scores = {most: score} if min(written) == most else {}
    for count in (1, 2 * most, max(1, most // 2), most, 3 * most // 2):
        if count not in scores and (len(scores) < 2 or time.monotonic() < end):
            # A count may be past the limits, or too few for an objective that reads given passes.
            with suppress(LoopfoldError, LookupError), _steered(objective, loops=count):
                scores[count] = objective.held_out_scores(rows)[objective.metric]
    return [[count, value] for count, value in sorted(scores.items()) if math.isfinite(value)]


@contextmanager
def _steered(objective: Objective, **keywords: Any) -> Iterator[None]:
    def steer(trunk: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return (), named_arguments(arguments, given) | keywords

    with objective.trunk.register_forward_pre_hook(steer, with_kwargs=True):
        yield


class _Seen(Exception):
    pass


def _stop(*_: Any) -> None:
    raise _Seen


class _Visits(list[VisitRecord]):
    """Sums up each visit as it comes, since the states of a long loop would not fit in memory."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.routed = config, 0
        self.norms: list[float] = []
        self.use: list[dict[str, Any]] = []

    def append(self, record: VisitRecord) -> None:
        step, state, routes, real = record
        self.norms.append(float(_real(state, real).float().square().mean(-1).sqrt().mean()))
        self.routed += bool(routes)
        stage: Any = self.config.stages[step.stage]
        for router, route in routes.items() if self.routed <= MAX_ROUTED_VISITS else ():
            part = stage.feed_forward if router == "feed_forward" else stage.attention
            if getattr(part, "experts", None) == getattr(part, "active", None):
                continue  # all are always chosen, or a user's part does not say how many it has
            experts = route.chosen.shape[2] * part.experts
            counts = torch.bincount(_real(route.chosen, real).flatten(), minlength=experts)
            load = [round(count, 3) for count in (counts / counts.float().mean()).tolist()]
            place = {"stage": step.stage, "block": step.block, "visit": step.number}
            self.use.append(place | {"router": router, "load": load})


def _real(values: Tensor, real: Tensor) -> Tensor:
    """Drops the padding, unless the values are of unpooled keys, which `real` does not cover."""
    fits = values.shape[1] == real.shape[1]
    return values[real.expand(values.shape[:2])] if fits else values.flatten(0, 1)
