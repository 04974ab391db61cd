"""The objective of an encoder with a task."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.config.schedule import Loops
from loopfold.data.files.rows import Row
from loopfold.encoders.tasks.packing import Packed, pack
from loopfold.encoders.tasks.running import Scorer, outputs, served
from loopfold.encoders.tasks.task import LabelledTask
from loopfold.models.encoder import Encoder
from loopfold.nn.block import Block
from loopfold.training.objective import Loss, Objective


class LabelledRows(NamedTuple):
    task: LabelledTask
    rows: Sequence[Row]


class LabelledBatch(NamedTuple):
    packed: Packed
    loops: Loops


class FineTuning(Objective):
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

    def rate_shares(self) -> dict[Tensor, float]:
        """Each block learns more slowly than the next one, and the input map most slowly."""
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
        for example, logits in served(self.model, *self.valid_part):
            loss, over = task.loss(example, logits)
            total, count = total + float(loss), count + over
            scorer.add(task, example, logits)
        return {"loss": total / count, **scorer.scores(task)}

    def ranking_score(self, scores: dict[str, float]) -> float:
        """A classifier's loss rises as it grows surer, often while its answers still improve."""
        shares = [scores[name] for name in ("accuracy", "exact_match", "f1") if name in scores]
        return -sum(shares) if shares else scores["loss"]
