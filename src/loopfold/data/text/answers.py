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

    def edges(self, start: int, stop: int) -> list[int]:
        """Where conversations begin and end in a span, with its own two ends."""
        inside = self.conversations[(start < self.conversations) & (self.conversations < stop)]
        return [start, *np.unique(inside).tolist(), stop]


class AnswerMarks:
    """Collects them while a store is written."""

    def __init__(self) -> None:
        self._conversations: list[tuple[int, int]] = []
        self._unlearnt: list[tuple[int, int]] = []
        self.use_template = False

    def add(self, at: int, learnt: Sequence[bool]) -> None:
        self._conversations.append((at, at + len(learnt)))
        for is_learnt, run in groupby(learnt):
            stop = at + sum(1 for _ in run)
            if not is_learnt:
                self._unlearnt.append((at, stop))
            at = stop

    def answers(self) -> Answers | None:
        if not self._conversations:
            return None
        return Answers(np.array(self._conversations), np.array(self._unlearnt or [(0, 0)]))
