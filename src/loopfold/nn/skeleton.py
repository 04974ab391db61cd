"""Builds modules that have shapes and no weights, quickly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DRAWS = {"normal_", "uniform_", "kaiming_uniform_", "orthogonal_", "zeros_", "constant_"}
_SCALINGS = {"mul", "div"}


@contextmanager
def skeleton() -> Iterator[None]:
    """Equals `torch.device("meta")`, and skips the usual ways of giving weights their first values.

    On that device they would import torch's compiler, which takes seconds and 100 MB.
    """
    with torch.device("meta"), _WithoutValues():
        yield


class _WithoutValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first, Tensor) and first.is_meta:
            is_scaled = name in _SCALINGS and len(args) == 2 and isinstance(args[1], float | int)
            if name in _DRAWS or (is_scaled and first.is_floating_point()):
                return first
        elif func is torch.randn and not kwargs:
            return torch.empty(*args)
        elif func is torch.eye and len(args) == 1 and not kwargs:
            return torch.empty(first, first)
        return func(*args, **kwargs)
