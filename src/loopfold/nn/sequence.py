"""Where a stream's states sit in their rows, and what a block is told about a visit."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from loopfold.kernels.experts import GradientRelay
from loopfold.kernels.rowwise import Angles
from loopfold.nn.cache import Slot

Number = TypeVar("Number", int, Tensor)


def ceil_div(values: Number, by: int) -> Number:
    return (values + (by - 1)) // by


@dataclass
class SequenceInfo:
    """The states of one call at one stride. In each row the real ones come first."""

    start: Tensor  # [batch or 1] states that earlier calls left in the cache
    count: Tensor  # [batch or 1] real states in this call
    size: int  # slots in this call, real or padding
    stride: int = 1
    cached: bool = False
    angles: dict[tuple[Any, ...], Angles] = field(default_factory=dict)
    begins: Tensor | None = None  # [batch, size]: the position at which a state's document begins

    def __post_init__(self) -> None:
        # Small tensor operators slow decoding down, so a cached frame also keeps Python lists.
        self._starts: list[int] = self.start.tolist() if self.cached else [0]
        self._counts: list[int] = self.count.tolist() if self.cached else [0]
        self.past = max(self._starts)  # the longest row in the cache
        self.unpadded = self.cached and min(self._counts) == self.size
        self._index: Tensor | None = None
        self._is_part = False

    def coarser(self, stride: int) -> "SequenceInfo":
        """From the frame of the tokens. State j exists as soon as token j × stride does."""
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
        """A cached frame with only the first `count` [batch] of the ascending `slots`."""
        frame = SequenceInfo(self.start, count, slots.shape[1], self.stride, cached=True)
        spare = self.past + self.size - int(self._is_part)  # padding is cached past all states
        frame.past, frame._is_part = spare + 1 - frame.size, True
        frame._index = self.index.gather(1, slots).where(frame.real, spare)
        frame.begins = None if self.begins is None else self.begins.gather(1, slots)
        return frame

    def of_rows(self, rows: Tensor) -> Self:
        """An uncached frame with only the rows of these numbers."""
        own = {one.name: getattr(self, one.name) for one in fields(self)}
        by_row: dict[str, Any] = {
            name: value[rows]
            for name, value in own.items()
            if isinstance(value, Tensor) and len(value) > 1
        }
        return replace(self, **by_row)

    @property
    def index(self) -> Tensor:
        """[batch or 1, sequence]: each slot's number among the states of its row."""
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
        """[batch or 1, sequence], in input tokens."""
        return self.index * self.stride

    @property
    def real(self) -> Tensor:
        """[batch or 1, sequence]"""
        return torch.arange(self.size, device=self.count.device) < self.count[:, None]


@dataclass(kw_only=True)
class FixedSequenceInfo(SequenceInfo):
    """One new token in each row, in shapes that depend on no length, so that it can be replayed.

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
class EncoderFrame(SequenceInfo):
    """An encoder's folds carry these along with the states."""

    mask: Tensor  # [batch or 1, sequence]
    readable: Tensor  # the same shape: the states that serve as keys
    types: Tensor | None  # [batch, sequence]; None for a single segment
    apart: bool  # the first state is CLS, and the windows begin after it

    @property
    def positions(self) -> Tensor:
        """Of each window's first token."""
        return (self.index * self.stride - (self.stride - 1 if self.apart else 0)).clamp_min(0)

    @property
    def real(self) -> Tensor:
        return self.mask

    def first(self) -> "EncoderFrame":
        types = None if self.types is None else self.types[:, :1]
        return replace(self, size=1, angles={}, mask=self.mask[:, :1], types=types)


@dataclass(frozen=True)
class BlockContext:
    """All that one visit of a block depends on, apart from its states and weights."""

    queries: SequenceInfo
    keys: SequenceInfo  # the same, unless there is a separate context stream
    visible: Literal["causal", "full"] | Tensor = "causal"  # or [batch, keys]: the context rows
    number: int = 0  # of the pass, from 0
    slot: Slot | None = None
    relay: GradientRelay | None = None
    scales: Tensor | None = None  # [2]: of the attention's update, and of the feed-forward one

    @property
    def is_causal(self) -> bool:
        return isinstance(self.visible, str) and self.visible == "causal"

    @property
    def seen(self) -> Tensor:
        """[batch or 1, keys], unless causal. A row of padding sees itself, and so stays finite."""
        seen = self.keys.real & self.visible if isinstance(self.visible, Tensor) else self.keys.real
        return seen | ~seen.any(1, keepdim=True)


def take(states: Tensor, index: Tensor) -> Tensor:
    """states[row, index[row, i]] for [batch, n, width] states. Padding may point out of range."""
    batch, n, width = states.shape
    offsets = n * torch.arange(batch, device=states.device)[:, None]
    flat = (index.clamp(0, n - 1) + offsets).flatten()
    return states.reshape(-1, width).index_select(0, flat).view(batch, index.shape[1], width)


def to_front(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The permutation that moves each row's true slots to the front, and its inverse."""
    seen, slots = mask.long().cumsum(1), torch.arange(mask.shape[1], device=mask.device)
    places = torch.where(mask, seen - 1, seen[:, -1:] + slots - seen)
    return places, torch.zeros_like(places).scatter(1, places, slots.expand_as(places))
