"""Grades a reasoner's answers: by exact match, by symbol, and by their loss."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from loopfold.config.model import Problems
from loopfold.config.schedule import LoopsOrAuto
from loopfold.reasoning.model import Batch, Reasoner, Solution
from loopfold.reasoning.notation import Problem
from loopfold.reasoning.tasks import traits_of


class Grade(NamedTuple):
    """How well one problem was solved."""

    solution: Solution
    marks: list[bool]  # for each symbol of the answer, and for any that is given beyond it
    loss: float  # the mean over the answer's positions

    @property
    def is_right(self) -> bool:
        return all(self.marks)


def grade(
    model: Reasoner,
    problems: Sequence[Problem],
    loops: LoopsOrAuto = "auto",
    threshold: float | None = None,
) -> list[Grade]:
    """Solves the problems, and compares the solutions with their answers."""
    grades: dict[int, Grade] = {}
    for batch in model.batches(problems):
        logits, passes, settled = model.attempt(batch, loops, threshold)
        targets = targets_of(model, problems, batch)
        losses = F.cross_entropy(logits.float().mT, targets, reduction="none").mean(1).tolist()
        solved = map(Solution, model.answers(logits, batch), passes, settled)
        for number, solution, loss in zip(batch.numbers, solved, losses, strict=True):
            grades[number] = Grade(solution, marks(model, solution.answer, problems[number]), loss)
    return [grades[number] for number in range(len(problems))]


def marks(model: Reasoner, answer: str, problem: Problem) -> list[bool]:
    """Says of each symbol whether it is the right one."""
    split = model.tokenizer.notation.split
    return [one == other for one, other in zip_longest(split(answer), split(problem.answer))]


def targets_of(model: Reasoner, problems: Sequence[Problem], batch: Batch) -> Tensor:
    """Returns the ids [batch, room] of a batch's answers, cut to the room that they have."""
    answers = (model.tokenizer.answer(problems[n], batch.room) for n in batch.numbers)
    return batch.ids.new_tensor([ids[: batch.room] for ids in answers])


def accuracy_by_passes(
    model: Reasoner, problems: Sequence[Problem], counts: Sequence[int]
) -> list[float]:
    """Returns the exact match after each of the ascending numbers of passes."""
    if not model.config.can_go_on or len(model.looped) > 1:
        return [fmean(one.is_right for one in grade(model, problems, n)) for n in counts]
    right = dict.fromkeys(counts, 0)
    for batch in model.batches(problems):
        wanted = [problems[number].answer for number in batch.numbers]
        for passes, logits in enumerate(model.logits_by_pass(batch, counts[-1]), 1):
            if passes in right:
                right[passes] += sum(map(str.__eq__, model.answers(logits, batch), wanted))
    return [count / len(problems) for count in right.values()]


def scores(by_length: Mapping[int, Sequence[Grade]], trained: Problems) -> dict[str, float]:
    """Returns the scores of problems within training's lengths, and the accuracy of harder ones.

    If all are harder, the first scores are theirs too.
    """
    is_harder = traits_of(trained.task).is_harder
    within: list[Grade] = []
    harder: list[Grade] = []
    for length, grades in by_length.items():
        (harder if is_harder(length, trained.max_length) else within).extend(grades)
    usual = within or harder
    found = {
        "accuracy": fmean(one.is_right for one in usual),
        "symbol_accuracy": symbol_accuracy(usual),
        "loss": fmean(one.loss for one in usual),
    }
    return found | {"longer_accuracy": fmean(one.is_right for one in harder)} if harder else found


def symbol_accuracy(grades: Sequence[Grade]) -> float:
    return fmean(chain.from_iterable(one.marks for one in grades))
