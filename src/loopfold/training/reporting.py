"""From the records of a run or a study to its report.html.

What a run's report shows of the model itself, measured on held-out data once training ends.

It steers the trunk with hooks while the objective validates, so it serves every objective.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import loop_counts
from loopfold.errors import LoopfoldError, require
from loopfold.files import read_record, write_text
from loopfold.models.stored import CONFIG, read_config
from loopfold.nn.stage import Discarded, Trace, VisitRecord
from loopfold.nn.trunk import named_arguments
from loopfold.report.html import as_html
from loopfold.report.page import Run, ladder_page, run_page, study_page
from loopfold.report.text import base_name, shareable_keys
from loopfold.training.objective import Objective
from loopfold.training.run_folder import METRICS, PROBE, RECORD, REPORT, RunFolder


def write_run_report(folder: Path, record: dict[str, Any]) -> Element:
    return _written(folder, run_page(_run(folder, record)))


def write_ladder_report(folder: Path, record: dict[str, Any]) -> Element:
    require(
        record["result"]["budgets"],
        f"{folder} has finished no budget yet; run its command again, and then report",
    )
    return _written(folder, ladder_page(record["result"], record["command"]))


def write_study_report(folder: Path, record: dict[str, Any]) -> Element:
    runs = {
        row["layout"]: [
            _run(folder / name, RunFolder(folder / name).record)
            for name in row["runs"]
            if (folder / name / RECORD).exists()
        ]
        for row in record["result"]["ranking"]
    }
    is_timed = bool(record["settings"].get("minutes"))
    return _written(folder, study_page(record["result"], runs, record["command"], is_timed))


def _written(folder: Path, page: Element) -> Element:
    write_text(folder / REPORT, as_html(page))
    return page


def _run(folder: Path, record: dict[str, Any]) -> Run:
    saved = folder / CONFIG  # a learner's loops change as it trains
    require(
        saved.exists() or "model" in record["settings"],
        f"{folder} has no model yet; run its command again, and then report",
    )
    plain = read_record(saved) if saved.exists() else record["settings"]["model"]
    plain.pop("model", None)  # its kind
    probed = record.get("result") and (folder / PROBE).exists()
    log = list(_log(folder / METRICS))
    names = shareable_keys(key for entry in log for key in entry)
    return Run(
        read_config(plain, saved),
        [{names[key]: value for key, value in entry.items()} for entry in log],
        _shareable(record.get("result") or {}),
        read_record(folder / PROBE) if probed else {},
        record.get("command", ""),
    )


def _shareable(result: dict[str, Any]) -> dict[str, Any]:
    """A summary may name the run's folder, which is where its plot is."""
    if "summary" not in result or "plot" not in result:
        return result
    folder = result["plot"].removesuffix(base_name(result["plot"]))[:-1]
    summary = result["summary"].replace(folder, base_name(folder)) if folder else result["summary"]
    return result | {"summary": summary}


def _log(path: Path) -> Iterator[dict[str, float]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError):
            # A run that is alive, or was killed, may have half a last line.
            require(not line.endswith(b"\n"), f"{path}, line {number} is damaged; remove the line")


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
