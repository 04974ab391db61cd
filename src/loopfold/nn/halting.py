"""Halting rules, which end a loop early, and the bookkeeping for the states that leave it.

A stage asks its rule after each pass. What stops is taken out of the batch, and costs nothing more.
Without a rule, a stage makes all the passes of its schedule.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.stage import HaltingGate
from loopfold.nn.cache import Shortcuts, StageCache
from loopfold.nn.experts import Balance
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import SequenceInfo, take, to_front

Select = Callable[[Tensor], Tensor]  # picks those that go on from [batch, sequence, ...]
Odds = Callable[[Tensor, Tensor, int], Tensor]  # of stopping, from a pass's two states and number


class Halting(ABC):
    """A rule for ending a loop. It serves one stage in one call, so it may remember passes."""

    @abstractmethod
    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor | bool:
        """Returns which states stop now, as [batch, sequence], [batch, 1] or one bool for all."""

    def keep(self, select: Select) -> None:  # noqa: B027
        """Applies `select` to what it remembers, so as to forget the states that have stopped."""


class RowCounts(Halting):
    """Stops each row after its own count. The counts stay on the host, so no GPU is waited for."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = torch.tensor(counts, device="cpu")[:, None, None]

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor:
        return self.counts[..., 0] <= passes

    def keep(self, select: Select) -> None:
        self.counts = select(self.counts)


class Settling(Halting):
    """Stops a state after a pass that changes its direction by less than the threshold."""

    def __init__(self, threshold: float, shortcuts: Shortcuts | None = None) -> None:
        self.threshold, self.shortcuts = threshold, shortcuts

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor | bool:
        if self.shortcuts and after.shape[:2] == (1, 1):  # `turn` would cost as much as the pass
            return self.shortcuts.turn(before, after) < self.threshold
        return turn(before, after) < self.threshold


def turn(before: Tensor, after: Tensor) -> Tensor:
    """Returns the distance [batch, sequence] between two states once both have unit length."""
    return (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).norm(dim=-1)


class Watching(Halting):
    """Shows each pass's state to a function, which stops the whole batch by returning True."""

    def __init__(self, watch: Callable[[Tensor], bool | None]) -> None:
        self.watch = watch

    def stops(self, passes: int, before: Tensor, after: Tensor) -> bool:
        return bool(self.watch(after))


class Gate(nn.Linear):
    """Gives each state its log-odds of stopping after a pass."""

    def __init__(self, width: int, config: HaltingGate, scales: InitScales) -> None:
        super().__init__(width, 1)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, -3)  # from 0, most runs are trapped at a shallow depth

    def forward(  # type: ignore[override]
        self, before: Tensor, after: Tensor, number: int
    ) -> tuple[Tensor, dict[str, Any]]:
        return super().forward(F.rms_norm(after, after.shape[-1:]))[..., 0], {}


