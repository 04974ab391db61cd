"""Measures what a reasoner's report shows: accuracy by length and by passes, and sample answers."""

import math
import time
from statistics import fmean
from typing import Any

import numpy as np
import torch

from loopfold.config.schedule import loop_counts
from loopfold.nn.halting import Watching, turn
from loopfold.nn.module_tools import evaluating
from loopfold.reasoning.grades import Grade, accuracy_by_passes, grade, marks, symbol_accuracy
from loopfold.reasoning.model import Reasoner
from loopfold.reasoning.notation import Problem
from loopfold.reasoning.sources import LengthCurriculum

PASS_FACTORS = 1 / 12, 1 / 6, 1 / 3, 1 / 2, 3 / 4, 1, 1.5, 2, 3, 4.5  # of the written count
MAX_SHOWN = 64  # states and passes, in the picture of one sequence
MAX_SHOWN_SIDE, FRAMES, SAMPLES = 36, 6, 4  # of a grid; its pictures by pass; problems
HIDDEN = "·"


def figures(model: Reasoner, groups: LengthCurriculum, end: float) -> dict[str, Any]:
    """Returns the entries of probe.json. After the time `end`, no further length is begun."""
    written = max(loop_counts(model.config, None), default=0)
    factors = [2.0**n for n in range(-1, 7)] if model.problems.aligned else PASS_FACTORS
    counts = sorted({math.ceil(factor * written) for factor in factors}) if written else []
    rows: list[dict[str, Any]] = []
    graded: list[tuple[Problem, Grade]] = []
    for length, group in groups.items():
        if rows and time.monotonic() > end:
            break
        grades = grade(model, group)
        graded += zip(group, grades, strict=True)
        rows.append(
            {
                "length": length,
                "accuracy": fmean(one.is_right for one in grades),
                "symbol_accuracy": symbol_accuracy(grades),
                "passes": fmean(one.solution.passes for one in grades),
                "by_passes": accuracy_by_passes(model, group, counts) if counts else [],
            }
        )
    most = MAX_SHOWN_SIDE if model.problems.is_grid else MAX_SHOWN
    small = [pair for pair in graded if model.tokenizer.notation.length(pair[0].prompt) <= most]
    found = {"lengths": rows, "pass_counts": counts, "trained_length": model.problems.max_length}
    found["answers"] = [_sample(model, *pair) for pair in _varied(small)]
    if model.looped and small and model.problems.is_grid:
        solved = [pair for pair in small if pair[1].is_right] or small
        found["frames"] = _frames(model, max(solved, key=lambda pair: pair[1].solution.passes)[0])
    elif model.looped and small:
        found["spread"] = _distances_from_end(model, small[-1][0])
    return found


def _varied(graded: list[tuple[Problem, Grade]]) -> list[tuple[Problem, Grade]]:
    """Picks right and wrong answers from all lengths, in equal numbers if there are both."""
    right, wrong = ([pair for pair in graded if pair[1].is_right == kind] for kind in (True, False))
    count = min(len(wrong), max(SAMPLES // 2, SAMPLES - len(right)))
    return _spread(right, SAMPLES - count) + _spread(wrong, count)


def _spread(items: list[Any], count: int) -> list[Any]:
    return [items[round(n)] for n in np.linspace(0, len(items) - 1, min(count, len(items)))]


def _sample(model: Reasoner, problem: Problem, graded: Grade) -> dict[str, Any]:
    sample = {
        "prompt": _shown(model, problem.prompt),
        "answer": _shown(model, graded.solution.answer, graded.marks),
        "passes": graded.solution.passes,
    }
    return sample if graded.is_right else sample | {"wanted": _shown(model, problem.answer)}


def _shown(model: Reasoner, text: str, right: list[bool] | None = None) -> list[list[Any]]:
    """Returns rows of (symbol, its id, whether it is right).

    A report is for sharing, and a file's sequences may be anyone's words, so those are hidden.
    """
    problems, each = model.problems, iter(right or ())
    is_hidden = not (problems.task or problems.is_grid)
    ids = {symbol: number for number, symbol in enumerate(problems.symbols)}
    return [
        [
            [*((HIDDEN, 0) if is_hidden else (symbol, ids[symbol])), next(each, True)]
            for symbol in row
        ]
        for row in model.tokenizer.notation.rows(text)
    ]


def _frames(model: Reasoner, problem: Problem) -> list[dict[str, Any]]:
    """Returns a grid's answer after a few passes, up to the first after which it stays."""
    answers = model.by_pass(problem.prompt)
    last = max((n for n, one in enumerate(answers, 2) if one != answers[-1]), default=1)
    shown = ((n, answers[n - 1]) for n in _spread(list(range(1, last + 1)), FRAMES))
    return [
        {"passes": passes, "answer": _shown(model, answer, marks(model, answer, problem))}
        for passes, answer in shown
    ]


def _distances_from_end(model: Reasoner, problem: Problem) -> list[list[float]]:
    """Returns [passes, sequence]: how far each state is from where it ends."""
    states: list[torch.Tensor] = []
    (batch,) = model.batches([problem])
    passes = min(model.attempt(batch, "auto").passes[0], MAX_SHOWN)
    with evaluating(model):
        rule = {model.looped[-1]: Watching(states.append)}
        model.trunk(model.input(batch.ids, None, None), loops=passes, halting=rule)
    distances = turn(torch.cat(states), states[-1]).float().nan_to_num()
    return [[round(value, 2) for value in row] for row in distances.tolist()]
