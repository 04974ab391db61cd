"""Measures how far one model's outputs are from another's: as a score, and as a loss."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.data.tables.conll import entities
from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.task import Answer, Arrays, Example, LabelledTask, Task, joined
from loopfold.encoders.tasks.texts import EmbedEach

CUTOFF = 10  # the places of a ranking that count
TEMPERATURE = 2.0  # softens a confident teacher, so that its other answers count too
SIMILARITY_WEIGHT = 10.0  # of the squared error of a batch's similarities
_NAMES = {
    "regress": "explained variance",
    "embed": "cosine",
    "tag": "same tags",
    "rank": f"NDCG at {CUTOFF} by the original's order",
}
_MAIN_SCORES = {"regress": "pearson", "answer": "f1", "rank": "ndcg"}

Logits = list[Tensor]  # of an example's pieces


class Ranking(LabelledTask):
    """Orders passages for a reranker. A row holds a query, its passages and their relevance."""

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        prefix = self.tokenizer.prefix
        return [self.paired(row, prefix + row.cells[0], row.cells[1]) for row in rows]

    def decode(self, example: Example, logits: Arrays) -> Answer:
        return {"prediction": joined(logits)}

    def gold(self, row: Row) -> np.ndarray:
        return np.array(row.cells[2], float).clip(0)

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return (ndcg(self.gold(example.row), answer["prediction"]),)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {"ndcg": float(tallies.mean())}


def ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    """Returns the NDCG of the order that `scores` give, which is 1 if nothing has a gain."""
    discounts = 1 / np.log2(np.arange(min(CUTOFF, len(gains))) + 2)
    # Of tied passages the last goes first, so that a constant score earns nothing from their order.
    found, best = (gains[np.argsort(by, kind="stable")[::-1][:CUTOFF]] for by in (scores, gains))
    return float(found @ discounts / (best @ discounts)) if gains.any() else 1.0


class Agreement:
    """Compares a student's logits, `ours`, with the original's, `theirs`, in the task's own terms.

    `spread` is the standard deviation of a regression's outputs, which scales its errors.
    `score_name` is the task's main metric, or None if the rows have nothing to score by.
    """

    def __init__(self, task: Task, spread: float = 1.0) -> None:
        self.task, self.spread = task, spread
        self.kind = "rank" if isinstance(task, Ranking) else task.columns.task
        self.by_entity = self.kind == "tag" and bool(entities(task.head.labels))
        self.name = "entity F1" if self.by_entity else _NAMES.get(self.kind, "same answers")
        self.score_name: str | None = None
        if self.kind == "embed":
            self.score_name = "recall" if isinstance(task, EmbedEach) else None
        elif task.columns.label is not None:
            by_f1 = self.by_entity or task.head.multi_label
            self.score_name = "f1" if by_f1 else _MAIN_SCORES.get(self.kind, "accuracy")

    def tally(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        """Returns a numerator and a denominator. The agreement is the `ratio` of their sums."""
        if self.kind in ("regress", "embed"):
            return 1 - float(self.loss(example, ours, theirs)), 1
        a, b = (self.task.answer(example, logits)["prediction"] for logits in (ours, theirs))
        if self.kind == "rank":  # a passage's gain is one over its rank in the original's order
            return ndcg(1 / (1 + np.argsort(np.argsort(b, kind="stable")[::-1])), a), 1
        if self.by_entity:
            found, wanted = set(entities(a)), set(entities(b))
            return 2 * len(found & wanted), len(found) + len(wanted)
        return (sum(map(str.__eq__, a, b)), len(b)) if self.kind == "tag" else (a == b, 1)

    def loss(self, example: Example, ours: Logits, theirs: Logits) -> Tensor:
        """Returns the distillation loss: a KL divergence, a squared error or a cosine distance."""
        if self.kind == "embed":
            return 1 - F.cosine_similarity(torch.stack(ours), torch.stack(theirs)).mean()
        total = ours[0].new_zeros((), dtype=torch.float32)
        if self.kind in ("regress", "rank"):
            total = ((torch.cat(ours) - torch.cat(theirs)) / self.spread).square().mean()
        if self.kind == "regress":
            return total
        decisions = (self.task.decisions(example, logits) for logits in (ours, theirs))
        for pair in zip(*decisions, strict=True):
            a, b = (self._log_probs(logits.float() / TEMPERATURE) for logits in pair)
            total = total + F.kl_div(a, b, reduction="sum", log_target=True) * TEMPERATURE**2
        return total

    def batch_loss(self, ours: Sequence[Logits], theirs: Sequence[Logits]) -> Tensor | float:
        """Returns an embedder's error in the similarities within a batch, summed over rows."""
        if self.kind != "embed":
            return 0.0
        a, b = (
            F.normalize(torch.stack([piece for own in side for piece in own]).float())
            for side in (ours, theirs)
        )
        return SIMILARITY_WEIGHT * len(ours) * F.mse_loss((a @ a.T).float(), (b @ b.T).float())

    def _log_probs(self, logits: Tensor) -> Tensor:
        """In a multi-label head, each label's one logit competes with zero."""
        return (F.pad(logits, (1, 0)) if self.task.head.multi_label else logits).log_softmax(1)


def ratio(part: float, whole: float) -> float:
    """Divides, with 0 / 0 as full agreement, as when neither model finds an entity."""
    return part / whole if whole else 1.0
