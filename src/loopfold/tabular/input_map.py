"""The table learner's input map: from cells of any scale to the coordinates of each head."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.tabular.config import BASES, DESCRIPTORS, FACTS

LINEAR_UP_TO, FARTHEST = 4.0, 1e4  # standard deviations
STANDARD, WHITENED, RANK, GAP = 0, 1, 2, 6  # among the bases; 3 to 5 are curves of the rank


class Scale(NamedTuple):
    """Each is [tables, 1, columns]. Cells are divided by `unit` first, so no square overflows."""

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
        """Z-scores, with zero for a missing value and for a constant column."""
        z = ((x / self.unit - self.mean) / self.deviation).where(self.deviation > 0, 0)
        return z.nan_to_num(0).clamp(-FARTHEST, FARTHEST)

    def original(self, z: Tensor) -> Tensor:
        return (z * self.deviation + self.mean) * self.unit


def softened(z: Tensor) -> Tensor:
    """Outliers grow only by their logarithm."""
    inner = z.clamp(-LINEAR_UP_TO, LINEAR_UP_TO)
    return inner + z.sign() * (z - inner).abs().log1p()


def ranks(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Each cell's rank from -1 to 1 among its column's first n cells, and its share of ties."""
    cells = x.mT.nan_to_num(math.inf).contiguous()
    ordered = cells[..., :n].sort().values
    below, up_to = (torch.searchsorted(ordered, cells, right=right) for right in (False, True))
    filled = ordered.isfinite().sum(-1, keepdim=True).clamp_min(1)
    place = ((below + up_to) / filled - 1).where(cells.isfinite(), 0)
    return place.mT, ((up_to - below) / n).mT


def expand(x: Tensor, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The bases [tables, rows, columns, BASES] of float64 cells, and each column's ties.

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
    """Returns the scale of the float64 targets y [tables, examples], after three forms of them.

    Those are [tables, examples, 3]: a softened z-score, a rank, and the label of a binary target.
    """
    y = y[..., None]
    scale = Scale.of(y)
    forms = softened(scale.standard(y)), ranks(y, y.shape[1])[0], y * binary[:, None, None]
    return torch.cat([form.to(dtype) for form in forms], -1), scale


def moments(bases: Tensor, y: Tensor) -> Tensor:
    """[tables, columns, BASES]: the mean of each basis times y [tables, examples]."""
    return torch.einsum("tncb,tn->tcb", bases, y) / y.shape[1]


def describe(bases: Tensor, ties: Tensor, y: Tensor) -> Tensor:
    """[tables, columns, DESCRIPTORS], from the examples. None depends on a sign."""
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
        """The coordinates [tables, heads, rows, columns], and a summary [tables, width]."""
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
