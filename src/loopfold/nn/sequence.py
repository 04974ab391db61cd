"""Describes a batch's states to a block: their positions, their padding and their documents."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig
from loopfold.kernels.experts import GradientRelay
from loopfold.kernels.rowwise import Angles
from loopfold.nn.cache import Cache, Slot

Number = TypeVar("Number", int, Tensor)
Module = TypeVar("Module", bound=nn.Module)


def ceil_div(values: Number, by: int) -> Number:
    """Divides and rounds up."""
    return (values + (by - 1)) // by


@dataclass
class SequenceInfo:
    """Describes the states of one forward call at one stride. Each row's real ones come first."""

    start: Tensor  # [batch or 1] states that earlier calls left in the cache
    count: Tensor  # [batch or 1] real states in this call
    size: int  # the length of the sequence in this call, with padding
    stride: int = 1
    cached: bool = False  # whether the call has a cache
    angles: dict[tuple[Any, ...], Angles] = field(default_factory=dict)  # RoPE's, made once
    begins: Tensor | None = None  # [batch, size]: the position at which a state's document begins

    def __post_init__(self) -> None:
        # Small tensor operators slow decoding down, so with a cache these are also Python lists.
        self._starts: list[int] = self.start.tolist() if self.cached else [0]
        self._counts: list[int] = self.count.tolist() if self.cached else [0]
        self.past = max(self._starts)  # the longest row in the cache
        self.unpadded = self.cached and min(self._counts) == self.size
        self._index: Tensor | None = None
        self._is_part = False  # whether `only` made it

    def coarser(self, stride: int) -> "SequenceInfo":
        """Describes these tokens pooled to a stride. State j exists once token j × stride does."""
        begins = None if self.begins is None else self.begins[:, ::stride]
        if self.cached:
            ends = map(sum, zip(self._starts, self._counts, strict=True))
            starts = [ceil_div(first, stride) for first in self._starts]
            counts = [
                ceil_div(end, stride) - first for end, first in zip(ends, starts, strict=True)
            ]
            start, count = self.start.new_tensor([starts, counts]).unbind()
            return SequenceInfo(start, count, max(counts), stride, cached=True, begins=begins)
        start = ceil_div(self.start, stride)
        count = ceil_div(self.start + self.count, stride) - start
        return SequenceInfo(start, count, ceil_div(self.size, stride), stride, begins=begins)

    def only(self, slots: Tensor, count: Tensor) -> "SequenceInfo":
        """Describes only the first `count` [batch] of the ascending `slots`. It needs a cache."""
        info = SequenceInfo(self.start, count, slots.shape[1], self.stride, cached=True)
        spare = self.past + self.size - int(self._is_part)  # padding is cached past all states
        info.past, info._is_part = spare + 1 - info.size, True
        info._index = self.index.gather(1, slots).where(info.real, spare)
        info.begins = None if self.begins is None else self.begins.gather(1, slots)
        return info

    def of_rows(self, rows: Tensor) -> Self:
        """Describes only the rows with these indices. It is for calls without a cache."""
        own = {one.name: getattr(self, one.name) for one in fields(self)}
        by_row: dict[str, Any] = {
            name: value[rows]
            for name, value in own.items()
            if isinstance(value, Tensor) and len(value) > 1
        }
        return replace(self, **by_row)

    def packed(self, order: Tensor) -> Self:
        """Describes the tokens once `order` has moved each row's real ones to its front."""
        return self

    @property
    def index(self) -> Tensor:
        """[batch or 1, sequence]: each state's index in its row, counting the cached ones."""
        if self._index is not None:
            return self._index
        index = self.start[:, None]
        if not (self.cached and self.size == 1):
            index = index + torch.arange(self.size, device=index.device)
        if self.cached:  # every visit asks for it
            self._index = index
        return index

    @property
    def positions(self) -> Tensor:
        """[batch or 1, sequence]: each state's position, counted in input tokens."""
        return self.index * self.stride

    @property
    def real(self) -> Tensor:
        """[batch or 1, sequence]: True for the states that are no padding."""
        return torch.arange(self.size, device=self.count.device) < self.count[:, None]


@dataclass(kw_only=True)
class FixedSequenceInfo(SequenceInfo):
    """Describes one new token in each row in fixed shapes, so that a CUDA graph can replay it.

    Attention spans all the cache's room, and masks what lies past a row's length.
    """

    due: frozenset[int]  # the strides at which some row gets a new state
    reserved: int  # tokens in each row of the cache

    def __post_init__(self) -> None:
        self.past = ceil_div(self.reserved, self.stride) - 1
        self.unpadded = self.stride == 1 or len(self.start) == 1
        self._index = None

    def coarser(self, stride: int) -> "FixedSequenceInfo":
        start = ceil_div(self.start, stride)
        count, size = ceil_div(self.start + 1, stride) - start, int(stride in self.due)
        return replace(self, start=start, count=count, size=size, stride=stride, angles={})


