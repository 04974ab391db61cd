"""Chooses the tokens of a store that are held out. All copies of a document stay on one side."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loopfold.errors import require

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MAX_HELD_OUT, MAX_HELD_OUT_SPANS = 0.05, 1 << 16, 16
MAX_COPIES_SHARE = 0.25  # of the text, that the copies of one held-out document may take with them
CHUNK = 1 << 24  # tokens

Spans = list[list[int]]  # each a start and a stop


class Division(NamedTuple):
    """The spans for training and for validation. A span's first token is read, not predicted."""

    train: Spans
    valid: Spans
    is_scattered: bool = False  # whether the spans are of the targets alone, and may be very many


class Documents:
    """An index of the documents in a memory-mapped file of tokens, which finds their copies.

    Each document closes with the token `end`. All the samples of a conversation are one document,
    and `records` has the start and the stop of each such.
    """

    def __init__(self, tokens: np.ndarray, end: int, records: np.ndarray | None) -> None:
        self.tokens, self.records = tokens, np.empty((0, 2), int) if records is None else records
        ends = [at + np.flatnonzero(chunk == end) for at, chunk in _chunks(tokens)]
        edges = np.concatenate(ends) + 1
        self.edges = edges[self.record_start(edges) == edges]

    def record_start(self, places: np.ndarray) -> np.ndarray:
        """Moves each place that lies within a conversation back to where that begins."""
        if not len(self.records):
            return places
        around = self.records[self.records[:, 0].searchsorted(places, "right") - 1]
        starts, stops = around[..., 0], around[..., 1]
        return np.where((starts <= places) & (places < stops), starts, places)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields each document's number, with the part of it that is in the span."""
        for number in range(
            max(0, self.edges.searchsorted(start, "right") - 1), len(self.edges) - 1
        ):
            first, end = self.edges[number : number + 2].tolist()
            if first >= stop:
                return
            if end - first > 1:
                yield number, max(start, first) - first, min(stop, end) - first

    def copies(self, numbers: Sequence[int], of: "Documents | None" = None) -> dict[int, list[int]]:
        """Maps the numbers of some documents, here or `of` another index, to their starts here."""
        of, wanted = of or self, np.array(numbers, int)
        alike = np.flatnonzero(np.isin(np.diff(self.edges), np.diff(of.edges)[wanted]))
        for part in (2, 3, 5):  # a few tokens rule out nearly all that have the same length
            alike = alike[np.isin(self._keys(alike, part), of._keys(wanted, part))]
        by_content: dict[bytes, list[int]] = defaultdict(list)
        for number in alike.tolist():
            by_content[self._digest(number)].append(int(self.edges[number]))
        return {number: by_content[of._digest(number)] for number in set(numbers)}

    def _keys(self, numbers: np.ndarray, part: int) -> np.ndarray:
        starts, lengths = self.edges[numbers], self.edges[numbers + 1] - self.edges[numbers]
        return (lengths << 24) + self.tokens[starts + lengths // part]

    def _digest(self, number: int) -> bytes:
        return hashlib.sha256(
            self.tokens[self.edges[number] : self.edges[number + 1]].data
        ).digest()


def _chunks(tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each chunk with its start. A named file is read, so as not to stay in memory."""
    starts = range(0, len(tokens), CHUNK)
    if isinstance(tokens, np.memmap) and tokens.filename:
        with Path(tokens.filename).open("rb") as file:
            yield from ((at, np.fromfile(file, tokens.dtype, CHUNK)) for at in starts)
    else:
        yield from ((at, tokens[at : at + CHUNK]) for at in starts)


def without_held_out(own: Documents, train: Spans, other: Documents, valid: Spans) -> Spans:
    """Returns the training spans of one source, less its copies of what another holds out."""
    pieces = [p for span in valid for p in other.pieces(*span) if p[2] - p[1] > 1]
    found = own.copies([number for number, _, _ in pieces], other)
    removed = sorted([at + a, at + b] for number, a, b in pieces for at in found[number])
    left = []
    for start, stop in train:
        parts = _between([s for s in removed if s[0] < stop and start < s[1]], start, stop)
        left += [[max(start, first - 1), end] for first, end in parts if end - first > 1]
    return left


def divide(documents: Documents, size: int) -> Division:
    """Divides a store. Any tokens after the first `size` are the user's own validation text."""
    end = len(documents.tokens)
    if size == end:
        return _hold_out(documents, size)
    given = list(documents.pieces(size, end))
    copies = documents.copies([number for number, _, _ in given])
    new = [number for number, _, _ in given if copies[number][0] >= size]
    if len(new) == len(given):
        return Division([[0, size]], [[size, end]])
    if not new:
        log.info("All of --valid is training text too, so some of that is held out in its place.")
        return _hold_out(documents, size)
    log.info(
        "%d documents of --valid are training text too, and go unscored.", len(given) - len(new)
    )
    return Division([[1, size]], [documents.edges[n : n + 2].tolist() for n in new], True)


def _hold_out(documents: Documents, size: int) -> Division:
    """Holds out the end of each of several equal parts, since the corpus may be sorted."""
    held = max(8, min(int(size * HELD_OUT_SHARE), MAX_HELD_OUT))
    parts = max(1, held * MAX_HELD_OUT_SPANS // MAX_HELD_OUT)
    stops = [size * part // parts for part in range(1, parts + 1)]
    valid = [[stop - held // parts - 1, stop] for stop in stops]
    train = _between([[start + 1, stop] for start, stop in valid], 0, size)
    if len(documents.records):
        valid = [s for s in documents.record_start(np.array(valid)).tolist() if s[1] - s[0] > 1]
        train = [[start, stop] for start, stop in _between(valid, 0, size) if stop - start > 1]
        require(
            train and valid,
            "there are too few conversations to hold some out; give more, or --valid",
        )
    return _without_copies(documents, valid, size, held) or Division(train, valid)


def _without_copies(documents: Documents, spans: Spans, size: int, held: int) -> Division | None:
    """Takes the copies of held-out text out of training. A text with too many is not held out.

    Returns None if there are no copies, or if nothing could then be held out.
    """
    pieces = [piece for start, stop in spans for piece in documents.pieces(start, stop)]
    found = documents.copies([number for number, _, _ in pieces])
    copies = {number: [at for at in found[number] if at < size] for number, _, _ in pieces}
    if all(len(own) == 1 for own in copies.values()):
        return None
    valid: Spans = []
    removed: Spans = []
    spent, taken = 0, set()
    for number, start, stop in sorted(pieces, key=lambda piece: len(copies[piece[0]])):
        own = copies[number]
        most = 2 * held if valid else MAX_COPIES_SHARE * size
        if (own[0], start) not in taken and spent + len(own) * (stop - start) <= most:
            taken.add((own[0], start))
            spent += len(own) * (stop - start)
            valid.append([own[0] + start, own[0] + stop])
            removed += [[at + start, at + stop] for at in own]
    if valid:
        return Division(_between(sorted(removed), 1, size), sorted(valid), True)
    log.warning(
        "The text is a few documents over and over, so the held-out score is of ones that the "
        "model trains on. Give other text in --valid."
    )
    return None


def _between(spans: Spans, start: int, stop: int) -> Spans:
    """Returns what the ascending spans leave of the range."""
    left = []
    for first, end in [*spans, [stop, stop]]:
        if start < first:
            left.append([start, first])
        start = max(start, end)
    return left
