"""`loopfold::experts`: the torch operator of the native and the portable path."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from loopfold.errors import LoopfoldError, require
from loopfold.kernels import portable
from loopfold.kernels.cpu import native
from loopfold.kernels.gpu.support import uses_triton
from loopfold.kernels.operators import count_flops, define, gradients_of, needs_definition
from loopfold.kernels.portable import Gradients, Operands
from loopfold.kernels.reference import by_every_expert, is_gated


def path_name(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    if uses_triton(device, dtype):
        return "Triton"
    path = _path(device, dtype)
    return f"native {path.instructions}" if isinstance(path, native.Kernel) else "portable"


def _path(device: torch.device, dtype: torch.dtype) -> native.Kernel | ModuleType:
    is_native = device.type == "cpu" and dtype == torch.float32
    return (native.kernel() if is_native else None) or portable


def require_fit(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    first: Tensor,
    second: Tensor | None,
    rows: int,
    weight_dtype: torch.dtype | None = None,
) -> None:
    """Kernels see bare addresses, so everything that they assume is checked here."""
    routes, others = chosen.numel(), [t for t in (gates, first, second) if t is not None]
    halves = 2 if is_gated(first, second) else 1
    require(
        x.shape[1:] == first.shape[1:2]
        and (second is None or second.shape[:2] == (first.shape[0], first.shape[2] // halves))
        and chosen.shape == gates.shape == (routes,)
        and chosen.dtype == torch.int64
        and gates.dtype == x.dtype
        and all(t.dtype == (weight_dtype or x.dtype) for t in others[1:])
        and all(t.device == x.device for t in (chosen, *others)),
        "the inputs, routes and weights of an expert product do not fit together",
    )
    if routes and not all(count and routes % count == 0 for count in (x.shape[0], rows)):
        raise LoopfoldError(
            f"{routes} routes cannot be shared evenly among {x.shape[0]} and {rows} rows"
        )


def _operands(*tensors: Any) -> Operands:
    return Operands._make(None if tensor is None else tensor.contiguous() for tensor in tensors)


def _outputs(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    hidden, out = (0, first.shape[2]) if second is None else second.shape[1:]
    kept = 3 * hidden if is_gated(first, second) else hidden
    return x.new_empty(rows, out), x.new_empty(chosen.shape[0], kept)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    require_fit(*arguments)
    y, hidden = _outputs(*arguments)
    given = _operands(*arguments[:-1], hidden)
    if len(given.chosen) == 0:
        return y.zero_(), hidden
    with torch.autocast(y.device.type, enabled=False):
        _path(y.device, y.dtype).forward(given, y)
    return y, hidden


def from_bfloat16(
    kernel: native.Kernel,
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    first: Tensor,
    second: Tensor | None,
    rows: int,
) -> Tensor:
    """The forward pass in float32, on weights that are kept in bfloat16."""
    require_fit(x, chosen, gates, first, second, rows, torch.bfloat16)
    y = x.new_empty(rows, (first if second is None else second).shape[2])
    kernel.infer_experts(x, chosen, gates, first, second, y)
    return y


def gradients(
    grad_y: Tensor,
    saved: tuple[Tensor | None, ...],
    so_far: tuple[Tensor | None, ...] = (None, None),
) -> Gradients:
    """If `so_far` holds gradients of the two weights, the new ones are added to them in place."""
    given, add = _operands(*saved), any(total is not None for total in so_far)
    require_fit(*given[:5], len(grad_y))
    new = [torch.empty_like(given.x), torch.empty_like(given.gates)]
    if add:
        so_far = tuple(map(_buffer, so_far, given[3:5]))
    else:
        so_far = tuple(None if t is None else torch.empty_like(t) for t in given[3:5])
    grads = Gradients._make((*new, *so_far))
    if len(given.chosen) == 0:
        for grad in new if add else grads:
            if grad is not None:
                grad.zero_()
        return grads
    with torch.autocast(grad_y.device.type, enabled=False):
        _path(grad_y.device, grad_y.dtype).backward(given, grad_y.contiguous(), grads, add)
    return grads


def _buffer(total: Tensor | None, weight: Tensor | None) -> Tensor | None:
    """In a second derivative, autograd may bring only one of the totals, and in any layout."""
    if weight is None:
        return None
    return torch.zeros_like(weight) if total is None else total.contiguous()


def defined_gradients(grad_y: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
    """Those of x, chosen, gates, first and second, in operators that autograd can follow."""
    if len(saved[1]) == 0:
        return [None] * 5
    return gradients_of(partial(by_every_expert, rows=len(grad_y)), saved[:5], grad_y)


def _backward(grad_y: Tensor, *saved: Tensor | None) -> list[Tensor]:
    return [grad for grad in gradients(grad_y, saved) if grad is not None]


def _backward_outputs(grad_y: Tensor, *saved: Any) -> list[Tensor]:
    x, _, gates, first, second, _ = saved
    return [t.new_empty(t.shape) for t in (x, gates, first, second) if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_y is None:
        return (None,) * 6
    if needs_definition(grad_y):
        return *defined_gradients(grad_y, ctx.saved_tensors), None
    x, gates, first, *second = torch.ops.loopfold.experts_backward(grad_y, *ctx.saved_tensors)
    return x, None, gates, first, second[0] if second else None, None


_OPERANDS = "Tensor x, Tensor chosen, Tensor gates, Tensor first, Tensor? second"
define(
    "experts",
    f"({_OPERANDS}, SymInt rows) -> (Tensor, Tensor)",
    _forward,
    _outputs,
    _differentiate,
    _save,
)
define(
    "experts_backward",
    f"(Tensor grad_y, {_OPERANDS}, Tensor hidden) -> Tensor[]",
    _backward,
    _backward_outputs,
)


def _flops(x: Any, chosen: Any, gates: Any, first: Any, second: Any, rows: int, **_: Any) -> int:
    return 2 * chosen[0] * sum(shape[1] * shape[2] for shape in (first, second) if shape)


count_flops(torch.ops.loopfold.experts, _flops)
count_flops(torch.ops.loopfold.experts_backward, lambda grad_y, *saved, **_: 2 * _flops(*saved))
