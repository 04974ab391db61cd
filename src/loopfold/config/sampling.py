"""How text is drawn from a language model."""

from dataclasses import dataclass

from loopfold.config.records import Record
from loopfold.errors import require, require_range

MAX_SEED = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class Sampling(Record):
    max_new_tokens: int = 200
    """Stop after this many tokens, or sooner at the end token."""
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int | None = None
    """Draw from this many of the likeliest tokens only."""
    top_p: float = 1.0
    """Draw from the fewest tokens that hold this much probability."""
    stop_tokens: tuple[int, ...] = ()
    """Ids that end a text, besides the model's own."""
    seed: int | None = None
    """Makes the draw repeatable."""

    def check(self) -> None:
        require_range("max_new_tokens", self.max_new_tokens, 0, 10**7)
        require_range("temperature", self.temperature, 0)
        require_range("top_k", self.top_k, 1)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        require_range("seed", self.seed, 0, MAX_SEED)
