"""The interface of a task, which fine-tuning, `predict`, `eval` and `shrink` share.

A row of a file becomes an `Example`, which has one or more input sequences, its pieces. The model
gives logits for each piece, and the task decodes those into an answer. Decoding is in numpy, so
that an int8 model runs without importing torch.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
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

log = logging.getLogger(__name__)

ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 2048, 1 << 19  # in a chunk, which is batched by length

Answer = dict[str, Any]  # by the name of its column in the output
Arrays = Sequence[np.ndarray]  # the logits of an example's pieces
T = TypeVar("T")
Run = Callable[[Sequence["Example"]], list[list[T]]]  # gives the logits of each example's pieces


def joined(parts: Sequence[Any]) -> Any:
    """Concatenates arrays or tensors."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import torch

    return torch.cat(list(parts))


def as_array(logits: Tensor | np.ndarray) -> np.ndarray:
    """Copies a tensor to the CPU, in float32. An array is returned as it is."""
    return logits if isinstance(logits, np.ndarray) else logits.detach().float().cpu().numpy()


def softmax(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -scores))


@dataclass
class Example:
    """Holds one row, and the token sequences that the model reads for it."""

    row: Row
    pieces: list[Piece]  # one, or one for each choice or window
    cut: bool = False  # whether a text was truncated
    notes: Any = None  # what the task needs to map logits back to words or characters

    @property
    def tokens(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)


