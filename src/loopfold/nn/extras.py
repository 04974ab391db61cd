"""What parts return beside their states: routes, a loss and figures. A user's part is checked."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfold.errors import LoopfoldError
from loopfold.nn.experts import Balance, Routes

Figures = dict[str, list[Tensor]]  # by "kind.name": a scalar for each time that a part gave it


class Extras:
    """Collects the losses and figures of one forward call.

    It is no dict and no dataclass, because FSDP hands a module copies of those.
    """

    def __init__(self, is_training: bool, figures: Figures | None = None) -> None:
        self.is_training, self.figures = is_training, figures
        self.balance = Balance()
        self._losses: list[Tensor] = []

    def add(self, found: Mapping[str, Any], block: Hashable = None) -> dict[str, Routes]:
        """Takes the dict that a part of `block` has returned, and returns the routes in it."""
        routes = {}
        for name, value in found.items():
            if isinstance(value, Routes):
                routes[name] = value
                self.balance.add((block, name), value)
                continue
            if self.is_training and name.endswith(".loss"):
                self._losses.append(value)
            if self.figures is not None:
                self.figures.setdefault(name, []).append(value.detach())
        return routes

    def loss(self, zero: Tensor) -> Tensor:
        """Returns the sum of the balancing losses and the parts' own, or `zero` without any."""
        return sum(self._losses, self.balance.loss(zero))


def checked(value: Any, shape: Sequence[Any], kind: str, method: str) -> Tensor:
    """Returns what a user's part has returned, if it is a tensor of this shape.

    The shape may end in `...`, for any further axes.
    """
    is_open = shape[-1] is ...
    if isinstance(value, Tensor):
        found = (*value.shape[: len(shape) - 1], ...) if is_open else tuple(value.shape)
        if found == tuple(shape):
            return value
    wanted = ", ".join("..." if size is ... else str(size) for size in shape)
    raise _refusal(kind, method, f"a tensor of the shape [{wanted}]", value)


def checked_pair(
    result: Any, shape: Sequence[Any], kind: str, method: str = "forward"
) -> tuple[Tensor, dict[str, Any]]:
    """Returns a user's tensor and dict. Each name in that but a router's gets the kind in front."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise _refusal(kind, method, "a tensor and a dict, as in `return y, {}`", result)
    tensor = checked(result[0], shape, kind, method)
    named: dict[str, Any] = {}
    for name, value in result[1].items():
        if isinstance(value, Routes):
            named[name] = value
        elif isinstance(value, Tensor) and value.numel() == 1:
            named[f"{kind}.{name}"] = value.reshape(())
        elif isinstance(value, int | float):
            named[f"{kind}.{name}"] = tensor.new_full((), value, dtype=torch.float32)
        else:
            raise _refusal(kind, method, f"one number as its {name!r}, such as a mean", value)
    return tensor, named


def _refusal(kind: str, method: str, wanted: str, found: Any) -> LoopfoldError:
    return LoopfoldError(
        f"{method} of the part {kind!r} must return {wanted}, and not {_described(found)}"
    )


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of the shape {list(value.shape)}"
    if isinstance(value, tuple):
        return f"({', '.join(type(one).__name__ for one in value)})"
    return "None" if value is None else f"a {type(value).__name__}"
