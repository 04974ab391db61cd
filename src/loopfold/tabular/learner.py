"""The table learner reads rows with their targets, and predicts the targets of other rows.

One token is one row. Each cell is expanded into a few basis functions, a column network mixes those
into coordinates for each attention head, and the coordinates take the part of positions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.kernels.attention import MIN_QUERIES, ranged_attention, sdpa
from loopfold.kernels.cpu import native
from loopfold.kernels.gpu.graphs import to_device
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.models.base import Model
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.nn.trunk import Trunk
from loopfold.tabular.bases import (
    EVERY_ROW,
    GAP,
    RANK,
    STANDARD,
    Expansion,
    Scale,
    describe,
    expand,
    expand_targets,
    moments,
)
from loopfold.tabular.config import (
    BASES,
    DESCRIPTORS,
    FACTS,
    NORMAL_QUANTILES,
    OUTPUTS,
    ROW_INPUTS,
    Neighbours,
)

MAX_LOG_SHARPNESS = 5.0
MAX_COLUMNS_SEEN = 128
MIN_WEIGHT = 1e-30  # so that its log is finite in float32


class ColumnNetwork(nn.Module):
    """Decides how much of each basis of each column goes into each head's coordinate.

    Its weights are the same for every column, so their order and their number do not matter.
    """

    def __init__(self, width: int, heads: int, linear_heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.alone = nn.Linear(DESCRIPTORS + FACTS, width)
        self.among = nn.Linear(3 * width, width)
        self.gates = nn.Linear(width, (heads + linear_heads) * (2 * BASES + 1))
        nn.init.zeros_(self.gates.weight)
        with torch.no_grad():  # each head starts on one basis, and the last on the moments
            start = self.gates.bias.zero_().view(heads + linear_heads, -1)
            for head, basis in enumerate([*range(heads), *range(linear_heads - 1)]):
                start[head, basis % BASES] = 1
            start[-1, BASES + RANK : 2 * BASES] = 2

    def forward(
        self, examples: Tensor, ties: Tensor, y: Tensor, facts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the mix [tables, columns, heads, BASES] and a summary [tables, width]."""
        columns = examples.shape[2]
        described = describe(examples, ties, y), facts[:, None].expand(-1, columns, -1)
        own = F.silu(self.alone(torch.cat(described, -1)))
        pooled = (part.expand_as(own) for part in (own.mean(1, True), own.amax(1, True)))
        own = own + F.silu(self.among(torch.cat([own, *pooled], -1)))
        gates = self.gates(own).unflatten(-1, (-1, 2 * BASES + 1))  # [tables, columns, heads, ...]
        plain, by_moment, weight = gates.split([BASES, BASES, 1], -1)
        mix = (plain + by_moment * moments(examples, y)[:, :, None]) * 2 * weight.sigmoid()
        is_softmax = torch.arange(mix.shape[2], device=y.device)[:, None] < self.heads
        return mix * torch.where(is_softmax, columns**-0.25, 1), own.mean(1)


class Overview(NamedTuple):
    """An overview is what the learner makes of a table's columns, before its trunk runs."""

    mix: Tensor  # [tables, columns, heads, BASES]
    facts: Tensor  # [tables, FACTS], of which the last is the log-odds of a binary target
    summary: Tensor  # [tables, width]

    def points(self, bases: Tensor) -> Tensor:
        """Returns the rows' coordinates [tables, heads, rows, columns]."""
        return torch.einsum("tncb,tchb->thnc", bases, self.mix).contiguous()


class Offer(NamedTuple):
    """An offer is all that new rows read from the examples in one visit of a block."""

    keys: Tensor  # [tables, softmax heads, examples, size], and the log of a weight if there is one
    values: Tensor  # [tables, softmax heads, examples, size]
    products: Tensor  # [tables, linear heads, columns, size]
    mean: Tensor  # [tables, 1, 1, size]


@dataclass(kw_only=True)
class TableInfo(SequenceInfo):
    """This sequence info gives rows coordinates in place of an order. Examples come first."""

    points: Tensor  # [tables, heads, size, columns]
    others: Tensor  # [examples, examples]: added to scores, it hides each example from itself
    weights: Tensor | None = None  # [examples, 1], with a mean of 1
    offers: list[Offer] | None = None  # if given, each visit adds its own

    @classmethod
    def of(cls, points: Tensor, examples: int) -> "TableInfo":
        start, size = points.new_zeros(1, dtype=torch.long), points.shape[2]
        others = points.new_zeros(examples, examples).fill_diagonal_(-torch.inf)
        return cls(start, start + size, size, points=points, others=others)


