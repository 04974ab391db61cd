"""Cuts a split into windows of tokens: shuffled for training, and in order for scoring.

In a language model's window, each cell is a token's id plus any of the marks `OPENS` and
`READS_START`. It is written as ~cell if the loss leaves the token out. `inputs_of`, `targets_of`
and `openings_of` read such cells.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.seeds import mix, permute
from loopfold.data.text.store import Mixture, Split
from loopfold.errors import require

W = TypeVar("W", bound="Windows")

OPENS = 1 << 32  # no token from here on attends to an earlier one
READS_START = 1 << 33  # as an input, it is replaced by the model's start token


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
        """Returns some rows, [rows, context + 1], of an endless order that the seed alone fixes."""
        places = []
        for row in rows:
            epoch, turn = divmod(row, len(self))
            at, start, stop = self._locate(permute(turn, len(self), mix(seed, epoch)))
            at -= mix(seed, epoch, -1) % self.context  # each epoch cuts the text elsewhere
            places.append((max(start, min(at, stop - self.context - 1)), stop))
        return self._read(places)

    def in_order(self, rows: int, most: int | None = None) -> Iterator[Tensor]:
        """Yields batches in which each token is a target once, or an even sample of `most` rows."""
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


class MixedWindows(Generic[W]):
    """The training windows of a mixture. A row's number alone decides its source."""

    def __init__(self, mixture: Mixture, context: int, cut: Callable[[Split, int], W]) -> None:
        self.shares = mixture.shares
        self.sources = [cut(store.train, context) for store in mixture.stores]
        for name, windows in zip(mixture.names, self.sources, strict=False):
            require(
                len(self.sources) == 1 or windows.context == context,
                f"{name} is too short for one row of {context} tokens; give a smaller --context",
            )

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def shuffled(self, seed: int, rows: range) -> Tensor:
        """Does what `Windows.shuffled` does, with each source's share of the rows."""
        if len(self.sources) == 1:
            return self.sources[0].shuffled(seed, rows)
        places = map(self._locate, rows)
        return torch.cat([self.sources[at].shuffled(seed, range(n, n + 1)) for at, n in places])

    def _locate(self, row: int) -> tuple[int, int]:
        """Returns a row's source and number there. Each takes evenly of what the earlier leave."""
        left = Fraction(1)
        for source, share in enumerate(self.shares[:-1]):
            taken = math.floor(row * share / left)
            if math.floor((row + 1) * share / left) > taken:
                return source, taken
            row, left = row - taken, left - share
        return len(self.shares) - 1, row


def windows_to_learn(split: Split, context: int, config: ModelConfig) -> "TextWindows":
    """Returns a language model's windows, which keep any conversations whole."""
    return (AnswerWindows if split.answers else TextWindows)(split, context, config)


def has_window(split: Split, context: int) -> bool:
    """Returns whether the split is plain text, or has a conversation that fits the context."""
    if split.answers is None:
        return True
    rows = np.concatenate([split.answers.within(*span) for span in split.spans])
    return not len(rows) or bool((rows[:, 2] - rows[:, 0]).min() <= context + 1)


def alignment(config: ModelConfig) -> int | None:
    """Returns the step at which documents must begin in a row, to be read as they are alone.

    It is None if the model cannot keep documents apart.
    """
    can = all(s.parts[0].stops_at_documents and not s.loop.positions for s in config.stages)
    return math.lcm(*(shape.stride for shape in config.shapes)) if can else None


