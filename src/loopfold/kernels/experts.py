"""The one function behind all experts, and its registration as a torch operator."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from loopfold.errors import require
from loopfold.kernels import native, portable
from loopfold.kernels.portable import Gradients, Operands


class GradientRelay:
    """Lets all visits of a shared block add their weight gradients into one buffer.

    Autograd would allocate a gradient as large as all the experts for each visit, and then sum
    them. With a relay each product also returns its weights, and the next visit uses those. The
    gradient travels back along that chain, and every visit adds to it in place. A relay serves
    one forward pass, inside a `with` block.
    """

    def __init__(self) -> None:
        self.latest: dict[int, list[Tensor | None]] | None = None

    def __enter__(self) -> "GradientRelay":
        self.latest = {}
        return self

    def __exit__(self, *error: object) -> None:
        self.latest = None  # or recomputed visits would join the chain and stay in memory


def expert_product(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    first: Tensor,
    second: Tensor | None,
    rows: int,
    relay: GradientRelay | None = None,
) -> Tensor:
    """Sends rows through their chosen experts, and sums the gated results into [rows, out].

    An expert e computes `x @ first[e]`, or `relu(x @ first[e]) @ second[e]`. Each element of
    `chosen` is a route, weighted by the same element of `gates`. In flat order, the routes are
    shared evenly among the rows of `x` [in rows, in], and again among the `rows` output rows:

        feed-forward       x: tokens            chosen: [tokens, K]          rows: tokens
        attention values   x: tokens            chosen: [tokens, heads, k]   rows: tokens × heads
        attention output   x: tokens × heads    chosen: [tokens, heads, k]   rows: tokens
    """
    dtype, device = first.dtype, x.device.type
    if device != "cpu" and dtype == torch.float32 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)  # a CPU is faster on the native float32 path
    key, weights = id(first), [first, second]
    routed = x.to(dtype), chosen.flatten(), gates.flatten().to(dtype)
    latest = None
    if relay and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        latest = relay.latest
    if latest is not None and key in latest:
        weights = latest[key]
    weights = [None if weight is None else weight.to(dtype) for weight in weights]
    if latest is None:
        return torch.ops.loopfold.experts(*routed, *weights, rows)[0]
    y, *latest[key] = _Relayed.apply(*routed, *weights, rows)
    return y


def path_name(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    path = _path(device, dtype)
    return f"native {path.instructions}" if isinstance(path, native.Kernel) else "portable"


def _path(device: torch.device, dtype: torch.dtype) -> native.Kernel | ModuleType:
    fits = device.type == "cpu" and dtype == torch.float32
    return (native.kernel() if fits else None) or portable


def _operands(*tensors: Any) -> Operands:
    """The native path sees bare addresses, so everything that it assumes is checked here."""
    given = Operands._make(None if tensor is None else tensor.contiguous() for tensor in tensors)
    x, chosen, gates, first, second, _ = given
    require(
        x.shape[1:] == first.shape[1:2]
        and (second is None or second.shape[:2] == first.shape[::2])
        and chosen.shape == gates.shape == (chosen.numel(),)
        and chosen.dtype == torch.int64
        and all(t is None or t.dtype == x.dtype for t in (gates, first, second)),
        "the inputs, routes and weights of an expert product do not fit together",
    )
    return given


def _outputs(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    hidden, out = (0, first.shape[2]) if second is None else second.shape[1:]
    return x.new_empty(rows, out), x.new_empty(chosen.shape[0], hidden)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    y, hidden = _outputs(*arguments)
    given = _operands(*arguments[:-1], hidden)
    routes = len(given.chosen)
    if routes == 0:
        return y.zero_(), hidden
    require(
        all(rows and routes % rows == 0 for rows in (len(given.x), len(y))),
        f"{routes} routes cannot be shared evenly among {len(given.x)} and {len(y)} rows",
    )
    with torch.autocast(y.device.type, enabled=False):
        _path(y.device, y.dtype).forward(given, y)
    return y, hidden


def _backward_into(
    given: Operands, grad_y: Tensor, so_far: tuple[Tensor | None, ...] = (None, None)
) -> Gradients:
    """Adds the weights' gradients to `so_far` in place, if it has any."""
    add = so_far[0] is not None
    new = [None if t is None else torch.empty_like(t) for t in (given.x, given.gates)]
    if not add:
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


def _backward(grad_y: Tensor, *saved: Tensor | None) -> list[Tensor]:
    return [grad for grad in _backward_into(_operands(*saved), grad_y) if grad is not None]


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
    x, gates, first, *second = torch.ops.loopfold.experts_backward(grad_y, *ctx.saved_tensors)
    return x, None, gates, first, second[0] if second else None, None


class _Relayed(torch.autograd.Function):
    """The operator, with its weights as further outputs. See `GradientRelay`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        y, hidden = torch.ops.loopfold.experts(*inputs)
        ctx.save_for_backward(*inputs[:-1], hidden)
        ctx.set_materialize_grads(False)
        return y, *inputs[3:5]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: Tensor | None, *so_far: Tensor | None) -> tuple[Any, ...]:
        if grad_y is None:
            return None, None, None, *so_far, None
        grads = _backward_into(_operands(*ctx.saved_tensors), grad_y, so_far)
        return grads.x, None, grads.gates, grads.first, grads.second, None


_OPERANDS = "Tensor x, Tensor chosen, Tensor gates, Tensor first, Tensor? second"
torch.library.define("loopfold::experts", f"({_OPERANDS}, SymInt rows) -> (Tensor, Tensor)")
torch.library.impl("loopfold::experts", "default", _forward)
torch.library.register_fake("loopfold::experts", _outputs)
torch.library.register_autograd("loopfold::experts", _differentiate, setup_context=_save)
torch.library.define(
    "loopfold::experts_backward", f"(Tensor grad_y, {_OPERANDS}, Tensor hidden) -> Tensor[]"
)
torch.library.impl("loopfold::experts_backward", "default", _backward)
torch.library.register_fake("loopfold::experts_backward", _backward_outputs)


def _flops(x: Any, chosen: Any, gates: Any, first: Any, second: Any, rows: int, **_: Any) -> int:
    return 2 * chosen[0] * sum(shape[1] * shape[2] for shape in (first, second) if shape)


register_flop_formula(torch.ops.loopfold.experts)(_flops)
register_flop_formula(torch.ops.loopfold.experts_backward)(
    lambda grad_y, *saved, **_: 2 * _flops(*saved)
)
