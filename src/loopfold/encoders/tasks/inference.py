"""Runs a task's rows through an encoder, a bounded number at a time."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.config.schedule import Loops
from loopfold.data.batching import Limits, by_length, padded
from loopfold.data.tables.rows import Row
from loopfold.encoders.int8_graph import Int8Graph
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.tasks.task import (
    Example,
    LabelledTask,
    Task,
    by_example,
    chunks,
    note_cuts,
    pieces_of,
)
from loopfold.errors import require
from loopfold.kernels.gpu.graphs import to_device
from loopfold.models.encoder import Encoder
from loopfold.nn.module_tools import evaluating
from loopfold.nn.stage import Trace

Inputs = tuple[Tensor, Tensor | None, Tensor | None]  # ids, attention mask and token types


def batches(
    pieces: Sequence[Piece], device: torch.device, training: bool
) -> Iterator[tuple[list[int], Inputs]]:
    """Batches of similar length, each with the indices of its pieces."""
    for indices in by_length(
        [len(piece.ids) for piece in pieces], Limits.of(device.type, training)
    ):
        yield indices, batch_inputs([pieces[index] for index in indices], device)


def batch_inputs(pieces: Sequence[Piece], device: torch.device, size: int = 1) -> Inputs:
    """Padded to the longest piece, or to `size` if that is more."""
    ids, types = [piece.ids for piece in pieces], [piece.types or [] for piece in pieces]
    lengths = np.array(list(map(len, ids)))
    size, mask = max(size, lengths.max()), None
    if lengths.min() < size:
        mask = to_device(np.arange(size) < lengths[:, None], device)
    typed = to_device(padded(types, size), device) if any(types) else None
    return to_device(padded(ids, size), device), mask, typed


class PieceOutput(NamedTuple):
    logits: Tensor
    states: list[Tensor]  # [sequence, width] without padding, after each of the last visits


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
    types = None if model.settings.token_types == 1 else types  # RoBERTa has only one type
    if head is None or head.pretrains:
        out = model.encode(ids, mask, types, loops, trace=trace)
        return out.pooled.clone(), out.aux_loss  # a view would keep all the states alive
    out = model(ids, mask, types, loops, trace=trace)
    return out.logits, out.aux_loss


def read_examples(
    model: Encoder, examples: Sequence[Example], visits: int = 0, loops: Loops = None
) -> list[list[PieceOutput]]:
    """The `outputs` of each example's pieces, and their hidden states after the last `visits`."""
    pieces, device = pieces_of(examples), model.input.embedding.weight.device
    found: dict[int, PieceOutput] = {}
    for indices, inputs in batches(pieces, device, torch.is_grad_enabled()):
        trace = Trace() if visits else None
        logits, _ = outputs(model, *inputs, loops, trace)
        found |= {index: PieceOutput(own, []) for index, own in zip(indices, logits, strict=True)}
        for visit in trace.visits[-visits:] if trace else ():
            for index, state in zip(indices, visit.state, strict=True):
                length = model.settings.states(len(pieces[index].ids), visit.step.stride)
                found[index].states.append(state[: max(1, length)])
    return by_example(examples, found)


def run_examples(
    model: Encoder | Int8Graph, examples: Sequence[Example], loops: Loops
) -> list[list[Tensor]]:
    """The logits of each example's pieces."""
    if isinstance(model, Int8Graph):
        return [list(map(torch.from_numpy, own)) for own in model.run_examples(examples)]
    return [[piece.logits for piece in own] for own in read_examples(model, examples, loops=loops)]


def served(
    model: Encoder | Int8Graph, task: Task, rows: Iterable[Row], loops: Loops = None
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Every row in turn, with its logits."""
    for examples in chunks(task, rows):
        yield from zip(examples, checked_logits(model, task, examples, loops), strict=True)


def checked_logits(
    model: Encoder | Int8Graph, task: Task, examples: Sequence[Example], loops: Loops = None
) -> list[list[Tensor]]:
    with nullcontext() if isinstance(model, Int8Graph) else evaluating(model):
        logits = run_examples(model, examples, loops)
    for example, own in zip(examples, logits, strict=True):
        require(
            own[0].isfinite().all(),
            f"the model's output for {task.columns.file.path}, {example.row.place} is not "
            "finite; its weights have diverged",
        )
    return logits


class Scorer:
    """Collects each row's tally, so that a file of any size can be scored."""

    def __init__(self) -> None:
        self.tallies, self.rows = array("d"), 0

    def add(self, task: LabelledTask, example: Example, logits: list[Tensor]) -> None:
        self.tallies.extend(task.tally(example, task.answer(example, logits)))
        self.rows += 1

    def scores(self, task: LabelledTask) -> dict[str, float]:
        return task.scores(np.array(self.tallies).reshape(self.rows, -1).T)


def check_rows(parts: Sequence[tuple[Task, Sequence[Row]]], to_train: bool = True) -> int:
    """Refuses a bad row before any long work. Returns the 90th percentile of the lengths."""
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
