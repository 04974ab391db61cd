"""The two Triton kernels behind the expert product.

Routes are taken in the order of their experts. An operand with a `share` has a row for every
`share` routes of the original order; one without has a row for each place in the sorted order.
Routes and experts are int64, and so is every offset that is made from them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _rows(places, routes, share: tl.constexpr):
    return routes // share if share else places


@triton.jit
def product(
    a,  # [rows, inner]
    weights,  # [experts, inner, outer], by the two steps below
    out,  # [rows, outer]; with a share it is float32, and is added to
    gates,  # [routes], or None
    partner,  # None, or in out's shape: its dot product with a result is a gate's gradient
    grad_gates,
    order,  # [routes]: the route at each place
    bounds,  # [experts + 1]: each expert's first place
    tile_experts,  # [tiles], which is the number of experts for a spare tile
    first_tiles,  # [experts]
    experts,
    inner: tl.constexpr,
    outer: tl.constexpr,
    inner_step: tl.constexpr,
    outer_step: tl.constexpr,
    a_share: tl.constexpr,
    out_share: tl.constexpr,
    relu: tl.constexpr,  # on the result, or with a partner its derivative
    precision: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Gathers M routes of one expert, multiplies, gates, and scatters N columns."""
    across: tl.constexpr = (outer + N - 1) // N
    tile = tl.program_id(0) // across
    expert = tl.load(tile_experts + tile)
    if expert < experts:
        first = tl.load(bounds + expert) + (tile - tl.load(first_tiles + expert)) * M
        places = first + tl.arange(0, M)
        real = places < tl.load(bounds + expert + 1)
        routes = tl.load(order + places, real, other=0)
        columns = tl.program_id(0) % across * N + tl.arange(0, N).to(tl.int64)
        sources = a + _rows(places, routes, a_share)[:, None] * inner
        matrix = weights + expert * inner * outer + columns[None, :] * outer_step

        total = tl.zeros((M, N), tl.float32)
        for start in range(0, inner, K):
            ks = start + tl.arange(0, K).to(tl.int64)
            left = tl.load(sources + ks[None, :], real[:, None] & (ks < inner)[None, :], other=0)
            inside = (ks < inner)[:, None] & (columns < outer)[None, :]
            right = tl.load(matrix + ks[:, None] * inner_step, inside, other=0)
            total = tl.dot(left, right, total, input_precision=precision)

        targets = _rows(places, routes, out_share)[:, None] * outer + columns[None, :]
        kept = real[:, None] & (columns < outer)[None, :]
        if partner is not None:
            other = tl.load(partner + targets, kept, other=0).to(tl.float32)
            tl.atomic_add(grad_gates + routes, tl.sum(total * other, 1), real, sem="relaxed")
            if relu:
                total = tl.where(other > 0, total, 0)
        elif relu:
            total = tl.where(total < 0, 0, total)  # a NaN stays one
        if gates is not None:
            total *= tl.load(gates + routes, real, other=0).to(tl.float32)[:, None]
        if out_share:
            tl.atomic_add(out + targets, total, kept, sem="relaxed")
        else:
            tl.store(out + targets, total.to(out.dtype.element_ty), kept)


@triton.jit
def weight_gradient(
    a,  # [rows, inner]
    b,  # [rows, outer]
    out,  # [experts, inner, outer]
    gates,  # [routes], or None
    order,
    bounds,
    inner: tl.constexpr,
    outer: tl.constexpr,
    a_share: tl.constexpr,
    b_share: tl.constexpr,
    add: tl.constexpr,
    precision: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """An M × N tile of the sum of a × gate × b over one expert's routes."""
    down: tl.constexpr = (inner + M - 1) // M
    across: tl.constexpr = (outer + N - 1) // N
    number = tl.program_id(0).to(tl.int64)
    expert = number // (down * across)
    ins = number // across % down * M + tl.arange(0, M)
    outs = number % across * N + tl.arange(0, N)
    end = tl.load(bounds + expert + 1)

    total = tl.zeros((M, N), tl.float32)
    for start in range(tl.load(bounds + expert), end, K):
        places = start + tl.arange(0, K).to(tl.int64)
        real = places < end
        routes = tl.load(order + places, real, other=0)
        lefts = _rows(places, routes, a_share)[None, :] * inner + ins[:, None]
        left = tl.load(a + lefts, real[None, :] & (ins < inner)[:, None], other=0)
        rights = _rows(places, routes, b_share)[:, None] * outer + outs[None, :]
        right = tl.load(b + rights, real[:, None] & (outs < outer)[None, :], other=0)
        if gates is not None:
            left = (left * tl.load(gates + routes, real, other=0)[None, :]).to(right.dtype)
        total = tl.dot(left, right, total, input_precision=precision)

    targets = out + (expert * inner + ins[:, None]) * outer + outs[None, :]
    kept = (ins < inner)[:, None] & (outs < outer)[None, :]
    if add:
        total += tl.load(targets, kept, other=0).to(tl.float32)
    tl.store(targets, total.to(out.dtype.element_ty), kept)
