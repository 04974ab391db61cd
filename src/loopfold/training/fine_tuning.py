"""The objective of an encoder with a task."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from loopfold.config.schedule import Loops, draw_loops
from loopfold.data.rows import Row
from loopfold.data.windows import mix, permute
from loopfold.models.encoder import Encoder
from loopfold.tasks.running import Scorer, run_examples, served
from loopfold.tasks.task import Example, LabelledTask
from loopfold.training.objective import Loss, Objective


class Part(NamedTuple):
    task: LabelledTask
    rows: Sequence[Row]


class _Batch(NamedTuple):
    examples: list[Example]
    loops: Loops


class FineTuning(Objective):
    model: Encoder
    metric = "loss"
    unit = "labels"
    is_regular = False  # rows are batched by their length

    def __init__(
        self,
        model: Encoder,
        train: Part,
        valid: Part,
        batch_size: int,
        seed: int,
        layer_decay: float,
    ) -> None:
        super().__init__()
        self.model, self.batch_size, self.seed = model, batch_size, seed
        self.train_part, self.valid_part, self.layer_decay = train, valid, layer_decay
        self.distinct_rows = len(train.rows)

    def rate_shares(self) -> dict[Tensor, float]:
        """Each block learns more slowly than the next, and the input map more than the first."""
        layers: list[nn.Module] = [self.model.input]
        layers += [
            block
            for stage in self.model.trunk.stages
            for block in stage.get_submodule("blocks").children()
        ]
        return {
            weight: self.layer_decay ** (len(layers) - depth)
            for depth, layer in enumerate(layers)
            for weight in layer.parameters()
        }

    def batch(self, step: int, rows: range) -> _Batch:
        task, all_rows = self.train_part
        turns = (divmod(step * self.batch_size + row, len(all_rows)) for row in rows)
        chosen = [
            all_rows[permute(turn, len(all_rows), mix(self.seed, epoch))] for epoch, turn in turns
        ]
        return _Batch(task.examples(chosen), draw_loops(self.model.config, mix(self.seed, step)))

    def forward(self, batch: _Batch) -> Loss:
        logits, aux_loss = run_examples(self.model, *batch)
        losses, counts = zip(*map(self.train_part.task.loss, batch.examples, logits), strict=True)
        return Loss(torch.stack(losses).sum(), sum(counts), aux_loss * sum(counts))

    def validate(self, rows: int) -> dict[str, float]:
        task, scorer, total, count = self.valid_part.task, Scorer(), 0.0, 0
        for example, logits in served(self.model, *self.valid_part):
            loss, over = task.loss(example, logits)
            total, count = total + float(loss), count + over
            scorer.add(task, example, logits)
        return {"loss": total / count, **scorer.scores(task)}
