"""Runs an encoder on rows of any lengths, in batches of rows that are about as long."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# From ids, mask and types: a result for each row, and a loss for each.
Forward = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]


class Limits(NamedTuple):
    tokens: int  # in a batch, with its padding
    padding: int  # as costly as starting another batch

    @classmethod
    def of(cls, device: torch.device, training: bool) -> "Limits":
        if device.type != "cpu":
            return cls(32_768, 8192)
        return cls(4096, 192) if training else cls(2048, 32)


def by_length(lengths: Sequence[int], limits: Limits) -> Iterator[list[int]]:
    """Batches of indices, the longest first."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[index]
            if padding > limits.padding or (len(batch) + 1) * longest > limits.tokens:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch


def run_rows(
    forward: Forward,
    rows: Sequence[tuple[list[int], list[int] | None]],
    device: torch.device,
    limits: Limits,
) -> tuple[list[Tensor], Tensor]:
    """The results of rows of ids and types, in the order given, and the mean of their losses."""
    results: dict[int, Tensor] = {}
    total = torch.zeros((), device=device)
    for batch in by_length([len(ids) for ids, _ in rows], limits):
        ids, types = ([rows[index][part] for index in batch] for part in (0, 1))
        lengths = torch.tensor([len(row or ()) for row in ids], device=device)
        size = max(1, len(ids[0] or ()))
        mask = torch.arange(size, device=device) < lengths[:, None]
        output, loss = forward(
            padded(ids, size, device),
            None if len(ids[-1] or ()) == size else mask,
            padded(types, size, device) if any(types) else None,
        )
        results.update(zip(batch, output.unbind(), strict=True))
        total = total + loss * len(batch)
    return [results[index] for index in range(len(rows))], total / max(1, len(rows))


def padded(rows: Sequence[list[int] | None], size: int, device: torch.device) -> Tensor:
    padded = np.zeros((len(rows), size), np.int64)
    for into, row in zip(padded, rows, strict=True):
        into[: len(row or ())] = row or ()
    return torch.from_numpy(padded).to(device)
