"""The table learner reads rows with their targets, and predicts the targets of other rows.

One token is one row. Each cell is expanded into a few basis functions, a column network mixes those
into coordinates for each attention head, and the coordinates take the part of positions.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.kernels.attention import ranged_attention, sdpa
from loopfold.kernels.cpu import native
from loopfold.kernels.gpu.graphs import to_device
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.models.base import Model
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.nn.trunk import Trunk
from loopfold.tabular.config import (
    BASES,
    DESCRIPTORS,
    FACTS,
    NORMAL_QUANTILES,
    OUTPUTS,
    ROW_INPUTS,
    Neighbours,
)

Array = NDArray[np.float64]

LINEAR_UP_TO, FARTHEST = 4.0, 1e4  # standard deviations
STANDARD, WHITENED, RANK, GAP = 0, 1, 2, 6  # among the bases; 3 to 5 are curves of the rank
MAX_LOG_SHARPNESS = 5.0
MAX_COLUMNS_SEEN = 128


class Scale(NamedTuple):
    """A scale standardises columns. Its parts are [tables, 1, columns].

    Cells are divided by `unit` first, so that no square overflows.
    """

    unit: Tensor
    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, examples: Tensor) -> "Scale":
        unit = examples.nan_to_num(0).abs().amax(1, keepdim=True).clamp_min(1e-300)
        mean = (examples / unit).nanmean(1, keepdim=True).nan_to_num(0)
        deviation = (examples / unit - mean).square().nanmean(1, keepdim=True).sqrt()
        return cls(unit, mean, deviation.where(deviation > 1e-14, 0))

    def standard(self, x: Tensor) -> Tensor:
        """Returns z-scores, with zero for a missing value and for a constant column."""
        z = ((x / self.unit - self.mean) / self.deviation).where(self.deviation > 0, 0)
        return z.nan_to_num(0).clamp(-FARTHEST, FARTHEST)

    def original(self, z: Tensor) -> Tensor:
        return (z * self.deviation + self.mean) * self.unit


def softened(z: Tensor) -> Tensor:
    """Compresses z-scores, so that outliers grow only by their logarithm."""
    inner = z.clamp(-LINEAR_UP_TO, LINEAR_UP_TO)
    return inner + z.sign() * (z - inner).abs().log1p()


def ranks(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Returns each cell's rank from -1 to 1 among its column's first n, and its share of ties."""
    cells = x.mT.nan_to_num(math.inf).contiguous()
    ordered = cells[..., :n].sort().values
    below, up_to = (torch.searchsorted(ordered, cells, right=right) for right in (False, True))
    filled = ordered.isfinite().sum(-1, keepdim=True).clamp_min(1)
    place = ((below + up_to) / filled - 1).where(cells.isfinite(), 0)
    return place.mT, ((up_to - below) / n).mT


