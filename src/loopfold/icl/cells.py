"""The modules of a learner that has a state for each cell: one coordinate of one point's x.

A point's state is one vector: `width` channels of its own, then half as many for each of its cells.
All cells share their weights, so the order and the number of the coordinates do not matter. The
examples come first in the sequence. They read one another, and the queries read only them.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.icl.config import (
    CELL_INPUTS,
    CELL_VALUES,
    POINT_INPUTS,
    POINT_KEYS,
    POINT_VALUES,
    CellAttention,
    CellMLP,
)
from loopfold.kernels.rowwise import normalised
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import BlockContext, SequenceInfo

INNER_SCALE, OUTPUT_SCALE = 0.58, 0.17  # of the initial weights, in units of 1 / √fan-in
MATCHING_SCALE = 3
SHARPNESS = 20  # tanh(20 x) is nearly the sign of x
MAX_LOG_GAIN = 3
STANDARD_ERRORS = 4  # by which the spread of x must differ from 1 before x is rescaled


@dataclass(kw_only=True)
class PromptInfo(SequenceInfo):
    """Describes a batch of prompts, each with so many examples before its queries."""

    examples: int


def x_scale(examples: Tensor) -> Tensor:
    """Returns what to divide x by [batch, 1, dims], given the examples' x [batch, n, dims].

    It is 1 for a plausible draw from N(0, I), since a class may depend on the units of x. Otherwise
    it is the root mean square: that of all of x, or a column's own if that differs again.
    """

    def unless_usual(mean_square: Tensor, count: Tensor | int) -> Tensor:
        # The cube root of a mean square is close to normal (Wilson and Hilferty).
        variance = 2 / (9 * count)
        is_usual = (mean_square ** (1 / 3) - 1 + variance).square() < STANDARD_ERRORS**2 * variance
        return mean_square.where(~is_usual & (mean_square > 0), 1)

    count = max(1, examples.shape[1])
    squares = examples.double().square().sum(1, keepdim=True) / count
    used = (squares > 0).sum(2, keepdim=True).clamp_min(1)  # a column of zeros is padding
    common = unless_usual(squares.sum(2, keepdim=True) / used, used * count)
    return (common * unless_usual(squares / common, count)).sqrt().to(examples.dtype)


class CellInput(nn.Module):
    """Embeds the points of a prompt, each with its cells."""

    frequencies: Tensor

    def __init__(self, width: int, frequencies: int) -> None:
        super().__init__()
        self.cell = Linear(CELL_INPUTS, width // 2, scale=INNER_SCALE)
        # Its random bias keeps a query's state, whose inputs are all zero, away from zero.
        self.point = nn.Linear(POINT_INPUTS + 2 * frequencies, width)
        self.register_buffer("frequencies", 2.0 ** torch.arange(frequencies))

    def forward(self, xs: Tensor, ys: Tensor) -> Tensor:
        """Takes every point's x [batch, points, dims], and the examples' y [batch, examples]."""
        queries = xs.shape[1] - ys.shape[1]
        angles = ys[..., None] * self.frequencies
        # With sines of y, attention can find the examples whose y is the same.
        known = torch.stack([ys, torch.ones_like(ys)], -1)
        known = F.pad(torch.cat([known, angles.sin(), angles.cos()], -1), (0, 0, 0, queries))
        y, is_example = (known[..., n, None].expand_as(xs) for n in range(2))
        signs = torch.tanh(SHARPNESS * xs)
        cells = torch.stack([xs, signs, xs * y, signs * y, is_example, torch.ones_like(xs)], -1)
        return _joined(self.point(known), self.cell(cells))


class CellAttentionLayer(nn.Module):
    """Attention between points. A head's score sums over a point's cells and its own state.

    So each head has one map for all coordinates, and moves values from cell to cell. A head with
    no softmax computes what a step of gradient descent does.
    """

    def __init__(self, width: int, config: CellAttention, scales: InitScales) -> None:
        super().__init__()
        self.width, self.heads = width, [config.heads, config.linear_heads]
        heads, own = sum(self.heads), 2 * POINT_KEYS + POINT_VALUES + 1
        self.from_cell = Linear(width // 2, heads * (2 + CELL_VALUES), scale=INNER_SCALE)
        self.from_point = Linear(width, heads * own, scale=INNER_SCALE)
        self.to_cell = Linear(heads * CELL_VALUES, width // 2, scale=OUTPUT_SCALE)
        self.to_point = Linear(heads * POINT_VALUES, width, scale=OUTPUT_SCALE)

    @torch.no_grad()
    def start_matching(self) -> None:
        """Makes the first head's keys its queries, so that it reads the points like its own."""
        queries, keys = self.from_point.weight[: 2 * POINT_KEYS].chunk(2)
        keys.copy_(queries.mul_(MATCHING_SCALE))

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        point, cells = _split(queries, self.width)
        examples, dims = cast(PromptInfo, scope.keys).examples, cells.shape[2]
        by_head = sum(self.heads), -1
        # Each of these is [batch, heads, points, channels].
        of_cells = self.from_cell(cells).unflatten(3, by_head).permute(0, 3, 1, 4, 2).flatten(3)
        of_point = self.from_point(normalised(point)).unflatten(2, by_head).transpose(1, 2)
        *own, log_gain = of_point.split([POINT_KEYS, POINT_KEYS, POINT_VALUES, 1], -1)
        shared = of_cells.split([dims, dims, CELL_VALUES * dims], -1)
        q, k, v = (torch.cat(both, -1) for both in zip(shared, own, strict=True))
        k, v, gain = k[:, :, :examples], v[:, :, :examples], log_gain.clamp(max=MAX_LOG_GAIN).exp()

        (q, linear_q), (k, linear_k), (v, linear_v), (gain, linear_gain) = (
            part.split(self.heads, 1) for part in (q, k, v, gain)
        )
        scores = (normalised(q) * (gain * q.shape[-1] ** -0.5)) @ normalised(k).mT
        moments = linear_k.mT @ linear_v / (examples + dims)
        mixed = torch.cat([scores.softmax(-1) @ v, (linear_q * linear_gain) @ moments], 1)

        for_cells, for_point = mixed.split([CELL_VALUES * dims, POINT_VALUES], -1)
        for_cells = for_cells.unflatten(3, (CELL_VALUES, dims)).permute(0, 2, 4, 1, 3).flatten(3)
        for_point = for_point.transpose(1, 2).flatten(2)
        return _joined(self.to_point(for_point), self.to_cell(for_cells)), {}


