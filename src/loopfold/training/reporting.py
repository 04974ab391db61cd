"""Measures a trained model for its report, and writes the reports of runs and studies.

`probe` steers the trunk with hooks while the objective validates, so it serves every objective.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.schedule import loop_counts
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_record, write_text
from loopfold.models.stored import CONFIG, read_config
from loopfold.nn.stage import Discarded, Trace, VisitRecord
from loopfold.nn.trunk import named_arguments
from loopfold.report.page import MATCHED_AXES, Measured, Page, ladder_page, run_page, study_page
from loopfold.training.objective import Objective
from loopfold.training.run_folder import REPORT, RunFolder

MAX_ROUTED_VISITS = 96  # whose expert use is recorded


def write_run_report(folder: Path, record: Result) -> Page:
    """Writes a run's report.html from its record and the files in its folder."""
    config, result = _config(folder, record), record.get("result") or {}
    measured = Measured.read(folder, is_finished=bool(result))
    return _written(folder, run_page(config, measured, result, record.get("command", "")))


def write_study_report(folder: Path, record: Result) -> Page:
    """Writes a study's report.html from its record and the runs that have begun."""
    result, configs = record["result"], dict[str, ModelConfig]()
    seeds: dict[str, list[Measured]] = {row["layout"]: [] for row in result["ranking"]}
    for row in result["ranking"]:
        for run in (RunFolder(folder / name) for name in row["runs"]):
            if run.record:
                configs.setdefault(row["layout"], _config(run.path, run.record))
                seeds[row["layout"]].append(Measured.read(run.path, bool(run.record.get("result"))))
    axis = "seconds" if record["settings"].get("minutes") else MATCHED_AXES[result["match"]]
    return _written(folder, study_page(result, seeds, configs, axis, record["command"]))


def write_ladder_report(folder: Path, record: Result) -> Page:
    """Writes the report.html of a study at several budgets."""
    require(
        record["result"]["budgets"],
        f"{folder} has finished no budget yet; run its command again, and then report",
    )
    return _written(folder, ladder_page(record["result"], record["command"]))


def _written(folder: Path, page: Page) -> Page:
    write_text(folder / REPORT, page.html)
    return page


def _config(folder: Path, record: Result) -> ModelConfig:
    """Prefers the saved model's config, since a learner's loops change as it trains."""
    saved = folder / CONFIG
    require(
        saved.exists() or "model" in record["settings"],
        f"{folder} has no model yet; run its command again, and then report",
    )
    plain = read_record(saved) if saved.exists() else record["settings"]["model"]
    plain.pop("model", None)  # its kind
    return read_config(plain, saved)


def probe(objective: Objective, rows: int, score: float, seconds: float) -> Result:
    """Measures state norms, expert use and the score at other loop counts, on held-out data.

    `score` is the model's score at its written loop counts, and `rows` the size of a batch. No
    further loop count is begun after `seconds`.
    """
    visits = _VisitStatistics(objective.trunk.config)
    # Only the first forward call is traced, and the states of its passes are not kept.
    trace = Trace(visits, Discarded())
    stop = objective.trunk.register_forward_hook(_stop)
    with suppress(_ForwardDone), stop, _steered(objective, trace=trace):
        objective.held_out_scores(rows)
    end = time.monotonic() + seconds
    return {
        "metric": objective.metric,
        "score": score,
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
    """Gives `keywords` to every call of the objective's trunk."""

    def steer(trunk: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return (), named_arguments(arguments, given) | keywords

    with objective.trunk.register_forward_pre_hook(steer, with_kwargs=True):
        yield


class _ForwardDone(Exception):
    """Ends validation after the trunk's first call."""


def _stop(*_: Any) -> None:
    raise _ForwardDone


class _VisitStatistics(list[VisitRecord]):
    """Summarises each visit as it comes, since a long loop's states would not fit in memory."""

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
