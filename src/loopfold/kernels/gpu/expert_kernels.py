"""The Triton kernels of the expert product. None adds atomically, so all runs give the same bits.

A route is one choice of an expert. `order` lists the routes sorted by expert, and a tile is a slice
of that list which belongs to one expert. `factor` consecutive routes read one row of an operand.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def top_k(
    scores,  # [rows, experts], with `step` elements from one row to the next
    chosen,  # [rows, active]
    rows,
    step: tl.constexpr,
    experts: tl.constexpr,
    active: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """Joins each score and its index into one integer, so that one maximum finds both."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.arange(0, EXPERTS)[None, :]
    inside = (row < rows)[:, None] & (expert < experts)
    values = tl.load(scores + row[:, None] * step + expert, inside, other=0)
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True).to(tl.int64)
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
        lowest = -(1 << 60)
    else:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        ordered = tl.where(bits < 0, bits ^ 0x7FFF, bits)
        lowest = -(1 << 30)
    keys = tl.where(inside, ordered * EXPERTS + (EXPERTS - 1 - expert), lowest)
    for k in range(active):
        best = tl.max(keys, 1)
        tl.store(chosen + row * active + k, EXPERTS - 1 - (best & (EXPERTS - 1)), row < rows)
        keys = tl.where(keys == best[:, None], lowest, keys)