@dataclass
class NewRows:
    """Holds what some new rows read from their examples, which an earlier call has read."""

    points: Tensor  # [tables, softmax heads, rows, columns]
    linear_points: Tensor  # [tables, linear heads, rows, columns]
    examples: Tensor  # [tables, softmax heads, examples, columns + 1], from `_as_keys`
    offers: Iterator[Offer]  # each visit takes the next

    @cached_property
    def nearness(self) -> Tensor:
        """[tables, softmax heads, rows, examples]: the part of the scores that all visits share."""
        return F.pad(self.points, (0, 1), value=1) @ self.examples.mT

    def attend(self, q: Tensor, sharpness: Tensor) -> Tensor:
        """Returns all heads' outputs [tables, heads, rows, size] in the next visit."""
        (k, v, products, mean), rows = next(self.offers), q.shape[2]
        if rows < MIN_QUERIES:  # joining keys to coordinates would take longer than attending
            near = (_padded(q, k) @ k.mT).addcmul_(sharpness, self.nearness).softmax(-1) @ v
        else:
            near = _by_distance(q, sharpness, self.points, k, self.examples, v)
        return torch.cat([near, self.linear_points @ products, mean.expand(-1, -1, rows, -1)], 1)


@dataclass(kw_only=True)
class NewRowsInfo(SequenceInfo):
    """This sequence info describes new rows alone. Each group of tables has its own examples."""

    groups: list[NewRows]
    tables: list[int]  # in each group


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
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        info, heads = scope.queries, self.heads
        q = self.query(queries).unflatten(-1, (heads, -1)).transpose(1, 2)
        q, sharpness = q[..., :-1], q[..., -1:].clamp(max=MAX_LOG_SHARPNESS).exp()
        if isinstance(info, NewRowsInfo):
            own = zip(info.groups, q.split(info.tables), sharpness.split(info.tables), strict=True)
            mixed = torch.cat([group.attend(*queries) for group, *queries in own])
        else:
            assert isinstance(info, TableInfo)
            mixed = self._from_examples(q, sharpness, keys, values, info)
        return self.output(mixed.transpose(1, 2).flatten(2)), {}

    def _from_examples(
        self, q: Tensor, sharpness: Tensor, keys: Tensor, values: Tensor, info: TableInfo
    ) -> Tensor:
        """Returns all heads' outputs [tables, heads, rows, size]."""
        n, heads = len(info.others), self.heads
        k = self.key(keys[:, :n]).unflatten(-1, (heads, -1)).transpose(1, 2)
        v = self.value(values[:, :n]).unflatten(-1, (-1, self.size)).transpose(1, 2)
        v, summed = v[:, :heads], v[:, heads:]
        if info.weights is not None:
            k = torch.cat([k, info.weights.log().expand(*k.shape[:2], -1, -1)], -1)
            summed = summed * info.weights
        summed, mean = summed[:, :-1], summed[:, -1:].mean(2, keepdim=True)

        points = info.points[:, :heads]
        near = _by_distance(q, sharpness, points, k, _as_keys(points[:, :, :n]), v, info.others)
        points = info.points[:, heads:]
        products = points[:, :, :n].mT @ summed
        own = points[:, :, :n].square().sum(-1, keepdim=True) * summed
        along = (points @ products - F.pad(own, (0, 0, 0, info.size - n))) / n
        if info.offers is not None:
            info.offers.append(Offer(k.contiguous(), v.contiguous(), products / n, mean))
        return torch.cat([near, along, mean.expand(-1, -1, info.size, -1)], 1)


def _as_keys(points: Tensor) -> Tensor:
    """Appends -|b|² / 2 to each point b, since under a softmax -|a - b|² / 2 is a · b plus that."""
    return torch.cat([points, points.square().sum(-1, keepdim=True) / -2], -1)


def _padded(q: Tensor, k: Tensor) -> Tensor:
    """Appends a 1 to the queries, if the keys end in the log of their weight."""
    return q if q.shape[3] == k.shape[3] else F.pad(q, (0, 1), value=1)


