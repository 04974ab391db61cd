"""How a stage's input enters each pass."""

import torch
from torch import Tensor, nn

from loopfold.config.stage import Injection
from loopfold.kernels.dense import linear


class Injector(nn.Module):
    def __init__(self, width: int, kind: Injection | None) -> None:
        super().__init__()
        self.kind = kind
        if kind == "linear":  # of the state and the input side by side; starts as their sum
            self.weight = nn.Parameter(torch.eye(width).repeat(1, 2))

    def initial(self, entry: Tensor) -> Tensor:
        """The state before the first pass."""
        if self.kind == "none":
            return entry
        return torch.full_like(entry, 1 if self.kind == "multiply" else 0)

    def forward(self, state: Tensor, entry: Tensor) -> Tensor:
        if self.kind == "linear":
            return linear(torch.cat([state, entry], dim=-1), self.weight).to(state.dtype)
        return state * entry if self.kind == "multiply" else state + entry