def expand(x: Tensor, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the bases [tables, rows, columns, BASES] of float64 cells, and each column's ties.

    All statistics are those of the first n rows, so no new row affects another.
    """
    standard = softened(Scale.of(x[:, :n]).standard(x))
    covariance = standard[:, :n].mT @ standard[:, :n] / n
    values, vectors = torch.linalg.eigh(covariance)
    floor = 0.005 + x.shape[2] / n  # small eigenvalues are unreliable with few rows
    whitening = vectors * ((1 + floor) / (values + floor)).sqrt()[:, None] @ vectors.mT
    u, ties = ranks(x, n)
    u, ties = u.to(dtype), ties.to(dtype)
    square = u.square()
    legendre = u, 1.5 * square, (2.5 * square - 1.5) * u, (4.375 * square - 3.75) * square
    curves = [math.sqrt(2 * degree + 1) * curve for degree, curve in enumerate(legendre, 1)]
    parts = standard, standard @ whitening, *curves, x.isnan()
    bases = torch.stack([part.to(dtype) for part in parts], -1)
    return bases - bases[:, :n].mean(1, keepdim=True), ties[:, :n].mean(1)


def expand_targets(y: Tensor, binary: Tensor, dtype: torch.dtype) -> tuple[Tensor, Scale]:
    """Returns three forms [tables, examples, 3] of the float64 targets y, and their scale.

    The forms are a softened z-score, a rank, and the label of a binary target.
    """
    y = y[..., None]
    scale = Scale.of(y)
    forms = softened(scale.standard(y)), ranks(y, y.shape[1])[0], y * binary[:, None, None]
    return torch.cat([form.to(dtype) for form in forms], -1), scale


def moments(bases: Tensor, y: Tensor) -> Tensor:
    """Returns the mean [tables, columns, BASES] of each basis times y [tables, examples]."""
    return torch.einsum("tncb,tn->tcb", bases, y) / y.shape[1]


def describe(bases: Tensor, ties: Tensor, y: Tensor) -> Tensor:
    """Returns statistics [tables, columns, DESCRIPTORS] of the examples that ignore signs."""
    n, columns = bases.shape[1:3]
    standard, rank = bases[..., STANDARD], bases[..., RANK]
    with_y = moments(bases, y)
    with_spread = moments(bases[..., RANK : RANK + 2], y.abs())
    apart = 1 - torch.eye(columns, device=y.device)
    pairs = (rank.mT @ (rank * y[..., None]) / n).square() * apart
    alike = (standard.mT @ standard / n).square() * apart
    # For a column that is unrelated to y, n times a squared moment is about 1.
    evidence = with_y.square(), with_spread.square(), pairs.mean(-1, True), pairs.amax(-1, True)
    others = [
        pairs.amax(-1).sqrt(),
        alike.sum(-1).log1p(),
        standard.pow(3).mean(1).abs().log1p(),
        (standard * rank).mean(1),
        (standard * bases[..., WHITENED]).mean(1),
        bases[..., GAP].abs().mean(1),
        ties,
    ]
    return torch.cat(
        [2 * with_y.abs(), (n * torch.cat(evidence, -1)).log1p() / 2, torch.stack(others, -1)], -1
    )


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
        self, bases: Tensor, ties: Tensor, y: Tensor, facts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the coordinates [tables, heads, rows, columns] and a summary [tables, width]."""
        examples, columns = bases[:, : y.shape[1]], bases.shape[2]
        described = describe(examples, ties, y), facts[:, None].expand(-1, columns, -1)
        own = F.silu(self.alone(torch.cat(described, -1)))
        pooled = (part.expand_as(own) for part in (own.mean(1, True), own.amax(1, True)))
        own = own + F.silu(self.among(torch.cat([own, *pooled], -1)))
        gates = self.gates(own).unflatten(-1, (-1, 2 * BASES + 1))  # [tables, columns, heads, ...]
        plain, by_moment, weight = gates.split([BASES, BASES, 1], -1)
        mix = (plain + by_moment * moments(examples, y)[:, :, None]) * 2 * weight.sigmoid()
        is_softmax = torch.arange(mix.shape[2], device=y.device)[:, None] < self.heads
        mix = mix * torch.where(is_softmax, columns**-0.25, 1)
        return torch.einsum("tncb,tchb->thnc", bases, mix).contiguous(), own.mean(1)


@dataclass(kw_only=True)
class TableInfo(SequenceInfo):
    """This sequence info gives rows coordinates in place of an order. Examples come first."""

    points: Tensor  # [tables, heads, size, columns]
    others: Tensor  # [examples, examples]: added to scores, it hides each example from itself

    @classmethod
    def of(cls, points: Tensor, examples: int) -> "TableInfo":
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
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        frame = scope.queries
        assert isinstance(frame, TableInfo)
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
        """Attends by -|a - b|² / 2, which under a softmax equals a · b - |b|² / 2."""
        n = k.shape[2]
        sharpness = q[..., -1:].clamp(max=MAX_LOG_SHARPNESS).exp()
        examples = points[:, :, :n]
        q = torch.cat([q[..., :-1], sharpness * points, sharpness], -1)
        k = torch.cat([k, examples, examples.square().sum(-1, keepdim=True) / -2], -1)
        if native.vectorised(q, k, v):
            first = q.new_zeros(1, q.shape[2], dtype=torch.long)
            ranges = KeyRanges(first, first + n, skips_own=True)
            return ranged_attention(q * q.shape[3] ** 0.5, k, v, ranges)
        v = F.pad(v, (0, k.shape[-1] - self.size))  # fused kernels want one size for q, k and v
        parts = [
            sdpa(some, k, v, mask, scale=1)[..., : self.size]
            for some, mask in ((q[:, :, :n], others), (q[:, :, n:], None))
        ]
        return torch.cat(parts, 2)


def _by_product(v: Tensor, points: Tensor) -> Tensor:
    """Attends linearly by the points' dot products, leaving out each example's own value."""
    n = v.shape[2]
    examples = points[:, :, :n]
    own = examples.square().sum(-1, keepdim=True) * v
    return (points @ (examples.mT @ v) - F.pad(own, (0, 0, 0, points.shape[2] - n))) / n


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
        (_, rows, columns, _), n = bases.shape, targets.shape[1]
        target, rank, labels = targets.split(1, -1)
        positives = labels.sum((1, 2))
        odds = ((positives + 1) / (n - positives + 1)).log() * binary
        sizes = math.log(n / 100) / 1.5, math.log(min(columns, MAX_COLUMNS_SEEN) / 8)
        facts = torch.stack([*(torch.full_like(odds, size) for size in sizes), binary, odds], 1)
        points, summary = self.columns(bases, ties, target[..., 0], facts)

        known = [target, target.abs(), rank, labels, torch.ones_like(target)]
        inputs = [
            F.pad(torch.cat(known, -1), (0, 0, 0, rows - n)),
            bases[..., STANDARD].square().mean(-1, keepdim=True).log1p(),
            bases[..., GAP].mean(-1, keepdim=True),
            facts[:, None].expand(-1, rows, -1),
        ]
        embedded = self.input(torch.cat(inputs, -1)) + self.summary(summary)[:, None]
        hidden, _ = self.trunk(embedded, loops=loops, info=TableInfo.of(points, n))
        logit, mean, spread, shifts = self.head(hidden[:, n:]).split([1, 1, 1, OUTPUTS - 3], -1)
        normal = to_device(torch.tensor(NORMAL_QUANTILES, dtype=shifts.dtype), shifts.device)
        quantiles = mean + spread.exp() * (normal + shifts / 4)
        return logit[..., 0] + odds[:, None], mean[..., 0], quantiles
