"""What a decoder is given: a causal model, and the rows that it continues."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Depth
from loopfold.nn.cache import Cache
from loopfold.nn.layers import Linear, TiedLinear
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import TrunkOutput


class CausalModel(Protocol):
    """The part of `LanguageModel` that decoding and scoring use."""

    config: ModelConfig
    head: Linear | TiedLinear
    training: bool

    def hidden(
        self,
        ids: Tensor,
        mask: Tensor | None = ...,
        loops: Depth = ...,
        cache: Cache | None = ...,
        trace: Trace | None = ...,
        document_start: Tensor | None = ...,
    ) -> TrunkOutput: ...

    def logits(self, states: Tensor, cache: Cache | None = ...) -> Tensor: ...

    def is_as_built(self) -> bool: ...

    def train(self, mode: bool = ...) -> Any: ...


@dataclass(eq=False)
class BatchRow:
    """One sequence that is being continued. A decoder reads `unread`, and changes no field."""

    number: int  # its index in the batch
    tokens: list[int]  # the prompt and the new tokens, as far as they are in the context
    cached: int = 0  # how many of the tokens are in the cache. It may hold a wrong draft too
    draft: list[int] = field(default_factory=list)  # a guess at the tokens that follow
    new: list[int] = field(default_factory=list)  # every token that has been generated
    kept: int = 0  # how many of the first tokens stay when the context is full

    @property
    def unread(self) -> list[int]:
        """The tokens that are not cached yet, followed by the draft."""
        return self.tokens[self.cached :] + self.draft
