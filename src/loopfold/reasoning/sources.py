"""The sources of a reasoner's problems, a generator or files, and which problems are held out."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from random import Random

import numpy as np

from loopfold.config.model import MAX_CELLS, MAX_SYMBOLS, MAX_TOKENS, Problems
from loopfold.config.options import TaskName
from loopfold.errors import LoopfoldError, first_line, require, require_range
from loopfold.files import atomic, write_text
from loopfold.reasoning.files import Written, as_written
from loopfold.reasoning.notation import Notation, Problem
from loopfold.reasoning.tasks import TASKS, TaskTraits
from loopfold.reasoning.tokenizer import require_size
from loopfold.user_code import resolve_task

SAMPLED, SAMPLED_OF_ONE_LENGTH = 2000, 64  # problems that tell a generator's symbols
VALIDATED, VALIDATED_CELLS = 256, 1 << 14  # the most problems, and the most cells of aligned ones
PLOTTED, PLOTTED_CELLS, PLOTTED_LENGTHS = (
    24,
    1 << 13,
    8,
)  # the same at each length; a file's lengths
PATIENCE = 1000  # draws in a row that bring no wanted problem
HELD_OUT_OF, SHORTEST_HELD_OUT = 8, 4  # one prompt in so many, from so many symbols on
HELD_OUT, TRAINED = "held-out.jsonl", "trained.bin"  # the second has each prompt's digest
_DIGEST = np.dtype("<i8")

LengthCurriculum = dict[int, list[Problem]]


class TaskGenerator:
    """Draws problems of a built-in task, or of a user's function of a length and a `Random`."""

    def __init__(self, task: TaskName) -> None:
        self.name, function = resolve_task(task, TASKS)
        self.traits = TaskTraits(function) if function else TASKS[self.name]

    def require_length(self, length: int) -> None:
        what = f"the length of a problem of {self.name}"
        require_range(what, length, self.traits.shortest, self.traits.longest)

    def lengths(self, max_length: int) -> range:
        """Returns the lengths to train at."""
        self.require_length(max_length)
        return range(max_length if self.traits.one_length else 1, max_length + 1)

    def sample(self, max_length: int) -> list[Written]:
        """Returns problems of the training lengths, which show their symbols and their notation."""
        lengths, rng = self.lengths(max_length), Random(0)
        count = SAMPLED_OF_ONE_LENGTH if self.traits.one_length else max(SAMPLED, max_length)
        return [self.draw(lengths[n % len(lengths)], rng) for n in range(count)]

    def draw(self, length: int, rng: Random) -> Written:
        place = f"the task {self.name} at length {length}"
        try:
            pair = self.traits.generator(length, rng)
        except Exception as error:  # the user's code may raise anything
            raise LoopfoldError(f"{place}: {first_line(error)}") from error
        require(
            isinstance(pair, tuple | list) and len(pair) == 2 and pair[1] is not None,
            f"{place} must give a prompt and its answer, not {pair!r:.60}",
        )
        return as_written(pair[0], pair[1], place)

    def fresh(self, length: int, count: int, seed: int, trained: Problems) -> list[Problem]:
        """Draws `count` different problems that training never sees, or as many as there are."""
        self.require_length(length)
        # A user's function may give one prompt at several lengths.
        is_new = self.name in TASKS and self.traits.is_harder(length, trained.max_length)
        rng, idle, notation = Random(f"{seed} {length}"), 0, Notation.of(trained)
        found: dict[str, Problem] = {}
        while len(found) < count and idle < PATIENCE:
            problem, idle = notation.read(self.draw(length, rng)), idle + 1
            is_unseen = is_new or is_held_out(problem.prompt, notation)
            if is_unseen and problem.prompt not in found:
                found[problem.prompt], idle = problem, 0
        return list(found.values())


