"""Where a stream's states sit in their rows, and what a block is told about a visit."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from loopfold.kernels.experts import GradientRelay
from loopfold.nn.cache import Slot


def ceil_div(values: Tensor, by: int) -> Tensor:
    return (values + by - 1) // by


@dataclass
class Frame:
    """The states of one call at one stride. In each row the real ones come first."""

    start: Tensor  # [rows or 1] states that earlier calls left in the cache
    count: Tensor  # [rows or 1] real states in this call
    size: int  # slots in this call, real or padding
    stride: int = 1
    cached: bool = False
    angles: dict[tuple[int, float], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.past = int(self.start.max()) if self.cached else 0  # the longest row in the cache

    def coarser(self, stride: int) -> "Frame":
        """From the frame of the tokens. State j exists as soon as token j × stride does."""
        start = ceil_div(self.start, stride)
        count = ceil_div(self.start + self.count, stride) - start
        size = int(count.max()) if self.cached else (self.size + stride - 1) // stride
        return Frame(start, count, size, stride, self.cached)

    @property
    def index(self) -> Tensor:
        """[rows or 1, size]: each slot's number among the states of its row."""
        return self.start[:, None] + torch.arange(self.size, device=self.start.device)

    @property
    def positions(self) -> Tensor:
        """[rows or 1, size], in input tokens."""
        return self.index * self.stride

    @property
    def real(self) -> Tensor:
        """[rows or 1, size]"""
        return torch.arange(self.size, device=self.count.device) < self.count[:, None]


@dataclass(kw_only=True)
class EncoderFrame(Frame):
    """An encoder's folds carry these along with the states."""

    mask: Tensor  # [rows or 1, size]
    readable: Tensor  # the same shape: the states that serve as keys
    types: Tensor | None  # [rows, size]; None for a single segment
    apart: bool  # the first state is CLS, and the windows begin after it

    @property
    def positions(self) -> Tensor:
        """Of each window's first token."""
        return (self.index * self.stride - self.apart * (self.stride - 1)).clamp_min(0)

    @property
    def real(self) -> Tensor:
        return self.mask

    def first(self) -> "EncoderFrame":
        types = None if self.types is None else self.types[:, :1]
        return replace(self, size=1, angles={}, mask=self.mask[:, :1], types=types)


@dataclass(frozen=True)
class Scope:
    """All that one visit of a block depends on, apart from its states and weights."""

    queries: Frame
    keys: Frame  # the same, unless there is a separate context stream
    visible: Literal["causal", "full"] | Tensor = "causal"  # or [rows, keys]: the context rows
    number: int = 0  # how often the stage has run this block before
    slot: Slot | None = None
    relay: GradientRelay | None = None

    @property
    def seen(self) -> Tensor:
        """[rows or 1, keys], unless causal. A row of padding sees itself, and so stays finite."""
        seen = self.keys.real & self.visible if isinstance(self.visible, Tensor) else self.keys.real
        return seen | ~seen.any(1, keepdim=True)


def take(states: Tensor, index: Tensor) -> Tensor:
    """states[row, index[row, i]] for [rows, n, width] states. Padding may point out of range."""
    rows, n, width = states.shape
    offsets = n * torch.arange(rows, device=states.device)[:, None]
    flat = (index.clamp(0, n - 1) + offsets).flatten()
    return states.reshape(-1, width).index_select(0, flat).view(rows, index.shape[1], width)
