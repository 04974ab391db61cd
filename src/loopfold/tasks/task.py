"""What fine-tuning, `predict` and `eval` ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from loopfold.config.encoder import Head
from loopfold.data.rows import Row
from loopfold.data.sequences import Piece, Sequencer
from loopfold.errors import LoopfoldError, require
from loopfold.tasks.cells import Labels, structured, tidy
from loopfold.tasks.columns import Columns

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


class Task(ABC):
    """Serves one file. Wherever it takes `logits`, there is a tensor for each piece."""

    def __init__(self, columns: Columns, head: Head | None, sequencer: Sequencer) -> None:
        self.columns, self.sequencer = columns, sequencer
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
        return [found.ids for found in self.sequencer.encode([self.text(r, column) for r in rows])]


class LabelledTask(Task):
    @abstractmethod
    def gold(self, row: Row) -> Any:
        """The row's label as the task uses it, or an error that names the row."""

    @abstractmethod
    def loss(self, example: Example, logits: Sequence[Tensor]) -> tuple[Tensor, int]:
        """A sum, and what it is a sum over."""

    @abstractmethod
    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        """All that the scores need to keep of a row."""

    @abstractmethod
    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """From [parts of a tally, rows]."""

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
