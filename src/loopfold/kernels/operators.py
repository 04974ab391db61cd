"""How kernels meet the compiler, which calls `torch.ops.loopfold` without tracing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, ClassVar, TypeVar

import torch

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)


def constant_when_compiled(function: _F) -> _F:
    """Equals `torch.compiler.assume_constant_result`, whose imports would take a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Whether `torch.export` is at work. Traced in torch 2.11, torch's own is always true."""
    return torch.compiler.is_exporting()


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
    """`fake` gives the outputs' shapes, and `save` keeps what `backward` needs."""
    name = f"loopfold::{name}"
    torch.library.define(name, schema)
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
    if backward:
        torch.library.register_autograd(name, backward, setup_context=save)
