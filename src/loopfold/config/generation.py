"""The settings that a model's makers chose for drawing text from it."""

from dataclasses import dataclass
from typing import Annotated

from loopfold.config.records import Between, Count, Record, Weight
from loopfold.errors import require

NewTokens = Annotated[int, Between(0, 10**7)]


@dataclass(frozen=True, kw_only=True)
class Generation(Record):
    """The defaults of `generate`. None leaves a setting to loopfold."""

    max_new_tokens: NewTokens | None = None
    temperature: Weight | None = None
    top_k: Count | None = None
    top_p: float | None = None
    repetition_penalty: Weight | None = None
    others: str | None = None  # JSON of those that loopfold only passes on to an export

    def check(self) -> None:
        top_p = 1 if self.top_p is None else self.top_p
        require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")
        require(self.repetition_penalty != 0, "repetition_penalty must be above 0; 1 is none")
