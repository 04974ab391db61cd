"""A reranker's rows as groups: one query with several passages, which are judged by their order."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

from loopfold.data.files.rows import Row
from loopfold.encoders.tasks.task import Answer, Arrays, Example, LabelledTask, Task, joined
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
