"""How kernels meet the compiler, which calls `torch.ops.loopfold` without tracing it."""

from collections.abc import Callable
from typing import Any, TypeVar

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