class TextWindows(Windows):
    """Windows of plain text. A model's start token begins each window and each document."""

    left_out = 0

    def __init__(self, split: Split, context: int, config: ModelConfig) -> None:
        super().__init__(split, context)
        self.start, self.alignment = config.start_token, alignment(config)
        self.has_edges = self.start is not None and self.alignment == 1

    def _read(self, places: Sequence[tuple[int, int]]) -> Tensor:
        return torch.from_numpy(self._started(super()._read(places).numpy()))

    def _started(self, ids: np.ndarray) -> np.ndarray:
        """Marks where documents begin among ids of plain text, [..., tokens]."""
        if self.start is None:
            return ids
        is_own = (ids == self.start) & (ids != self.split.end)  # as a file of ids may have them
        opens = ids == self.split.end
        opens[..., :-1] &= ~is_own[..., 1:]
        opens |= is_own
        opens[..., 0] = True
        cells = ids + opens * (READS_START + OPENS * (self.alignment == 1))
        return np.where(is_own, ~cells, cells)


class _Piece(NamedTuple):
    start: int
    stop: int
    is_conversation: bool


class AnswerWindows(TextWindows):
    """Windows that each hold as many whole conversations as fit. None attends to another.

    A conversation that is longer than a window is counted in `left_out`.
    """

    def __init__(self, split: Split, context: int, config: ModelConfig) -> None:
        super().__init__(split, context, config)
        assert split.answers
        self.answers, self.left_out, self.has_edges = split.answers, 0, self.alignment is not None
        self._rows: list[list[tuple[int, _Piece]]] = []  # each piece with its place in the row
        used = 0
        for piece in (piece for span in split.spans for piece in self._pieces(*span)):
            at = -(-used // self.alignment) * self.alignment if self.alignment else self.context
            if not self._rows or at + piece.stop - piece.start > self.context + 1:
                self._rows.append([])
                at = 0
            self._rows[-1].append((at, piece))
            used = at + piece.stop - piece.start
        require(
            self._rows,
            f"no conversation fits in {context:,} tokens, and the longest has "
            f"{split.answers.longest + 1:,}; give a larger --context, or shorter conversations",
        )

    def _pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        """Yields a span's conversations, and the plain text between them in window-sized parts."""
        for first, end, needed in [*self.answers.within(start, stop).tolist(), (stop, stop, stop)]:
            for at in range(start, first - 1, self.context):
                yield _Piece(at, min(first, at + self.context + 1), False)
            if needed - first > self.context + 1:
                self.left_out += 1
            elif needed - first > 1:
                yield _Piece(first, needed, True)
            start = end - 1  # the end token, which is read before any text

    def __len__(self) -> int:
        return len(self._rows)

    def shuffled(self, seed: int, rows: range) -> Tensor:
        turns = (divmod(row, len(self)) for row in rows)
        return self._numbered([permute(turn, len(self), mix(seed, epoch)) for epoch, turn in turns])

    def _numbered(self, numbers: Sequence[int]) -> Tensor:
        batch = np.full((len(numbers), self.context + 1), ~self.split.end, dtype=np.int64)
        for row, number in zip(batch, numbers, strict=True):
            for at, (start, stop, is_conversation) in self._rows[number]:
                ids = self.split.tokens[start:stop].astype(np.int64)
                if is_conversation:
                    cells = np.where(self.answers.learnt(start, stop), ids, ~ids)
                else:
                    cells = self._started(ids)
                cells[0] = ~(max(cells[0], ~cells[0]) | OPENS)
                row[at : at + len(cells)] = cells
        return torch.from_numpy(batch)


def inputs_of(windows: Tensor, start: int | None = None) -> Tensor:
    """Returns the ids that a model reads, which are all but the last."""
    cells = _cells(windows[..., :-1])
    ids = cells % OPENS
    return ids if start is None else ids.masked_fill(cells >= READS_START, start)


def targets_of(windows: Tensor, ignored: int) -> Tensor:
    """Returns the ids that a model predicts, with `ignored` for those that it does not learn."""
    return (windows[..., 1:] % OPENS).masked_fill(windows[..., 1:] < 0, ignored)


def openings_of(windows: Tensor) -> Tensor:
    """Returns, for each input, whether it begins a document and so attends to no earlier one."""
    return _cells(windows[..., :-1]) & OPENS > 0


def _cells(windows: Tensor) -> Tensor:
    return windows.where(windows >= 0, ~windows)
