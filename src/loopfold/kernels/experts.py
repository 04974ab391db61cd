"""The expert product, which every expert layer calls, and the top-k choice of experts.

`expert_product` picks a path. The native and the portable one are the torch operator
`loopfold::experts`, which is defined below it.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loopfold.errors import LoopfoldError, require
from loopfold.kernels import int8, portable
from loopfold.kernels.cpu import native
from loopfold.kernels.dense import is_widened
from loopfold.kernels.gpu import experts as gpu
from loopfold.kernels.gpu.experts import uses_triton
from loopfold.kernels.gpu.launches import MAX_TOP_K_EXPERTS
from loopfold.kernels.operators import (
    count_flops,
    define,
    gradients_of,
    is_exporting,
    is_transformed,
    needs_definition,
)
from loopfold.kernels.portable import Gradients, Operands
from loopfold.kernels.reference import by_every_expert, for_export, is_gated


class GradientRelay:
    """On a CPU, lets all visits of a shared block add their experts' gradients into one buffer.

    Autograd would allocate a gradient as large as all the experts for each visit, and then sum
    them. With a relay each product also returns its weights, and the next visit uses those. The
    gradient travels back along that chain, and every visit adds to it in place. A relay serves
    one forward pass, inside a `with` block.
    """

    def __init__(self) -> None:
        self.latest: dict[int, list[Any]] | None = None  # by id: a product's weights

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

    An expert e computes `x @ first[e]`, or `relu(x @ first[e]) @ second[e]`. If `first` has twice
    the columns that `second` has rows, SwiGLU of its halves replaces the ReLU. Each element of
    `chosen` is a route, weighted by the same element of `gates`. In flat order, the routes are
    shared evenly among the rows of `x` [in rows, in], and again among the `rows` output rows:

        feed-forward       x: tokens            chosen: [tokens, K]          rows: tokens
        attention values   x: tokens            chosen: [tokens, heads, k]   rows: tokens × heads
        attention output   x: tokens × heads    chosen: [tokens, heads, k]   rows: tokens
    """
    if isinstance(first, int8.Int8Weight):
        routed = x.float(), chosen.flatten(), gates.flatten().float()
        _require_fit(*routed, first, second, rows)
        return int8.expert_product(*routed, first, second, rows)
    if is_exporting():
        return for_export(x, chosen, gates, first, second, rows)
    if first.dtype == torch.bfloat16 and chosen.numel() and (kernel := native.for_inference(x)):
        routed = x, chosen.flatten(), gates.flatten()  # in float32, with weights in bfloat16
        _require_fit(*routed, first, second, rows, torch.bfloat16)
        return kernel.infer_experts(*routed, first, second, rows)
    if is_widened(x, first):
        return checkpoint(_widened, x, chosen, gates, first, second, rows, use_reentrant=False)
    dtype, device = first.dtype, x.device.type
    may_cast = device not in ("cpu", "meta") and dtype == torch.float32
    if may_cast and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)  # a CPU is faster on the native float32 path
    routed = x.to(dtype), chosen.flatten(), gates.flatten().to(dtype)
    if chosen.numel() and is_transformed():
        with torch.autocast(device, enabled=False):
            return by_every_expert(*routed, *_cast(first, second, dtype), rows)
    if chosen.numel() and uses_triton(x.device, dtype):
        first, second = _cast(first, second, dtype)
        _require_fit(*routed, first, second, rows)
        return gpu.expert_product(*routed, first, second, rows)
    is_in_memory = x.is_cpu and type(x) is Tensor  # a fake tensor has no buffer to add to
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if not (is_recorded and is_in_memory and relay and relay.latest is not None):
        return torch.ops.loopfold.experts(*routed, *_cast(first, second, dtype), rows)[0]
    key = id(first)  # not while compiling, where it would guard on this very tensor
    first, second = relay.latest.get(key, [first, second])
    y, *relay.latest[key] = _Relayed.apply(*routed, *_cast(first, second, dtype), rows)
    return y


def _widened(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Any, rows: int
) -> Tensor:
    """Runs frozen experts in float32. It runs again for the backward pass, so no copy is kept."""
    return expert_product(x, chosen, gates, *_cast(first, second, torch.float32), rows)


