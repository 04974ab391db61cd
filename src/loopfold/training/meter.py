"""Counts the arithmetic of training from outside the model."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from loopfold.config.cost import cost
from loopfold.config.schedule import PerRow, loop_counts
from loopfold.nn.trunk import Trunk, named_arguments

_planned = functools.lru_cache(256)(cost)


class Meter:
    """Adds up the MACs of each call that trains: thrice the planned ones of a forward pass."""

    def __init__(self, trunk: Trunk) -> None:
        self.macs = 0
        self.hook = trunk.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, trunk: Trunk, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            given = named_arguments(arguments, keywords)
            (rows, tokens), loops = given["x"].shape[:2], given.get("loops")
            if isinstance(loops, PerRow):
                by_loops: Mapping[Any, int] = Counter(loops.counts)
            else:
                by_loops = {loop_counts(trunk.config, loops): rows}
            for count, rows in by_loops.items():
                planned = _planned(trunk.config, count or None, length=tokens)
                self.macs += 3 * rows * tokens * planned.macs_per_token
