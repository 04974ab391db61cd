"""Attention to keys at a few fixed distances from each query, at a cost linear in the states."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.kernels.cpu import native

# What a query makes of an entry: it reads the key, or zeros in its place, or nothing at all.
KEY, ZEROS, SKIPPED = 1.0, 0.0, -1.0


class Entries(NamedTuple):
    """The keys that the heads read. No query may skip all the entries of a head."""

    shifts: Tensor  # [batch or 1, entries], from a query to its key, and shorter than the sequence
    reads: Tensor  # [batch or 1, entries, sequence]; only a key within the sequence may be read
    bounds: tuple[int, ...]  # head n has the entries from bounds[n] to bounds[n + 1]


def shifted_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, entries: Entries) -> Tensor:
    """Returns softmax attention over q, k and v, which are [batch, sequence, heads, size].

    `bias` [entries] is added to the scores.
    """
    definition = partial(_gathered, entries)
    if q.shape == k.shape == v.shape and (kernel := native.vectorised(q, k, v, bias)):
        routine = partial(kernel.shifted_attention, *entries)
        return native.differentiable(routine, definition, q, k, v, bias)
    return definition(q, k, v, bias)


def _gathered(entries: Entries, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Defines shifted attention in plain PyTorch."""
    rows = torch.arange(len(q), device=q.device)[:, None, None]
    places = (entries.shifts[..., None] + torch.arange(q.shape[1], device=q.device)) % q.shape[1]
    heads = []
    for head, (first, end) in enumerate(pairwise(entries.bounds)):
        reads = entries.reads[:, first:end, :, None]
        keys, values = (x[rows, places[:, first:end], head].where(reads == KEY, 0) for x in (k, v))
        scores = (q[:, None, :, head] * keys).sum(3, keepdim=True) * q.shape[3] ** -0.5
        scores = (scores + bias[first:end, None, None]).masked_fill(reads == SKIPPED, -torch.inf)
        heads.append((scores.softmax(1) * values).sum(1))
    return torch.stack(heads, 2).to(v.dtype)