class Task(ABC):
    """Turns a file's rows into examples, and the logits of an example's pieces into an answer."""

    def __init__(self, columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> None:
        self.columns, self.tokenizer = columns, tokenizer
        self.head = head or Head(task="regress")
        self.labels = Labels(self.head.labels)

    def learn_head(self) -> dict[str, Any]:
        """Returns the fields of `Head` that the training file decides, such as its labels."""
        return {}

    @abstractmethod
    def examples(self, rows: Sequence[Row]) -> list[Example]:
        """Tokenizes the rows."""

    @abstractmethod
    def decode(self, example: Example, logits: Arrays) -> Answer:
        """Returns the prediction and its confidence, as `loopfold predict` gives them."""

    def decode_in_full(self, example: Example, logits: Arrays) -> Answer:
        """Adds what only a `Pipeline` gives: every probability, and offsets into the text."""
        return self.decode(example, logits)

    def answer(self, example: Example, logits: Sequence[Tensor | np.ndarray]) -> Answer:
        """Decodes logits that may be tensors."""
        return self.decode(example, list(map(as_array, logits)))

    def decisions(self, example: Example, logits: Sequence[Any]) -> list[Any]:
        """Returns the logits in groups [decisions, alternatives], with a softmax for each decision.

        It may only select and reshape, because `pack` passes indices in place of logits.
        """
        return [joined(logits)[None]]

    def cells(self, answer: Answer) -> Answer:
        """Returns the answer as cells of a CSV file."""
        return answer

    def text(self, row: Row, column: int) -> str:
        """Returns a cell's tidied text, and refuses a cell that holds anything else."""
        cell = row.cells[column]
        require(isinstance(cell, str), f"{self.columns.file.place(row, column)} is not a text")
        return tidy(cell)

    def tokens(self, rows: Sequence[Row], column: int) -> list[list[int]]:
        """Returns the token ids of each row's text in this column."""
        prefix = self.tokenizer.prefix if column == self.columns.texts[0] else ""
        return self.tokenizer.leading_ids([prefix + self.text(row, column) for row in rows])

    def paired(self, row: Row, prompt: str, others: Sequence[str]) -> Example:
        """Returns an example with a piece for each of the others, which follows the prompt."""
        first, *rest = self.tokenizer.leading_ids([prompt, *others])
        pieces, cuts = zip(*(self.tokenizer.fit(first, ids) for ids in rest), strict=True)
        return Example(row, list(pieces), any(cuts))

    def require_finite(self, example: Example, logits: Sequence[Any]) -> None:
        """Refuses NaN or infinite logits, in arrays or in tensors."""
        require(
            (abs(logits[0]) < np.inf).all(),
            f"the model's output for {self.columns.file.path}, {example.row.place} is not finite; "
            "its weights have diverged",
        )


class LabelledTask(Task):
    """A task that can be trained and scored, since its rows may have labels."""

    weight = 1.0  # of each decision in the loss

    @abstractmethod
    def gold(self, row: Row) -> Any:
        """Returns the row's label as the task uses it. A bad one raises an error with its place."""

    def check_labels(self) -> None:
        """Refuses the file's first bad label, if it has one."""
        for row in self.columns.file:
            self.gold(row)

    def targets(self, example: Example) -> list[Sequence[float]]:
        """Returns the right alternatives for each group of `decisions`, or a number to predict."""
        return [[self.gold(example.row)]]

    @abstractmethod
    def tally(self, example: Example, answer: Answer) -> tuple[float, ...]:
        """Returns the few numbers from one row that `scores` needs."""

    @abstractmethod
    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Returns the metrics, from all tallies as [numbers in a tally, rows]."""

    def score(self, name: str, tallies: np.ndarray) -> float:
        """Returns one of the `scores`. A bootstrap calls this thousands of times."""
        return self.scores(tallies)[name]

    def losses(self, scores: Tensor, gold: Tensor) -> Tensor:
        """Returns the loss of each decision, from its logits [decisions, alternatives]."""
        return -scores.log_softmax(1).gather(1, gold.long()[:, None])[:, 0]

    def loss(self, example: Example, logits: Sequence[Tensor]) -> tuple[Tensor, int]:
        """Returns the example's summed loss, and its number of labels."""
        targets = self.targets(example)
        sums = [
            self.losses(scores.float(), scores.float().new_tensor(gold)).sum()
            for scores, gold in zip(self.decisions(example, logits), targets, strict=True)
        ]
        return self.weight * sum(sums[1:], sums[0]), self.count_labels(targets)

    def count_labels(self, targets: Sequence[Sequence[float]]) -> int:
        """Returns the count that the summed loss is divided by."""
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


class Scorer:
    """Collects each row's tally, so that a file of any size can be scored."""

    def __init__(self) -> None:
        self.tallies, self.rows = array("d"), 0

    def add(self, task: LabelledTask, example: Example, logits: Sequence[Any]) -> None:
        self.tallies.extend(task.tally(example, task.answer(example, logits)))
        self.rows += 1

    def scores(self, task: LabelledTask) -> dict[str, float]:
        return task.scores(np.array(self.tallies).reshape(self.rows, -1).T)


def chunks(task: Task, rows: Iterable[Row]) -> Iterator[list[Example]]:
    """Yields the rows as examples, a bounded number at a time."""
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


def with_logits(run: Run[T], task: Task, rows: Iterable[Row]) -> Iterator[tuple[Example, list[T]]]:
    """Yields each row's example with the logits that `run` gives it, in bounded memory."""
    for examples in chunks(task, rows):
        for example, logits in zip(examples, run(examples), strict=True):
            task.require_finite(example, logits)
            yield example, logits


def pieces_of(examples: Sequence[Example]) -> list[Piece]:
    """Returns the pieces of all the examples, in order."""
    return [piece for example in examples for piece in example.pieces]


def by_example(examples: Sequence[Example], by_piece: dict[int, T]) -> list[list[T]]:
    """Groups values whose keys are indices into `pieces_of(examples)`."""
    in_order = (by_piece[index] for index in range(len(by_piece)))
    return [list(islice(in_order, len(example.pieces))) for example in examples]


def check_rows(parts: Sequence[tuple[Task, Sequence[Row]]], to_train: bool = True) -> int:
    """Refuses a bad row before any long work, and returns the 90th percentile of the lengths."""
    cut, lengths = 0, []
    for task, rows in parts:
        for examples in chunks(task, rows):
            for example in examples:
                if to_train and isinstance(task, LabelledTask):
                    task.targets(example)
                cut += example.cut
                lengths.append(example.tokens)
    note_cuts(cut, len(lengths), parts[0][0].tokenizer)
    return max(1, sorted(lengths)[len(lengths) * 9 // 10])


def note_cuts(cut: int, rows: int, tokenizer: PairTokenizer) -> None:
    """Warns if any rows were truncated."""
    if cut:
        side = "beginning" if tokenizer.cuts_left else "end"
        log.warning(
            f"{cut:,} of {rows:,} rows were too long for {tokenizer.limit} tokens, and lost the "
            f"{side} of their text (of a pair, the longer one)."
        )
