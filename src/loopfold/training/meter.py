"""Counts the arithmetic of training from outside the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loopfold.config.cost import cost
from loopfold.nn.trunk import Trunk

_planned = functools.lru_cache(256)(cost)


@contextmanager
def metered(trunk: Trunk, add: Callable[[int], None]) -> Iterator[None]:
    """Tells `add` the MACs of each call that trains: thrice the planned ones of a forward pass."""

    def count(_: Trunk, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            rows, tokens, _width = arguments[0].shape
            add(
                3
                * rows
                * tokens
                * _planned(trunk.config, keywords["loops"], length=tokens).macs_per_token
            )

    with trunk.register_forward_pre_hook(count, with_kwargs=True):
        yield
