"""Agreement and scores on held-out rows, with 95% bootstrap intervals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from loopfold.config.options import Result
from loopfold.data.files.rows import Row
from loopfold.encoders.shrink.agreement import Agreement, Logits, ratio
from loopfold.encoders.shrink.runtime import Served
from loopfold.encoders.tasks.running import served
from loopfold.encoders.tasks.task import Example
from loopfold.progress import ReportProgress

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
