"""Groups sequences of similar length into padded batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Limits(NamedTuple):
    """The most tokens, and the most padding, that one batch may have."""

    tokens: int  # in a batch, with its padding
    padding: int  # tokens of padding that cost as much as starting another batch

    @classmethod
    def of(cls, device_type: str, training: bool) -> "Limits":
        """Returns the limits that suit a kind of device."""
        if device_type != "cpu":
            return cls(32_768, 8192)
        return cls(4096, 192) if training else cls(2048, 32)


def by_length(lengths: Sequence[int], limits: Limits) -> Iterator[list[int]]:
    """Yields batches of indices into `lengths`, from the longest sequences to the shortest."""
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


def padded(sequences: Sequence[Sequence[int]], size: int) -> np.ndarray:
    """Returns the sequences as an array [batch, size], with zeros on the right."""
    batch = np.zeros((len(sequences), size), np.int64)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return batch
