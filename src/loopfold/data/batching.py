"""Runs an encoder on rows of any lengths, in batches of rows that are about as long."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from loopfold.kernels.gpu.graphs import to_device

T = TypeVar("T")
Row = tuple[list[int], list[int] | None]  # ids and types
Inputs = tuple[Tensor, Tensor | None, Tensor | None]  # ids, mask and types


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


def batch_inputs(rows: Sequence[Row], device: torch.device, size: int = 1) -> Inputs:
    """Padded to the longest row, or to `size` if that is more."""
    ids, types = zip(*rows, strict=True)
    lengths = np.array(list(map(len, ids)))
    size, mask = max(size, lengths.max()), None
    if lengths.min() < size:
        mask = to_device(np.arange(size) < lengths[:, None], device)
    return padded(ids, size, device), mask, padded(types, size, device) if any(types) else None


def run_rows(
    forward: Callable[[Tensor, Tensor | None, Tensor | None], tuple[Iterable[T], Tensor]],
    rows: Sequence[Row],
    device: torch.device,
    limits: Limits,
) -> tuple[list[T], Tensor]:
    """`forward` gives a result for each row, and their mean loss. So does this, in their order."""
    results: dict[int, T] = {}
    total = torch.zeros((), device=device)
    for batch in by_length([len(ids) for ids, _ in rows], limits):
        output, loss = forward(*batch_inputs([rows[index] for index in batch], device))
        results.update(zip(batch, output, strict=True))
        total = total + loss * len(batch)
    return [results[index] for index in range(len(rows))], total / max(1, len(rows))


def padded(rows: Sequence[list[int] | None], size: int, device: torch.device) -> Tensor:
    padded = np.zeros((len(rows), size), np.int64)
    for into, row in zip(padded, rows, strict=True):
        into[: len(row or ())] = row or ()
    return to_device(padded, device)
