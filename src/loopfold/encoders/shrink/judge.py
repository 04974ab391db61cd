"""Judges a shrunk encoder on held-out rows, times it, and says whether it meets the goal.

Agreement and scores come with 95% bootstrap intervals.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from loopfold.config.options import Result
from loopfold.config.relayout import Strides, own_plan
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.agreement import CUTOFF, Agreement, Logits, ratio
from loopfold.encoders.shrink.runtime import Runnable, Runtime, Stopwatch, forward_of
from loopfold.encoders.shrink.texts import Texts
from loopfold.encoders.tasks.inference import infer, infer_rows
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Example, chunks
from loopfold.models.encoder import Encoder
from loopfold.models.relayout import relaid
from loopfold.progress import ReportProgress, progress
from loopfold.report.charts import frontier, save_png

log = logging.getLogger(__name__)

RESAMPLES = 400
PLOT = "shrink.png"
MAX_SECONDS = 90  # for the final timing
LARGE_DROP = 3  # points
_SCORES = {"ndcg": f"NDCG at {CUTOFF}", "recall": f"recall at {CUTOFF}"}


def judge(
    student: Encoder,
    scores: Result,
    found: Result,
    runtime: Runtime,
    texts: Texts,
    spread: float,
    options: Shrink,
) -> Result:
    """Scores and times the student, draws the plot, and returns the result of `shrink`.

    `found` is the record of the search, and `scores` are the student's on its validation rows.
    """
    agreement = Agreement(texts.judged_task, spread)
    kind = _NeighbourJudge if agreement.kind == "embed" else _Judge
    shipped = runtime.shipped(student, options.out)
    models = [shipped, runtime.rival] if runtime.rival else [shipped]
    with progress("judging", options.quiet) as report:
        verdict, *of_rival = kind(agreement, texts.judged).verdicts(models, runtime.teacher, report)
    log.info("Timing the result.")
    stopwatch = Stopwatch(texts.judged_task, texts.judged, runtime.device)
    seconds = 6 * (options.minutes or DEFAULT_MINUTES)
    speeds, rival_speedup = _gains(shipped, tuple(found["plan"]), runtime, stopwatch, seconds)
    result = {
        "layout": student.config.layout,
        **speeds,
        **verdict,
        "int8_alone": {"speedup": rival_speedup, **of_rival[0]} if of_rival else None,
        "search_ran_out": found["ran_out"],
        "candidates": found["candidates"],
        "plot": str(options.out / PLOT),
    }
    chosen = next(one for one in found["candidates"] if one["chosen"])
    is_comparable = agreement.kind not in ("embed", "rank")
    validated = None if is_comparable else (scores or chosen)["agreement"]
    _plot(options.out / PLOT, result, agreement.name, validated)
    return _summary(result, options) | result


class _Judge:
    """Compares models with the original on some rows.

    A `drop` is in points: of the task's main score if there are labels, or else of agreement.
    """

    def __init__(self, agreement: Agreement, rows: Sequence[Row]) -> None:
        self.agreement, self.rows = agreement, rows
        self.name, self.score_name = agreement.name, agreement.score_name
        self.task: Any = agreement.task

    def outputs(self, model: Runnable, report: ReportProgress) -> Iterator[tuple[Example, Logits]]:
        for done, output in enumerate(infer_rows(model, self.task, self.rows), 1):
            report(done / len(self.rows), "")
            yield output

    def agreed(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        return self.agreement.tally(example, ours, theirs)

    def tally(self, example: Example, outputs: Logits) -> tuple[float, ...]:
        if not self.score_name:
            return ()
        return self.task.tally(example, self.task.answer(example, outputs))

    def score(self, tallies: np.ndarray) -> float:
        return self.task.scores(tallies.T)[self.score_name]

    def verdicts(
        self, models: list[Runnable], original: Encoder, report: ReportProgress
    ) -> list[Result]:
        """Returns each model's agreement, score and drop, with their intervals."""
        tables: list[list[list[float]]] = [[] for _ in models]
        streams = [self.outputs(model, report) for model in (original, *models)]
        for (example, theirs), *others in zip(*streams, strict=True):
            wanted = self.tally(example, theirs)
            for table, (_, ours) in zip(tables, others, strict=True):
                agreed = self.agreed(example, ours, theirs)
                table.append([*agreed, *self.tally(example, ours), *wanted])
        return [self._verdict(np.array(table, float)) for table in tables]

    def _verdict(self, table: np.ndarray) -> Result:
        """Each row of `table` has the agreement's two numbers, our tally, and the original's."""

        def agreed(some: np.ndarray) -> float:
            return float(ratio(*some[:, :2].sum(0)))

        def score(some: np.ndarray, side: int = 0) -> float:
            return self.score(np.split(some[:, 2:], 2, axis=1)[side])

        result = {"rows": len(table), "agreement_is": self.name}
        result |= _with_interval("agreement", agreed, table)
        if not (name := self.score_name):
            return result | {"drop": 100 * (1 - agreed(table))}
        result |= {f"original_{name}": score(table, 1)} | _with_interval(name, score, table)
        return result | _with_interval(
            "drop", lambda some: 100 * (score(some, 1) - score(some)), table
        )


