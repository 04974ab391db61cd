"""The objective for short answers: a curriculum of lengths, and a loss for fixed points."""

import math
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopfold.config.schedule import loop_counts
from loopfold.data.text.windows import mix
from loopfold.nn.halting import Watching
from loopfold.nn.module_tools import evaluating
from loopfold.reasoning.augment import Augmentation
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.notation import Problem
from loopfold.reasoning.objective import Padded, ReasoningObjective, padded
from loopfold.reasoning.sources import Source
from loopfold.training.distributed.group import world
from loopfold.training.objective import Loss, loss_of_passes

PROBE_EVERY, PROBED = 20, 32  # steps and problems
MASTERED = 0.4  # the loss of an answer below which longer problems are added
FORCED = 0.5, 0.8  # the shares of the budget between which they are added whatever the loss
LEVELS = 16  # of the curriculum, at most; with more lengths than that, each level adds several
SORTED_STEPS = 4  # that share one draw of nested problems


class FixedPoint(NamedTuple):
    """Training makes an answer a fixed point with extra passes and a penalty on movement."""

    spare_passes: tuple[int, int]  # the fewest and the most, beyond what a problem's length earns
    penalty: float  # the weight of how far the last pass moves the state


FIRM, GENTLE = FixedPoint((1, 6), 1.0), FixedPoint((0, 3), 0.1)


class LengthCurriculum(ReasoningObjective):
    """Trains on ever longer problems. All of a step have one length, and so one loop count."""

    def __init__(
        self,
        model: Reasoner,
        source: Source,
        batch_size: int,
        seed: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(model, source, batch_size, seed, augmentation)
        self.reached = 2  # how many of the lengths are drawn
        self.fixed_point = GENTLE if model.problems.nested else FIRM
        self._sorted: dict[tuple[int, int], list[Problem]] = {}  # only the latest draw

    @property
    def drawn(self) -> Sequence[int]:
        return self.source.lengths[: self.reached]

    def get_extra_state(self) -> int:
        return self.reached

    def set_extra_state(self, reached: int) -> None:
        self.reached = reached

    def prepare(self, step: int, progress: float) -> None:
        """Adds longer problems once the present ones are learnt. Sooner, they would be noise."""
        lengths, (first, last) = len(self.source.lengths), FORCED
        self.reached = max(self.reached, math.ceil(lengths * (progress - first) / (last - first)))
        is_due = self.reached < lengths and step % PROBE_EVERY == PROBE_EVERY - 1
        probe = partial(self._probe, step)
        if is_due and world().broadcast(self.with_full_params(probe)) < MASTERED:
            self.reached += math.ceil(lengths / LEVELS)

    def _probe(self, step: int) -> float:
        """Returns the loss per answer on fresh problems of the longest length so far."""
        length, spare = self.drawn[-1], max(self.fixed_point.spare_passes)
        batch = self._padded(self._draw(length, step, range(PROBED)), length, spare)
        batch = tree_map_only(Tensor, lambda part: part.to(self.model.device), batch)
        with evaluating(self):
            return float(self.forward(batch).total) / PROBED

    def status(self) -> dict[str, int]:
        return {"length": self.drawn[-1]}

    def batch(self, step: int, indices: range) -> tuple[Padded, tuple[int, ...]]:
        rng = Random(mix(self.seed, step))
        length, spare = rng.choice(self.drawn), rng.randint(*self.fixed_point.spare_passes)
        if self.model.problems.nested:
            length, problems = self._of_like_size(step)
            return self._padded([problems[n] for n in indices], length, spare)
        return self._padded(self._draw(length, step, indices), length, spare)

    def _draw(self, length: int, step: int, indices: range) -> list[Problem]:
        return [self.draw(length, mix(self.seed, step, n)) for n in indices]

    def _of_like_size(self, step: int) -> tuple[int, list[Problem]]:
        """Returns a length and its problems. Steps share a draw sorted by size, to save padding."""
        (group, part), size = divmod(step, SORTED_STEPS), self.batch_size
        length = Random(mix(self.seed, group)).choice(self.drawn)
        if (group, length) not in self._sorted:
            drawn = self._draw(length, group, range(SORTED_STEPS * size))
            drawn.sort(key=lambda problem: self.source.notation.length(problem.prompt))
            self._sorted = {(group, length): drawn}
        return length, self._sorted[group, length][part * size : (part + 1) * size]

    def _padded(
        self, problems: Sequence[Problem], length: int, spare: int
    ) -> tuple[Padded, tuple[int, ...]]:
        """Returns a batch, and the loop counts that its length earns."""
        share = length / self.model.problems.max_length
        loops = tuple(math.ceil(n * share) + spare for n in loop_counts(self.model.config, None))
        return padded(list(map(self.example, problems))), loops

    def forward(self, batch: tuple[Padded, tuple[int, ...]]) -> Loss:
        model, ((ids, mask, places, targets, _), loops) = self.model, batch
        embedded, count = model.input(ids, mask, None), len(targets)
        if model.config.stages[-1].loop.scores_passes:
            return loss_of_passes(model, embedded, mask, loops, targets, places, model.to_read)
        states: list[Tensor] = []
        halting = {model.looped[-1]: Watching(states.append)} if model.looped else None
        hidden, aux_loss = model.trunk(embedded, mask, loops=loops, halting=halting)
        logits = model.head(model.to_read(hidden).flatten(0, 1)[places])
        if len(states) > 1:
            moved = _movement(states[-2], states[-1], mask)
            aux_loss = aux_loss + self.fixed_point.penalty * moved
        total = F.cross_entropy(logits, targets, reduction="sum")
        return Loss(total, count, aux_loss * count)


def _movement(before: Tensor, after: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the mean square of how far a pass turns each state. Padding must come last."""
    moved = (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).square().sum(-1)
    if mask is None:
        return moved.mean()
    real = mask[:, :: math.ceil(mask.shape[1] / moved.shape[1])]
    moved = moved[:, : real.shape[1]]
    return ((moved * real).sum(1) / real.sum(1)).mean()
