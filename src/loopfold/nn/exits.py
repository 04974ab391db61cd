"""`loops="auto"`: a state leaves its stage's loop after the first pass that barely turns it.

Its keys and values of that pass then stand in all the passes that it skips. So what a state does
depends on earlier states alone, and one call gives the same as one call for each token.
"""

import torch.nn.functional as F
from torch import Tensor

from loopfold.kernels.cpu.native import Kernel
from loopfold.nn.cache import StageCache
from loopfold.nn.frame import Frame, take, to_front


def turn(before: Tensor, after: Tensor) -> Tensor:
    """[batch, sequence]: the distance between the two at unit length, as a norm would see them."""
    return (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).norm(dim=-1)


class Exits:
    """Follows one stage through one call. `frame` and `entry` are of the states still looping."""

    def __init__(
        self,
        frame: Frame,
        entry: Tensor,
        store: StageCache,
        threshold: float,
        kernel: Kernel | None,
    ) -> None:
        self.frame, self.entry, self.store, self.threshold = frame, entry, store, threshold
        self._start = frame.start
        self._kernel = kernel if entry.shape[:2] == (1, 1) else None
        self._states: Tensor | None = None  # all of them, once some have left
        self._first_passes = 0
        self._later_passes: list[tuple[tuple[Tensor, Tensor], int]] = []

    def after_pass(self, number: int, before: Tensor, state: Tensor) -> tuple[Tensor, bool]:
        """The states that go on, or all of them as they are and True, if none does."""
        frame = self.frame
        if self._kernel:  # for one token, the operators below would cost as much as a pass
            leaves = self._kernel.turn(before, state) < self.threshold
            if leaves:
                self.store.repeat_one(number, frame.past)
            return state, leaves
        leaving = (turn(before, state) < self.threshold) & frame.real
        if not leaving.any():
            return state, False
        self.store.repeat(number, leaving.nonzero()[:, 0], frame.index[leaving])
        staying = frame.real & ~leaving
        if not staying.any():
            return state, True
        self.finish(state, number + 1)
        order = to_front(staying)[1][:, : int(staying.sum(1).max())]
        self.frame, self.entry = frame.only(order, staying.sum(1)), take(self.entry, order)
        return take(state, order), False

    def finish(self, state: Tensor, passes: int) -> Tensor:
        """Puts the looping states, which have had so many passes, among those that have left."""
        if self._states is None:
            self._states, self._first_passes = state, passes
            return state
        real = self.frame.real
        places = real.nonzero()[:, 0], (self.frame.index - self._start[:, None])[real]
        self._states = self._states.index_put(places, state[real])
        self._later_passes.append((places, passes))
        return self._states

    def passes(self) -> Tensor:
        """[batch, sequence], once the stage has finished."""
        assert self._states is not None
        counts = self._start.new_full(self._states.shape[:2], self._first_passes)
        for places, passes in self._later_passes:
            counts[places] = passes
        return counts
