"""Agreement and scores on held-out rows, with 95% bootstrap intervals.

Judges an embedder by the neighbours that it finds for each text.

What `shrink` says of its result: where the speed came from, and whether the goal is met.
"""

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
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.agreement import CUTOFF, Agreement, Logits, ratio
from loopfold.encoders.shrink.runtime import Runtime, Served, Stopwatch, run_of
from loopfold.encoders.tasks.inference import checked_logits, served
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Example, chunks
from loopfold.encoders.tasks.texts import EmbedEach
from loopfold.models.relayout import relaid
from loopfold.progress import ReportProgress
from loopfold.report.charts import frontier, save_png

RESAMPLES = 400
_MAIN_SCORES = {"regress": "pearson", "answer": "f1", "rank": "ndcg"}


class Judge:
    """A `drop` is in points: of the task's main score if there are labels, or else of agreement."""

    def __init__(self, agreement: Agreement, rows: Sequence[Row]) -> None:
        self.agreement, self.rows, self.name = agreement, rows, agreement.name
        self.task: Any = agreement.task
        self.score_name: str | None = None
        if agreement.is_labelled:
            by_f1 = agreement.by_entity or self.task.head.multi_label
            self.score_name = "f1" if by_f1 else _MAIN_SCORES.get(agreement.kind, "accuracy")

    def outputs(self, model: Served, report: ReportProgress) -> Iterator[tuple[Example, Logits]]:
        for done, output in enumerate(served(model, self.task, self.rows), 1):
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
        self, models: Sequence[Served], original: Served, report: ReportProgress
    ) -> list[Result]:
        """One for each of the models."""
        tables: list[list[list[float]]] = [[] for _ in models]
        streams = [self.outputs(model, report) for model in (original, *models)]
        for (example, theirs), *others in zip(*streams, strict=True):
            wanted = self.tally(example, theirs)
            for table, (_, ours) in zip(tables, others, strict=True):
                agreed = self.agreed(example, ours, theirs)
                table.append([*agreed, *self.tally(example, ours), *wanted])
        return [self._verdict(np.array(table, float)) for table in tables]

    def _verdict(self, table: np.ndarray) -> Result:
        """`table` is [rows, tallies]: the agreement's two, the model's, then the original's."""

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


class NeighbourJudge(Judge):
    """With pairs, each query seeks its own passage among all. Otherwise a text seeks the others."""

    def __init__(self, agreement: Agreement, rows: Sequence[Row]) -> None:
        super().__init__(agreement, rows)
        self.name = f"{CUTOFF} nearest kept"
        self.score_name = "recall" if isinstance(self.task, EmbedEach) else None

    def outputs(self, model: Served, report: ReportProgress) -> Iterator[tuple[Example, Logits]]:
        """For each row, the numbers of its nearest texts, and the number of its own."""
        examples, embedded = [], dict[tuple[int, ...], Tensor]()
        for chunk in chunks(self.task, self.rows):  # a passage is embedded once for all its queries
            new = {tuple(p.ids): Example(one.row, [p]) for one in chunk for p in one.pieces}
            new = {key: one for key, one in new.items() if key not in embedded}
            found = checked_logits(model, self.task, list(new.values()))
            embedded |= {key: own[0].float().cpu() for key, own in zip(new, found, strict=True)}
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


PLOT = "shrink.png"
MAX_SECONDS = 90  # for the final timing
LARGE_DROP = 3  # points
_SCORES = {"ndcg": f"NDCG at {CUTOFF}", "recall": f"recall at {CUTOFF}"}


def gains(
    result: Served, plan: Strides, runtime: Runtime, stopwatch: Stopwatch, seconds: float
) -> tuple[Result, float | None]:
    """Splits the speed-up among the runtime, dropped blocks and folds. Also the int8 rival's."""
    teacher, own = runtime.teacher, own_plan(runtime.teacher.config)
    unfolded = tuple(old if new else new for old, new in zip(own, plan, strict=True))
    names = {unfolded: "unfolded", plan: "result", own: "original"}  # equal plans are timed once
    models = {"original": runtime.original, names[plan]: result}
    if names[unfolded] not in models:
        models["unfolded"] = runtime.shipped(relaid(teacher, unfolded))
    if runtime.rival and not runtime.int8:
        models["rival"] = runtime.rival
    runs = {name: run_of(model) for name, model in models.items()}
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


def summary(result: Result, options: Shrink) -> Result:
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


def plot(path: Path, result: Result, measure: str, validated: float | None) -> None:
    """`validated` stands in for a verdict that is not by the candidates' `measure`."""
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