def expected_loss(odds: Tensor, losses: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed expected loss, and the summed entropy of the pass of stopping.

    `odds` of stopping and `losses` are [passes, ...], and `counted` is [...].
    """
    going_on = F.logsigmoid(-odds[:-1]).cumsum(0)
    reached = torch.cat([torch.zeros_like(odds[:1]), going_on])
    log_mass = reached + torch.cat([F.logsigmoid(odds[:-1]), torch.zeros_like(odds[:1])])
    mass = log_mass.exp() * counted
    return (mass * losses).sum(), -(mass * log_mass).sum()


class Gated(Halting):
    """Stops a state once the gate's chance of its having gone on so far is below the threshold."""

    def __init__(self, odds: Odds, threshold: float, asked: slice = slice(None)) -> None:
        """Only the positions in `asked` can keep the loop going."""
        self.odds, self.threshold, self.asked = odds, threshold, asked
        self.going_on: Tensor | None = None  # [batch, sequence, 1]

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor:
        if self.going_on is None:
            self.going_on = torch.zeros_like(after[..., :1])
            self.going_on[:, self.asked] = 1
        self.going_on = self.going_on * (-self.odds(before, after, passes - 1)).sigmoid()[..., None]
        return self.going_on[..., 0] < self.threshold

    def keep(self, select: Select) -> None:
        assert self.going_on is not None
        self.going_on = select(self.going_on)


class RowExits:
    """Takes a row out of a loop once the rule stops all its real states. It can train.

    `info` and `entry`, the stage's input, cover the rows that are still looping.
    """

    def __init__(self, rule: Halting, info: SequenceInfo, entry: Tensor, balance: Balance) -> None:
        self.rule, self.info, self.entry, self._balance = rule, info, entry, balance
        self._rows = torch.arange(len(entry), device="cpu")
        self._passes = torch.zeros_like(self._rows)
        self._left: list[tuple[Tensor, Tensor]] = []  # rows, and their last states

    def after_pass(
        self, passes: int, before: Tensor, state: Tensor, is_last: bool
    ) -> Select | bool:
        """Returns True if no state goes on, False if all do, and else what selects those."""
        leaving = self.rule.stops(passes, before, state)
        if is_last or isinstance(leaving, bool):
            return is_last or bool(leaving)
        if leaving.shape[1] > 1:
            leaving = leaving | ~self.info.real
        leaving = leaving.all(1).cpu()
        if leaving.all() or not leaving.any():
            return bool(leaving.all())
        gone, staying = leaving.nonzero()[:, 0], (~leaving).nonzero()[:, 0]
        self._left.append((self._rows[gone], state[gone]))
        self._passes[self._rows[gone]] = passes
        self._rows, self.entry = self._rows[staying], self.entry[staying]
        self.info = self.info.of_rows(staying)
        self._balance.only = self._rows, len(self._passes)
        self.rule.keep(select := itemgetter(staying))
        return select

    def finish(self, state: Tensor, passes: int) -> Tensor:
        """Merges the rows that are still looping after `passes` with those that have left."""
        self._passes[self._rows], self._balance.only = passes, None
        if not self._left:
            return state
        rows, states = zip(*self._left, (self._rows, state), strict=True)
        return torch.cat(states)[torch.cat(rows).argsort()]

    def passes(self) -> Tensor:
        """Returns the passes that each state had [batch, sequence], after `finish`."""
        return self._passes[:, None].expand(-1, self.info.size).to(self.entry.device)


class StateExits:
    """Takes each state out of a loop by itself. It needs a cache.

    A state's last keys and values stand for it in the passes that it skips. So what it does depends
    on earlier states alone, and one call gives the same as one call for each token. Its attributes
    and methods are those of `RowExits`.
    """

    def __init__(self, rule: Halting, info: SequenceInfo, entry: Tensor, store: StageCache) -> None:
        self.rule, self.info, self.entry, self._store = rule, info, entry, store
        self._start = info.start
        self._states: Tensor | None = None  # all of them, once some have left
        self._first_passes = 0
        self._later_passes: list[tuple[tuple[Tensor, Tensor], int]] = []

    def after_pass(
        self, passes: int, before: Tensor, state: Tensor, is_last: bool
    ) -> Select | bool:
        info = self.info
        if is_last or (stops := self.rule.stops(passes, before, state)) is False:
            return is_last
        if stops is True and self._states is None and state.is_cpu and state.shape[:2] == (1, 1):
            self._store.repeat_one(passes - 1, info.past)
            return True
        leaving = torch.as_tensor(stops, device=state.device) & info.real
        if not leaving.any():
            return False
        self._store.repeat(passes - 1, leaving.nonzero()[:, 0], info.index[leaving])
        staying = info.real & ~leaving
        if not staying.any():
            return True
        self.finish(state, passes)
        order = to_front(staying)[1][:, : int(staying.sum(1).max())]
        self.info, self.entry = info.only(order, staying.sum(1)), take(self.entry, order)

        def select(values: Tensor) -> Tensor:
            taken = take(values.reshape(*values.shape[:2], -1), order.to(values.device))
            return taken.view(*order.shape, *values.shape[2:])

        self.rule.keep(select)
        return select

    def finish(self, state: Tensor, passes: int) -> Tensor:
        if self._states is None:
            self._states, self._first_passes = state, passes
            return state
        real = self.info.real
        places = real.nonzero()[:, 0], (self.info.index - self._start[:, None])[real]
        self._states = self._states.index_put(places, state[real])
        self._later_passes.append((places, passes))
        return self._states

    def passes(self) -> Tensor:
        assert self._states is not None
        counts = self._start.new_full(self._states.shape[:2], self._first_passes)
        for places, passes in self._later_passes:
            counts[places] = passes
        return counts
