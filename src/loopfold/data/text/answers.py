"""Where a store's conversations lie, and which of their tokens are not learnt."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loopfold.files import atomic

FILE = "answers.npz"


class Answers(NamedTuple):
    """Both have ascending rows of a start and a stop."""

    conversations: np.ndarray
    unlearnt: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "Answers":
        with np.load(folder / FILE) as stored:
            return cls(stored["conversations"], stored["unlearnt"])

    def write(self, folder: Path) -> None:
        with atomic(folder / FILE) as partial, partial.open("wb") as file:
            np.savez(file, conversations=self.conversations, unlearnt=self.unlearnt)

    def learnt(self, start: int, stop: int) -> np.ndarray:
        places = np.arange(start, stop)
        last = self.unlearnt[:, 0].searchsorted(places, "right") - 1
        return (last < 0) | (places >= self.unlearnt[last, 1])

    def within(self, start: int, stop: int) -> np.ndarray:
        """Returns the start, the stop and the last answer's stop of each conversation in a span."""
        first, last = self.conversations[:, 0].searchsorted([start, stop])
        rows = self.conversations[first:last]
        tails = self.unlearnt[self.unlearnt[:, 0].searchsorted(rows[:, 1]) - 1]
        return np.c_[rows, np.where(tails[:, 1] == rows[:, 1], tails[:, 0], rows[:, 1])]

    @property
    def longest(self) -> int:
        """The context that every conversation fits in."""
        rows = self.within(0, self.conversations[-1, 1])
        return int((rows[:, 2] - rows[:, 0]).max()) - 1

    def endings(self, tokens: np.ndarray) -> list[list[int]]:
        """Returns the pairs of ids that end an answer."""
        places = np.union1d(self.unlearnt[:, 0], self.conversations[:, 1]) - 1
        before = self.unlearnt[self.unlearnt[:, 0].searchsorted(places, "right") - 1]
        around = self.conversations[self.conversations[:, 0].searchsorted(places, "right") - 1]
        is_last = (places >= before[:, 1]) & (around[:, 0] <= places) & (places < around[:, 1])
        return np.unique(tokens[places[is_last, None] + [-1, 0]], axis=0).tolist()


class AnswerMarks:
    """Collects them while a store is written."""

    def __init__(self) -> None:
        self._records: list[list[int]] = []
        self._conversations: list[list[int]] = []
        self._unlearnt: list[list[int]] = []
        self.use_template = False

    def add(self, at: int, samples: Sequence[Sequence[bool]]) -> None:
        """One record's samples follow one another, and each says which of its tokens are learnt."""
        self._records.append([at, at + sum(map(len, samples))])
        for learnt in samples:
            self._conversations.append([at, at + len(learnt)])
            for is_learnt, run in groupby(learnt):
                stop = at + sum(1 for _ in run)
                if not is_learnt:
                    self._unlearnt.append([at, stop])
                at = stop

    def records(self) -> np.ndarray:
        return np.array(self._records, np.int64).reshape(-1, 2)

    def move(self, spans: Sequence[Sequence[int]], places: Sequence[int]) -> None:
        """Follows spans of tokens to their new places, and forgets all that lay outside them."""
        order = np.array(spans)[:, 0].argsort()
        old, new = np.array(spans)[order], np.array(places)[order]
        for listed in filter(None, (self._records, self._conversations, self._unlearnt)):
            rows = np.array(listed)
            at = old[:, 0].searchsorted(rows[:, 0], "right") - 1
            is_kept = (at >= 0) & (rows[:, 1] <= old[at, 1])
            listed[:] = sorted((rows + (new - old[:, 0])[at, None])[is_kept].tolist())

    def answers(self) -> Answers | None:
        if not self._conversations:
            return None
        return Answers(np.array(self._conversations), np.array(self._unlearnt or [[0, 0]]))
