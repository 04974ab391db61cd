"""Labelled examples as a few tensors, so that a training step does nothing row by row.

For a GPU every size is rounded up. Then few shapes occur, and a step can be recorded for each.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.data.batching import Inputs, Limits, Row, batch_inputs, by_length
from loopfold.encoders.tasks.task import Example, LabelledTask
from loopfold.models.encoder import Encoder

CPU = torch.device("cpu")
LENGTH_STEP = 32


class Packed(NamedTuple):
    inputs: list[Inputs]  # for each call of the model
    places: Tensor  # [decisions, alternatives], in all the calls' flat logits; -1 is padding
    gold: Tensor  # [decisions]
    weights: Tensor  # [decisions], and 0 for padding
    pieces: Tensor  # how many rows of the inputs are real
    units: Tensor  # how many labels there are


def pack(model: Encoder, task: LabelledTask, examples: Sequence[Example]) -> Packed:
    rows = [(piece.ids, piece.types) for example in examples for piece in example.pieces]
    is_rounded = rounds_shapes(model)
    if is_rounded:
        groups, inputs = [list(range(len(rows)))], [_rounded(rows, task.tokenizer.limit)]
    else:
        groups = list(by_length([len(ids) for ids, _ in rows], Limits.of(CPU, training=True)))
        inputs = [batch_inputs([rows[index] for index in group], CPU) for group in groups]

    places_of: dict[int, Tensor] = {}
    first = 0
    for group, (ids, _, _) in zip(groups, inputs, strict=True):
        shape = *ids.shape[: 2 if task.head.per_token else 1], task.head.outputs(0)
        numbers = torch.arange(first, first + math.prod(shape)).view(shape)
        places_of.update(zip(group, numbers, strict=False))
        first += numbers.numel()
    in_order = (places_of[index] for index in range(len(rows)))
    parts = [
        part
        for example in examples
        for part in task.decisions(example, [next(in_order) for _ in example.pieces])
    ]

    decisions = sum(len(part.gold) for part in parts)
    alternatives = max(part.scores.shape[1] for part in parts)
    if is_rounded:
        decisions, alternatives = _power_of_two(decisions), _power_of_two(alternatives)
    places, start = torch.full((decisions, alternatives), -1), 0
    places[:, 0] = 0  # a softmax over nothing would not be a number
    for part in parts:
        places[start : start + len(part.gold), : part.scores.shape[1]] = part.scores
        start += len(part.gold)
    padding = [0.0] * (decisions - start)
    return Packed(
        inputs,
        places,
        gold=torch.tensor([float(value) for part in parts for value in part.gold] + padding),
        weights=torch.tensor([part.weight for part in parts for _ in part.gold] + padding),
        pieces=torch.tensor(len(rows)),
        units=torch.tensor(sum(part.units for part in parts)),
    )


def rounds_shapes(model: Encoder) -> bool:
    return not model.input.embedding.weight.is_cpu


def _rounded(rows: Sequence[Row], limit: int) -> Inputs:
    longest = max(len(ids) for ids, _ in rows)
    step = max(LENGTH_STEP, _power_of_two(longest) // 4)
    empty: list[Row] = [([], None)] * (-len(rows) % 8)
    return batch_inputs([*rows, *empty], CPU, min(limit, longest + -longest % step))


def _power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