def _with_interval(
    name: str, measure: Callable[[np.ndarray], float], table: np.ndarray
) -> dict[str, Any]:
    interval = stats.bootstrap(
        [np.arange(len(table))],
        lambda rows: measure(table[rows.astype(int)]),
        n_resamples=RESAMPLES,
        batch=1,
        method="percentile",
        random_state=np.random.default_rng(0),  # the same rows for every measure
    ).confidence_interval
    return {name: measure(table), f"{name}_interval": list(map(float, interval))}


class _NeighbourJudge(_Judge):
    """Judges an embedder by the neighbours that it finds.

    With pairs, each query seeks its own passage among all. Otherwise a text seeks the others.
    """

    def __init__(self, agreement: Agreement, rows: Sequence[Row]) -> None:
        super().__init__(agreement, rows)
        self.name = f"{CUTOFF} nearest kept"

    def outputs(self, model: Runnable, report: ReportProgress) -> Iterator[tuple[Example, Logits]]:
        """Yields, in place of logits, the indices of a row's nearest texts and of its own."""
        examples, embedded = [], dict[tuple[int, ...], Tensor]()
        for chunk in chunks(self.task, self.rows):  # a passage is embedded once for all its queries
            new = {tuple(p.ids): Example(one.row, [p]) for one in chunk for p in one.pieces}
            new = {key: one for key, one in new.items() if key not in embedded}
            for (key, one), logits in zip(new.items(), infer(model, [*new.values()]), strict=True):
                self.task.require_finite(one, logits)
                embedded[key] = logits[0].float().cpu()
            examples += chunk
            report(len(examples) / len(self.rows), "embedding")
        firsts, lasts = ([tuple(one.pieces[at].ids) for one in examples] for at in (0, -1))
        numbers = {key: number for number, key in enumerate(dict.fromkeys(lasts))}
        own = torch.tensor([numbers[key] for key in lasts])
        queries, passages = (
            F.normalize(torch.stack([embedded[key] for key in keys])) for keys in (firsts, numbers)
        )
        for some in torch.arange(len(examples)).split(ROWS_AT_ONCE):
            similarities = queries[some] @ passages.T
            if not self.score_name:
                similarities.scatter_(1, own[some, None], -torch.inf)
            nearest = similarities.topk(min(CUTOFF, len(numbers))).indices
            for at, neighbours in zip(some.tolist(), nearest, strict=True):
                yield examples[at], [neighbours, own[at]]

    def agreed(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        return int(torch.isin(ours[0], theirs[0]).sum()), len(theirs[0])

    def tally(self, example: Example, outputs: Logits) -> tuple[float, ...]:
        return (outputs[1] in outputs[0],) if self.score_name else ()

    def score(self, tallies: np.ndarray) -> float:
        return float(tallies.mean())


def _gains(
    result: Runnable, plan: Strides, runtime: Runtime, stopwatch: Stopwatch, seconds: float
) -> tuple[Result, float | None]:
    """Splits the speed-up by its causes, and also returns that of the original in int8."""
    teacher, own = runtime.teacher, own_plan(runtime.teacher.config)
    unfolded = tuple(old if new else new for old, new in zip(own, plan, strict=True))
    names = {unfolded: "unfolded", plan: "result", own: "original"}  # equal plans are timed once
    models = {"original": runtime.original, names[plan]: result}
    if names[unfolded] not in models:
        models["unfolded"] = runtime.shipped(relaid(teacher, unfolded))
    if runtime.rival and not runtime.int8:
        models["rival"] = runtime.rival
    runs = {name: forward_of(model) for name, model in models.items()}
    times = runtime.race(stopwatch, runs, min(seconds, MAX_SECONDS))
    speeds = {name: times["baseline"] / time for name, time in times.items()}
    return {
        "baseline": runtime.peer.name if runtime.peer else "the original in loopfold",
        "speedup": speeds[names[plan]],
        "exact_gain": 1.0 if runtime.int8 else speeds["original"],
        "int8_gain": speeds["original"] if runtime.int8 else 1.0,
        "drop_gain": speeds[names[unfolded]] / speeds["original"],
        "fold_gain": speeds[names[plan]] / speeds[names[unfolded]],
    }, speeds.get("original" if runtime.int8 else "rival")


def _summary(result: Result, options: Shrink) -> Result:
    """Returns the text to print, and whether every goal is met."""
    speedup, drop = result["speedup"], result["drop"]
    gain, source = ("int8_gain", "from int8") if options.int8 else ("exact_gain", "exact")
    lines = [
        f"{result['layout']}{' in int8' * options.int8} is {speedup:.2f}× as fast as "
        f"{result['baseline']}:",
        f"  {result[gain]:.2f}× {source}, {result['fold_gain']:.2f}× from folds and "
        f"{result['drop_gain']:.2f}× from dropped blocks.",
        f"On {result['rows']:,} rows that neither search nor recovery saw, with 95% intervals:",
        f"  agreement ({result['agreement_is']}) {_percent(result, 'agreement')}",
    ]
    for name in (key.removeprefix("original_") for key in result if key.startswith("original_")):
        low, high = result["drop_interval"]
        lines += [
            f"  {_SCORES.get(name, name)} {_percent(result, name)}; the original has "
            f"{result[f'original_{name}']:.1%}",
            f"  a drop of {drop:.1f} points ({low:.1f} to {high:.1f})",
        ]
    lines += _against_int8(result, options)
    if result["search_ran_out"]:
        lines.append(
            "The search ran out of time. More --minutes and a new --out may find more speed."
        )
    if options.max_drop is None and drop > LARGE_DROP:
        lines.append(f"WARNING: it loses {drop:.1f} points. Set a limit with --max-drop.")
    goals = _goals(options, speedup, drop)
    lines += [f"The goal of {goal} is {'met' if met else 'MISSED'}." for goal, met in goals.items()]
    if not all(goals.values()):
        lines.append("The nearest model that was found is saved all the same.")
    lines.append(
        f"The model is in {options.out}, and the candidates are drawn in {result['plot']}."
    )
    return {"summary": "\n".join(lines), "met": all(goals.values())}


def _goals(options: Shrink, speedup: float, drop: float) -> dict[str, bool]:
    goals = {}
    if options.goal_speedup is not None:
        goals[f"{options.goal_speedup:g}× as fast"] = speedup >= options.goal_speedup
    if options.max_drop is not None:
        goals[f"a drop of at most {options.max_drop:g} points"] = drop <= options.max_drop + 1e-3
    return goals


def _against_int8(result: Result, options: Shrink) -> list[str]:
    if not (rival := result["int8_alone"]):
        return [
            "It was not compared with the original in int8, which needs a CPU and the onnx extra."
        ]
    ratio = result["speedup"] / rival["speedup"]
    lines = [
        f"The original in int8 is {rival['speedup']:.2f}× as fast, with a drop of "
        f"{rival['drop']:.1f} points. This result has {ratio:.2f}× its speed."
    ]
    is_rival = options.int8 and result["fold_gain"] == result["drop_gain"] == 1
    if not is_rival and ratio <= 1 and rival["drop"] <= max(result["drop"], options.max_drop or 0):
        lines.append(
            "The original in int8 is the better choice. For it, give --int8 --speedup 1 and a "
            "new --out."
        )
    return lines


def _percent(result: Result, name: str) -> str:
    low, high = result[f"{name}_interval"]
    return f"{result[name]:.1%} ({low:.1%} to {high:.1%})"


def _plot(path: Path, result: Result, measure: str, validated: float | None) -> None:
    """Draws the candidates. If the verdict is by another `measure`, `validated` stands in."""
    series: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    ranked = sorted(result["candidates"], key=lambda one: -one["rows"])
    for place, one in enumerate(ranked):
        kind = "with dropped blocks" if one["dropped"] else "with every block"
        label = one["layout"] if place < 3 or one["chosen"] else ""
        series[f"untrained, {kind}"].append((one["speedup"], one["agreement"], label))
    speedup, layout, rival = result["speedup"], result["layout"], result["int8_alone"]
    if validated is not None:
        series["the result, on its validation rows"].append((speedup, validated, layout))
    else:
        series["the result, on unseen rows"].append((speedup, result["agreement"], layout))
        if rival:
            series["the original in int8, on those"].append(
                (rival["speedup"], rival["agreement"], "")
            )
    labels = f"speed against {result['baseline']}", f"agreement ({measure})"
    save_png(path, frontier("The layouts that were tried", series, *labels, joined=False))