@dataclass(kw_only=True)
class EncoderSequenceInfo(SequenceInfo):
    """Describes an encoder's states, with the masks and types that its folds pool too."""

    mask: Tensor  # [batch or 1, sequence]
    readable: Tensor  # the same shape: the states that serve as keys
    types: Tensor | None  # [batch, sequence]; None for a single segment
    separate_cls: bool  # whether the first state is CLS, and the windows begin after it

    @property
    def positions(self) -> Tensor:
        """[batch or 1, sequence]: the position of the first token in each state's window."""
        lead = self.stride - 1 if self.separate_cls else 0
        return (self.index * self.stride - lead).clamp_min(0)

    @property
    def real(self) -> Tensor:
        return self.mask

    def packed(self, order: Tensor) -> Self:
        mask = torch.arange(self.size, device=order.device) < self.count[:, None]
        readable = mask if self.readable is self.mask else self.readable.gather(1, order)
        types = None if self.types is None else self.types.gather(1, order)
        return replace(self, mask=mask, readable=readable, types=types)

    def first(self) -> Self:
        """Describes each row's first state alone."""
        types = None if self.types is None else self.types[:, :1]
        return replace(self, size=1, angles={}, mask=self.mask[:, :1], types=types)


def sequence_info(
    x: Tensor,
    mask: Tensor | None = None,
    cache: Cache | None = None,
    document_start: Tensor | None = None,
) -> SequenceInfo:
    """Describes a causal trunk's input x [batch, sequence, width].

    `document_start` [batch, sequence] is the position at which each token's document begins. No
    token then reads any before that.
    """
    batch, size = x.shape[:2]
    start = x.new_zeros(1, dtype=torch.long) if cache is None else cache.start(batch, x.device)
    count = start.new_full(start.shape, size) if mask is None else mask.sum(1)
    if cache is not None and cache.due is not None:
        return FixedSequenceInfo(
            start, count, size, cached=True, due=cache.due, reserved=cache.reserved
        )
    return SequenceInfo(start, count, size, cached=cache is not None, begins=document_start)


def encoder_info(
    x: Tensor,
    mask: Tensor | None,
    config: EncoderConfig,
    types: Tensor | None = None,
    readable: Tensor | None = None,
) -> EncoderSequenceInfo:
    """Describes an encoder's input. Of its real tokens, only the `readable` ones serve as keys."""
    tokens = sequence_info(x, mask)
    mask = tokens.real if mask is None else mask
    return EncoderSequenceInfo(
        tokens.start,
        tokens.count,
        tokens.size,
        mask=mask,
        readable=mask if readable is None else readable,
        types=types,
        separate_cls=config.separate_cls,
    )


@dataclass(frozen=True)
class BlockContext:
    """The `scope` that a block and its parts get: all that a visit needs but states and weights."""

    queries: SequenceInfo
    keys: SequenceInfo  # the same, unless the block reads the states from before a pool
    visible: Literal["causal", "full"] | Tensor = "causal"  # or a mask [batch, keys]
    number: int = 0  # of the pass, from 0
    slot: Slot | None = None  # this visit's part of the cache
    relay: GradientRelay | None = None
    scales: Tensor | None = None  # [2]: of the attention's update, and of the feed-forward one
    adapters: Any = None  # this visit's, by the names of the layers that they adapt or replace

    def through(self, name: str, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns `layer(x)`, as changed by this visit's adapter of that name if it has one."""
        if self.adapters is None or name not in self.adapters:
            return layer(x)
        return self.adapters[name](x, layer(x))

    def norm(self, name: str, usual: Module) -> Module:
        """Returns this visit's own norm of that name, or else the block's `usual` one."""
        return usual if self.adapters is None or name not in self.adapters else self.adapters[name]

    @property
    def is_causal(self) -> bool:
        return isinstance(self.visible, str) and self.visible == "causal"

    @property
    def seen(self) -> Tensor:
        """[batch or 1, keys]: True for the keys that attention may read, if it is not causal.

        A row that is all padding reads all of it, so that its softmax stays finite.
        """
        seen = self.keys.real & self.visible if isinstance(self.visible, Tensor) else self.keys.real
        return seen | ~seen.any(1, keepdim=True)


def take(states: Tensor, index: Tensor) -> Tensor:
    """Returns states[row, index[row, i]] of [batch, n, width] states, with the index clamped."""
    batch, n, width = states.shape
    offsets = n * torch.arange(batch, device=states.device)[:, None]
    flat = (index.clamp(0, n - 1) + offsets).flatten()
    return states.reshape(-1, width).index_select(0, flat).view(batch, index.shape[1], width)


def to_front(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's place once the true ones are moved to the front, and their order."""
    seen, slots = mask.long().cumsum(1), torch.arange(mask.shape[1], device=mask.device)
    places = torch.where(mask, seen - 1, seen[:, -1:] + slots - seen)
    return places, torch.zeros_like(places).scatter(1, places, slots.expand_as(places))