def _cast(first: Tensor, second: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return first.to(dtype), None if second is None else second.to(dtype)


def top_k(scores: Tensor, active: int) -> Tensor:
    """Returns the indices of the `active` highest scores along the last axis, in any order."""
    fits = scores.shape[-1] <= MAX_TOP_K_EXPERTS and not (is_exporting() or is_transformed())
    if not (fits and uses_triton(scores.device, scores.dtype) and scores.numel()):
        return scores.topk(active, sorted=False).indices
    if active == scores.shape[-1]:
        return torch.arange(active, device=scores.device).expand(scores.shape)
    chosen = torch.ops.loopfold.top_k(scores.detach().flatten(0, -2), active)
    return chosen.view(*scores.shape[:-1], active)


def path_name(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """Returns the name of the path that the expert product takes on this device."""
    if uses_triton(device, dtype):
        return "Triton"
    path = _path(device, dtype)
    return f"native {path.instructions}" if isinstance(path, native.Kernel) else "portable"


def _path(device: torch.device, dtype: torch.dtype) -> native.Kernel | ModuleType:
    is_native = device.type == "cpu" and dtype == torch.float32
    return (native.kernel() if is_native else None) or portable


def _require_fit(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    first: Tensor,
    second: Tensor | None,
    rows: int,
    weight_dtype: torch.dtype | None = None,
) -> None:
    """Checks all that the kernels assume of their operands, since they see bare addresses."""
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


def _outputs(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    hidden, out = (0, first.shape[2]) if second is None else second.shape[1:]
    kept = 3 * hidden if is_gated(first, second) else hidden
    return x.new_empty(rows, out), x.new_empty(chosen.shape[0], kept)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    _require_fit(*arguments)
    y, hidden = _outputs(*arguments)
    given = Operands.of(*arguments[:-1], hidden)
    if len(given.chosen) == 0:
        return y.zero_(), hidden
    with torch.autocast(y.device.type, enabled=False):
        _path(y.device, y.dtype).forward(given, y)
    return y, hidden


def _gradients(
    grad_y: Tensor,
    saved: tuple[Tensor | None, ...],
    so_far: tuple[Tensor | None, ...] = (None, None),
) -> Gradients:
    """Runs the backward pass. The weights' gradients are added in place to any in `so_far`."""
    given, add = Operands.of(*saved), any(total is not None for total in so_far)
    _require_fit(*given[:5], len(grad_y))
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
    """Returns a total to add to. In a second derivative, one may be missing or not contiguous."""
    if weight is None:
        return None
    return torch.zeros_like(weight) if total is None else total.contiguous()


def _defined_gradients(grad_y: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
    """Returns the gradients of x, chosen, gates, first and second, differentiably."""
    if len(saved[1]) == 0:
        return [None] * 5
    return gradients_of(partial(by_every_expert, rows=len(grad_y)), saved[:5], grad_y)


def _backward(grad_y: Tensor, *saved: Tensor | None) -> list[Tensor]:
    return [grad for grad in _gradients(grad_y, saved) if grad is not None]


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
        return *_defined_gradients(grad_y, ctx.saved_tensors), None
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


class _Relayed(torch.autograd.Function):
    """Runs the operator, and returns its weights as further outputs. See `GradientRelay`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        y, hidden = torch.ops.loopfold.experts(*inputs)
        ctx.save_for_backward(*inputs[:-1], hidden)
        ctx.set_materialize_grads(False)
        return y, *inputs[3:5]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, *so_far: Tensor | None) -> tuple[Any, ...]:
        if grad_y is None:
            return None, None, None, *so_far, None
        if any(grad is not None and needs_definition(grad) for grad in (grad_y, *so_far)):
            *grads_of_routes, first, second = _defined_gradients(grad_y, ctx.saved_tensors)
            return *grads_of_routes, *map(_sum, (first, second), so_far), None
        grads = _gradients(grad_y, ctx.saved_tensors, so_far)
        return grads.x, None, grads.gates, grads.first, grads.second, None


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
