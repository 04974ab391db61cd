"""Runs a task's examples through an encoder, in padded batches of similar length."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.config.schedule import Loops
from loopfold.data.batching import Limits, by_length, padded
from loopfold.data.tables.rows import Row
from loopfold.encoders.int8_graph import Int8Graph
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.tasks.task import Example, Task, by_example, pieces_of, with_logits
from loopfold.kernels.gpu.graphs import to_device
from loopfold.models.encoder import Encoder
from loopfold.nn.module_tools import evaluating
from loopfold.nn.stage import Trace

Inputs = tuple[Tensor, Tensor | None, Tensor | None]  # ids, attention mask and token types
Runnable = Encoder | Int8Graph


def batches(
    pieces: Sequence[Piece], device: torch.device, training: bool
) -> Iterator[tuple[list[int], Inputs]]:
    """Yields batches of similar length, each with the indices of its pieces."""
    lengths = [len(piece.ids) for piece in pieces]
    for indices in by_length(lengths, Limits.of(device.type, training)):
        yield indices, batch_inputs([pieces[index] for index in indices], device)


def batch_inputs(pieces: Sequence[Piece], device: torch.device, size: int = 1) -> Inputs:
    """Returns one batch, padded to its longest piece or to `size`, whichever is more."""
    ids, types = [piece.ids for piece in pieces], [piece.types or [] for piece in pieces]
    lengths = np.array(list(map(len, ids)))
    size, mask = max(size, lengths.max()), None
    if lengths.min() < size:
        mask = to_device(np.arange(size) < lengths[:, None], device)
    typed = to_device(padded(types, size), device) if any(types) else None
    return to_device(padded(ids, size), device), mask, typed


class PieceOutput(NamedTuple):
    """Holds what an encoder computes for one input sequence."""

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
    """Returns a batch's logits, or embeddings if there is no task, and its balancing loss."""
    types = None if model.encoder_config.token_types == 1 else types  # RoBERTa has only one type
    if model.encoder_config.task_head() is None:
        out = model.encode(ids, mask, types, loops, trace=trace)
        return out.pooled.clone(), out.aux_loss  # a view would keep all the states alive
    out = model(ids, mask, types, loops, trace=trace)
    return out.logits, out.aux_loss


def read_examples(
    model: Encoder, examples: Sequence[Example], visits: int = 0, loops: Loops = None
) -> list[list[PieceOutput]]:
    """Returns the logits of each example's pieces, and their states after the last `visits`."""
    pieces, found = pieces_of(examples), dict[int, PieceOutput]()
    for indices, inputs in batches(pieces, model.device, torch.is_grad_enabled()):
        trace = Trace() if visits else None
        logits, _ = outputs(model, *inputs, loops, trace)
        found |= {index: PieceOutput(own, []) for index, own in zip(indices, logits, strict=True)}
        for visit in trace.visits[-visits:] if trace else ():
            for index, state in zip(indices, visit.state, strict=True):
                length = model.encoder_config.states(len(pieces[index].ids), visit.step.stride)
                found[index].states.append(state[: max(1, length)])
    return by_example(examples, found)


def infer(model: Runnable, examples: Sequence[Example], loops: Loops = None) -> list[list[Tensor]]:
    """Returns the logits of each example's pieces, in eval mode and without gradients."""
    if isinstance(model, Int8Graph):
        return [list(map(torch.from_numpy, own)) for own in model.run_examples(examples)]
    with evaluating(model) if model.training else torch.no_grad():
        found = read_examples(model, examples, loops=loops)
    return [[piece.logits for piece in own] for own in found]


def infer_rows(
    model: Runnable, task: Task, rows: Iterable[Row]
) -> Iterator[tuple[Example, list[Tensor]]]:
    """Yields each row's example with its logits, in bounded memory."""
    return with_logits(partial(infer, model), task, rows)
