"""What decoding and scoring ask of a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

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
        begins: Tensor | None = ...,
    ) -> TrunkOutput: ...

    def logits(self, states: Tensor, cache: Cache | None = ...) -> Tensor: ...

    def is_as_built(self) -> bool: ...

    def train(self, mode: bool = ...) -> Any: ...


@contextmanager
def evaluating(model: CausalModel | nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and afterwards the mode that the model had."""
    was_training = model.training
    model.train(False)
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
