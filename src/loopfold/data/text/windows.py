"""Windows of tokens from a split: shuffled for training, in order for scoring."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from loopfold.data.text.store import Split


def mix(*numbers: int) -> int:
    """A 63-bit hash, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


class Windows:
    """Windows of `context` + 1 tokens, each beginning with the last token of the one before."""

    def __init__(self, split: Split, context: int) -> None:
        self.split = split
        self.context = min(context, max(stop - start - 1 for start, stop in split.spans))
        counts = (-((start + 1 - stop) // self.context) for start, stop in split.spans)
        self._firsts = [0, *accumulate(counts)]  # of each span

    def __len__(self) -> int:
        return self._firsts[-1]

    def shuffled(self, seed: int, rows: range) -> Tensor:
        """Rows of an endless order that depends on the seed alone, so that it needs no state."""
        places = []
        for row in rows:
            epoch, turn = divmod(row, len(self))
            at, start, stop = self._locate(permute(turn, len(self), mix(seed, epoch)))
            at -= mix(seed, epoch, -1) % self.context  # each epoch cuts the text elsewhere
            places.append((max(start, min(at, stop - self.context - 1)), stop))
        return self._read(places)

    def in_order(self, rows: int, most: int | None = None) -> Iterator[Tensor]:
        """Batches in which every token is a target once; with `most`, an even sample of windows."""
        count = min(most or len(self), len(self))
        for first in range(0, count, rows):
            turns = range(first, min(first + rows, count))
            yield self._numbered([turn * len(self) // count for turn in turns])

    def _numbered(self, numbers: Sequence[int]) -> Tensor:
        return self._read([(at, stop) for at, _, stop in map(self._locate, numbers)])

    def _locate(self, number: int) -> tuple[int, int, int]:
        span = bisect_right(self._firsts, number) - 1
        start, stop = self.split.spans[span]
        return start + (number - self._firsts[span]) * self.context, start, stop

    def _read(self, places: Sequence[tuple[int, int]]) -> Tensor:
        batch = np.full((len(places), self.context + 1), self.split.end, dtype=np.int64)
        for row, (at, stop) in zip(batch, places, strict=True):
            window = self.split.tokens[at : min(stop, at + len(row))]
            row[: len(window)] = window
        return torch.from_numpy(batch)


def permute(index: int, size: int, key: int) -> int:
    """One entry of a random permutation, by a Feistel network, without holding the rest."""
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ mix(key, turn, right) % (1 << bits)
        index = left << bits | right
        if index < size:
            return index
