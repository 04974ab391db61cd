"""The objective of a reasoner."""

import math
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loopfold.config.schedule import loop_counts
from loopfold.data.text.windows import mix
from loopfold.errors import require
from loopfold.nn.halting import Watching
from loopfold.reasoning.figures import length_figures
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.sources import FileSource, TaskSource
from loopfold.reasoning.symbols import Problem
from loopfold.training.gated_loss import gated_loss
from loopfold.training.objective import Loss, Objective

LONGEST_BY = 0.7  # the share of the budget by which all lengths are drawn
SPARE_PASSES = 1, 4  # the fewest and the most, beyond what a problem's length earns
SETTLE = 0.1  # the weight of a penalty on how far the last pass moves the state


class ProblemBatch(NamedTuple):
    ids: Tensor  # [batch, sequence]
    mask: Tensor | None
    places: Tensor  # of the answers' symbols, among the batch's tokens
    targets: Tensor  # those symbols
    loops: tuple[int, ...]


class Answering(Objective):
    """All problems of a step have one length, and so one loop count."""

    model: Reasoner
    metric = "error"
    unit = "symbols"
    shapes = "many"
    sweeps_loops = False

    def __init__(
        self, model: Reasoner, source: TaskSource | FileSource, batch_size: int, seed: int
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.source, self.drawn = source, source.lengths

    def prepare(self, step: int, progress: float) -> None:
        lengths = self.source.lengths
        self.drawn = lengths[: max(2, math.ceil(len(lengths) * progress / LONGEST_BY))]

    def status(self) -> dict[str, int]:
        return {"length": self.drawn[-1]}

    def batch(self, step: int, indices: range) -> ProblemBatch:
        model, rng = self.model, Random(mix(self.seed, step))
        length, spare = rng.choice(self.drawn), rng.randint(*SPARE_PASSES)
        share = length / model.problems.max_length
        loops = tuple(math.ceil(n * share) + spare for n in loop_counts(model.config, None))
        problems = (self.source.draw(length, Random(mix(self.seed, step, n))) for n in indices)
        inputs, answers = zip(*map(self._encode, problems), strict=True)
        ids = pad_sequence([torch.tensor(row) for row in inputs], True, -1)
        ends = [n * ids.shape[1] + len(row) for n, row in enumerate(inputs)]
        places = [
            p for end, row in zip(ends, answers, strict=True) for p in range(end - len(row), end)
        ]
        targets = torch.tensor([token for row in answers for token in row])
        mask = ids >= 0 if ids.min() < 0 else None
        return ProblemBatch(ids, mask, torch.tensor(places), targets, loops)

    def _encode(self, problem: Problem) -> tuple[list[int], list[int]]:
        (ids, room), answer = (
            self.model.encode(problem),
            self.model.ids_of(problem.answer, problem.place),
        )
        require(
            len(answer) <= room,
            f"{problem.place}: the answer to {problem.prompt!r:.60} is longer than those of the "
            "problems that the model was sized on",
        )
        return ids, answer + [self.model.problems.blank] * (room - len(answer))

    def forward(self, batch: ProblemBatch) -> Loss:
        model, count = self.model, len(batch.targets)
        embedded = model.input(batch.ids, batch.mask, None)
        if model.config.stages[-1].loop.gate:
            return gated_loss(model, embedded, batch.mask, batch.loops, batch.targets, batch.places)
        states: list[Tensor] = []
        halting = {model.looped[-1]: Watching(states.append)} if model.looped else None
        hidden, aux_loss = model.trunk(embedded, batch.mask, loops=batch.loops, halting=halting)
        logits = model.head(hidden.flatten(0, 1)[batch.places])
        if len(states) > 1:
            aux_loss = aux_loss + SETTLE * _movement(*states[-2:], batch.mask)
        return Loss(
            F.cross_entropy(logits, batch.targets, reduction="sum"), count, aux_loss * count
        )

    @cached_property
    def held_out(self) -> list[Problem]:
        return self.source.to_validate()

    def figures(self, end: float) -> dict[str, Any]:
        return length_figures(self.model, self.source.to_plot(), end)

    def validate(self, micro_batch: int) -> dict[str, float]:
        solved = zip(self.held_out, self.model.solutions(self.held_out, "auto"), strict=True)
        accuracy = sum(one.answer == found.answer for one, found in solved) / len(self.held_out)
        return {"error": 1 - accuracy, "accuracy": accuracy}


def _movement(before: Tensor, after: Tensor, mask: Tensor | None) -> Tensor:
    """The mean square of how far a pass turns each state. Padding comes last, also in a fold."""
    moved = (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).square().sum(-1)
    if mask is None:
        return moved.mean()
    real = mask[:, :: math.ceil(mask.shape[1] / moved.shape[1])]
    moved = moved[:, : real.shape[1]]
    return ((moved * real).sum(1) / real.sum(1)).mean()
