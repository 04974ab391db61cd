"""Judges an embedder by the neighbours that it finds for each text."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.data.files.rows import Row
from loopfold.encoders.shrink.agreement import Agreement, Logits
from loopfold.encoders.shrink.judge import Judge
from loopfold.encoders.shrink.ranking import CUTOFF
from loopfold.encoders.shrink.runtime import Served
from loopfold.encoders.tasks.examples import ROWS_AT_ONCE, chunks
from loopfold.encoders.tasks.running import checked_logits
from loopfold.encoders.tasks.task import Example
from loopfold.encoders.tasks.texts import EmbedEach
from loopfold.progress import ReportProgress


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
