"""Runs a task's rows through an encoder, a bounded number at a time."""

import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.config.encoder import Head
from loopfold.config.schedule import Loops
from loopfold.data.batching import Limits, run_rows
from loopfold.data.files.rows import Row
from loopfold.encoders.pair_tokenizer import PairTokenizer, Piece
from loopfold.encoders.tasks.answering import AnswerQuestions
from loopfold.encoders.tasks.choosing import Choose
from loopfold.encoders.tasks.roles import Columns
from loopfold.encoders.tasks.tagging import Tag
from loopfold.encoders.tasks.task import Example, LabelledTask, Task
from loopfold.encoders.tasks.texts import Classify, Embed, Regress
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.nn.decoding.causal import evaluating
from loopfold.nn.stage import Trace

log = logging.getLogger(__name__)

ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 2048, 1 << 19  # that are sorted by length together

_LABELLED: dict[str, type[LabelledTask]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "answer": AnswerQuestions,
    "choose": Choose,
}


def labelled_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> LabelledTask:
    return _LABELLED[columns.task](columns, head, tokenizer)


def any_task(columns: Columns, head: Head | None, tokenizer: PairTokenizer) -> Task:
    return _LABELLED.get(columns.task, Embed)(columns, head, tokenizer)


def chunks(task: Task, rows: Iterable[Row]) -> Iterator[list[Example]]:
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += sum(map(len, row.cells))
        if len(chunk) == ROWS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
            yield task.examples(chunk)
            chunk, characters = [], 0
    if chunk:
        yield task.examples(chunk)


class PieceOutput(NamedTuple):
    """What a model made of one piece."""

    logits: Tensor
    states: list[Tensor]  # the real ones, after each of the last visits


def outputs(
    model: Encoder,
    ids: Tensor,
    mask: Tensor | None,
    types: Tensor | None,
    loops: Loops = None,
    trace: Trace | None = None,
) -> tuple[Tensor, Tensor]:
    """A batch's logits, or embeddings if there is no task, and its balancing loss."""
    head = model.settings.head
    types = None if model.settings.token_types == 1 else types  # RoBERTa knows no second
    if head is None or head.pretrains:
        out = model.encode(ids, mask, types, loops, trace=trace)
        return out.pooled.clone(), out.aux_loss  # a view would keep all the states alive
    out = model(ids, mask, types, loops, trace=trace)
    return out.logits, out.aux_loss


def run_examples(
    model: Encoder, examples: Sequence[Example], loops: Loops
) -> tuple[list[list[Tensor]], Tensor]:
    """The `outputs` for each piece of each example, and the balancing loss."""
    return _by_example(model, examples, partial(outputs, model, loops=loops))


def read_examples(
    model: Encoder, examples: Sequence[Example], visits: int
) -> list[list[PieceOutput]]:
    """The same with the states after so many last visits."""

    def forward(ids: Tensor, mask: Tensor | None, types: Tensor | None) -> tuple[Any, Tensor]:
        logits, aux_loss = outputs(model, ids, mask, types, trace=(trace := Trace()))
        last = [(v.state.unbind(), v.step.stride) for v in trace.visits[::-1][:visits][::-1]]
        states = ([(own[row], stride) for own, stride in last] for row in range(len(ids)))
        return zip(logits, states, strict=True), aux_loss

    def without_padding(
        piece: Piece, found: tuple[Tensor, list[tuple[Tensor, int]]]
    ) -> PieceOutput:
        logits, states = found
        count = partial(model.settings.states, len(piece.ids))
        return PieceOutput(logits, [state[: max(1, count(stride))] for state, stride in states])

    by_example = zip(examples, _by_example(model, examples, forward)[0], strict=True)
    return [list(map(without_padding, example.pieces, found)) for example, found in by_example]


def _by_example(
    model: Encoder, examples: Sequence[Example], forward: Callable[..., tuple[Any, Tensor]]
) -> tuple[list[list[Any]], Tensor]:
    device = model.input.embedding.weight.device
    rows = [(piece.ids, piece.types) for example in examples for piece in example.pieces]
    results, aux_loss = run_rows(forward, rows, device, Limits.of(device, torch.is_grad_enabled()))
    left: Iterator[Any] = iter(results)
    return [list(islice(left, len(example.pieces))) for example in examples], aux_loss


def served(
    model: Encoder, task: Task, rows: Iterable[Row], loops: Loops = None
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Every row in turn, with its logits."""
    for examples in chunks(task, rows):
        with evaluating(model):
            logits, _ = run_examples(model, examples, loops)
        for example, own in zip(examples, logits, strict=True):
            require(
                own[0].isfinite().all(),
                f"the model's output for {task.columns.file.path}, {example.row.place} is not "
                "finite; its weights have diverged",
            )
            yield example, own


class Scorer:
    """Keeps a few numbers for each row."""

    def __init__(self) -> None:
        self.tallies, self.rows = array("d"), 0

    def add(self, task: LabelledTask, example: Example, logits: list[Tensor]) -> None:
        self.tallies.extend(task.tally(example, task.answer(example, logits)))
        self.rows += 1

    def scores(self, task: LabelledTask) -> dict[str, float]:
        return task.scores(np.array(self.tallies).reshape(self.rows, -1).T)


def check_rows(parts: Sequence[tuple[Task, Sequence[Row]]], to_train: bool = True) -> int:
    """Refuses a bad row before any long work. Gives the length that nine in ten keep to."""
    cut, lengths = 0, []
    for task, rows in parts:
        for examples in chunks(task, rows):
            for example in examples:
                if to_train and isinstance(task, LabelledTask):
                    task.check(example)
                cut += example.cut
                lengths.append(example.tokens)
    note_cuts(cut, len(lengths), parts[0][0].tokenizer)
    return max(1, sorted(lengths)[len(lengths) * 9 // 10])


def note_cuts(cut: int, rows: int, tokenizer: PairTokenizer) -> None:
    if cut:
        log.warning(
            "%s of %s rows were too long for %d tokens, and lost the end of their longer text.",
            *(f"{cut:,}", f"{rows:,}", tokenizer.limit),
        )
