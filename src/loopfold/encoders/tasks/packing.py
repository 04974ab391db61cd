"""Labelled examples as a few tensors, so that a training step does nothing row by row.

For a GPU every size is rounded up. Then few shapes occur, and each can have its CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.tasks.examples import by_example, pieces_of
from loopfold.encoders.tasks.running import Inputs, batch_inputs, batches
from loopfold.encoders.tasks.task import Example, LabelledTask
from loopfold.models.encoder import Encoder

CPU = torch.device("cpu")
LENGTH_STEP = 32


class Packed(NamedTuple):
    inputs: list[Inputs]  # for each call of the model
    places: Tensor  # [decisions, alternatives]: indices into all calls' flat logits; -1 pads
    gold: Tensor  # [decisions]
    weights: Tensor  # [decisions], and 0 for padding
    pieces: Tensor  # how many of the input sequences are not padding
    units: Tensor  # how many labels there are


def pack(model: Encoder, task: LabelledTask, examples: Sequence[Example]) -> Packed:
    pieces, is_rounded = pieces_of(examples), rounds_shapes(model)
    if is_rounded:
        calls = [(list(range(len(pieces))), _rounded(pieces, task.tokenizer.limit))]
    else:
        calls = list(batches(pieces, CPU, training=True))

    # Number all the logits, and let the task select from those numbers.
    numbered: dict[int, Tensor] = {}
    first = 0
    for indices, (ids, _, _) in calls:
        shape = *ids.shape[: 2 if task.head.per_token else 1], task.head.outputs(0)
        numbers = torch.arange(first, first + math.prod(shape)).view(shape)
        numbered.update(zip(indices, numbers, strict=False))
        first += numbers.numel()
    groups, targets = [], []
    for example, own in zip(examples, by_example(examples, numbered), strict=True):
        groups += task.decisions(example, own)
        targets += task.targets(example)

    gold = [float(value) for group in targets for value in group]
    decisions, alternatives = len(gold), max(group.shape[1] for group in groups)
    if is_rounded:
        decisions, alternatives = _power_of_two(decisions), _power_of_two(alternatives)
    places, start = torch.full((decisions, alternatives), -1), 0
    places[:, 0] = 0  # a padded decision needs one alternative, or its softmax would be NaN
    for group in groups:
        places[start : start + len(group), : group.shape[1]] = group
        start += len(group)
    padding = [0.0] * (decisions - len(gold))
    return Packed(
        [inputs for _, inputs in calls],
        places,
        gold=torch.tensor(gold + padding),
        weights=torch.tensor([task.weight] * len(gold) + padding),
        pieces=torch.tensor(len(pieces)),
        units=torch.tensor(task.count_labels(targets)),
    )


def rounds_shapes(model: Encoder) -> bool:
    return not model.input.embedding.weight.is_cpu


def _rounded(pieces: Sequence[Piece], limit: int) -> Inputs:
    longest = max(len(piece.ids) for piece in pieces)
    step = max(LENGTH_STEP, _power_of_two(longest) // 4)
    empty = [Piece([], None, 0)] * (-len(pieces) % 8)
    return batch_inputs([*pieces, *empty], CPU, min(limit, longest + -longest % step))


def _power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