def _by_distance(
    q: Tensor,
    sharpness: Tensor,
    points: Tensor,
    k: Tensor,
    examples: Tensor,
    v: Tensor,
    others: Tensor | None = None,
) -> Tensor:
    """Attends by q · k, less the squared distances from the `points` to the `examples`.

    With the mask `others`, the first queries are the examples themselves.
    """
    n, size = v.shape[2:]
    q = torch.cat([_padded(q, k), sharpness * points, sharpness], -1)
    k = torch.cat([k, examples], -1)
    if native.vectorised(q, k, v):
        first = q.new_zeros(1, q.shape[2], dtype=torch.long)
        ranges = KeyRanges(first, first + n, skips_own=others is not None)
        return ranged_attention(q * q.shape[3] ** 0.5, k, v, ranges)
    v = F.pad(v, (0, k.shape[-1] - size))  # fused kernels want one size for q, k and v
    groups = [(q, None)] if others is None else [(q[:, :, :n], others), (q[:, :, n:], None)]
    return torch.cat([sdpa(some, k, v, mask, scale=1)[..., :size] for some, mask in groups], 2)


class ExampleMemory(NamedTuple):
    """A memory holds all that new rows read from the examples. Answering does not change it."""

    expansion: Expansion
    centre: Tensor  # of the bases
    scale: Scale  # of the targets
    overview: Overview
    examples: Tensor  # as in `NewRows`
    offers: list[Offer]  # one for each visit
    loops: Loops


class TableOutput(NamedTuple):
    """Holds the new rows' predictions. `scale` gives means and quantiles their units back."""

    log_odds: Tensor  # [tables, new rows], where the target is binary
    mean: Tensor  # the same shape, where it is not
    quantiles: Tensor  # [tables, new rows, levels]
    scale: Scale


