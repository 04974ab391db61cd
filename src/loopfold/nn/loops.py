"""What happens between the passes of a loop: the first state, what enters a pass, what follows it.

Injection, a random first state, the pass's norm and damping are each one layer of hooks. A user's
`LoopModule` is one more, and `Nested` puts them around one another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.stage import Loop
from loopfold.kernels.dense import linear
from loopfold.nn.extras import Extras, checked, checked_pair
from loopfold.nn.sequence import BlockContext


class LoopHooks:
    """The four hooks of a loop. As they stand here, they make a plain one."""

    def start(self, state: Tensor, entry: Tensor) -> Tensor:
        """Returns the first state, given the usual one and the stage's input `entry`."""
        return state

    def enter(self, state: Tensor, entry: Tensor, scope: BlockContext) -> Tensor:
        """Returns what the blocks get in this pass, as [batch, sequence, width]."""
        return state

    def leave(
        self, state: Tensor, entered: Tensor, result: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns the next state, and a dict of a `loss` and figures for the log, if any.

        `state` is that before the pass. `enter` gave `entered`, and the blocks made `result` of it.
        """
        return result, {}

    def read(self, state: Tensor) -> Tensor:
        """Returns what later stages and halting rules see of a state: [batch, sequence, width]."""
        return state


class LoopModule(LoopHooks, nn.Module):
    """The base of a `LoopPart`'s module. Override any of `start`, `enter`, `leave` and `read`.

    Its state is any tensor that begins [batch, sequence], such as several residual streams. The
    hooks must treat each place of a sequence by itself, or cached decoding would differ.
    """


class Injector(LoopModule):
    """Mixes a stage's input into its state at the start of each pass."""

    def __init__(self, width: int, config: Loop) -> None:
        super().__init__()
        self.kind, self.scale = config.inject, None
        if self.kind == "linear":  # of the state and the input side by side; starts as their sum
            self.weight = nn.Parameter(torch.eye(width).repeat(1, 2))
        if config.inject_scale is not None:
            self.scale = nn.Parameter(torch.full([1], config.inject_scale))

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}"

    def start(self, state: Tensor, entry: Tensor) -> Tensor:
        if self.kind == "none" or self.scale is not None:
            return entry
        return torch.full_like(entry, 1 if self.kind == "multiply" else 0)

    def enter(self, state: Tensor, entry: Tensor, scope: BlockContext) -> Tensor:
        if self.kind == "none":
            return state
        mixed = self(state, entry)
        return mixed if self.scale is None else state + self.scale * (mixed - state)

    def forward(self, state: Tensor, entry: Tensor) -> Tensor:
        if self.kind == "linear":
            return linear(torch.cat([state, entry], dim=-1), self.weight).to(state.dtype)
        return state * entry if self.kind == "multiply" else state + entry


class RandomStart(LoopHooks):
    """Starts a loop from noise."""

    def __init__(self, deviation: float) -> None:
        self.deviation = deviation

    def start(self, state: Tensor, entry: Tensor) -> Tensor:
        return self.deviation * torch.randn_like(entry)


class PassNorm(LoopHooks):
    """Ends each pass in a norm."""

    def __init__(self, norm: Callable[[Tensor], Tensor]) -> None:
        self.norm = norm

    def leave(
        self, state: Tensor, entered: Tensor, result: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        return self.norm(result), {}


class Damping(LoopHooks):
    """Keeps a share of the state from before each pass."""

    def __init__(self, share: float) -> None:
        self.share = share

    def leave(
        self, state: Tensor, entered: Tensor, result: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        return result.lerp(state.to(result.dtype), self.share), {}


class Checked(LoopHooks):
    """Runs a user's hooks, and refuses a result of the wrong type or shape."""

    def __init__(self, module: Any, kind: str, width: int) -> None:
        self.module, self.kind, self.width = module, kind, width

    def start(self, state: Tensor, entry: Tensor) -> Tensor:
        return checked(self.module.start(state, entry), (*entry.shape[:2], ...), self.kind, "start")

    def enter(self, state: Tensor, entry: Tensor, scope: BlockContext) -> Tensor:
        return checked(self.module.enter(state, entry, scope), entry.shape, self.kind, "enter")

    def leave(
        self, state: Tensor, entered: Tensor, result: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Any]]:
        found = self.module.leave(state, entered, result, scope)
        return checked_pair(found, state.shape, self.kind, "leave")

    def read(self, state: Tensor) -> Tensor:
        return checked(self.module.read(state), (*state.shape[:2], self.width), self.kind, "read")


class Nested:
    """Runs layers of hooks, of which the first is nearest to the blocks, for one forward call."""

    def __init__(self, layers: Sequence[LoopHooks], extras: Extras) -> None:
        self.layers, self.extras = layers, extras
        self._entered: list[Tensor] = []  # what each layer gave in this pass, from the outermost

    def start(self, entry: Tensor) -> Tensor:
        state = entry
        for layer in self.layers:
            state = layer.start(state, entry)
        return state

    def enter(self, state: Tensor, entry: Tensor, scope: BlockContext) -> Tensor:
        self._entered = []
        for layer in reversed(self.layers):
            state = layer.enter(state, entry, scope)
            self._entered.append(state)
        return state

    def keep_first(self) -> None:
        """Forgets all but each row's first state, which is the only one that the pass gives."""
        self._entered = [entered[:, :1] for entered in self._entered]

    def leave(self, state: Tensor, result: Tensor, scope: BlockContext) -> Tensor:
        for layer in self.layers:
            entered = self._entered.pop() if self._entered else state
            result, found = layer.leave(state, entered, result, scope)
            self.extras.add(found)
        return result

    def read(self, state: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            state = layer.read(state)
        return state
