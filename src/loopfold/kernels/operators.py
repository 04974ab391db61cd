"""Fits the kernels into torch: custom operators, FLOP counts, export and higher derivatives.

A fast path has a plain backward pass only. Every other derivative comes from its definition.
"""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)


def constant_when_compiled(function: _F) -> _F:
    """Equals `torch.compiler.assume_constant_result`, whose imports would take a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Whether `torch.export` is at work. In torch 2.11, its own test is true whenever traced."""
    return torch.compiler.is_exporting()


def short_sum(x: Tensor, dim: int) -> Tensor:
    """Sums a short axis in a fixed order. In ONNX Runtime, a reduction's depends on the batch."""
    return reduce(torch.add, x.unbind(dim)) if is_exporting() else x.sum(dim)


def count_flops(operator: Any, formula: Function) -> None:
    """Equals `register_flop_formula`, but waits until someone imports its module.

    That imports Triton, which takes 70 MB.
    """
    if counter := sys.modules.get(_FlopCounterFinder.NAME):
        counter.register_flop_formula(operator)(formula)
    else:
        _FlopCounterFinder.waiting.append((operator, formula))


class _FlopCounterFinder:
    NAME = "torch.utils.flop_counter"
    waiting: ClassVar[list[tuple[Any, Function]]] = []

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == cls.NAME else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                while cls.waiting:
                    count_flops(*cls.waiting.pop())

            spec.loader.exec_module = execute_and_register
        return spec


sys.meta_path.insert(0, _FlopCounterFinder)


def define(
    name: str,
    schema: str,
    function: Function,
    fake: Function,
    backward: Function | None = None,
    save: Function | None = None,
) -> None:
    """Registers the operator `torch.ops.loopfold.<name>`, which the compiler will not trace.

    `fake` gives the outputs' shapes, and `save` keeps what `backward` needs.
    """
    name = f"loopfold::{name}"
    torch.library.define(name, schema)
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
    if backward:
        torch.library.register_autograd(name, backward, setup_context=save)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, which must see torch's own operators."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_definition(grad: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated, or is batched."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
    return torch.is_grad_enabled() or is_batched or is_transformed()


def gradients_of(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """Returns the gradient of each input of `definition`, or None for one that needs none."""
    free = {at: x for at, x in enumerate(inputs) if x is not None and x.requires_grad}

    def of_free(values: dict[int, Tensor]) -> Tensor:
        return definition(*(values.get(at, x) for at, x in enumerate(inputs)))

    # `autograd.grad` would also follow the paths from one input to another, and count them twice.
    with torch.autocast(grad.device.type, enabled=False):
        (found,) = torch.func.vjp(of_free, free)[1](grad)
    return [found.get(at) for at in range(len(inputs))]