class CellFeedForward(nn.Module):
    """A gated MLP on each cell, given its point, and one on the point, given its cells' sum."""

    def __init__(self, width: int, config: CellMLP, scales: InitScales) -> None:
        super().__init__()
        self.width, hidden = width, config.hidden or width
        self.cell_up = Linear(width // 2, hidden, scale=INNER_SCALE)
        self.cell_gate = Linear(width // 2, hidden, scale=INNER_SCALE)
        self.point_to_cells = Linear(width, 2 * hidden, True, INNER_SCALE)
        self.cell_down = Linear(hidden, width // 2, scale=OUTPUT_SCALE)
        self.point_up = Linear(width + hidden, 4 * width, True, INNER_SCALE)
        self.point_down = Linear(2 * width, width, scale=OUTPUT_SCALE)

    def forward(
        self, routing: Tensor, x: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        point, cells = _split(x, self.width)
        point = normalised(point)
        up, gate = self.point_to_cells(point)[:, :, None].chunk(2, -1)
        hidden = (self.cell_up(cells) + up) * F.silu(self.cell_gate(cells) + gate)
        summed = hidden.sum(2) * cells.shape[2] ** -0.5
        gate, up = self.point_up(torch.cat([point, summed], -1)).chunk(2, -1)
        return _joined(self.point_down(F.silu(gate) * up), self.cell_down(hidden)), {}


@torch.no_grad()
def start_for(model: nn.Module, ys: Tensor) -> None:
    """Adjusts a new learner's weights to a class, given some of its prompts' y [batch, points].

    If y repeats within a prompt, attention starts out on the examples with the same y, which
    training finds only by luck. Otherwise the waves of y start at zero, since they slow it down.
    """
    repeats = (ys.sort(1).values.diff(dim=1) == 0).any(1).float().mean() >= 0.5
    for module in model.modules():
        if repeats and isinstance(module, CellAttentionLayer):
            module.start_matching()
        elif not repeats and isinstance(module, CellInput):
            module.point.weight[:, POINT_INPUTS:] = 0


def _split(state: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns the points' own states [batch, points, width], and the cells' [..., dims, half]."""
    point, cells = state.split([width, state.shape[2] - width], 2)
    return point, cells.contiguous().unflatten(2, (-1, width // 2))


def _joined(point: Tensor, cells: Tensor) -> Tensor:
    return torch.cat([point, cells.flatten(2)], 2)
