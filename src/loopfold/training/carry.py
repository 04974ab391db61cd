"""A loop's state that lasts from one training step to the next, as in the Tiny Recursive Model."""

import functools
from collections.abc import Sequence
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.data.text.windows import mix
from loopfold.errors import require, require_range
from loopfold.nn.sequence import SequenceInfo, ceil_div
from loopfold.nn.trunk import Trunk, TrunkOutput
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import whole

LIFETIMES, NOISE = (1, 2, 2, 4, 8), 0.2


class CarriedState(nn.Module):
    """Keeps each row's problem in the batch for several steps, with the state of the last loop.

    A step makes only the layout's passes, and gradients cover only those. So it costs the same
    however many passes a problem needs, and a solved problem teaches the loop to stay put. Make it
    an attribute of an `Objective`, and checkpoints hold its states.

        def batch(self, step, indices):
            began = [self.carried.began(step, index) for index in indices]
            ...  # make each row's problem from its index and the step at which it began
            return ids, targets, self.carried.slots(step, indices)

        def forward(self, batch):
            ids, targets, slots = batch
            hidden = self.carried(self.trunk, self.embed(ids), slots).hidden

    Args:
        lifetimes: How many steps a problem may stay. Each row takes them in a shuffled order.
        noise: What is added to a state between two steps, as a share of its size. It keeps the loop
            from timing itself by faint traces, which fail on problems that take longer.
    """

    def __init__(self, lifetimes: Sequence[int] = LIFETIMES, noise: float = NOISE) -> None:
        super().__init__()
        require(
            lifetimes and all(isinstance(steps, int) and steps > 0 for steps in lifetimes),
            f"lifetimes must be whole numbers of steps above 0, not {lifetimes!r:.60}",
        )
        require_range("noise", noise, 0)
        self.lifetimes, self.noise = tuple(lifetimes), noise
        # Slot 0 stays zeros, for new problems. Each row has two more, and its steps write to them
        # in turn, so that a step can be tried again. It is no buffer, since DDP would broadcast it.
        self._states = torch.zeros(1, 0, 0)  # [slots, sequence, width]

    def began(self, step: int, index: int) -> int:
        """Returns the step at which the problem in a row of the batch began."""
        cycle, within = divmod(step + index, sum(self.lifetimes))
        return max(0, step - _ages(self.lifetimes, index, cycle)[within])

    def slots(self, step: int, indices: range) -> Tensor:
        """Returns where these rows' states are kept at a step, which belongs in the batch."""
        self._make_room(1 + 2 * indices.stop, 0, 0)
        pairs = ((n, 1 + 2 * n + step % 2, 2 + 2 * n - step % 2) for n in indices)
        return torch.tensor([[read * (self.began(step, n) < step), to] for n, read, to in pairs])

    def forward(
        self,
        trunk: Trunk,
        x: Tensor,
        slots: Tensor,
        mask: Tensor | None = None,
        info: SequenceInfo | None = None,
    ) -> TrunkOutput:
        """Runs the trunk on x from where these rows' last step ended. Padding must come last."""
        size = ceil_div(x.shape[1], trunk.config.shapes[trunk.config.last_loop or 0].stride)
        self._make_room(0, size, x.shape[2])
        self._states = self._states.to(x.device)
        output, state = trunk.go_on(x, self._states[slots[:, 0], :size].to(x.dtype), mask, info)
        state = state.detach().to(self._states.dtype)
        deviation = self.noise * state.square().mean(-1, keepdim=True).sqrt()
        self._states[slots[:, 1], : state.shape[1]] = state + deviation * torch.randn_like(state)
        return output

    def _make_room(self, *sizes: int) -> None:
        slots, size, width = (max(0, n - m) for n, m in zip(sizes, self._states.shape, strict=True))
        if slots or size or width:
            self._states = F.pad(self._states, (0, width, 0, size, 0, slots))

    def get_extra_state(self) -> dict[str, Tensor]:
        """Returns the states of all processes' rows. Every rank must call it."""
        parts = world().on_every_rank(lambda: self._states.cpu())
        if len(parts) == 1:
            return {"states": parts[0]}
        states = parts[0].new_zeros(*map(max, zip(*(part.shape for part in parts), strict=True)))
        rows = len(states) // 2 // len(parts)
        for rank, part in enumerate(parts):
            own = slice(1 + 2 * rank * rows, 1 + 2 * (rank + 1) * rows)
            states[own, : part.shape[1], : part.shape[2]] = part[own]
        return {"states": states}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._states = whole(state["states"]).clone()


@functools.lru_cache(1 << 14)
def _ages(lifetimes: tuple[int, ...], index: int, cycle: int) -> list[int]:
    """Returns the age of a row's problem at each step of one cycle through all the lifetimes."""
    shuffled = Random(mix(index, cycle)).sample(lifetimes, len(lifetimes))
    return [age for steps in shuffled for age in range(steps)]
