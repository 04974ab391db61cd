"""The expert product on a GPU, whose kernels are checked on each device before their first use.

It is built on one linear operator:

    routed(x, weights, plan, rows)[route // out_share] += x[route // in_share] @ weights[expert]

Its gradient for x is the same operator on the transposed weights. Gates and activations are
torch's own operators, applied to the narrower of input and output. `torch.compile` fuses them.
"""

import functools
import logging
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from loopfold.errors import first_line
from loopfold.kernels import reference
from loopfold.kernels.gpu import launches
from loopfold.kernels.gpu.launches import RoutePlan
from loopfold.kernels.operators import constant_when_compiled, count_flops, define
from loopfold.kernels.portable import agree

log = logging.getLogger(__name__)


DTYPES = torch.float32, torch.float16, torch.bfloat16
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # then its kernels run on a CPU

FEW_ROUTES = 32  # as in decoding; copying their experts' weights is quicker than sorting them


@constant_when_compiled
def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the expert product runs on the Triton kernels."""
    fits = (device.type == "cuda" or IS_INTERPRETED) and dtype in DTYPES
    return fits and os.environ.get("LOOPFOLD_KERNEL") != "portable" and experts_work(device, dtype)


@functools.cache
def experts_work(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the expert kernels pass their self-check. If not, it warns once."""
    try:
        with _disable_current_modes(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            fault = (
                None if experts_agree(device, dtype) else "it gave wrong results in a self-check"
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing Triton, an old GPU or a compiler can raise anything
        fault = first_line(error)
    if fault:
        log.warning(
            "Using the slower portable expert path for %s on %s, not the Triton kernel: %s.",
            str(dtype).removeprefix("torch."),
            device,
            fault,
        )
    return fault is None


def experts_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """Launches each kernel once, against its definition in float32 on the CPU."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    rows, experts, active, width, hidden = 70, 3, 2, 144, 32
    x, scores, weights = drawn(rows, width), drawn(rows, experts), drawn(experts, width, hidden)
    chosen = launches.top_k(scores, active)
    plan = launches.plan(chosen, experts)
    up = launches.product(x, weights, plan)
    down = launches.sum_routes(launches.product(up, weights.mT, plan), rows)
    found = scores.gather(1, chosen), up, down, launches.weight_gradient(x, up, plan)

    x, scores, weights, up = (tensor.cpu().float() for tensor in (x, scores, weights, up))
    routes, inputs = chosen.cpu().flatten(), x.repeat_interleave(active, 0)
    expected = (
        scores.topk(active).values,
        torch.einsum("ri,rio->ro", inputs, weights[routes]),
        torch.einsum("ro,rio->ri", up, weights[routes]).view(rows, active, -1).sum(1),
        torch.zeros_like(weights).index_add(0, routes, inputs[:, :, None] * up[:, None]),
    )
    return agree(found, expected, 3e-2)


def expert_product(
    x: Tensor, chosen: Tensor, gates: Tensor, first: Tensor, second: Tensor | None, rows: int
) -> Tensor:
    """Equals `kernels.experts.expert_product`, for flat routes and in one precision."""
    routes, (experts, inner, outer) = chosen.shape[0], first.shape
    if routes <= FEW_ROUTES and not torch.is_grad_enabled():
        return reference.expert_product(x, chosen, gates, first, second, rows).to(x.dtype)
    plan = RoutePlan(*torch.ops.loopfold.plan(chosen, experts))
    if second is None and outer <= inner:
        results = torch.ops.loopfold.routed(x, first, *plan, routes) * gates[:, None]
        return results.view(rows, -1, outer).sum(1, dtype=x.dtype)
    if second is not None:
        x = torch.ops.loopfold.routed(x, first, *plan, routes)

    def gated_product(x: Tensor, gates: Tensor, weights: Tensor) -> Tensor:
        x = x if second is None else reference.activated(x, weights)
        gated = x[:, None] * gates.view(x.shape[0], -1, 1)
        return torch.ops.loopfold.routed(gated.flatten(0, 1), weights, *plan, rows)

    last = first if second is None else second
    if torch.compiler.is_compiling():  # recomputing the gated input saves storing it
        return checkpoint(gated_product, x, gates, last, use_reentrant=False)
    return gated_product(x, gates, last)


def _routed(
    x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor, tiles: Tensor, rows: int
) -> Tensor:
    return launches.sum_routes(launches.product(x, weights, RoutePlan(order, bounds, tiles)), rows)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])


def _routed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weights, *plan), ops = ctx.saved_tensors, torch.ops.loopfold
    for_x, for_weights = ctx.needs_input_grad[:2]
    grad_weights = ops.weight_gradient(x, grad, *plan) if for_weights else None
    grad_x = ops.routed(grad, weights.mT, *plan, x.shape[0]) if for_x else None
    return grad_x, grad_weights, None, None, None, None


def _weight_gradient_backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
    (x, grad, *plan), routed = ctx.saved_tensors, torch.ops.loopfold.routed
    for_x = routed(grad, weights.mT, *plan, x.shape[0])
    return for_x, routed(x, weights, *plan, grad.shape[0]), None, None, None


_PLAN = "Tensor order, Tensor bounds, Tensor tiles"
define(
    "top_k",
    "(Tensor scores, SymInt active) -> Tensor",
    launches.top_k,
    lambda scores, active: scores.new_empty(scores.shape[0], active, dtype=torch.long),
)
define(
    "plan",
    "(Tensor chosen, SymInt experts) -> (Tensor, Tensor, Tensor)",
    lambda chosen, experts: tuple(launches.plan(chosen, experts)),
    lambda chosen, experts: tuple(launches.empty_plan(chosen, experts)),
)
define(
    "routed",
    f"(Tensor x, Tensor weights, {_PLAN}, SymInt rows) -> Tensor",
    _routed,
    lambda x, weights, order, bounds, tiles, rows: x.new_empty(rows, weights.shape[2]),
    _routed_backward,
    _save,
)
define(
    "weight_gradient",
    f"(Tensor x, Tensor grad, {_PLAN}) -> Tensor",
    lambda x, grad, *plan: launches.weight_gradient(x, grad, RoutePlan(*plan)),
    lambda x, grad, order, bounds, tiles: x.new_empty(
        bounds.shape[0] - 1, x.shape[1], grad.shape[1]
    ),
    _weight_gradient_backward,
    _save,
)
count_flops(
    torch.ops.loopfold.routed,
    lambda x, weights, order, *_, **__: 2 * order[0] * weights[1] * weights[2],
)
count_flops(
    torch.ops.loopfold.weight_gradient,
    lambda x, grad, order, *_, **__: 2 * order[0] * x[1] * grad[1],
)
