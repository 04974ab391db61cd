"""The built-in tasks. Each takes a length and a `Random`, and returns a prompt and its answer."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

from loopfold.config.model import Unit
from loopfold.reasoning.puzzles import maze, sudoku

Generator = Callable[[int, Random], tuple[Any, Any]]

MAX_EXPRESSION = 50  # symbols
GIVENS_POWER = 0.17  # Sudoku counts as four times as hard with 24 givens as with 30.
BIJECTIONS = {name: Random(name).sample(range(8), 8) for name in "abcdefghi"}
OPERAND_NESTS, ARGUMENT_NESTS = 0.2, 0.3  # the chances, in arithmetic and in ListOps


def parity(length: int, rng: Random) -> tuple[str, str]:
    bits = _bits(length, rng)
    return " ".join(bits), str(bits.count("1") % 2)


def copy(length: int, rng: Random) -> tuple[str, str]:
    text = " ".join(_bits(length, rng))
    return text, text


def addition(length: int, rng: Random) -> tuple[str, str]:
    """Adds two binary numbers of that many bits, which are written with the high bit first."""
    a, b = _bits(length, rng), _bits(length, rng)
    return " ".join(f"{a}+{b}"), " ".join(f"{int(a, 2) + int(b, 2):0{length + 1}b}")


def _bits(length: int, rng: Random) -> str:
    return f"{rng.getrandbits(length):0{length}b}"


def lookup(length: int, rng: Random) -> tuple[str, str]:
    """Applies a chain of bijections, from left to right, to one of eight symbols."""
    first = value = rng.randrange(8)
    names = rng.choices(list(BIJECTIONS), k=length)
    for name in names:
        value = BIJECTIONS[name][value]
    return " ".join([str(first), *names]), str(value)


def reversed_lookup(length: int, rng: Random) -> tuple[str, str]:
    prompt, answer = lookup(length, rng)
    return prompt[::-1], answer


def prefix_sums(length: int, rng: Random) -> tuple[str, str]:
    """Gives the sum up to each digit, modulo 5."""
    digits = rng.choices(range(5), k=length)
    return _spaced(digits), _spaced(total % 5 for total in accumulate(digits))


def sort(length: int, rng: Random) -> tuple[str, str]:
    digits = rng.choices(range(10), k=length)
    return _spaced(digits), _spaced(sorted(digits))


def _spaced(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))


class _Expression(NamedTuple):
    symbols: list[str]
    value: int
    depth: int


def _digit(rng: Random) -> _Expression:
    value = rng.randrange(10)
    return _Expression([str(value)], value, 0)


def arithmetic(depth: int, rng: Random) -> tuple[str, str]:
    """Evaluates bracketed sums and products, modulo 10."""
    while len((found := _operation(depth, rng)).symbols) > MAX_EXPRESSION:
        pass
    return " ".join(found.symbols), str(found.value)


def _operation(depth: int, rng: Random) -> _Expression:
    """Draws exactly this depth, as rejection sampling would after thousands of tries."""
    if depth == 0:
        return _digit(rng)
    pairs = [(a, b) for a in range(depth) for b in range(depth) if depth - 1 in (a, b)]
    chances = [_depth_chance(a) * _depth_chance(b) for a, b in pairs]
    left, right = (_operation(inner, rng) for inner in rng.choices(pairs, chances)[0])
    sign = rng.choice("+*")
    value = left.value + right.value if sign == "+" else left.value * right.value
    return _Expression(["(", *left.symbols, sign, *right.symbols, ")"], value % 10, depth)


@cache
def _depth_chance(depth: int) -> float:
    """Returns the chance that an operand has exactly this depth."""
    if depth == 0:
        return 1 - OPERAND_NESTS
    shallower = sum(map(_depth_chance, range(depth - 1)))
    return OPERAND_NESTS * ((shallower + _depth_chance(depth - 1)) ** 2 - shallower**2)


def listops(depth: int, rng: Random) -> tuple[str, str]:
    """Evaluates nested min, max, floored median and sum, whose answer depends on that depth.

    It is built from the inside out, since a free draw is almost never both deep and short. A level
    may take up to twice its share of the spare symbols.
    """
    found = _digit(rng)
    while found.depth < depth:
        size, levels = len(found.symbols), depth - found.depth
        spare = MAX_EXPRESSION - size - 4 * levels  # a level adds at least four symbols
        outer = _list(rng, size + 4 + min(spare, 2 * spare // levels), found)
        if outer and outer.depth == found.depth + 1:
            found = outer
    return " ".join(found.symbols), str(found.value)


def _list(rng: Random, room: int, inner: _Expression | None = None) -> _Expression | None:
    """Draws an operation with `inner` among its arguments, or None if it outgrows `room`."""
    arguments, name = [inner] if inner else [], rng.choice(["min", "max", "med", "sum"])
    room -= 3 + sum(len(argument.symbols) for argument in arguments)
    for _ in range(rng.randint(2, 5) - len(arguments)):
        if room < 1:
            return None
        argument = _list(rng, room) if rng.random() < ARGUMENT_NESTS else _digit(rng)
        if argument is None:
            return None
        arguments.append(argument)
        room -= len(argument.symbols)
    rng.shuffle(arguments)
    symbols = ["(", name, *(symbol for one in arguments for symbol in one.symbols), ")"]
    values = sorted(one.value for one in arguments)
    if name == "sum":
        return _Expression(symbols, sum(values) % 10, 1 + max(one.depth for one in arguments))
    middle = values[(len(values) - 1) // 2], values[len(values) // 2]
    chosen = {"min": values[:1], "max": values[-1:], "med": middle}[name]
    needed = max(min(one.depth for one in arguments if one.value == value) for value in chosen)
    return _Expression(symbols, sum(chosen) // len(chosen), 1 + needed)


class TaskTraits(NamedTuple):
    """Pairs a task's generator with the defaults of a model that suits it."""

    generator: Generator
    max_length: int = 12  # of its training problems, by default
    longest: int = 600  # the greatest length that it can generate
    passes_per_length: float = 1
    two_sided: bool = False
    digit_positions: bool = False
    nested: bool = False
    unit: Unit = "words"
    shortest: int = 1
    one_length: bool = False  # it trains at `max_length` alone
    lines: bool = False  # its grid has one size, so a problem is harder the lower its length is

    def is_harder(self, length: int, than: int) -> bool:
        return length < than if self.lines else length > than

    def multiples(self, length: int, factors: Sequence[float]) -> list[int]:
        """Returns the lengths of problems so many times as hard, from easy to hard."""
        power = -GIVENS_POWER if self.lines else 1
        scaled = (math.ceil(length * factor**power) for factor in factors)
        within = {min(max(self.shortest, one), self.longest) for one in scaled}
        return sorted(within, reverse=self.lines)


TASKS = {
    "parity": TaskTraits(parity),
    "lookup": TaskTraits(lookup),
    "reversed-lookup": TaskTraits(reversed_lookup, two_sided=True),
    "copy": TaskTraits(copy, 19, 600, 0.1, digit_positions=True),
    "addition": TaskTraits(
        addition, 19, passes_per_length=0.2, two_sided=True, digit_positions=True
    ),
    "arithmetic": TaskTraits(arithmetic, 5, 12, 2, two_sided=True, nested=True),
    "listops": TaskTraits(listops, 5, 9, 2, two_sided=True, nested=True),
    "prefix-sums": TaskTraits(prefix_sums),
    "sort": TaskTraits(sort),
    "maze": TaskTraits(maze, 11, 511, unit="characters", shortest=5, one_length=True),
    "sudoku": TaskTraits(
        sudoku, 30, 80, unit="characters", shortest=23, one_length=True, lines=True
    ),
}


def traits_of(task: str | None) -> TaskTraits:
    """Returns the traits of a built-in task, or the usual ones for any other source."""
    return TASKS.get(task or "", TASKS["parity"])
