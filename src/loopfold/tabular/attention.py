"""Attention between the rows of a table, whose cells take the part of positions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.kernels.attention import ranged_attention, sdpa
from loopfold.kernels.cpu import native
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.nn.frame import Frame, Scope
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.routing import Routes
from loopfold.tabular.config import Neighbours

MAX_LOG_SHARPNESS = 5.0


@dataclass(kw_only=True)
class TableFrame(Frame):
    """The rows of tables, which have coordinates and no order. The examples come first."""

    points: Tensor  # [tables, heads, size, columns]
    others: Tensor  # [examples, examples]: added to scores, it hides each example from itself

    @classmethod
    def of(cls, points: Tensor, examples: int) -> "TableFrame":
        start, size = points.new_zeros(1, dtype=torch.long), points.shape[2]
        others = points.new_zeros(examples, examples).fill_diagonal_(-torch.inf)
        return cls(start, start + size, size, points=points, others=others)

    @property
    def examples(self) -> int:
        return len(self.others)


class NeighbourAttention(nn.Module):
    """Every row reads the examples but itself, so an example is treated as a new row would be.

    Each head has its own coordinates for the rows. A softmax head lowers a score by the squared
    distance between two rows, and a linear head weighs by their dot product. A last one averages.
    """

    def __init__(self, width: int, config: Neighbours, scales: InitScales) -> None:
        super().__init__()
        self.heads, self.size = config.shape
        inner = (self.heads + config.linear_heads + 1) * self.size
        self.query = Linear(width, self.heads * (self.size + 1), scale=scales.inner / 4)
        self.key = Linear(width, self.heads * self.size, scale=scales.inner / 4)
        self.value = Linear(width, inner, scale=scales.inner)
        self.output = Linear(inner, width, scale=scales.output)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope
    ) -> tuple[Tensor, dict[str, Routes]]:
        frame = scope.queries
        assert isinstance(frame, TableFrame)
        n, heads = frame.examples, self.heads
        # Each is [tables, heads, rows or examples, size].
        q = self.query(queries).unflatten(-1, (heads, -1)).transpose(1, 2)
        k = self.key(keys[:, :n]).unflatten(-1, (heads, -1)).transpose(1, 2)
        v = self.value(values[:, :n]).unflatten(-1, (-1, self.size)).transpose(1, 2)
        near = self._by_distance(q, k, v[:, :heads], frame.points[:, :heads], frame.others)
        along = _by_product(v[:, heads:-1], frame.points[:, heads:])
        mean = v[:, -1:].mean(2, keepdim=True).expand(-1, -1, frame.size, -1)
        return self.output(torch.cat([near, along, mean], 1).transpose(1, 2).flatten(2)), {}

    def _by_distance(
        self, q: Tensor, k: Tensor, v: Tensor, points: Tensor, others: Tensor
    ) -> Tensor:
        """-|a - b|² / 2 is a · b - |b|² / 2, less a term that the softmax ignores."""
        n = k.shape[2]
        sharpness = q[..., -1:].clamp(max=MAX_LOG_SHARPNESS).exp()
        examples = points[:, :, :n]
        q = torch.cat([q[..., :-1], sharpness * points, sharpness], -1)
        k = torch.cat([k, examples, examples.square().sum(-1, keepdim=True) / -2], -1)
        if native.vectorised(q, k, v):
            first = q.new_zeros(1, q.shape[2], dtype=torch.long)
            ranges = KeyRanges(first, first + n, skips_own=True)
            return ranged_attention(q * q.shape[3] ** 0.5, k, v, ranges)
        v = F.pad(
            v, (0, k.shape[-1] - self.size)
        )  # torch's fused kernels want one size for all three
        parts = [
            sdpa(some, k, v, mask, scale=1)[..., : self.size]
            for some, mask in ((q[:, :, :n], others), (q[:, :, n:], None))
        ]
        return torch.cat(parts, 2)


def _by_product(v: Tensor, points: Tensor) -> Tensor:
    n = v.shape[2]
    examples = points[:, :, :n]
    own = examples.square().sum(-1, keepdim=True) * v
    return (points @ (examples.mT @ v) - F.pad(own, (0, 0, 0, points.shape[2] - n))) / n
