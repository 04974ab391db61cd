"""How text is drawn from a language model: its own defaults, and the options over them."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from loopfold.config.options import Options, option
from loopfold.config.records import (
    Between,
    Count,
    Many,
    Record,
    Seed,
    Weight,
    field_types,
    to_plain,
)
from loopfold.errors import require

NewTokens = Annotated[int, Between(0, 10**7)]


@dataclass(frozen=True, kw_only=True)
class Generation(Record):
    """The defaults for `generate` that a model's makers chose. None leaves one to loopfold."""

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


@dataclass(frozen=True, kw_only=True)
class Sampling(Generation):
    """How one call of `generate` draws its tokens, with every default filled in."""

    max_new_tokens: NewTokens = 200
    temperature: Weight = 0.8
    top_p: float = 1.0
    repetition_penalty: Weight = 1.0
    stop_tokens: tuple[int, ...] = ()
    seed: Seed | None = None
    drafts: bool = True

    @classmethod
    def of(cls, own: Generation | None, **given: Any) -> Self:
        """Returns the values that are given, or else the model's own, or else our defaults."""
        values = [*to_plain(own or Generation()).items(), *given.items()]
        return cls(**{name: value for name, value in values if value is not None})


def _own(otherwise: object) -> str:
    return f"the model's, or {otherwise}"


class SamplingOptions(Options):
    max_new_tokens: NewTokens | None = option("The most tokens to add.", unset=_own(200))
    temperature: Weight | None = option("0 always takes the likeliest token.", unset=_own(0.8))
    top_k: Count | None = option(
        "Draw from this many of the likeliest tokens only.", unset=_own("all")
    )
    top_p: float | None = option(
        "Draw from the fewest tokens that hold this much probability.", unset=_own(1)
    )
    repetition_penalty: Weight | None = option(
        "Above 1, it makes the tokens so far less likely.", unset=_own(1)
    )
    stop_tokens: Many[int] = option("Ids that end a text, besides the model's own.", ())
    seed: Seed | None = option("Makes the draw repeatable.", unset="random")
    drafts: bool = option("Check several guessed tokens at once. The text is the same.", True)

    def check(self) -> None:
        self.sampling(None)

    def sampling(self, own: Generation | None) -> Sampling:
        return Sampling.of(own, **{n: getattr(self, n) for n in field_types(SamplingOptions)})