class TableLearner(Model):
    """This is the model behind `LoopedClassifier` and `LoopedRegressor`."""

    kind = "table"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.kind == self.kind, "a table learner's config needs a column_width")
        self.config, attention = config, cast(Neighbours, config.stages[0].attention)
        self.columns = ColumnNetwork(
            config.column_width, attention.shape[0], attention.linear_heads
        )
        self.input = nn.Linear(ROW_INPUTS + FACTS, config.width)
        self.summary = nn.Linear(config.column_width, config.width, bias=False)
        self.trunk = Trunk(config)
        self.head = nn.Linear(config.width, OUTPUTS, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, y: Tensor, binary: Tensor, loops: Loops = None) -> TableOutput:
        """Predicts the targets of the rows that follow the examples in x [tables, rows, columns].

        x has NaN for missing values. y [tables, examples] holds the examples' targets, which are 0
        or 1 where `binary` [tables] says so.
        """
        bases, ties = expand(x.double(), y.shape[1], self.head.weight.dtype)
        targets, scale = expand_targets(y.double(), binary, bases.dtype)
        return TableOutput(*self.from_bases(bases, ties, targets, binary, loops), scale)

    def from_bases(
        self, bases: Tensor, ties: Tensor, targets: Tensor, binary: Tensor, loops: Loops
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-odds, means and quantiles, from inputs that are expanded already.

        Expanding has no weights, needs float64 and would wait for a GPU, so a batch does it.
        """
        n = targets.shape[1]
        overview = self._overview(bases[:, :n], ties, targets, binary)
        info = TableInfo.of(overview.points(bases), n)
        hidden, _ = self.trunk(self._embed(bases, targets, overview), loops=loops, info=info)
        return self._predict(hidden[:, n:], overview.facts)

    def read(
        self,
        x: Tensor,
        y: Tensor,
        binary: Tensor,
        loops: Loops = None,
        weights: Tensor | None = None,
    ) -> ExampleMemory:
        """Does the examples' part of `forward`, and returns the memory that `answer` needs.

        x is [tables or 1, examples, columns] and y [tables, examples], both in float64. Positive
        `weights` [examples] scale the attention to each example, and its part in all statistics.
        """
        dtype, (tables, n) = self.head.weight.dtype, y.shape
        among = EVERY_ROW if weights is None else _resampled(weights)
        expansion = Expansion.of(x[:, among])
        bases, ties = expansion.bases(x, dtype)
        centre = bases[:, among].mean(1, keepdim=True)
        bases = (bases - centre).expand(tables, -1, -1, -1)
        ties = ties[:, among].mean(1).expand(tables, -1)
        targets, scale = expand_targets(y, binary, dtype, among)
        overview = self._overview(bases[:, among], ties, targets[:, among], binary)

        info = TableInfo.of(overview.points(bases), n)
        info.offers = []
        if weights is not None:
            info.weights = (weights / weights.mean()).clamp_min(MIN_WEIGHT).to(dtype)[:, None]
        self.trunk(self._embed(bases, targets, overview), loops=loops, info=info)
        examples = _as_keys(info.points[:, : self.columns.heads])
        return ExampleMemory(expansion, centre, scale, overview, examples, info.offers, loops)

    def answer(
        self, memories: Sequence[ExampleMemory], cells: Sequence[Tensor]
    ) -> list[TableOutput]:
        """Predicts the targets of each memory's new rows, as `forward` would, in one trunk call.

        Each memory has its own `cells` [tables or 1, rows, columns]. All have the same number of
        rows, and the same loops.
        """
        heads, groups, embedded = self.columns.heads, [], []
        tables = [len(memory.examples) for memory in memories]
        for memory, x, count in zip(memories, cells, tables, strict=True):
            bases = memory.expansion.bases(x, memory.centre.dtype)[0] - memory.centre
            bases = bases.expand(count, -1, -1, -1)
            points = memory.overview.points(bases).tensor_split([heads], 1)
            groups.append(NewRows(points[0], points[1], memory.examples, iter(memory.offers)))
            embedded.append(self._embed(bases, bases.new_zeros(count, 0, 3), memory.overview))
        rows, start = cells[0].shape[1], cells[0].new_zeros(1, dtype=torch.long)
        info = NewRowsInfo(start, start + rows, rows, groups=groups, tables=tables)
        hidden, _ = self.trunk(torch.cat(embedded), loops=memories[0].loops, info=info)
        facts = torch.cat([memory.overview.facts for memory in memories])
        outputs = (part.split(tables) for part in self._predict(hidden, facts))
        scales = (memory.scale for memory in memories)
        return [TableOutput(*parts) for parts in zip(*outputs, scales, strict=True)]

    def _overview(
        self, examples: Tensor, ties: Tensor, targets: Tensor, binary: Tensor
    ) -> Overview:
        n, columns = examples.shape[1:3]
        positives = targets[..., 2:].sum((1, 2))
        odds = ((positives + 1) / (n - positives + 1)).log() * binary
        sizes = math.log(n / 100) / 1.5, math.log(min(columns, MAX_COLUMNS_SEEN) / 8)
        facts = torch.stack([*(torch.full_like(odds, size) for size in sizes), binary, odds], 1)
        mix, summary = self.columns(examples, ties, targets[..., 0], facts)
        return Overview(mix, facts, self.summary(summary))

    def _embed(self, bases: Tensor, targets: Tensor, overview: Overview) -> Tensor:
        """Returns the trunk's input. Only the first rows have `targets`."""
        rows, (target, rank, labels) = bases.shape[1], targets.split(1, -1)
        known = [target, target.abs(), rank, labels, torch.ones_like(target)]
        inputs = [
            F.pad(torch.cat(known, -1), (0, 0, 0, rows - targets.shape[1])),
            bases[..., STANDARD].square().mean(-1, keepdim=True).log1p(),
            bases[..., GAP].mean(-1, keepdim=True),
            overview.facts[:, None].expand(-1, rows, -1),
        ]
        return self.input(torch.cat(inputs, -1)) + overview.summary[:, None]

    def _predict(self, hidden: Tensor, facts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logit, mean, spread, shifts = self.head(hidden).split([1, 1, 1, OUTPUTS - 3], -1)
        normal = to_device(torch.tensor(NORMAL_QUANTILES, dtype=shifts.dtype), shifts.device)
        quantiles = mean + spread.exp() * (normal + shifts / 4)
        return logit[..., 0] + facts[:, -1:], mean[..., 0], quantiles


def _resampled(weights: Tensor) -> Tensor:
    """Returns as many indices as there are weights, with each as frequent as its weight says."""
    places = torch.arange(len(weights), dtype=weights.dtype) + 0.5
    return torch.searchsorted(weights.cumsum(0), places * weights.mean())
