"""What fine-tuning, `predict` and `eval` ask of a task.

Answers are worked out in numpy, so that an int8 model is served without importing torch.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from loopfold.config.encoder import Head
from loopfold.data.tables.cells import stripped
from loopfold.data.tables.rows import Row
from loopfold.encoders.pair_tokenizer import PairTokenizer, Piece
from loopfold.encoders.tasks.columns import Columns
from loopfold.encoders.tasks.labelling import Labels, structured, tidy
from loopfold.errors import LoopfoldError, require

if TYPE_CHECKING:
    from torch import Tensor

MAX_WHOLE_TEXT = 1_000_000  # characters

Answer = dict[str, Any]  # by the name of its column in the output
Arrays = Sequence[np.ndarray]  # the logits of an example's pieces


def joined(parts: Sequence[Any]) -> Any:
    """Arrays or tensors, end to end."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import torch

    return torch.cat(list(parts))


def softmax(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -scores))


@dataclass
class Example:
    """One row, as the model reads it."""

    row: Row
    pieces: list[Piece]  # one, or one for each choice or window
    cut: bool = False
    notes: Any = None  # what the task needs to map logits back to words or characters

    @property
    def tokens(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)


class Task(ABC):
    """Turns a file's rows into examples, and `logits`, one tensor for each piece, into answers."""

    def __init__(self, columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> None:
        self.columns, self.tokenizer = columns, tokenizer
        self.head = head or Head(task="regress")
        self.labels = Labels(self.head.labels)

    def learn_head(self) -> dict[str, Any]:
        """The fields of `Head` that a training file decides."""
        return {}

    @abstractmethod
    def examples(self, rows: Sequence[Row]) -> list[Example]: ...

    def answer(self, example: Example, logits: Sequence[Tensor | np.ndarray]) -> Answer:
        arrays = [
            x if isinstance(x, np.ndarray) else x.detach().float().cpu().numpy() for x in logits
        ]
        return self.read(example, arrays)

    @abstractmethod
    def read(self, example: Example, logits: Arrays) -> Answer: ...

    def in_full(self, example: Example, logits: Arrays) -> Answer:
        """For `pipeline`: also with every probability, and with places in the text as typed."""
        return self.read(example, logits)

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        """The logits in groups [decisions, alternatives], with a softmax for each decision.

        It may only select and reshape, because `pack` passes indices in place of logits.
        """
        return [joined(logits)[None]]

    def cells(self, answer: Answer) -> Answer:
        """The answer as cells of a CSV file."""
        return answer

    def text(self, row: Row, column: int) -> str:
        cell = row.cells[column]
        require(isinstance(cell, str), f"{self.columns.file.place(row, column)} is not a text")
        return tidy(cell)

    def as_typed(self, row: Row, column: int, start: int, stop: int) -> Answer:
        """A part of `text`, and its place in the cell."""
        cell = row.cells[column]
        shift = len(cell) - len(cell.lstrip())
        return {
            "text": cell[start + shift : stop + shift],
            "start": start + shift,
            "end": stop + shift,
        }

    def tokens(self, rows: Sequence[Row], column: int) -> list[list[int]]:
        prefix = self.tokenizer.prefix if column == self.columns.texts[0] else ""
        return self.tokenizer.leading_ids([prefix + self.text(row, column) for row in rows])

    def paired(self, row: Row, prompt: str, others: Sequence[str]) -> Example:
        """With a piece for the prompt and each of the others."""
        first, *rest = self.tokenizer.leading_ids([prompt, *others])
        pieces, cuts = zip(*(self.tokenizer.fit(first, ids) for ids in rest), strict=True)
        return Example(row, list(pieces), any(cuts))

    def require_readable(self, row: Row, column: int, characters: int) -> None:
        """For a text that is read whole, in windows."""
        require(
            characters <= MAX_WHOLE_TEXT,
            f"{self.columns.file.place(row, column)} has over {MAX_WHOLE_TEXT:,} characters; "
            "split it into several rows",
        )


class LabelledTask(Task):
    weight = 1.0  # of each decision in the loss

    @abstractmethod
    def gold(self, row: Row) -> Any:
        """The row's label as the task uses it, or an error that names the row."""

    def targets(self, example: Example) -> list[Sequence[float]]:
        """For each group of `decisions`, the right alternatives, or a regression's number."""
        return [[self.gold(example.row)]]

    @abstractmethod
    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        """The few numbers from one row that `scores` needs."""

    @abstractmethod
    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """The metrics, from all tallies as [numbers in a tally, rows]."""

    def losses(self, scores: Tensor, gold: Tensor) -> Tensor:
        """One for each decision."""
        return -scores.log_softmax(1).gather(1, gold.long()[:, None])[:, 0]

    def loss(self, example: Example, logits: Sequence[Tensor]) -> tuple[Tensor, int]:
        """The example's summed loss, and its number of labels."""
        targets = self.targets(example)
        sums = [
            self.losses(scores.float(), scores.float().new_tensor(gold)).sum()
            for scores, gold in zip(self.decisions(example, logits), targets, strict=True)
        ]
        return self.weight * sum(sums[1:], sums[0]), self.count_labels(targets)

    def count_labels(self, targets: Sequence[Sequence[float]]) -> int:
        return sum(max(1, round(self.weight * len(gold))) for gold in targets)

    def label(self, row: Row) -> Any:
        assert self.columns.label is not None
        cell = row.cells[self.columns.label]
        cell = stripped(cell) if isinstance(cell, str) else cell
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


ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 2048, 1 << 19
T = TypeVar("T")
log = logging.getLogger(__name__)


def chunks(task: Task, rows: Iterable[Row]) -> Iterator[list[Example]]:
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += sum(len(str(cell)) for cell in row.cells)
        if len(chunk) == ROWS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
            yield task.examples(chunk)
            chunk, characters = [], 0
    if chunk:
        yield task.examples(chunk)


def pieces_of(examples: Sequence[Example]) -> list[Piece]:
    return [piece for example in examples for piece in example.pieces]


def by_example(examples: Sequence[Example], by_piece: dict[int, T]) -> list[list[T]]:
    """Groups values whose keys are indices into `pieces_of(examples)`."""
    in_order = (by_piece[index] for index in range(len(by_piece)))
    return [list(islice(in_order, len(example.pieces))) for example in examples]


def note_cuts(cut: int, rows: int, tokenizer: PairTokenizer) -> None:
    if cut:
        side = "beginning" if tokenizer.cuts_left else "end"
        log.warning(
            f"{cut:,} of {rows:,} rows were too long for {tokenizer.limit} tokens, and lost the "
            f"{side} of their longer text."
        )
