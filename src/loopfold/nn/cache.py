"""What a causal trunk remembers between calls. The caller owns it; modules never do."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.errors import require


class Slot:
    """The keys and values of one visit."""

    def __init__(self) -> None:
        self.stored: list[Tensor] = []  # two of [rows, heads, capacity, size]

    def extend(self, keys: Tensor, values: Tensor, index: Tensor, end: int) -> list[Tensor]:
        """Writes at `index` [rows, states] and returns the first `end` of each row.

        Padding lands past its row's length, where nothing looks and later calls overwrite it.
        """
        stored = self.stored or [keys[:, :, :0], values[:, :, :0]]
        capacity = stored[0].shape[2]
        if capacity < end:
            stored = [F.pad(old, (0, 0, 0, max(end - capacity, capacity))) for old in stored]
        for old, new in zip(stored, (keys, values), strict=True):
            old.scatter_(2, index[:, None, :, None].expand_as(new), new)
        self.stored = stored
        return [old[:, :, :end] for old in stored]


class Cache:
    """Advanced in place by each call that is given it. The first call fixes rows and loops."""

    def __init__(self) -> None:
        self.lengths: Tensor | None = None  # [rows] real tokens so far
        self.loops: tuple[int, ...] | None = None
        self.slots: defaultdict[int, Slot] = defaultdict(Slot)
        self.held: dict[int, Tensor] = {}  # by stage: the last states that its fold was given

    def start(self, rows: int, device: torch.device) -> Tensor:
        """Where each row's next token goes."""
        if self.lengths is None:
            return torch.zeros(rows, dtype=torch.long, device=device)
        require(
            len(self.lengths) == rows,
            f"this cache holds {len(self.lengths)} rows, not {rows}; make a new one",
        )
        return self.lengths

    def forget(self, rows: Tensor) -> None:
        """Empties the rows where the boolean `rows` is true."""
        if self.lengths is not None:
            self.lengths = self.lengths.masked_fill(rows, 0)
        for stage, states in self.held.items():
            self.held[stage] = states.masked_fill(rows[:, None, None], 0)
