"""The reasoner's objective: a curriculum of lengths, and a loss that makes answers fixed points."""

import math
import time
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from loopfold.config.schedule import loop_counts
from loopfold.data.text.windows import mix
from loopfold.errors import require
from loopfold.nn.halting import Watching, turn
from loopfold.nn.module_tools import evaluating
from loopfold.reasoning.model import Problem, Reasoner, accuracies, matches, split
from loopfold.reasoning.sources import FileSource, TaskSource
from loopfold.training.distributed.group import world
from loopfold.training.objective import Loss, Objective, loss_of_passes

PROBE_EVERY, PROBED = 20, 32  # steps and problems
MASTERED = 0.4  # the loss of an answer below which longer problems are added
FORCED = 0.5, 0.8  # the shares of the budget between which they are added whatever the loss
LEVELS = 16  # of the curriculum, at most; with more lengths than that, each level adds several
SORTED_STEPS = 4  # that share one draw of nested problems
PASS_FACTORS = 1 / 12, 1 / 6, 1 / 3, 1 / 2, 3 / 4, 1, 1.5, 2, 3, 4.5  # of the written count
MAX_SHOWN = 64  # states and passes, in the picture of one problem


class FixedPoint(NamedTuple):
    """Training makes an answer a fixed point with extra passes and a penalty on movement."""

    spare_passes: tuple[int, int]  # the fewest and the most, beyond what a problem's length earns
    penalty: float  # the weight of how far the last pass moves the state


FIRM, GENTLE = FixedPoint((1, 6), 1.0), FixedPoint((0, 3), 0.1)


class ProblemBatch(NamedTuple):
    ids: Tensor  # [batch, sequence]
    mask: Tensor | None
    places: Tensor  # of the answers' symbols, among the batch's tokens
    targets: Tensor  # those symbols
    loops: tuple[int, ...]


