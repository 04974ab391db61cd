"""The objective of fine-tuning.

A batch of labelled examples is packed into a few tensors, so that a step does nothing row by row.
For a GPU every size is rounded up. Then few shapes occur, and each can have its CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.config.schedule import Loops
from loopfold.data.tables.rows import Row
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.tasks.inference import Inputs, batch_inputs, batches, infer_rows, outputs
from loopfold.encoders.tasks.task import Example, LabelledTask, Scorer, by_example, pieces_of
from loopfold.models.encoder import Encoder
from loopfold.nn.block import Block
from loopfold.training.objective import Loss, Objective

CPU = torch.device("cpu")
LENGTH_STEP = 32


class Packed(NamedTuple):
    """Holds a batch of labelled examples as tensors."""

    inputs: list[Inputs]  # for each call of the model
    places: Tensor  # [decisions, alternatives]: indices into all calls' flat logits; -1 pads
    gold: Tensor  # [decisions]
    weights: Tensor  # [decisions], and 0 for padding
    pieces: Tensor  # how many of the input sequences are not padding
    units: Tensor  # how many labels there are


def pack(model: Encoder, task: LabelledTask, examples: Sequence[Example]) -> Packed:
    """Batches the examples, and records where each decision's logits will be in the outputs."""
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


class LabelledRows(NamedTuple):
    """Holds some of a file's rows, with the task that reads them."""

    task: LabelledTask
    rows: Sequence[Row]


class LabelledBatch(NamedTuple):
    packed: Packed
    loops: Loops


class FineTuning(Objective):
    """Trains an encoder and its head on labelled rows."""

    model: Encoder
    unit = "labels"
    is_regular, shapes = False, "few"  # rows are batched by their length

    def __init__(
        self,
        model: Encoder,
        train: LabelledRows,
        valid: LabelledRows,
        batch_size: int,
        seed: int,
        layer_decay: float,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.train_part, self.valid_part, self.layer_decay = train, valid, layer_decay
        self.distinct_examples = len(train.rows)

    def lr_multipliers(self) -> dict[Tensor, float]:
        """Each block learns more slowly than the next one, and the embeddings most slowly."""
        layers = [self.model.input, *(m for m in self.model.modules() if isinstance(m, Block))]
        return {
            weight: self.layer_decay ** (len(layers) - depth)
            for depth, layer in enumerate(layers)
            for weight in layer.parameters()
        }

    def batch(self, step: int, indices: range) -> LabelledBatch:
        task, all_rows = self.train_part
        chosen = [all_rows[place] for place in self.shuffled(step, indices, len(all_rows))]
        return LabelledBatch(pack(self.model, task, task.examples(chosen)), self.loops_at(step))

    def forward(self, batch: LabelledBatch) -> Loss:
        packed = batch.packed
        found = [outputs(self.model, *inputs, batch.loops) for inputs in packed.inputs]
        logits = torch.cat([own.flatten() for own, _ in found]).float()
        scores = logits.index_select(0, packed.places.clamp_min(0).flatten())
        scores = scores.view_as(packed.places).masked_fill(packed.places < 0, -torch.inf)
        total = (self.train_part.task.losses(scores, packed.gold) * packed.weights).sum()
        aux_loss = sum(mean * len(own) for own, mean in found) / packed.pieces
        return Loss(total, packed.units, aux_loss * packed.units)

    def validate(self, micro_batch: int) -> dict[str, float]:
        task, scorer, total, count = self.valid_part.task, Scorer(), 0.0, 0
        for example, logits in infer_rows(self.model, *self.valid_part):
            loss, over = task.loss(example, logits)
            total, count = total + float(loss), count + over
            scorer.add(task, example, logits)
        return {"loss": total / count, **scorer.scores(task)}

    def ranking_score(self, scores: dict[str, float]) -> float:
        """Prefers the task's metrics to the loss, which often rises while they still improve."""
        shares = [scores[name] for name in ("accuracy", "exact_match", "f1") if name in scores]
        return -sum(shares) if shares else scores["loss"]
