"""How a reasoner's problems are written.

What an in-context learner reads.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from loopfold.config.records import Between, Record, Size, Weight
from loopfold.errors import require, require_range

MAX_SYMBOLS = 10_000
MAX_TOKENS = 2048  # of a prompt with its answer

Unit = Literal["words", "characters"]


@dataclass(frozen=True, kw_only=True)
class Problems(Record):
    """A prompt is followed by a separator and blanks, where the whole answer is read at once."""

    symbols: tuple[str, ...]  # their ids are their places here; the separator and the blank follow
    unit: Unit = "words"
    task: str | None = None  # None for the rows of a file
    max_length: Size = 12  # in training
    # The answer to a prompt of n symbols has room for slots + n × slots_per_symbol.
    slots: Annotated[float, Between(-MAX_TOKENS, MAX_TOKENS)] = 1.0
    slots_per_symbol: Weight = 0.0
    nested: bool = False  # the answer starts one place sooner, at the prompt's closing bracket

    def check(self) -> None:
        require_range("the number of symbols", len(self.symbols), 1, MAX_SYMBOLS)
        require(len(set(self.symbols)) == len(self.symbols), "a symbol is listed twice")

    @property
    def separator(self) -> int:
        return len(self.symbols)

    @property
    def blank(self) -> int:
        """As an output, it ends the answer."""
        return len(self.symbols) + 1

    @property
    def vocab_size(self) -> int:
        return len(self.symbols) + 2

    def room(self, prompt_symbols: int) -> int:
        return max(1, math.ceil(self.slots + self.slots_per_symbol * prompt_symbols - 1e-6))


@dataclass(frozen=True, kw_only=True)
class Prompt(Record):
    """Examples (x, y) of one function. Each y is predicted from its x and the examples before."""

    dims: Annotated[int, Between(1, 1024)]
    examples: Annotated[int, Between(1, 4096)]  # the most that come before a query
    tokens: Literal["packed", "interleaved"] = "packed"
    scale: float = 1.0  # of y, which is divided by it on the way in and multiplied on the way out
    binary: bool = False  # y is 0 or 1, and the head has a logit for each
    task: str | None = None  # what it was trained on

    def check(self) -> None:
        require(1e-30 < self.scale < 1e30, f"scale must be finite and above 0, not {self.scale}")

    @property
    def context(self) -> int:
        return self.examples + 1 if self.tokens == "packed" else 2 * self.examples + 1

    @property
    def inputs(self) -> int:
        """Numbers in a token."""
        return 3 * self.dims + 2 if self.tokens == "packed" else self.dims

    @property
    def outputs(self) -> int:
        return 2 if self.binary else 1
