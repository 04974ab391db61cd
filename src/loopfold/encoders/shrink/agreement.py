"""How far one model's outputs for a task are from another's.

A reranker's rows as groups: one query with several passages, which are judged by their order.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from loopfold.data.tables.rows import Row
from loopfold.encoders.tasks.task import Answer, Arrays, Example, LabelledTask, Task, joined
from loopfold.encoders.tasks.tokens import entities
from loopfold.errors import require

CUTOFF = 10  # the places of a ranking that count
MAX_POOL = 20_000  # passages among which rivals are sought


class Ranking(LabelledTask):
    """Its rows are from `groups`: a query, its passages, and their relevance or None."""

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        prefix = self.tokenizer.prefix
        return [self.paired(row, prefix + row.cells[0], row.cells[1]) for row in rows]

    def read(self, example: Example, logits: Arrays) -> Answer:
        return {"prediction": joined(logits)}

    def gold(self, row: Row) -> np.ndarray:
        return np.array(row.cells[2], float).clip(0)

    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        return (ndcg(self.gold(example.row), answer["prediction"]),)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return {"ndcg": float(tallies.mean())}


def ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    """Of the order that `scores` give. Where nothing has a gain, every order is perfect."""
    discounts = 1 / np.log2(np.arange(min(CUTOFF, len(gains))) + 2)
    # Of tied passages the last goes first, so that a constant score earns nothing from their order.
    found, best = (gains[np.argsort(by, kind="stable")[::-1][:CUTOFF]] for by in (scores, gains))
    return float(found @ discounts / (best @ discounts)) if gains.any() else 1.0


def kept_order(ours: np.ndarray, theirs: np.ndarray) -> float:
    """NDCG where a passage's gain is one over its rank by `theirs`."""
    ranks = np.argsort(np.argsort(theirs, kind="stable")[::-1])
    return ndcg(1 / (1 + ranks), ours)


def groups(task: Task, rows: Sequence[Row], size: int, is_grouped: bool) -> list[Row]:
    """A file's own groups in parts of `size`, or else each pair with rivals for its passage."""
    pairs = [tuple(task.text(row, column) for column in task.columns.texts) for row in rows]
    if not is_grouped:
        return [
            Row(row.place, [query, [passage, *rivals], [1] + [0] * len(rivals)])
            for row, (query, passage), rivals in zip(
                rows, pairs, _rivals(task, pairs, size - 1), strict=True
            )
        ]
    by_query = defaultdict(list)
    labelled = task if isinstance(task, LabelledTask) and task.columns.label is not None else None
    for row, (query, passage) in zip(rows, pairs, strict=True):
        relevance = labelled.gold(row) if labelled else None
        by_query[query].append((row.place, passage, relevance))
    found = []
    for query, own in by_query.items():
        parts = max(1, len(own) // size)
        for at in range(parts):
            places, passages, relevances = zip(*own[at::parts], strict=True)
            found.append(Row(places[0], [query, list(passages), list(relevances)]))
    return found


def _rivals(task: Task, pairs: Sequence[tuple[str, ...]], count: int) -> list[list[str]]:
    """For each query, the other passages that share most words with it, as a search would find."""
    pool = list(dict.fromkeys(passage for _, passage in pairs))[:MAX_POOL]
    require(len(pool) > 1, f"{task.columns.file.path} has too few different passages to rank")
    words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|\S")
    index = NearestNeighbors(metric="cosine").fit(words.fit_transform(pool))
    queries = words.transform([query for query, _ in pairs])
    nearest = index.kneighbors(queries, min(count + 1, len(pool)), return_distance=False)
    return [
        [pool[at] for at in row if pool[at] != own][:count]
        for row, (_, own) in zip(nearest, pairs, strict=True)
    ]


TEMPERATURE = 2.0  # softens a confident teacher, so that its other answers count too
SIMILARITY_WEIGHT = 10.0  # of the squared error of a batch's similarities
_NAMES = {
    "regress": "explained variance",
    "embed": "cosine",
    "tag": "same tags",
    "rank": f"NDCG at {CUTOFF} by the original's order",
}

Logits = Sequence[Tensor]  # of an example's pieces


class Agreement:
    """`spread` is the standard deviation of a regression's outputs, which scales its errors."""

    def __init__(self, task: Task, spread: float = 1.0) -> None:
        self.task, self.spread = task, spread
        self.kind = "rank" if isinstance(task, Ranking) else task.columns.task
        self.is_labelled = task.columns.label is not None
        self.by_entity = self.kind == "tag" and bool(entities(task.head.labels))
        self.name = "entity F1" if self.by_entity else _NAMES.get(self.kind, "same answers")

    def tally(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        """A numerator and a denominator. The agreement is the ratio of their sums over rows."""
        if self.kind in ("regress", "embed"):
            return 1 - float(self.loss(example, ours, theirs)), 1
        a, b = (self.task.answer(example, logits)["prediction"] for logits in (ours, theirs))
        if self.kind == "rank":
            return kept_order(a, b), 1
        if self.by_entity:
            found, wanted = set(entities(a)), set(entities(b))
            return 2 * len(found & wanted), len(found) + len(wanted)
        return (sum(map(str.__eq__, a, b)), len(b)) if self.kind == "tag" else (a == b, 1)

    def loss(self, example: Example, ours: Logits, theirs: Logits) -> Tensor:
        if self.kind == "embed":
            return (
                1 - F.cosine_similarity(torch.stack(list(ours)), torch.stack(list(theirs))).mean()
            )
        total = ours[0].new_zeros((), dtype=torch.float32)
        if self.kind in ("regress", "rank"):
            total = (
                ((torch.cat(list(ours)) - torch.cat(list(theirs))) / self.spread).square().mean()
            )
        if self.kind == "regress":
            return total
        decisions = (self.task.decisions(example, logits) for logits in (ours, theirs))
        for pair in zip(*decisions, strict=True):
            a, b = (self._log_chances(logits.float() / TEMPERATURE) for logits in pair)
            total = total + F.kl_div(a, b, reduction="sum", log_target=True) * TEMPERATURE**2
        return total

    def batch_loss(self, ours: Sequence[Logits], theirs: Sequence[Logits]) -> Tensor | float:
        """For an embedder, the error of the similarities within a batch, summed over rows."""
        if self.kind != "embed":
            return 0.0
        a, b = (
            F.normalize(torch.stack([piece for own in side for piece in own]).float())
            for side in (ours, theirs)
        )
        return SIMILARITY_WEIGHT * len(ours) * F.mse_loss((a @ a.T).float(), (b @ b.T).float())

    def direction(self, example: Example, logits: Logits) -> Tensor:
        """The example's centred logits as one vector, for a cosine similarity."""
        if self.kind in ("regress", "embed"):
            return torch.cat(list(logits)).float() - self.task.head.mean
        if self.task.head.multi_label:
            return logits[0].float()
        groups = (group.float() for group in self.task.decisions(example, logits))
        return torch.cat([(group - group.mean(1, keepdim=True)).flatten() for group in groups])

    def _log_chances(self, logits: Tensor) -> Tensor:
        """A label of several has one logit, which stands against zero."""
        return (F.pad(logits, (1, 0)) if self.task.head.multi_label else logits).log_softmax(1)


def ratio(part: float, whole: float) -> float:
    """0 / 0 counts as full agreement, as when neither model finds an entity."""
    return part / whole if whole else 1.0
