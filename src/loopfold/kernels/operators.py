"""Makes a kernel one of `torch.ops.loopfold`, which `torch.compile` calls without tracing it."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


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
