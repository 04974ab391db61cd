"""What an in-context learner reads."""

from dataclasses import dataclass
from typing import Annotated, Literal

from loopfold.config.records import Between, Record
from loopfold.errors import require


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
