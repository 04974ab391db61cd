"""Counts the arithmetic of training from outside the model."""

import functools
from collections import Counter
from typing import Any

import torch

from loopfold.config.cost import cost
from loopfold.config.schedule import PerRow
from loopfold.nn.trunk import Trunk

_planned = functools.lru_cache(256)(cost)


class Meter:
    """Adds up the MACs of each call that trains: thrice the planned ones of a forward pass."""

    def __init__(self, trunk: Trunk) -> None:
        self.macs = 0
        trunk.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, trunk: Trunk, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            rows, tokens, _width = arguments[0].shape
            loops = keywords["loops"]
            by_loops = Counter(loops.counts) if isinstance(loops, PerRow) else {loops: rows}
            for count, rows in by_loops.items():
                planned = _planned(trunk.config, count, length=tokens)
                self.macs += 3 * rows * tokens * planned.macs_per_token