class Source(ABC):
    """Supplies a run's training problems and its held-out ones."""

    notation: Notation
    format: Problems
    lengths: Sequence[int]  # of training, ascending
    sample: list[Problem]  # of training: a generator's first draws, or all rows
    identity: str | None = None

    @abstractmethod
    def draw(self, length: int | None, rng: Random) -> Problem:
        """Draws a problem to train on, of that length or of any."""

    @abstractmethod
    def holds_out(self, problem: Problem) -> bool:
        """Returns whether a problem may be scored, so that training must not see it."""

    @abstractmethod
    def of_each_length(self, most: int, most_cells: int) -> list[Problem]:
        """Returns held-out problems of training's lengths. `most_cells` bounds aligned ones."""

    @abstractmethod
    def to_validate(self) -> LengthCurriculum:
        """Returns the problems that validation scores, by their length."""

    @abstractmethod
    def to_plot(self) -> LengthCurriculum:
        """Returns a few problems of each length that the report shows, from easy to hard."""

    @cached_property
    def largest(self) -> Problem:
        return max(self.sample, key=lambda problem: len(self.notation.split(problem.prompt)))

    def _few_enough(self, most: int, most_cells: int, problem: Problem) -> int:
        """Returns how many problems like this one to score. Aligned ones may be large."""
        cells = len(self.notation.split(problem.prompt))
        return max(2, min(most, most_cells // cells)) if self.notation.aligned else most


class TaskSource(Source):
    """Supplies problems from a generator, whose `sample` was drawn up to `max_length`."""

    def __init__(
        self, task: TaskGenerator, max_length: int, sample: list[Written], notation: Notation
    ) -> None:
        self.task, self.notation, self.lengths = task, notation, task.lengths(max_length)
        self.sample = list(map(notation.read, sample))
        distinct(self.sample)
        self.format = format_of(self.sample, notation, task.name, max_length)
        self.identity = f"{task.name} ({digest(repr(self.sample[:64])):x})"

    def draw(self, length: int | None, rng: Random) -> Problem:
        length = length or rng.choice(self.lengths)
        for _ in range(PATIENCE):
            problem = self.notation.read(self.task.draw(length, rng))
            if not self.holds_out(problem):
                return problem
        raise LoopfoldError(f"{problem.place} has too few problems to keep some for testing")

    def holds_out(self, problem: Problem) -> bool:
        return is_held_out(problem.prompt, self.notation)

    def of_each_length(self, most: int, most_cells: int) -> list[Problem]:
        each = math.ceil(self._few_enough(most, most_cells, self.largest) / len(self.lengths))
        return [one for n in self.lengths for one in self.task.fresh(n, each, -1, self.format)]

    def to_validate(self) -> LengthCurriculum:
        return self._held_out((1, 1.5), VALIDATED // 2, VALIDATED_CELLS // 2)

    def to_plot(self) -> LengthCurriculum:
        return self._held_out((0.5, 1, 1.5, 2, 3, 4), PLOTTED, PLOTTED_CELLS)

    def _held_out(self, factors: Sequence[float], most: int, most_cells: int) -> LengthCurriculum:
        """Returns unseen problems at multiples of the longest training length."""
        found = {}
        for length in self.task.traits.multiples(self.format.max_length, factors):
            for first in self.task.fresh(length, 1, -1, self.format):
                count = self._few_enough(most, most_cells, first)
                found[length] = self.task.fresh(length, count, -1, self.format)
        return found


class FileSource(Source):
    """Supplies problems from files. `valid` ones may be larger, but have no new symbols."""

    def __init__(self, written: list[Written], valid: list[Written], notation: Notation) -> None:
        self.notation, rows = notation, distinct(map(notation.read, written))
        self.valid = distinct(map(notation.read, valid))
        self.valid = self.valid or [row for row in rows if is_held_out(row.prompt, notation)]
        if not self.valid:  # every prompt may be short
            self.valid = [row for row in rows if digest(row.prompt) % HELD_OUT_OF == 0]
        self._tested = {row.prompt for row in self.valid}
        self.sample = [row for row in rows if row.prompt not in self._tested]
        require(
            self.valid and self.sample,
            f"{len(rows)} different problems are too few to train on some and test on others",
        )
        self._train = by_length(self.sample, notation)
        self.lengths = list(self._train)
        self.format = format_of(rows, notation, None, self.lengths[-1])

    def draw(self, length: int | None, rng: Random) -> Problem:
        return rng.choice(self._train[length] if length else self.sample)

    def holds_out(self, problem: Problem) -> bool:
        return problem.prompt in self._tested

    def of_each_length(self, most: int, most_cells: int) -> list[Problem]:
        sample = Random(0).sample(self.valid, min(len(self.valid), most))
        largest = max(sample, key=lambda problem: len(problem.prompt))
        return sample[: self._few_enough(most, most_cells, largest)]

    def to_validate(self) -> LengthCurriculum:
        return by_length(self.of_each_length(VALIDATED, VALIDATED_CELLS), self.notation)

    def to_plot(self) -> LengthCurriculum:
        groups = by_length(self.valid, self.notation)
        lengths = list(groups)[:: -math.ceil(len(groups) / PLOTTED_LENGTHS)]
        return {
            n: groups[n][: self._few_enough(PLOTTED, PLOTTED_CELLS, groups[n][0])]
            for n in reversed(lengths)
        }


def by_length(problems: Sequence[Problem], notation: Notation) -> LengthCurriculum:
    """Groups problems by the length of their prompts, from short to long."""
    groups = defaultdict(list)
    for problem in problems:
        groups[notation.length(problem.prompt)].append(problem)
    return dict(sorted(groups.items()))


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Keeps each prompt's first problem, and refuses a prompt with two different answers."""
    firsts: dict[str, Problem] = {}
    for problem in problems:
        first = firsts.setdefault(problem.prompt, problem)
        if first.answer != problem.answer:
            raise LoopfoldError(
                f"{problem.place}: the prompt {problem.prompt!r:.60} has the answer "
                f"{problem.answer!r:.30}, but {first.answer!r:.30} in {first.place}"
            )
    return list(firsts.values())


def is_held_out(prompt: str, notation: Notation) -> bool:
    """Decides by the prompt alone, so that no copy of a test problem can be trained on.

    The shortest prompts are so few that they are all needed, as the rules of the task.
    """
    return len(notation.split(prompt)) >= SHORTEST_HELD_OUT and digest(prompt) % HELD_OUT_OF == 0


def digest(prompt: str) -> int:
    """Hashes a prompt. A checksum would not do: its low bits are a parity of the prompt's."""
    return int.from_bytes(hashlib.blake2b(prompt.encode(errors="replace"), digest_size=7).digest())


def format_of(
    problems: Sequence[Problem], notation: Notation, task: str | None, max_length: int
) -> Problems:
    """Collects the symbols, and lets the room for an answer grow as the longest answers do."""
    symbols: set[str] = set()
    longest: dict[int, int] = {}  # answer, by the prompt's size
    for problem in problems:
        prompt, answer = notation.split(problem.prompt), notation.split(problem.answer)
        if notation.aligned:
            require_size(len(prompt), problem.place, MAX_CELLS)
        else:
            require_size(len(prompt) + len(answer), problem.place, MAX_TOKENS)
            longest[len(prompt)] = max(longest.get(len(prompt), 0), len(answer))
        symbols.update(prompt, answer)
        require(
            len(symbols) <= MAX_SYMBOLS,
            f"{problem.place}: there are over {MAX_SYMBOLS:,} symbols; try --symbols characters",
        )
    slots, slope = 0.0, 1.0
    if longest:
        first, last = min(longest), max(longest)
        slope = max(0, (longest[last] - longest[first]) / max(1, last - first))
        slots = max(size - slope * n for n, size in longest.items())
    return Problems(
        symbols=tuple(sorted(symbols)),
        task=task,
        max_length=max_length,
        slots=slots,
        slots_per_symbol=slope,
        **notation._asdict(),
    )


def write_split(folder: Path, trained: Sequence[Problem], held_out: Sequence[Problem]) -> None:
    """Stores a run's split, so that `eval` can tell new problems from those it trained on."""
    rows = ({"prompt": row.prompt, "completion": row.answer} for row in held_out)
    write_text(folder / HELD_OUT, "".join(f"{json.dumps(row)}\n" for row in rows))
    with atomic(folder / TRAINED) as partial:
        np.array([digest(row.prompt) for row in trained], _DIGEST).tofile(partial)


def were_trained_on(folder: Path, problems: Sequence[Problem]) -> list[bool]:
    """Says of each problem whether the run in `folder` trained on its prompt."""
    path = folder / TRAINED
    trained = np.frombuffer(path.read_bytes() if path.exists() else b"", _DIGEST)
    return np.isin([digest(problem.prompt) for problem in problems], trained).tolist()
