"""Stick-breaking: a key's weight is its chance of matching, times the chance that no nearer has.

Nothing is renormalised, and a query does not read its own key.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loopfold.kernels.attention import natively, suits_kernel
from loopfold.kernels.cpu import native
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.kernels.operators import is_exporting, is_transformed

QUERIES_AT_ONCE = 256  # off the kernel; the backward pass weighs each such part again


class Spacing(NamedTuple):
    """The positions in two-sided attention, where it matters which of two keys is nearer."""

    queries: Tensor  # [batch or 1, queries]
    keys: Tensor  # [keys]
    are_even: bool  # query i is at key i, and all neighbours are equally far apart


def stick_breaking(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: KeyRanges,
    sides: Tensor | None = None,
    positions: Spacing | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """q, k and v are [batch, heads, sequence, size]. A query's own key is the last of its range.

    With `sides` [batch, heads, queries, 2] and `positions` it is two-sided, and reads every seen
    key. A score then gains the first term if its key is on the left, and otherwise the second.
    """
    definition = partial(_definition, ranges, positions, dropout)
    inputs = (q, k, v) if sides is None else (q, k, v, sides)
    is_even = positions is None or positions.are_even
    if not dropout and is_even and suits_kernel(q, k) and (kernel := native.vectorised(*inputs)):
        weighing = "stick" if sides is None else "two-sided stick"
        return natively(kernel, weighing, ranges, definition, q, k, v, sides)
    if is_exporting() or is_transformed() or q.shape[2] <= QUERIES_AT_ONCE:
        return definition(q, k, v, sides)
    parts = []
    for first in range(0, q.shape[2], QUERIES_AT_ONCE):
        own = slice(first, first + QUERIES_AT_ONCE)
        some = KeyRanges(ranges.first[:, own], ranges.end[:, own], ranges.seen)
        places = positions and positions._replace(queries=positions.queries[:, own])
        given = q[:, :, own], k, v, None if sides is None else sides[:, :, own]
        parts.append(checkpoint(_definition, some, places, dropout, *given, use_reentrant=False))
    return torch.cat(parts, 2)


def _definition(
    ranges: KeyRanges,
    positions: Spacing | None,
    dropout: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: Tensor | None,
) -> Tensor:
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if sides is None or positions is None:
        seen = ranges._replace(end=ranges.end - 1).mask(k.shape[2])
        weights = _broken(scores.flip(-1), seen.flip(-1)).flip(-1)
    else:
        back = positions.queries[:, None, :, None] - positions.keys
        seen, (left, right) = (back != 0) & ranges.mask(k.shape[2]), sides.split(1, -1)
        order = (2 * back.abs() + (back > 0)).argsort(-1)  # of two as near, the right first
        scores = _reordered(scores + left.where(back > 0, right), order)
        weights = _reordered(_broken(scores, _reordered(seen, order)), order.argsort(-1))
    return F.dropout(weights, dropout, training=dropout > 0).to(v.dtype) @ v


def _reordered(values: Tensor, order: Tensor) -> Tensor:
    """Faster than `take_along_dim`, which wraps every index."""
    return values.gather(-1, order.expand_as(values))


def _broken(scores: Tensor, seen: Tensor) -> Tensor:
    """The weights of keys that come nearest first. log σ(z) is z − softplus(z)."""
    scores = scores.masked_fill(~seen, -torch.inf)
    return (scores - F.softplus(scores).cumsum(-1)).exp()
