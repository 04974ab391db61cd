"""Makes new problems from old ones, by a grid's symmetries, new labels or a user's function."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any

from loopfold.config.attention import box_of
from loopfold.config.options import TaskName
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.reasoning.files import as_written
from loopfold.reasoning.notation import Notation, Problem
from loopfold.user_code import resolve_task

AUGMENTATIONS = "symmetries", "relabel"

Rows = list[list[str]]
Change = Callable[[Rows, Rows, Random], tuple[Rows, Rows]]


class Augmentation:
    """Applies the changes that a user names to a problem, one after another."""

    def __init__(
        self, given: Sequence[TaskName], notation: Notation, sample: Sequence[Problem], boxes: bool
    ) -> None:
        """`sample` shows the symbols, and `boxes` says whether the grids may have Sudoku's."""
        self.notation, self.names = notation, []
        self._changes: list[Callable[[Problem, Random], Problem]] = []
        for one in given:
            name, function = resolve_task(one, AUGMENTATIONS, "augmentation")
            self.names.append(name)
            if function:
                self._changes.append(partial(self._by_user, name, function))
            elif name == "symmetries":
                require(notation.is_grid, "--augment symmetries needs grids with aligned answers")
                self._changes.append(partial(self._by_rows, partial(_turned, boxes)))
            else:
                shared = _symbols(notation, sample, 0) & _symbols(notation, sample, 1)
                require(
                    len(shared) > 1, "--augment relabel needs answers with the prompts' symbols"
                )
                self._changes.append(partial(self._by_rows, partial(_relabelled, sorted(shared))))

    def __call__(self, problem: Problem, rng: Random) -> Problem:
        for change in self._changes:
            problem = change(problem, rng)
        return problem

    def _by_rows(self, change: Change, problem: Problem, rng: Random) -> Problem:
        both = change(self.notation.rows(problem.prompt), self.notation.rows(problem.answer), rng)
        prompt, answer = ("\n".join(map(self.notation.between.join, rows)) for rows in both)
        return Problem(prompt, answer, problem.place)

    def _by_user(
        self, name: str, function: Callable[..., Any], problem: Problem, rng: Random
    ) -> Problem:
        place, notation = f"{problem.place}, after {name.removeprefix('custom:')}", self.notation
        as_lists = notation.rows if notation.is_grid else notation.split
        try:
            pair = function(as_lists(problem.prompt), as_lists(problem.answer), rng)
        except Exception as error:  # the user's code may raise anything
            raise LoopfoldError(f"{place}: {first_line(error)}") from error
        require(
            isinstance(pair, tuple | list) and len(pair) == 2 and pair[1] is not None,
            f"{place}: it must give a prompt and its answer, not {pair!r:.60}",
        )
        return notation.read(as_written(pair[0], pair[1], place))


def _symbols(notation: Notation, sample: Sequence[Problem], field: int) -> set[str]:
    return {symbol for problem in sample for symbol in notation.split(problem[field])}


def _turned(boxes: bool, prompt: Rows, answer: Rows, rng: Random) -> tuple[Rows, Rows]:
    """Mirrors both grids at random, and transposes them if that keeps their shape and any boxes."""
    down, right, transposes = rng.choice((1, -1)), rng.choice((1, -1)), rng.random() < 0.5
    height, width = box_of(len(prompt[0])) if boxes else (1, 1)
    transposes &= len(prompt) == len(prompt[0]) and height in (1, width)

    def turned(rows: Rows) -> Rows:
        rows = [row[::right] for row in rows[::down]]
        return list(map(list, zip(*rows, strict=True))) if transposes else rows

    return turned(prompt), turned(answer)


def _relabelled(symbols: list[str], prompt: Rows, answer: Rows, rng: Random) -> tuple[Rows, Rows]:
    """Permutes the symbols that occur both in prompts and in answers, so Sudoku's blank stays."""
    labels = dict(zip(symbols, rng.sample(symbols, len(symbols)), strict=True))

    def relabelled(rows: Rows) -> Rows:
        return [[labels.get(symbol, symbol) for symbol in row] for row in rows]

    return relabelled(prompt), relabelled(answer)
