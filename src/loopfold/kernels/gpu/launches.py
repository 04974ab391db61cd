"""Launches the expert kernels. Every grid follows from shapes alone, so the host never waits."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 256  # routes
MAX_TOP_K_EXPERTS = 4096  # a row of scores must fit in registers
LARGE_SHARED_MEMORY = 200 << 10


class RoutePlan(NamedTuple):
    """One routing, sorted once for all of its products and their gradients."""

    order: Tensor  # [routes]: the routes, sorted by expert
    bounds: Tensor  # [experts + 1]: where each expert's routes start in `order`
    tiles: Tensor  # [tiles, 3]


class Blocks(NamedTuple):
    """Block sizes: a program computes M × N results, and sums K terms at a time."""

    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


# For 16-bit operands and a Hopper GPU. `benchmarks.gpu.tiles` times the other candidates.
TUNED = {
    "product": Blocks(128, 128, 64, 4, 3),
    "widening_product": Blocks(128, 64, 128, 4, 3),
    "weight_gradient": Blocks(128, 128, 64, 4, 5),
}
# These fit the 99 KiB of shared memory that every GPU from sm_80 on has, in any precision.
SMALL = {
    "product": Blocks(64, 64, 32, 4, 3),
    "widening_product": Blocks(64, 32, 128, 4, 2),
    "weight_gradient": Blocks(64, 64, 32, 4, 3),
}


def kernels() -> Any:
    """Returns the module of the Triton kernels, which is slow to import."""
    from loopfold.kernels.gpu import expert_kernels

    return expert_kernels


def device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Makes the tensor's device the current one, since Triton launches there."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def block_size(size: int, most: int, least: int = 16) -> int:
    """Returns the power of two that covers `size`, within limits."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


@functools.cache
def has_large_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return True  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0) >= LARGE_SHARED_MEMORY


def _blocks(kernel: str, like: Tensor) -> Blocks:
    is_tuned = like.itemsize == 2 and has_large_shared_memory(like.device)
    return (TUNED if is_tuned else SMALL)[kernel]


def _has_tensor_cores(like: Tensor) -> bool:
    """Whether Triton multiplies such operands on tensor cores."""
    is_old = like.is_cuda and torch.cuda.get_device_properties(like.device).major < 8
    return like.itemsize == 2 and not is_old


def _precision(like: Tensor) -> str:
    is_exact = like.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return "ieee" if is_exact else "tf32"


def top_k(scores: Tensor, active: int) -> Tensor:
    """Returns the indices of the highest scores [rows, experts]. Of equal ones the first wins."""
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    (rows, experts), chosen = scores.shape, scores.new_empty(len(scores), active, dtype=torch.long)
    width = block_size(experts, MAX_TOP_K_EXPERTS, least=2)
    at_once = max(1, min(128, 2048 // width))
    with device_of(scores):
        kernels().top_k[(cdiv(rows, at_once),)](
            scores, chosen, rows, scores.stride(0), experts, active, at_once, width
        )
    return chosen


def empty_plan(chosen: Tensor, experts: int) -> RoutePlan:
    shapes = (chosen.numel(),), (experts + 1,), (chosen.numel() // TILE + experts, 3)
    return RoutePlan._make(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes)


def plan(chosen: Tensor, experts: int) -> RoutePlan:
    """Sorts the routes by expert, and cuts each expert's routes into tiles."""
    order, bounds, tiles = empty_plan(chosen, experts)
    # A radix sort makes one pass for each byte of its keys.
    dtype = torch.uint8 if experts < 2**8 else torch.int16 if experts < 2**15 else torch.int32
    keys, routes = chosen.flatten().clamp(0, experts - 1).to(dtype).sort(stable=True)
    each = torch.arange(experts + 1, device=keys.device, dtype=dtype)
    torch.searchsorted(keys, each, out_int32=True, out=bounds)
    with device_of(chosen):
        kernels().cut_tiles[(experts,)](bounds, tiles, TILE, 128)
    return RoutePlan(order.copy_(routes), bounds, tiles)


def product(x: Tensor, weights: Tensor, routing: RoutePlan) -> Tensor:
    """Returns [routes, outer]: each route's row of x times its expert's matrix."""
    routes, (_, inner, outer) = len(routing.order), weights.shape
    kernel, blocks = kernels().widening_product, _blocks("widening_product", x)
    grid = len(routing.tiles)
    if inner <= blocks.K < outer and _has_tensor_cores(x):  # or its rows spill from the registers
        blocks = blocks._replace(K=block_size(inner, blocks.K))
    else:
        kernel, blocks = kernels().product, _blocks("product", x)
        blocks = blocks._replace(N=block_size(outer, blocks.N), K=block_size(inner, blocks.K))
        grid *= cdiv(outer, blocks.N)
    out = x.new_empty(routes, outer)
    with device_of(x):
        kernel[(grid * (TILE // blocks.M),)](
            x.contiguous(),
            weights,
            out,
            routing.order,
            routing.tiles,
            inner,
            outer,
            *weights.stride(),
            share=routes // len(x),
            precision=_precision(x),
            TILE=TILE,
            **blocks._asdict(),
        )
    return out


def sum_routes(parts: Tensor, rows: int) -> Tensor:
    """Adds each run of consecutive rows of `parts` in float32, which leaves `rows` rows."""
    if len(parts) == rows:
        return parts
    width = parts.shape[1]
    out, columns = parts.new_empty(rows, width), block_size(width, 1024)
    at_once = 1024 // columns
    with device_of(parts):
        kernels().sum_routes[cdiv(rows, at_once), cdiv(width, columns)](
            parts, out, rows, width, len(parts) // rows, at_once, columns
        )
    return out


def weight_gradient(x: Tensor, grad: Tensor, routing: RoutePlan) -> Tensor:
    """Returns [experts, inner, outer]: the sum of xᵀ grad over each expert's routes."""
    routes, experts = len(routing.order), len(routing.bounds) - 1
    inner, outer, blocks = x.shape[1], grad.shape[1], _blocks("weight_gradient", x)
    rows, columns = (blocks.M, blocks.N) if inner >= outer else (blocks.N, blocks.M)
    blocks = blocks._replace(M=block_size(inner, rows), N=block_size(outer, columns))
    programs = experts * cdiv(inner, blocks.M) * cdiv(outer, blocks.N)
    # Few experts would leave most of the device idle, so their routes are cut into parts.
    splits = max(1, min(1024 // programs, routes // (1024 * experts)))
    dtype = x.dtype if splits == 1 else torch.float32
    out = x.new_empty(experts * splits, inner, outer, dtype=dtype)
    with device_of(x):
        kernels().weight_gradient[(programs * splits,)](
            x.contiguous(),
            grad.contiguous(),
            out,
            routing.order,
            routing.bounds,
            splits,
            inner,
            outer,
            x_share=routes // len(x),
            grad_share=routes // len(grad),
            precision=_precision(x),
            **blocks._asdict(),
        )
    return out if splits == 1 else out.unflatten(0, (experts, splits)).sum(1).to(x.dtype)
