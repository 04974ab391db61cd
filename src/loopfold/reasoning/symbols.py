"""From a problem's text to its symbols, and what a set of problems says of how to write them."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from loopfold.config.model import MAX_SYMBOLS, MAX_TOKENS, Problems, Unit
from loopfold.errors import require

MOST_WORDS = 100  # with more, such as whole numbers, the symbols are characters
HELD_OUT_OF, SHORTEST_HELD_OUT = 8, 4  # one prompt in so many, from so many symbols on


class Problem(NamedTuple):
    prompt: str
    answer: str
    place: str  # for messages


def clean(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def split(text: str, unit: Unit) -> list[str]:
    return text.split() if unit == "words" else list(text)


def joined(symbols: Sequence[str], unit: Unit) -> str:
    return (" " if unit == "words" else "").join(symbols)


def is_held_out(prompt: str, unit: Unit) -> bool:
    """By the prompt alone, so that no copy of a test problem can be trained on.

    The shortest prompts are so few that they are all needed, as the rules of the task.
    """
    if len(split(prompt, unit)) < SHORTEST_HELD_OUT:
        return False
    return digest(prompt) % HELD_OUT_OF == 0


def digest(prompt: str) -> int:
    """Not a checksum, whose low bits would be a parity of the prompt's own."""
    return int.from_bytes(hashlib.blake2b(prompt.encode(errors="replace"), digest_size=7).digest())


def unit_of(problems: Sequence[Problem]) -> Unit:
    words = {word for problem in problems for word in problem.prompt.split()}
    spaced = any(" " in problem.prompt for problem in problems)
    numbers = {len(word) for word in words if re.fullmatch("[0-9]+", word)}
    return "words" if spaced and len(words) <= MOST_WORDS and numbers <= {1, 2} else "characters"


def format_of(
    problems: Sequence[Problem], unit: Unit, task: str | None, max_length: int
) -> Problems:
    """The answers' room grows with the prompts as the longest answers do here."""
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


def require_size(tokens: int, place: str) -> None:
    require(tokens <= MAX_TOKENS, f"{place}: a problem may have {MAX_TOKENS:,} symbols at most")
