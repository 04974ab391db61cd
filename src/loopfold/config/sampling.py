"""How text is drawn from a language model."""

from typing import Annotated

from loopfold.config.options import Options, option
from loopfold.config.records import Between, Count, Seed, Weight
from loopfold.errors import require


class Sampling(Options):
    max_new_tokens: Annotated[int, Between(0, 10**7)] = option("The most tokens to add.", 200)
    temperature: Weight = option("0 always takes the likeliest token.", 0.8)
    top_k: Count | None = option("Draw from this many of the likeliest tokens only.")
    top_p: float = option("Draw from the fewest tokens that hold this much probability.", 1.0)
    stop_tokens: tuple[int, ...] = option("Ids that end a text, besides the model's own.", ())
    seed: Seed | None = option("Makes the draw repeatable.", unset="random")
    drafts: bool = option("Check several guessed tokens at once. The text is the same.", True)

    def check(self) -> None:
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
