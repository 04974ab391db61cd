"""Expands a table's cells into the learner's inputs, by statistics of its examples alone."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]

LINEAR_UP_TO, FARTHEST = 4.0, 1e4  # standard deviations
STANDARD, WHITENED, RANK, GAP = 0, 1, 2, 6  # among the bases; 3 to 5 are curves of the rank
EVERY_ROW = slice(None)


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


def sorted_columns(x: Tensor) -> Tensor:
    """Returns x [tables, rows, columns] as sorted [tables, columns, rows], with gaps last."""
    return x.mT.nan_to_num(math.inf).contiguous().sort().values


def ranks(x: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each cell's rank from -1 to 1 in its `ordered` column, and its share of ties."""
    cells = x.mT.nan_to_num(math.inf).contiguous()
    below, up_to = (torch.searchsorted(ordered, cells, right=right) for right in (False, True))
    filled = torch.searchsorted(ordered, cells.new_full((*cells.shape[:2], 1), math.inf))
    place = ((below + up_to) / filled.clamp_min(1) - 1).where(cells.isfinite(), 0)
    return place.mT, ((up_to - below) / ordered.shape[2]).mT


class Expansion(NamedTuple):
    """An expansion holds the statistics of the examples that turn any row's cells into bases."""

    scale: Scale
    whitening: Tensor  # [tables, columns, columns]
    ordered: Tensor  # [tables, columns, examples]

    @classmethod
    def of(cls, examples: Tensor) -> "Expansion":
        (_, n, columns), scale = examples.shape, Scale.of(examples)
        standard = softened(scale.standard(examples))
        values, vectors = torch.linalg.eigh(standard.mT @ standard / n)
        floor = 0.005 + columns / n  # small eigenvalues are unreliable with few rows
        whitening = vectors * ((1 + floor) / (values + floor)).sqrt()[:, None] @ vectors.mT
        return cls(scale, whitening, sorted_columns(examples))

    def bases(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the bases of float64 cells, not yet centred, and each cell's share of ties."""
        standard = softened(self.scale.standard(x))
        u, ties = (part.to(dtype) for part in ranks(x, self.ordered))
        square = u.square()
        legendre = u, 1.5 * square, (2.5 * square - 1.5) * u, (4.375 * square - 3.75) * square
        curves = [math.sqrt(2 * degree + 1) * curve for degree, curve in enumerate(legendre, 1)]
        parts = standard, standard @ self.whitening, *curves, x.isnan()
        return torch.stack([part.to(dtype) for part in parts], -1), ties


def expand(x: Tensor, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the bases [tables, rows, columns, BASES] of float64 cells, and each column's ties.

    All statistics are those of the first n rows, so no new row affects another.
    """
    bases, ties = Expansion.of(x[:, :n]).bases(x, dtype)
    return bases - bases[:, :n].mean(1, keepdim=True), ties[:, :n].mean(1)


def expand_targets(
    y: Tensor, binary: Tensor, dtype: torch.dtype, among: Tensor | slice = EVERY_ROW
) -> tuple[Tensor, Scale]:
    """Returns three forms [tables, examples, 3] of the float64 targets y, and their scale.

    The forms are a softened z-score and a rank `among` some rows, and a binary target's label.
    """
    y = y[..., None]
    scale, ordered = Scale.of(y[:, among]), sorted_columns(y[:, among])
    forms = softened(scale.standard(y)), ranks(y, ordered)[0], y * binary[:, None, None]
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
