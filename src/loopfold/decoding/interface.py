"""What decoding and scoring ask of a model.

A sequence that is being continued.
"""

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
    """A decoder reads the tokens that are not cached and then the draft, and changes no field."""

    number: int  # in the batch
    tokens: list[int]  # all that the model has read since it last started afresh, or is to read
    cached: int = 0  # how many of the tokens are in the cache. It may hold more, which are void
    draft: list[int] = field(default_factory=list)  # a guess at the tokens that follow
    new: list[int] = field(default_factory=list)  # every token that has been generated
    kept: int = 0  # how many of its first tokens it reads again when it starts afresh

    @property
    def unread(self) -> list[int]:
        return self.tokens[self.cached :] + self.draft
