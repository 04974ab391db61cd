"""The sources of a reasoner's problems, a generator or files, and which problems are held out."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np

from loopfold.config.model import MAX_SYMBOLS, Problems, Unit
from loopfold.config.options import TaskName
from loopfold.data.sources import find_files
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.names import find_column
from loopfold.data.tables.rows import Row, RowFile
from loopfold.errors import LoopfoldError, first_line, require, require_range
from loopfold.files import atomic, write_text
from loopfold.reasoning.model import Problem, clean, require_size, split
from loopfold.reasoning.tasks import TASKS, TaskTraits
from loopfold.user_code import resolve_task

PROMPTS = ("prompt", "question", "problem", "input", "source", "text")
COMPLETIONS = ("completion", "answer", "solution", "output", "target", "label")
MAX_ROWS = 10_000_000
SAMPLED = 2000  # problems that tell a generator's symbols
VALIDATED = 256  # problems
PLOTTED, PLOTTED_LENGTHS = 24, 8  # problems at each length, and lengths of a file
PATIENCE = 1000  # draws in a row that bring no wanted problem
MAX_WORDS = 100  # with more, such as whole numbers, the symbols are characters
HELD_OUT_OF, SHORTEST_HELD_OUT = 8, 4  # one prompt in so many, from so many symbols on
HELD_OUT, TRAINED = "held-out.jsonl", "trained.bin"  # the second has each prompt's digest
_DIGEST = np.dtype("<i8")


class TaskGenerator:
    """Draws problems of a built-in task, or of a user's function of a length and a `Random`."""

    def __init__(self, task: TaskName) -> None:
        self.name, function = resolve_task(task, TASKS)
        self.traits = TaskTraits(function) if function else TASKS[self.name]

    def require_length(self, length: int) -> None:
        require_range(f"the length of a problem of {self.name}", length, 1, self.traits.longest)

    def multiples(self, length: int, factors: Sequence[float]) -> list[int]:
        """Returns these multiples of `length`, each capped at the task's longest."""
        return sorted({min(math.ceil(factor * length), self.traits.longest) for factor in factors})

    def draw(self, length: int, rng: Random) -> Problem:
        place = f"the task {self.name} at length {length}"
        try:
            pair = self.traits.generator(length, rng)
        except Exception as error:  # the user's code may raise anything
            raise LoopfoldError(f"{place}: {first_line(error)}") from error
        require(
            isinstance(pair, tuple | list) and len(pair) == 2,
            f"{place} must give a prompt and its answer, not {pair!r:.60}",
        )
        return _problem(_text(pair[0]), _text(pair[1]), place)

    def fresh(self, length: int, count: int, seed: int, trained: Problems) -> list[Problem]:
        """Draws `count` different problems that training never sees, or as many as there are."""
        self.require_length(length)
        # A user's function may give one prompt at several lengths.
        is_new = length > trained.max_length and self.name in TASKS
        rng, idle = Random(f"{seed} {length}"), 0
        found: dict[str, Problem] = {}
        while len(found) < count and idle < PATIENCE:
            problem, idle = self.draw(length, rng), idle + 1
            is_unseen = is_new or is_held_out(problem.prompt, trained.unit)
            if is_unseen and problem.prompt not in found:
                found[problem.prompt], idle = problem, 0
        return list(found.values())


