"""Takes what a halting rule stops out of its loop, so that it costs nothing more."""

import torch
from torch import Tensor

from loopfold.nn.cache import StageCache
from loopfold.nn.frame import Frame, take, to_front
from loopfold.nn.halting import Halting
from loopfold.nn.routing import Balance


class RowExits:
    """A row leaves once the rule stops all its real states. It needs no cache, so it can train.

    `frame` and `entry` are of the rows that are still looping.
    """

    def __init__(self, rule: Halting, frame: Frame, entry: Tensor, balance: Balance) -> None:
        self.rule, self.frame, self.entry, self._balance = rule, frame, entry, balance
        self._rows = torch.arange(len(entry), device="cpu")
        self._passes = torch.zeros_like(self._rows)
        self._left: list[tuple[Tensor, Tensor]] = []  # rows, and their last states

    def after_pass(
        self, passes: int, before: Tensor, state: Tensor, is_last: bool
    ) -> tuple[Tensor, bool]:
        """The states that go on, or all of them as they are and True, if none does."""
        leaving = self.rule.stops(passes, before, state)
        if is_last or isinstance(leaving, bool):
            return state, is_last or bool(leaving)
        if leaving.shape[1] > 1:
            leaving = leaving | ~self.frame.real
        leaving = leaving.all(1).cpu()
        if leaving.all() or not leaving.any():
            return state, bool(leaving.all())
        gone, staying = leaving.nonzero()[:, 0], (~leaving).nonzero()[:, 0]
        self._left.append((self._rows[gone], state[gone]))
        self._passes[self._rows[gone]] = passes
        self._rows, self.entry = self._rows[staying], self.entry[staying]
        self.frame = self.frame.of_rows(staying)
        self.rule.keep(lambda values: values[staying])
        self._balance.only = self._rows, len(self._passes)
        return state[staying], False

    def finish(self, state: Tensor, passes: int) -> Tensor:
        """Puts the looping rows, which have had so many passes, among those that have left."""
        self._passes[self._rows], self._balance.only = passes, None
        if not self._left:
            return state
        rows, states = zip(*self._left, (self._rows, state), strict=True)
        return torch.cat(states)[torch.cat(rows).argsort()]

    def passes(self) -> Tensor:
        """[batch, sequence], once the stage has finished."""
        return self._passes[:, None].expand(-1, self.frame.size).to(self.entry.device)


class StateExits:
    """Each state leaves by itself, and its keys and values stand in all the passes that it skips.

    So what a state does depends on earlier states alone, and one call gives the same as one call
    for each token. `frame` and `entry` are of the states that are still looping.
    """

    def __init__(self, rule: Halting, frame: Frame, entry: Tensor, store: StageCache) -> None:
        self.rule, self.frame, self.entry, self._store = rule, frame, entry, store
        self._start = frame.start
        self._states: Tensor | None = None  # all of them, once some have left
        self._first_passes = 0
        self._later_passes: list[tuple[tuple[Tensor, Tensor], int]] = []

    def after_pass(
        self, passes: int, before: Tensor, state: Tensor, is_last: bool
    ) -> tuple[Tensor, bool]:
        """The states that go on, or all of them as they are and True, if none does."""
        frame = self.frame
        if is_last or (stops := self.rule.stops(passes, before, state)) is False:
            return state, is_last
        if stops is True and self._states is None and state.is_cpu and state.shape[:2] == (1, 1):
            self._store.repeat_one(passes - 1, frame.past)
            return state, True
        leaving = torch.as_tensor(stops, device=state.device) & frame.real
        if not leaving.any():
            return state, False
        self._store.repeat(passes - 1, leaving.nonzero()[:, 0], frame.index[leaving])
        staying = frame.real & ~leaving
        if not staying.any():
            return state, True
        self.finish(state, passes)
        order = to_front(staying)[1][:, : int(staying.sum(1).max())]
        self.frame, self.entry = frame.only(order, staying.sum(1)), take(self.entry, order)
        self.rule.keep(lambda values: take(values, order.to(values.device)))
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
