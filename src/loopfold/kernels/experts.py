"""The expert product, which every expert layer calls, and the top-k choice of experts."""

from typing import Any

import torch
from torch import Tensor

from loopfold.kernels import int8
from loopfold.kernels import portable as exported
from loopfold.kernels.cpu import native
from loopfold.kernels.expert_operator import (
    defined_gradients,
    from_bfloat16,
    gradients,
    require_fit,
)
from loopfold.kernels.gpu import experts as gpu
from loopfold.kernels.gpu.launches import MAX_TOP_K_EXPERTS
from loopfold.kernels.gpu.support import uses_triton
from loopfold.kernels.operators import is_exporting, is_transformed, needs_definition
from loopfold.kernels.reference import by_every_expert


class GradientRelay:
    """On a CPU, lets all visits of a shared block add their experts' gradients into one buffer.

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
        require_fit(*routed, first, second, rows)
        return int8.expert_product(*routed, first, second, rows)
    if is_exporting():
        return exported.expert_product(x, chosen, gates, first, second, rows)
    if first.dtype == torch.bfloat16 and chosen.numel() and (kernel := native.for_inference(x)):
        return from_bfloat16(kernel, x, chosen.flatten(), gates.flatten(), first, second, rows)
    dtype, device = first.dtype, x.device.type
    if (
        device not in ("cpu", "meta")
        and dtype == torch.float32
        and torch.is_autocast_enabled(device)
    ):
        dtype = torch.get_autocast_dtype(device)  # a CPU is faster on the native float32 path
    routed = x.to(dtype), chosen.flatten(), gates.flatten().to(dtype)
    if chosen.numel() and is_transformed():
        first, second = first.to(dtype), None if second is None else second.to(dtype)
        with torch.autocast(device, enabled=False):
            return by_every_expert(*routed, first, second, rows)
    if chosen.numel() and uses_triton(x.device, dtype):
        first, second = first.to(dtype), None if second is None else second.to(dtype)
        require_fit(*routed, first, second, rows)
        return gpu.expert_product(*routed, first, second, rows)
    is_in_memory = x.is_cpu and type(x) is Tensor  # a fake tensor has no buffer to add to
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if not (is_recorded and is_in_memory and relay and relay.latest is not None):
        return torch.ops.loopfold.experts(*routed, *_cast([first, second], dtype), rows)[0]
    key = id(first)  # not while compiling, where it would guard on this very tensor
    weights = _cast(relay.latest.get(key, [first, second]), dtype)
    y, *relay.latest[key] = _Relayed.apply(*routed, *weights, rows)
    return y


def _cast(weights: list[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
    return [None if weight is None else weight.to(dtype) for weight in weights]


def top_k(scores: Tensor, active: int) -> Tensor:
    """The indices of the `active` highest scores along the last axis, in no particular order."""
    fits = scores.shape[-1] <= MAX_TOP_K_EXPERTS and not is_exporting()
    if is_transformed() or not (
        fits and uses_triton(scores.device, scores.dtype) and scores.numel()
    ):
        return scores.topk(active, sorted=False).indices
    if active == scores.shape[-1]:
        return torch.arange(active, device=scores.device).expand(scores.shape)
    chosen = torch.ops.loopfold.top_k(scores.detach().flatten(0, -2), active)
    return chosen.view(*scores.shape[:-1], active)


class _Relayed(torch.autograd.Function):
    """The operator, with its weights as further outputs. See `GradientRelay`."""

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
            *grads_of_routes, first, second = defined_gradients(grad_y, ctx.saved_tensors)
            return *grads_of_routes, *map(_sum, (first, second), so_far), None
        grads = gradients(grad_y, ctx.saved_tensors, so_far)
        return grads.x, None, grads.gates, grads.first, grads.second, None


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