class TaskSource:
    """Supplies a run's training and held-out problems from a generator."""

    def __init__(self, task: TaskGenerator, max_length: int, unit: Unit | None) -> None:
        task.require_length(max_length)
        self.task, rng = task, Random(0)
        self.sample = [task.draw(1 + n % max_length, rng) for n in range(max(SAMPLED, max_length))]
        _distinct(self.sample)
        default = "words" if task.name in TASKS else unit_of(self.sample)
        self.format = format_of(self.sample, unit or default, task.name, max_length)
        self.lengths: Sequence[int] = range(1, max_length + 1)
        self.identity = f"{task.name} ({digest(repr(self.sample[:64])):x})"

    def draw(self, length: int, rng: Random) -> Problem:
        """Draws a problem that is not held out."""
        for _ in range(PATIENCE):
            problem = self.task.draw(length, rng)
            if not is_held_out(problem.prompt, self.format.unit):
                return problem
        raise LoopfoldError(f"{problem.place} has too few problems to keep some for testing")

    def to_validate(self) -> dict[int, list[Problem]]:
        """Returns the problems that validation scores, by their length."""
        return self._held_out((1, 1.5), VALIDATED // 2)

    def to_plot(self) -> dict[int, list[Problem]]:
        """Returns a few problems of each length that the report shows, from short to long."""
        return self._held_out((0.5, 1, 1.5, 2, 3, 4), PLOTTED)

    def _held_out(self, factors: Sequence[float], count: int) -> dict[int, list[Problem]]:
        """Returns unseen problems at multiples of the longest training length."""
        lengths = self.task.multiples(self.format.max_length, factors)
        found = {n: self.task.fresh(n, count, -1, self.format) for n in lengths}
        return {length: problems for length, problems in found.items() if problems}


class FileSource:
    """Supplies a run's problems from files. `valid` ones may be longer, but have no new symbols."""

    def __init__(self, rows: list[Problem], valid: list[Problem], unit: Unit | None) -> None:
        unit = unit or unit_of(rows)
        self.valid = valid or [row for row in rows if is_held_out(row.prompt, unit)]
        if not self.valid:  # every prompt may be short
            self.valid = [row for row in rows if digest(row.prompt) % HELD_OUT_OF == 0]
        tested = {row.prompt for row in self.valid}
        self.sample = [row for row in rows if row.prompt not in tested]
        require(
            self.valid and self.sample,
            f"{len(rows)} different problems are too few to train on some and test on others",
        )
        self._train = by_length(self.sample, unit)
        self.lengths = list(self._train)
        self.format = format_of(rows, unit, None, self.lengths[-1])
        self.identity = None

    def draw(self, length: int, rng: Random) -> Problem:
        return rng.choice(self._train[length])

    def to_validate(self) -> dict[int, list[Problem]]:
        sample = Random(0).sample(self.valid, min(len(self.valid), VALIDATED))
        return by_length(sample, self.format.unit)

    def to_plot(self) -> dict[int, list[Problem]]:
        groups = by_length(self.valid, self.format.unit)
        lengths = list(groups)[:: -math.ceil(len(groups) / PLOTTED_LENGTHS)]
        return {length: groups[length][:PLOTTED] for length in reversed(lengths)}


def read_problems(paths: Sequence[Path], encoding: str | None) -> list[Problem]:
    """Reads the problems of files or folders, and keeps each prompt once."""
    problems: list[Problem] = []
    for path in find_files(paths):
        file = RowFile(path, encoding=encoding, hints=Hints())
        require(len(problems) + file.count <= MAX_ROWS, f"{path}: there are over {MAX_ROWS:,} rows")
        problems += (problem for _, problem in rows_of(file, answered=True))
    return _distinct(problems)


def rows_of(file: RowFile, answered: bool) -> Iterator[tuple[Row, Problem]]:
    """Yields each row with its problem. Of two columns with unusual names, the prompt is first."""
    prompt = find_column(file.names, PROMPTS, file.path)
    answer = find_column(file.names, COMPLETIONS, file.path)
    if len(file.names) == 2 and prompt is None and answer is None:
        prompt, answer = 0, 1
    elif len(file.names) == 1 and not answered:
        prompt = 0
    if prompt is None or (answered and answer is None):
        missing = "prompt" if prompt is None else "completion"
        raise LoopfoldError(
            f"{file.path} has no column {missing!r}; rename one of {', '.join(file.names):.200}"
        )
    file.require_calculated([prompt, answer if answered else None])
    for row in file:
        wanted = _text(row.cells[answer]) if answered and answer is not None else None
        yield row, _problem(_text(row.cells[prompt]), wanted, f"{file.path}, {row.place}")


def by_length(problems: Sequence[Problem], unit: Unit) -> dict[int, list[Problem]]:
    """Groups problems by the number of symbols in their prompts, from short to long."""
    groups = defaultdict(list)
    for problem in problems:
        groups[len(split(problem.prompt, unit))].append(problem)
    return dict(sorted(groups.items()))


def _text(value: object) -> str:
    return clean(" ".join(map(str, value)) if isinstance(value, list | tuple) else str(value))


def _problem(prompt: str, answer: str | None, place: str) -> Problem:
    require(prompt, f"{place}: the prompt is empty")
    require(answer != "", f"{place}: the completion is empty")
    return Problem(prompt, answer or "", place)


def _distinct(problems: Sequence[Problem]) -> list[Problem]:
    """Keeps each prompt's first problem, and refuses a prompt with two different answers."""
    firsts: dict[str, Problem] = {}
    for problem in problems:
        first = firsts.setdefault(problem.prompt, problem)
        require(
            first.answer == problem.answer,
            f"{problem.place}: the prompt {problem.prompt!r:.60} has the answer "
            f"{problem.answer!r:.30}, but {first.answer!r:.30} in {first.place}",
        )
    return list(firsts.values())


def is_held_out(prompt: str, unit: Unit) -> bool:
    """Decides by the prompt alone, so that no copy of a test problem can be trained on.

    The shortest prompts are so few that they are all needed, as the rules of the task.
    """
    if len(split(prompt, unit)) < SHORTEST_HELD_OUT:
        return False
    return digest(prompt) % HELD_OUT_OF == 0


def digest(prompt: str) -> int:
    """Hashes a prompt. A checksum would not do: its low bits are a parity of the prompt's."""
    return int.from_bytes(hashlib.blake2b(prompt.encode(errors="replace"), digest_size=7).digest())


def unit_of(problems: Sequence[Problem]) -> Unit:
    """Infers whether the problems' symbols are words or characters."""
    words = {word for problem in problems for word in problem.prompt.split()}
    spaced = any(" " in problem.prompt for problem in problems)
    numbers = {len(word) for word in words if re.fullmatch("[0-9]+", word)}
    return "words" if spaced and len(words) <= MAX_WORDS and numbers <= {1, 2} else "characters"


def format_of(
    problems: Sequence[Problem], unit: Unit, task: str | None, max_length: int
) -> Problems:
    """Collects the symbols, and lets the room for an answer grow as the longest answers do."""
    symbols: set[str] = set()
    longest: dict[int, int] = {}  # answer, by the prompt's size
    for problem in problems:
        prompt, answer = split(problem.prompt, unit), split(problem.answer, unit)
        require_size(len(prompt) + len(answer), problem.place)
        symbols.update(prompt, answer)
        require(
            len(symbols) <= MAX_SYMBOLS,
            f"{problem.place}: there are over {MAX_SYMBOLS:,} symbols; try --symbols characters",
        )
        longest[len(prompt)] = max(longest.get(len(prompt), 0), len(answer))
    first, last = min(longest), max(longest)
    slope = max(0, (longest[last] - longest[first]) / max(1, last - first))
    return Problems(
        symbols=tuple(sorted(symbols)),
        unit=unit,
        task=task,
        max_length=max_length,
        slots=max(size - slope * n for n, size in longest.items()),
        slots_per_symbol=slope,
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
