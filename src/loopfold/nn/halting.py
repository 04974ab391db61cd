"""When a loop ends. A stage asks its rule after each pass, and `nn.exits` drops what stops.

Without a rule, a stage makes the fixed count of passes that the schedule has.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.kernels.cpu.native import Kernel

Select = Callable[[Tensor], Tensor]  # of the rows and states that go on, from [batch, sequence, n]


class Halting(ABC):
    """A rule follows one stage through one call, so it may remember the earlier passes."""

    @abstractmethod
    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor | bool:
        """Which states stop after so many passes: [batch, sequence], [batch, 1] or all alike."""

    def keep(self, select: Select) -> None:  # noqa: B027
        """Forgets what has stopped."""


class RowCounts(Halting):
    """A count for each row. They stay on the host, so that no device is waited for."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = torch.tensor(counts, device="cpu")[:, None, None]

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor:
        return self.counts[..., 0] <= passes

    def keep(self, select: Select) -> None:
        self.counts = select(self.counts)


class Settling(Halting):
    """A state stops after a pass that turns it by less than the threshold."""

    def __init__(self, threshold: float, kernel: Kernel | None = None) -> None:
        self.threshold, self.kernel = threshold, kernel

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor | bool:
        if self.kernel and after.shape[:2] == (1, 1):  # `turn` would cost as much as the pass
            return self.kernel.turn(before, after) < self.threshold
        return turn(before, after) < self.threshold


def turn(before: Tensor, after: Tensor) -> Tensor:
    """[batch, sequence]: the distance between the two at unit length, as a norm would see them."""
    return (F.normalize(after, dim=-1) - F.normalize(before, dim=-1)).norm(dim=-1)


class Watching(Halting):
    """Shows each pass's state to a function, which stops the whole batch by returning True."""

    def __init__(self, watch: Callable[[Tensor], bool | None]) -> None:
        self.watch = watch

    def stops(self, passes: int, before: Tensor, after: Tensor) -> bool:
        return bool(self.watch(after))


class Gate(nn.Linear):
    """Gives each state its log-odds of stopping after a pass."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, -3)  # from 0, most runs are trapped at a shallow depth

    def forward(self, states: Tensor) -> Tensor:
        odds = super().forward(F.rms_norm(states, states.shape[-1:]))[..., 0]
        return odds.to(torch.promote_types(odds.dtype, torch.float32))

    def expected(
        self, states: Tensor, losses: Tensor, counted: Tensor | bool = True
    ) -> tuple[Tensor, Tensor]:
        """The sums of the expected loss, and of the entropy of the pass that a state stops at.

        `states` are [passes, ..., width], `losses` [passes, ...] and `counted` [...].
        """
        odds = self(states)
        going_on = F.logsigmoid(-odds[:-1]).cumsum(0)
        reached = torch.cat([torch.zeros_like(odds[:1]), going_on])
        log_mass = reached + torch.cat([F.logsigmoid(odds[:-1]), torch.zeros_like(odds[:1])])
        mass = log_mass.exp() * counted
        return (mass * losses).sum(), -(mass * log_mass).sum()


class Gated(Halting):
    """A state stops once its chance of having gone on so far is below the threshold."""

    def __init__(self, gate: Gate, threshold: float, asked: slice = slice(None)) -> None:
        """Only the states in `asked` have a say."""
        self.gate, self.threshold, self.asked = gate, threshold, asked
        self.going_on: Tensor | None = None  # [batch, sequence, 1]

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor:
        if self.going_on is None:
            self.going_on = torch.zeros_like(after[..., :1])
            self.going_on[:, self.asked] = 1
        self.going_on = self.going_on * (-self.gate(after)).sigmoid()[..., None]
        return self.going_on[..., 0] < self.threshold

    def keep(self, select: Select) -> None:
        assert self.going_on is not None
        self.going_on = select(self.going_on)
