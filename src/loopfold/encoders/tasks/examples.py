"""The task for some columns, and its rows as examples, a bounded number at a time."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from loopfold.config.encoder import Head
from loopfold.data.tables.rows import Row
from loopfold.encoders.pair_tokenizer import PairTokenizer, Piece
from loopfold.encoders.tasks.answering import AnswerQuestions
from loopfold.encoders.tasks.choosing import Choose
from loopfold.encoders.tasks.roles import Columns
from loopfold.encoders.tasks.tagging import Tag
from loopfold.encoders.tasks.task import Example, LabelledTask, Task
from loopfold.encoders.tasks.texts import Classify, Embed, MultiLabel, Regress

log = logging.getLogger(__name__)

ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 2048, 1 << 19  # in a chunk, which is sorted by length

T = TypeVar("T")
_LABELLED: dict[str, type[LabelledTask]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "answer": AnswerQuestions,
    "choose": Choose,
}


def labelled_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> LabelledTask:
    kind = MultiLabel if head and head.multi_label else _LABELLED[columns.task]
    return kind(columns, head, tokenizer)


def any_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> Task:
    return (Embed if columns.task == "embed" else labelled_task)(columns, head, tokenizer)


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
