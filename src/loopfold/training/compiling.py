"""Applies `torch.compile` from outside: to each block, and to the methods an objective names.

A block is compiled once however often it is visited, and blocks of one shape share their code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.nn.attention import HeadedAttention
from loopfold.nn.block import Block
from loopfold.nn.frame import Scope
from loopfold.nn.rotary import angles_of
from loopfold.training.objective import Objective

MOST_GRAPHS = 64  # all kinds of block, at all strides, count as one function


class Compiled:
    def __init__(self, objective: Objective) -> None:
        settings = torch._dynamo.config
        settings.recompile_limit = max(settings.recompile_limit, MOST_GRAPHS)
        # Never automatic: a recomputed visit must run the graph that its first run did.
        self._dynamic = objective.shapes != "one"
        # Only `forward` is replaced, so that FSDP's hooks stay outside.
        self._methods: dict[tuple[nn.Module, str], Callable[..., Any]] = {
            (block, "forward"): self._block(block)
            for block in objective.modules()
            if isinstance(block, Block)
        }
        for name in objective.compiled_methods:
            self._methods[objective, name] = self._compile(getattr(objective, name))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For a step. Outside one the shapes vary, and each would be compiled anew."""
        for (module, name), method in self._methods.items():
            setattr(module, name, method)
        try:
            yield
        finally:
            for module, name in self._methods:
                delattr(module, name)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # With torch's own random numbers, dropout picks what it picks in the eager step.
        return torch.compile(function, dynamic=self._dynamic, options={"fallback_random": True})

    def _block(self, block: Block) -> Callable[..., Any]:
        compiled = self._compile(block.forward)

        def forward(x: Tensor, scope: Scope, context: Tensor | None = None) -> Any:
            if isinstance(block.attention, HeadedAttention):
                # Compiled code would work out the sines again for every row and head.
                for frame in (scope.queries, scope.keys):
                    angles_of(frame, block.attention.config, torch.float32)
            return compiled(x, scope, context)

        return forward
