"""Tools for any module: eval mode, noticing changes, and building one without weights.

A kernel that stands in for a block assumes that the block is still what its config built, and so
does a saved config. But a user may swap a part, set an attribute, add a hook or move a weight at
any time.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loopfold.config.model import ModelConfig
from loopfold.config.records import Record
from loopfold.nn.layers import Linear, TiedLinear

Outline = dict[str, Any]  # by dotted name: a module's class, a weight's shape or a value

_FOR_TRAINING = {"training", "recompute", "std", "scales", "dropout"}
_NESTED = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Runs a `with` block in eval mode without gradients, and then restores the model's mode."""
    was_training = model.training
    model.train(False)
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def outline(module: nn.Module) -> Outline:
    """Returns what decides a module's output in inference, but for hooks and weights' values."""
    found: Outline = {}
    for name, part in module.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if name:
            found[name] = nn.Linear if type(part) is Linear else type(part)  # they compute alike
        for key, value in vars(part).items():
            if callable(value) and callable(getattr(type(part), key, None)):
                found[prefix + key] = type(value)  # a method that this one object overrides
            elif not (key.startswith("_") or key in _FOR_TRAINING) and _is_plain_value(value):
                found[prefix + key] = value
        for key, weight in part._parameters.items():
            found[prefix + key] = None if weight is None else tuple(weight.shape)
    return found


def _is_plain_value(value: object) -> bool:
    is_plain = isinstance(value, int | float | str | Record | None)
    return is_plain and not isinstance(value, ModelConfig)


def first_change(module: nn.Module, built: Outline) -> str | None:
    """Returns the name of something that differs from `built`, or None.

    A new attribute with a plain value, such as a user's note, is no change.
    """
    now = outline(module)
    added = (name for name in now if name not in built and not _is_plain_value(now[name]))
    changed = (name for name in built if name not in now or now[name] != built[name])
    return next(changed, None) or next(added, None)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it, or any part of it, runs something besides its class's `forward`."""
    return has_global_hooks() or any(
        part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        for part in module.modules()
    )


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    registry = nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def is_plain_linear(layer: Any) -> bool:
    """Whether a layer computes just `F.linear` of its weight and bias."""
    return type(layer) in (Linear, nn.Linear, TiedLinear) and not is_hooked(layer)


def _has_address(tensor: Any) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


class Snapshot:
    """Records the attributes and the weights' addresses of some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._classes = list(map(type, self._modules))
        self._live = [vars(module) for module in self._modules]
        self._copies = [own | {name: own[name].copy() for name in _NESTED} for own in self._live]
        tensors = (t for own in self._live for t in (own["_parameters"] | own["_buffers"]).values())
        self._tensors = list(filter(_has_address, tensors))
        # These keep the old memory in use, so that no new weight can take its address.
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def holds(self) -> bool:
        """Whether nothing has changed since. It is quick, as decoding asks at every token."""
        try:
            return (
                self._live == self._copies  # quick, since an object is taken to equal itself
                and self._classes == list(map(type, self._modules))
                and self._addresses == list(map(Tensor.data_ptr, self._tensors))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))  # shapes and strides
            )
        except (RuntimeError, ValueError):  # `==` met an array that has been replaced
            return False


_DRAWS = {"normal_", "uniform_", "kaiming_uniform_", "orthogonal_", "zeros_", "constant_"}
_SCALINGS = {"mul", "div"}


@contextmanager
def skeleton() -> Iterator[None]:
    """Builds modules on the meta device, and skips the usual initialisers.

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
