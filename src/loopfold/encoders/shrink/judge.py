"""Compares encoders with the original on some rows: their agreement, their score and its drop.

Each figure comes with a 95% bootstrap interval.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from loopfold.config.options import Result
from loopfold.data.tables.rows import Row
from loopfold.encoders.shrink.agreement import CUTOFF, Agreement, Logits, ratio
from loopfold.encoders.tasks.inference import Runnable, infer, infer_rows
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Example, chunks
from loopfold.models.encoder import Encoder
from loopfold.progress import ReportProgress

RESAMPLES = 400
PASSAGES_A_PLACE = 100  # Recall counts one place for so many passages, up to CUTOFF places.


def judge_for(agreement: Agreement, rows: Sequence[Row], original: Encoder) -> "Judge":
    """Returns the judge that suits the task."""
    return (_NeighbourJudge if agreement.kind == "embed" else Judge)(agreement, rows, original)


class Judge:
    """Scores the outputs of any model beside the original's, which it computes once.

    A `drop` is in points: of the task's main score if there are labels, or else of agreement.
    """

    def __init__(self, agreement: Agreement, rows: Sequence[Row], original: Encoder) -> None:
        self.agreement, self.rows, self.original = agreement, rows, original
        self.name, self.score_name = agreement.name, agreement.score_name
        self.task: Any = agreement.task
        self.report: ReportProgress = lambda share, status: None

    @property
    def score_in_words(self) -> str | None:
        return f"NDCG at {CUTOFF}" if self.score_name == "ndcg" else self.score_name

    @cached_property
    def wanted(self) -> list[Logits]:
        return self._run(self.original)

    @cached_property
    def original_score(self) -> float:
        return self._score(np.array(self._table(self.wanted), float)[:, 2:], side=1)

    def outputs(self, model: Runnable) -> list[Logits]:
        """Returns the logits of each row's pieces."""
        return self.wanted if model is self.original else self._run(model)

    def _run(self, model: Runnable) -> list[Logits]:
        found = []
        for _, logits in infer_rows(model, self.task, self.rows):
            found.append([piece.float().cpu() for piece in logits])
            self.report(len(found) / len(self.rows), "")
        return found

    def loss(self, outputs: list[Logits]) -> float:
        """Returns the loss of distillation, which tells models apart better than their answers."""
        losses = map(self.agreement.loss, self._examples(), outputs, self.wanted)
        return fmean(map(float, losses))

    def verdict(self, outputs: list[Logits]) -> Result:
        """Returns the agreement, the score and the drop, with their intervals."""
        table = np.array(self._table(outputs), float)

        def agreed(some: np.ndarray) -> float:
            return float(ratio(*some[:, :2].sum(0)))

        def score(some: np.ndarray, side: int = 0) -> float:
            return self._score(some[:, 2:], side)

        result = {"rows": len(table), "agreement_is": self.name}
        result |= _with_interval("agreement", agreed, table)
        if not (name := self.score_name):
            return result | _with_interval("drop", lambda some: 100 * (1 - agreed(some)), table)
        result |= {f"original_{name}": score(table, 1)} | _with_interval(name, score, table)
        return result | _with_interval(
            "drop", lambda some: 100 * (score(some, 1) - score(some)), table
        )

    def _examples(self) -> Iterator[Example]:
        return (example for chunk in chunks(self.task, self.rows) for example in chunk)

    def _table(self, outputs: list[Logits]) -> list[tuple[float, ...]]:
        """Returns for each row the agreement's two numbers, our tally, and the original's."""

        def tally(example: Example, logits: Logits) -> tuple[float, ...]:
            if not self.score_name:
                return ()
            return self.task.tally(example, self.task.answer(example, logits))

        return [
            (*self.agreement.tally(one, ours, theirs), *tally(one, ours), *tally(one, theirs))
            for one, ours, theirs in zip(self._examples(), outputs, self.wanted, strict=True)
        ]

    def _score(self, tallies: np.ndarray, side: int) -> float:
        return self.task.score(self.score_name, np.split(tallies, 2, axis=1)[side].T)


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


class _NeighbourJudge(Judge):
    """Judges an embedder by the neighbours that it finds.

    With pairs, each query seeks its own passage among all. Otherwise a text seeks the others.
    """

    def __init__(self, agreement: Agreement, rows: Sequence[Row], original: Encoder) -> None:
        super().__init__(agreement, rows, original)
        self.name = f"{CUTOFF} nearest kept"

    @property
    def score_in_words(self) -> str | None:
        return self.score_name and f"recall at {self._places}"

    @cached_property
    def _places(self) -> int:
        """Among few passages even a broken model has the right one in its first ten."""
        return min(max(1, len({one[-1] for one in self.wanted}) // PASSAGES_A_PLACE), CUTOFF)

    def _run(self, model: Runnable) -> list[Logits]:
        """Embeds a passage once for all its queries, whose rows then share the one tensor."""
        found, embedded = list[Logits](), dict[tuple[int, ...], Tensor]()
        for chunk in chunks(self.task, self.rows):
            new = {tuple(p.ids): Example(one.row, [p]) for one in chunk for p in one.pieces}
            new = {key: one for key, one in new.items() if key not in embedded}
            for (key, one), logits in zip(new.items(), infer(model, [*new.values()]), strict=True):
                self.task.require_finite(one, logits)
                embedded[key] = logits[0].float().cpu()
            found += [[embedded[tuple(piece.ids)] for piece in one.pieces] for one in chunk]
            self.report(len(found) / len(self.rows), "embedding")
        return found

    def _table(self, outputs: list[Logits]) -> list[tuple[float, ...]]:
        table: list[tuple[float, ...]] = []
        for (ours, own), (theirs, _) in zip(
            *map(self._nearest, (outputs, self.wanted)), strict=True
        ):
            found = [own in some[: self._places] for some in (ours, theirs) if self.score_name]
            table.append((len(set(ours) & set(theirs)), len(theirs), *found))
        return table

    def _nearest(self, outputs: list[Logits]) -> Iterator[tuple[list[int], int]]:
        """Yields the indices of each row's nearest texts, and that of its own."""
        numbers = {last: at for at, last in enumerate(dict.fromkeys(one[-1] for one in outputs))}
        own = torch.tensor([numbers[one[-1]] for one in outputs])
        queries = F.normalize(torch.stack([one[0] for one in outputs]))
        passages = F.normalize(torch.stack(list(numbers)))
        for some in torch.arange(len(outputs)).split(ROWS_AT_ONCE):
            similarities = queries[some] @ passages.T
            if not self.score_name:
                similarities.scatter_(1, own[some, None], -torch.inf)
            nearest = similarities.topk(min(CUTOFF, len(numbers))).indices
            yield from zip(nearest.tolist(), own[some].tolist(), strict=True)

    def _score(self, tallies: np.ndarray, side: int) -> float:
        return float(tallies[:, side].mean())
