"""Agreement and scores on held-out rows, with 95% bootstrap intervals.

Judges an embedder by the neighbours that it finds for each text.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from loopfold.config.options import Result
from loopfold.data.tables.rows import Row
from loopfold.encoders.shrink.agreement import CUTOFF, Agreement, Logits, ratio
from loopfold.encoders.shrink.runtime import Served
from loopfold.encoders.tasks.examples import ROWS_AT_ONCE, chunks
from loopfold.encoders.tasks.inference import checked_logits, served
from loopfold.encoders.tasks.task import Example
from loopfold.encoders.tasks.texts import EmbedEach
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
