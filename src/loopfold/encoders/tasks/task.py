"""What fine-tuning, `predict` and `eval` ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.encoder import Head
from loopfold.data.files.rows import Row
from loopfold.encoders.pair_tokenizer import PairTokenizer, Piece
from loopfold.encoders.tasks.cells import Labels, structured, tidy
from loopfold.encoders.tasks.roles import Columns
from loopfold.errors import LoopfoldError, require

Answer = dict[str, Any]  # by the name of its column in the output


@dataclass
class Example:
    """One row, as the model reads it."""

    row: Row
    pieces: list[Piece]  # one, or one for each choice or window
    cut: bool = False
    notes: Any = None  # what the task needs to find its way from logits back to the row

    @property
    def tokens(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)


class Decisions(NamedTuple):
    """What an example's loss is made of. A regression has one decision, of one number."""

    scores: Tensor  # [decisions, alternatives], picked from the logits
    gold: Sequence[float]  # for each decision, the right alternative or the right number
    weight: float = 1.0  # of each decision

    @property
    def units(self) -> int:
        """The labels that it counts for."""
        return max(1, round(self.weight * len(self.gold)))


class Task(ABC):
    """Serves one file. Wherever it takes `logits`, there is a tensor for each piece."""

    def __init__(self, columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> None:
        self.columns, self.tokenizer = columns, tokenizer
        self.head = head or Head(task="regress")
        self.labels = Labels(self.head.labels)

    def learn_head(self) -> dict[str, Any]:
        """The fields of `Head` that a training file decides."""
        return {}

    @abstractmethod
    def examples(self, rows: Sequence[Row]) -> list[Example]: ...

    @abstractmethod
    def answer(self, example: Example, logits: Sequence[Tensor]) -> Answer: ...

    def cells(self, answer: Answer) -> Answer:
        """As a CSV file shows it."""
        return answer

    def text(self, row: Row, column: int) -> str:
        cell = row.cells[column]
        require(isinstance(cell, str), f"{self.columns.file.place(row, column)} is not a text")
        return tidy(cell)

    def tokens(self, rows: Sequence[Row], column: int) -> list[list[int]]:
        return [found.ids for found in self.tokenizer.encode([self.text(r, column) for r in rows])]


class LabelledTask(Task):
    @abstractmethod
    def gold(self, row: Row) -> Any:
        """The row's label as the task uses it, or an error that names the row."""

    @abstractmethod
    def decisions(self, example: Example, logits: Sequence[Tensor]) -> list[Decisions]:
        """It only picks from the logits, so it can be given their places in a batch instead."""

    @abstractmethod
    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        """All that the scores need to keep of a row."""

    @abstractmethod
    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """From [parts of a tally, rows]."""

    def losses(self, scores: Tensor, gold: Tensor) -> Tensor:
        """One for each decision."""
        return F.cross_entropy(scores, gold.long(), reduction="none")

    def loss(self, example: Example, logits: Sequence[Tensor]) -> tuple[Tensor, int]:
        """A sum, and what it is a sum over."""
        parts = self.decisions(example, logits)
        sums = [
            weight * self.losses(scores.float(), torch.tensor(gold, device=scores.device)).sum()
            for scores, gold, weight in parts
        ]
        return torch.stack(sums).sum(), sum(part.units for part in parts)

    def check(self, example: Example) -> None:
        """Refuses a row that cannot be trained on."""
        self.gold(example.row)

    def label(self, row: Row) -> Any:
        assert self.columns.label is not None
        cell = row.cells[self.columns.label]
        cell = cell.strip() if isinstance(cell, str) else cell
        if cell == "":
            raise self.bad_label(row, "the label is empty; fill it in, or remove the row")
        return cell

    def single_label(self, row: Row) -> str:
        if not isinstance(label := structured(self.label(row)), str):
            raise self.bad_label(row, "it holds several values, and this task takes one label")
        return label

    def label_index(self, row: Row, label: str) -> int:
        index, known = self.labels.find(label), ", ".join(self.labels.names[:12])
        if index is None:
            raise self.bad_label(row, f"the label {label!r:.40} is not one of the model's: {known}")
        return index

    def bad_label(self, row: Row, problem: str) -> LoopfoldError:
        assert self.columns.label is not None
        return LoopfoldError(f"{self.columns.file.place(row, self.columns.label)}: {problem}")
