"""What the two ways to train a reasoner share: drawing problems, padding them, and validation."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopfold.errors import require
from loopfold.reasoning.augment import Augmentation
from loopfold.reasoning.figures import figures
from loopfold.reasoning.grades import grade, scores
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.notation import Problem
from loopfold.reasoning.sources import LengthCurriculum, Source
from loopfold.training.objective import Objective

PADDING = -1


class EncodedProblem(NamedTuple):
    """A problem as it is trained on."""

    ids: np.ndarray
    targets: np.ndarray  # of the last positions
    columns: int


class Padded(NamedTuple):
    """Examples side by side, with their padding last."""

    ids: Tensor  # [batch, sequence]
    mask: Tensor | None
    places: Tensor  # of the answers' symbols, among the batch's tokens
    targets: Tensor  # those symbols
    columns: tuple[int, ...]  # of each grid, or one number if all have it


class ReasoningObjective(Objective):
    """The base of the objectives that train a reasoner."""

    model: Reasoner
    metric = "error"
    shown_scores = "symbol_accuracy", "loss"
    unit = "symbols"
    shapes = "many"
    sweeps_loops = False

    def __init__(
        self,
        model: Reasoner,
        source: Source,
        batch_size: int,
        seed: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.source, self.augmentation = source, augmentation

    def draw(self, length: int | None, seed: int) -> Problem:
        """Draws a problem, and augments it unless that would make it a held-out one."""
        rng = Random(seed)
        problem = self.source.draw(length, rng)
        changed = self.augmentation(problem, rng) if self.augmentation else None
        return changed if changed and not self.source.holds_out(changed) else problem

    def example(self, problem: Problem) -> EncodedProblem:
        ids, room, columns = self.model.tokenizer.prompt(problem)
        targets = self.model.tokenizer.answer(problem, room)
        require(
            len(targets) == room,
            f"{problem.place}: the answer to {problem.prompt!r:.60} is longer than those of the "
            "problems that the model was sized on",
        )
        return EncodedProblem(np.array(ids), np.array(targets), columns)

    @cached_property
    def held_out(self) -> LengthCurriculum:
        return self.source.to_validate()

    def validate(self, micro_batch: int) -> dict[str, float]:
        grades = iter(grade(self.model, list(chain(*self.held_out.values()))))
        by_length = {n: list(islice(grades, len(group))) for n, group in self.held_out.items()}
        found = scores(by_length, self.model.problems)
        return {"error": 1 - found["accuracy"], **found}

    def figures(self, end: float) -> dict[str, Any]:
        return figures(self.model, self.source.to_plot(), end)


def padded(examples: Sequence[EncodedProblem]) -> Padded:
    """Pads examples to the longest one."""
    ids = np.full((len(examples), max(len(one.ids) for one in examples)), PADDING)
    is_asked = np.zeros(ids.shape, bool)
    for row, (own, targets, _) in enumerate(examples):
        ids[row, : len(own)] = own
        is_asked[row, len(own) - len(targets) : len(own)] = True
    columns = tuple(one.columns for one in examples)
    return Padded(
        ids=torch.from_numpy(ids),
        mask=torch.from_numpy(ids != PADDING) if ids.min() == PADDING else None,
        places=torch.from_numpy(np.flatnonzero(is_asked)),
        targets=torch.from_numpy(np.concatenate([one.targets for one in examples])),
        columns=columns if len(set(columns)) > 1 else columns[:1],
    )
