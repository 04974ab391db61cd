"""Judges an embedder by the neighbours that it finds for each text."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from loopfold.data.files.rows import Row
from loopfold.encoders.shrink.agreement import Agreement, Logits
from loopfold.encoders.shrink.judge import Judge
from loopfold.encoders.shrink.ranking import CUTOFF
from loopfold.encoders.shrink.runtime import Served
from loopfold.encoders.tasks.examples import ROWS_AT_ONCE
from loopfold.encoders.tasks.running import served
from loopfold.encoders.tasks.task import Example
from loopfold.encoders.tasks.texts import EmbedEach


class Neighbours(Judge):
    """With pairs, each query seeks its own passage among all. Otherwise a text seeks the others."""

    def __init__(self, agreement: Agreement, rows: Sequence[Row]) -> None:
        super().__init__(agreement, rows)
        self.name = f"{CUTOFF} nearest kept"
        self.score_name = "recall" if isinstance(self.task, EmbedEach) else None

    def outputs(self, model: Served) -> Iterator[tuple[Example, Logits]]:
        """For each row, the numbers of its nearest texts, and the number of its own."""
        examples, embeddings = zip(*served(model, self.task, self.rows), strict=True)
        keys = [tuple(example.pieces[-1].ids) for example in examples]
        pool = {key: pieces[-1] for key, pieces in zip(keys, embeddings, strict=True)}
        numbers = {key: number for number, key in enumerate(pool)}
        own = torch.tensor([numbers[key] for key in keys])
        queries, passages = (
            F.normalize(torch.stack(side).float().cpu())
            for side in ([pieces[0] for pieces in embeddings], list(pool.values()))
        )
        for some in torch.arange(len(keys)).split(ROWS_AT_ONCE):
            similarities = queries[some] @ passages.T
            if not self.score_name:
                similarities.scatter_(1, own[some, None], -torch.inf)
            nearest = similarities.topk(min(CUTOFF, len(pool))).indices
            for at, found in zip(some.tolist(), nearest, strict=True):
                yield examples[at], [found, own[at]]

    def agreed(self, example: Example, ours: Logits, theirs: Logits) -> tuple[float, float]:
        return int(torch.isin(ours[0], theirs[0]).sum()), len(theirs[0])

    def tally(self, example: Example, outputs: Logits) -> tuple[float, ...]:
        return (outputs[1] in outputs[0],) if self.score_name else ()

    def score(self, tallies: np.ndarray) -> float:
        return float(tallies.mean())