@triton.jit
def cut_tiles(
    bounds,  # [experts + 1]: where each expert's routes start in `order`
    tiles,  # [routes // TILE + experts, 3]: expert, the tile's start, the expert's end
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Expert e owns the tiles from bounds[e] // TILE + e on. Its last one may be empty."""
    expert = tl.program_id(0)
    first, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    count = end // TILE - first // TILE + 1
    for start in range(0, count, BLOCK):
        number = start + tl.arange(0, BLOCK)
        tile = tiles + 3 * (first // TILE + expert + number)
        tl.store(tile, expert, number < count)
        tl.store(tile + 1, first + number * TILE, number < count)
        tl.store(tile + 2, end, number < count)


@triton.jit
def _read_tile(tiles, number, TILE: tl.constexpr, M: tl.constexpr):
    """The expert, start and end of a part of M routes. A tile has TILE // M such parts."""
    tile = tiles + 3 * (number // (TILE // M))
    first = tl.load(tile + 1) + number % (TILE // M) * M
    return tl.load(tile).to(tl.int64), first, tl.load(tile + 2)


@triton.jit
def _load(pointers, mask, whole: tl.constexpr):
    """A block that lies wholly in bounds is read without its mask, which is faster."""
    return tl.load(pointers) if whole else tl.load(pointers, mask, other=0)


@triton.jit
def product(
    x,  # [rows, inner]
    weights,  # [experts, inner, outer], by the three steps below
    out,  # [routes, outer]
    order,
    tiles,
    inner: tl.constexpr,
    outer: tl.constexpr,
    expert_step: tl.constexpr,
    inner_step: tl.constexpr,
    outer_step: tl.constexpr,
    share: tl.constexpr,
    precision: tl.constexpr,
    TILE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Gathers the rows of M routes, and makes N columns of their results."""
    across: tl.constexpr = (outer + N - 1) // N
    expert, first, end = _read_tile(tiles, tl.program_id(0) // across, TILE, M)
    if first < end:
        places = first + tl.arange(0, M)
        routes = tl.load(order + tl.minimum(places, end - 1))  # spare rows repeat the last
        ks, columns = tl.arange(0, K), tl.program_id(0) % across * N + tl.arange(0, N)
        lefts = x + (routes // share).to(tl.int64)[:, None] * inner + ks[None, :]
        rights = weights + expert * expert_step
        rights += ks[:, None] * inner_step + columns[None, :] * outer_step
        in_row = (columns < outer)[None, :]
        total = tl.zeros((M, N), tl.float32)
        for start in range(0, inner, K):
            inside = start + ks < inner
            left = _load(lefts, inside[None, :], inner % K == 0)
            right = _load(rights, inside[:, None] & in_row, inner % K + outer % N == 0)
            total = tl.dot(left, right, total, input_precision=precision)
            lefts, rights = lefts + K, rights + K * inner_step
        targets = out + routes.to(tl.int64)[:, None] * outer + columns[None, :]
        tl.store(targets, total.to(out.dtype.element_ty), (places < end)[:, None] & in_row)


@triton.jit
def widening_product(
    x,
    weights,
    out,
    order,
    tiles,
    inner: tl.constexpr,
    outer: tl.constexpr,
    expert_step: tl.constexpr,
    inner_step: tl.constexpr,
    outer_step: tl.constexpr,
    share: tl.constexpr,
    precision: tl.constexpr,
    TILE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Computes `product` for inner ≤ K, reading the rows once and looping over the columns."""
    expert, first, end = _read_tile(tiles, tl.program_id(0), TILE, M)
    if first < end:
        places = first + tl.arange(0, M)
        routes = tl.load(order + tl.minimum(places, end - 1))
        ks, columns = tl.arange(0, K), tl.arange(0, N)
        lefts = x + (routes // share).to(tl.int64)[:, None] * inner + ks[None, :]
        left = _load(lefts, (ks < inner)[None, :], inner == K)
        rights = weights + expert * expert_step
        rights += ks[:, None] * inner_step + columns[None, :] * outer_step
        targets = out + routes.to(tl.int64)[:, None] * outer + columns[None, :]
        for start in range(0, outer, N):
            in_row = (start + columns < outer)[None, :]
            inside = (ks < inner)[:, None] & in_row
            right = _load(rights + start * outer_step, inside, inner % K + outer % N == 0)
            result = tl.dot(left, right, input_precision=precision).to(out.dtype.element_ty)
            tl.store(targets + start, result, (places < end)[:, None] & in_row)


@triton.jit
def sum_routes(
    parts,  # [rows × share, width]
    out,  # [rows, width]
    rows,
    width: tl.constexpr,
    share: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * M + tl.arange(0, M))[:, None]
    columns = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    inside = (row < rows) & (columns < width)
    total = tl.zeros((M, N), tl.float32)
    for k in tl.range(share, loop_unroll_factor=min(share, 16)):
        total += tl.load(parts + (row * share + k) * width + columns, inside, other=0)
    tl.store(out + row * width + columns, total.to(out.dtype.element_ty), inside)


@triton.jit
def weight_gradient(
    x,  # [rows, inner]
    grad,  # [other rows, outer]
    out,  # [experts, splits, inner, outer]
    order,
    bounds,
    splits,
    inner: tl.constexpr,
    outer: tl.constexpr,
    x_share: tl.constexpr,
    grad_share: tl.constexpr,
    precision: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """An M × N block of the sum of xᵀ grad, over one of `splits` parts of an expert's routes."""
    down: tl.constexpr = (inner + M - 1) // M
    across: tl.constexpr = (outer + N - 1) // N
    part = tl.program_id(0) // (down * across)
    ins = tl.program_id(0) // across % down * M + tl.arange(0, M)
    outs = tl.program_id(0) % across * N + tl.arange(0, N)
    first, end = tl.load(bounds + part // splits), tl.load(bounds + part // splits + 1)
    size = tl.cdiv(end - first, splits * K) * K
    first += part % splits * size
    end = tl.minimum(end, first + size)

    total = tl.zeros((M, N), tl.float32)
    for start in range(first, end, K):
        places = start + tl.arange(0, K)
        routes, real = tl.load(order + places, places < end, other=0), (places < end)[:, None]
        lefts = x + (routes // x_share).to(tl.int64)[:, None] * inner + ins[None, :]
        rights = grad + (routes // grad_share).to(tl.int64)[:, None] * outer + outs[None, :]
        left = tl.load(lefts, real & (ins < inner)[None, :], other=0)
        right = tl.load(rights, real & (outs < outer)[None, :], other=0)
        total = tl.dot(tl.trans(left), right, total, input_precision=precision)
    targets = out + (part.to(tl.int64) * inner + ins[:, None]) * outer + outs[None, :]
    inside = (ins < inner)[:, None] & (outs < outer)[None, :]
    tl.store(targets, total.to(out.dtype.element_ty), inside)
