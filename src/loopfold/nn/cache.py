"""The KV cache. The caller owns it and no module does, since a block is visited many times."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.schedule import Step
from loopfold.errors import require

# The keys of `Cache.held` that are no stage: each row's count of digits, and its last token.
DIGIT_COUNT, LAST_TOKEN = -1, -2


class StageCache:
    """Holds the keys and values of all visits of one stage."""

    def __init__(self, passes: int, blocks: int, reserved: int) -> None:
        self.visits, self.reserved = (passes, blocks), reserved
        self.data: Tensor | None = None  # [passes, blocks, parts, batch, heads, capacity, size]

    def with_room(self, like: Tensor, heads: int, end: int, size: int, parts: int) -> Tensor:
        """Returns the data, made or grown to hold `end` states for each row of `like`."""
        if self.data is None:
            shape = *self.visits, parts, len(like), heads, max(end, self.reserved), size
            self.data = like.new_zeros(shape)
        *held, capacity, held_size = self.data.shape[2:]
        require(
            (*held, held_size, self.data.dtype) == (parts, len(like), heads, size, like.dtype),
            "this cache was filled by another model, or in another precision; make a new one",
        )
        if capacity < end:
            self.data = F.pad(self.data, (0, 0, 0, max(end - capacity, capacity)))
        return self.data

    def repeat(self, number: int, rows: Tensor, index: Tensor) -> None:
        """Gives some states the keys and values of pass `number` in all later passes."""
        assert self.data is not None
        by_state = self.data.permute(3, 5, 0, 1, 2, 4, 6)
        by_state[rows, index, number + 1 :] = by_state[rows, index, number : number + 1]

    def repeat_one(self, number: int, index: int) -> None:
        """Equals `repeat` for one state on a CPU, where numpy has much less overhead than torch."""
        assert self.data is not None
        state = self.data.numpy()[..., index, :]
        state[number + 1 :] = state[number]


class Slot(NamedTuple):
    """One visit's place in the cache. Its parts are keys and values, or values alone."""

    store: StageCache
    number: int  # of the pass, from 0
    block: int

    def extend(self, parts: list[Tensor], index: Tensor, end: int) -> list[Tensor]:
        """Stores the parts at `index` [batch, sequence], and returns each row's first `end` states.

        Padding lands past its row's length, where nothing looks and later calls overwrite it.
        """
        like = parts[0]  # [batch, heads, sequence, size]
        data = self.store.with_room(like, like.shape[1], end, like.shape[3], len(parts))
        stored = data[self.number, self.block].unbind()
        for old, new in zip(stored, parts, strict=True):
            old.scatter_(2, index[:, None, :, None].expand_as(new), new.detach())
        return [old[:, :, :end] for old in stored]


class Shortcuts(NamedTuple):
    """Faster equivalents of two steps of a cached call, which a subclass of `Cache` may offer."""

    # (block, x, info, slot, scales, adapters) gives the output, or None if the block must run.
    visit: Callable[..., Tensor | None]
    turn: Callable[[Tensor, Tensor], float]  # `halting.turn` of a single state


class Cache:
    """Holds what a causal trunk has read. Each call advances it in place.

    The first call fixes the batch size and the loops, and makes room for `tokens` in each row.
    The room doubles whenever it is full.
    """

    def __init__(self, tokens: int = 0) -> None:
        self.reserved = tokens
        self.lengths: Tensor | None = None  # [batch] real tokens so far
        self.loops: tuple[int, ...] | None = None
        self.steps: list[list[Step]] = []  # the schedule for those loops, by stage
        self.stores: dict[int, StageCache] = {}  # by stage
        self.held: dict[int, Tensor] = {}  # by stage: the last states that its fold was given
        self.due: frozenset[int] | None = None  # in a replayable step; see `FixedSequenceInfo`

    def shortcuts(self, x: Tensor) -> Shortcuts | None:
        """Returns the shortcuts for a call on x, in eval mode. A plain cache has none."""
        return None

    def start(self, rows: int, device: torch.device) -> Tensor:
        """Returns the position of each row's next token."""
        if self.lengths is None:
            return torch.zeros(rows, dtype=torch.long, device=device)
        require(
            self.lengths.shape[0] == rows,
            f"this cache holds {self.lengths.shape[0]} rows, not {rows}; make a new one",
        )
        return self.lengths

    def forget(self, rows: Tensor) -> None:
        """Empties the rows where the boolean `rows` is true."""
        if self.lengths is not None:
            self.lengths = self.lengths.masked_fill(rows, 0)
        for stage, states in self.held.items():
            self.held[stage] = states.masked_fill(rows[:, None, None], 0)

    def selected(self, rows: Tensor) -> Self:
        """Returns a copy of the rows with these indices, which may repeat."""
        cache = copy.copy(self)
        cache.lengths = None if self.lengths is None else self.lengths[rows]
        cache.held = {stage: states[rows] for stage, states in self.held.items()}
        cache.stores = {stage: copy.copy(store) for stage, store in self.stores.items()}
        for store in cache.stores.values():
            store.data = None if store.data is None else store.data.index_select(3, rows)
        return cache