class ReasoningObjective(Objective):
    """Trains a reasoner. All problems of a step have one length, and so one loop count."""

    model: Reasoner
    metric = "error"
    unit = "symbols"
    shapes = "many"
    sweeps_loops = False

    def __init__(
        self, model: Reasoner, source: TaskSource | FileSource, batch_size: int, seed: int
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.source, self.reached = source, 2  # how many of the lengths are drawn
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

    def batch(self, step: int, indices: range) -> ProblemBatch:
        rng = Random(mix(self.seed, step))
        length, spare = rng.choice(self.drawn), rng.randint(*self.fixed_point.spare_passes)
        if self.model.problems.nested:
            length, problems = self._of_like_size(step)
            return self._padded([problems[n] for n in indices], length, spare)
        return self._padded(self._draw(length, step, indices), length, spare)

    def _draw(self, length: int, step: int, indices: range) -> list[Problem]:
        return [self.source.draw(length, Random(mix(self.seed, step, n))) for n in indices]

    def _of_like_size(self, step: int) -> tuple[int, list[Problem]]:
        """Returns a length and its problems. Steps share a draw sorted by size, to save padding."""
        (group, part), size = divmod(step, SORTED_STEPS), self.batch_size
        length, unit = Random(mix(self.seed, group)).choice(self.drawn), self.model.problems.unit
        if (group, length) not in self._sorted:
            drawn = self._draw(length, group, range(SORTED_STEPS * size))
            drawn.sort(key=lambda problem: len(split(problem.prompt, unit)))
            self._sorted = {(group, length): drawn}
        return length, self._sorted[group, length][part * size : (part + 1) * size]

    def _padded(self, problems: Sequence[Problem], length: int, spare: int) -> ProblemBatch:
        model = self.model
        share = length / model.problems.max_length
        loops = tuple(math.ceil(n * share) + spare for n in loop_counts(model.config, None))
        inputs, answers = zip(*map(self._encode, problems), strict=True)
        ids = pad_sequence([torch.tensor(row) for row in inputs], True, -1)
        ends = [n * ids.shape[1] + len(row) for n, row in enumerate(inputs)]
        places = [torch.arange(end - len(row), end) for end, row in zip(ends, answers, strict=True)]
        targets = torch.tensor([token for row in answers for token in row])
        mask = ids >= 0 if ids.min() < 0 else None
        return ProblemBatch(ids, mask, torch.cat(places), targets, loops)

    def _encode(self, problem: Problem) -> tuple[list[int], list[int]]:
        ids, room = self.model.encode(problem)
        answer = self.model.tokenizer.symbol_ids(problem.answer, problem.place)
        require(
            len(answer) <= room,
            f"{problem.place}: the answer to {problem.prompt!r:.60} is longer than those of the "
            "problems that the model was sized on",
        )
        return ids, answer + [self.model.problems.blank] * (room - len(answer))

    def forward(self, batch: ProblemBatch) -> Loss:
        model, count = self.model, len(batch.targets)
        embedded = model.input(batch.ids, batch.mask, None)
        if model.config.stages[-1].loop.scores_passes:
            scored = batch.targets, batch.places, model.to_read
            return loss_of_passes(model, embedded, batch.mask, batch.loops, *scored)
        states: list[Tensor] = []
        halting = {model.looped[-1]: Watching(states.append)} if model.looped else None
        hidden, aux_loss = model.trunk(embedded, batch.mask, loops=batch.loops, halting=halting)
        logits = model.head(model.to_read(hidden).flatten(0, 1)[batch.places])
        if len(states) > 1:
            moved = _movement(states[-2], states[-1], batch.mask)
            aux_loss = aux_loss + self.fixed_point.penalty * moved
        total = F.cross_entropy(logits, batch.targets, reduction="sum")
        return Loss(total, count, aux_loss * count)

    @cached_property
    def held_out(self) -> dict[int, list[Problem]]:
        return self.source.to_validate()

    def figures(self, end: float) -> dict[str, Any]:
        """Scores each length at several loop counts. After `end`, no further length is begun."""
        model, groups = self.model, self.source.to_plot()
        written = max(loop_counts(model.config, None), default=0)
        counts = sorted({math.ceil(factor * written) for factor in PASS_FACTORS}) if written else []
        rows: list[dict[str, Any]] = []
        for length, group in groups.items():
            if rows and time.monotonic() > end:
                break
            solved = model.solutions(group, "auto")
            by_passes = [fmean(matches(group, model.solutions(group, n))) for n in counts]
            accuracy, passes = fmean(matches(group, solved)), fmean(one.passes for one in solved)
            rows.append(
                {"length": length, "accuracy": accuracy, "passes": passes, "by_passes": by_passes}
            )
        small = [one for one, *_ in groups.values() if len(model.encode(one)[0]) <= MAX_SHOWN]
        return {
            "lengths": rows,
            "pass_counts": counts,
            "trained_length": model.problems.max_length,
            "spread": _distances_from_end(model, small[-1]) if model.looped and small else [],
        }

    def validate(self, micro_batch: int) -> dict[str, float]:
        problems = [problem for group in self.held_out.values() for problem in group]
        marks = iter(matches(problems, self.model.solutions(problems, "auto")))
        right = {length: list(islice(marks, len(group))) for length, group in self.held_out.items()}
        scores = accuracies(right, self.model.problems.max_length)
        return {"error": 1 - scores["accuracy"], **scores}


def _movement(before: Tensor, after: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the mean square of how far a pass turns each state. Padding must come last."""
    moved = (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).square().sum(-1)
    if mask is None:
        return moved.mean()
    real = mask[:, :: math.ceil(mask.shape[1] / moved.shape[1])]
    moved = moved[:, : real.shape[1]]
    return ((moved * real).sum(1) / real.sum(1)).mean()


def _distances_from_end(model: Reasoner, problem: Problem) -> list[list[float]]:
    """Returns [passes, sequence]: how far each state is from where it ends."""
    states: list[torch.Tensor] = []
    ids = torch.tensor([model.encode(problem)[0]], device=model.device)
    passes = min(model.solutions([problem], "auto")[0].passes, MAX_SHOWN)
    with evaluating(model):
        rule = {model.looped[-1]: Watching(states.append)}
        model.trunk(model.input(ids, None, None), loops=passes, halting=rule)
    distances = turn(torch.cat(states), states[-1]).float().nan_to_num()
    return [[round(value, 2) for value in row] for row in distances.tolist()]
