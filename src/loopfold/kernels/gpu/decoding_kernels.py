"""The Triton kernels that decode one token for each sequence of a small batch.

At that size a launch costs more than its arithmetic, so a dense block is five launches. A
program holds a whole input row, and all sums are in float32.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _row(pointer, width: tl.constexpr, K: tl.constexpr):
    return tl.load(pointer + tl.arange(0, K), tl.arange(0, K) < width, other=0).to(tl.float32)


@triton.jit
def _normalised(x, weight, bias, eps, width: tl.constexpr, K: tl.constexpr):
    """This program's row, after a layer norm if there is a bias, and otherwise an RMS norm."""
    row = _row(x + tl.program_id(1) * width, width, K)
    if bias is not None:
        row = tl.where(tl.arange(0, K) < width, row - tl.sum(row) / width, 0)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps) * _row(weight, width, K)
    if bias is not None:
        row += _row(bias, width, K)
    return row


@triton.jit
def _linear(row, weight, bias, outs, outputs, width: tl.constexpr, K: tl.constexpr):
    """The outputs numbered `outs`, of a layer whose weight is [outputs, width]."""
    ks = tl.arange(0, K)[None, :]
    inside = (outs < outputs)[:, None] & (ks < width)
    rows = tl.load(weight + outs[:, None] * width + ks, inside, other=0)
    result = tl.sum(rows.to(tl.float32) * row[None, :], 1)
    if bias is not None:
        result += tl.load(bias + outs, outs < outputs, other=0).to(tl.float32)
    return result


@triton.jit
def _activated(x, activation: tl.constexpr):
    if activation == "silu":
        y = x * tl.sigmoid(x)
    elif activation == "gelu":
        y = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif activation == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == "relu2":
        y = tl.where(x < 0, 0, x * x)  # a NaN stays one
    else:
        y = tl.where(x < 0, 0, x)
    return y


@triton.jit
def project(
    x,  # [batch, width]
    norm_weight,
    norm_bias,
    eps,
    query,
    query_bias,
    key,
    key_bias,
    value,
    value_bias,
    out,  # [batch, queries + 2 × keys]
    width: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """The norm, then N channels of the queries, the keys or the values. N divides their counts."""
    row = _normalised(x, norm_weight, norm_bias, eps, width, K)
    first = tl.program_id(0) * N
    outs = first + tl.arange(0, N)
    if first < queries:
        result = _linear(row, query, query_bias, outs, queries, width, K)
    elif first < queries + keys:
        result = _linear(row, key, key_bias, outs - queries, keys, width, K)
    else:
        result = _linear(row, value, value_bias, outs - queries - keys, keys, width, K)
    tl.store(out + tl.program_id(1) * (queries + 2 * keys) + outs, result)


@triton.jit
def _placed(head, cos, sin, unit: tl.constexpr, size: tl.constexpr, pairs: tl.constexpr, D):
    """`rowwise.qk_norm_and_rope`, for one head."""
    channels, x = tl.arange(0, D), _row(head, size, D)
    placed = x
    if pairs:
        turns, is_first = channels < 2 * pairs, channels < pairs
        partner = tl.load(head + tl.where(is_first, channels + pairs, channels - pairs), turns, 0)
        angle = tl.program_id(1) * pairs + channels % pairs
        placed *= tl.load(cos + angle, turns, other=1)
        placed += tl.where(is_first, -partner, partner) * tl.load(sin + angle, turns, other=0)
    if unit:
        placed *= tl.rsqrt(tl.sum(x * x) / size + 1e-6)
    return placed


@triton.jit
def attend(
    projected,  # [batch, (heads + 2 × key_heads) × size]
    cos,  # [batch, pairs]
    sin,
    index,  # [batch]: the new token's position in the cache
    keys,  # [batch, key_heads, capacity, size]
    values,
    out,  # [batch, heads × size]
    capacity,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    pairs: tl.constexpr,
    unit: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
):
    """One head of one sequence: stores its key and value, and attends with a running softmax."""
    head, row = tl.program_id(0), tl.program_id(1)
    group, channels = head // (heads // key_heads), tl.arange(0, D)
    own = projected + row * (heads + 2 * key_heads) * size
    q = _placed(own + head * size, cos, sin, unit, size, pairs, D) * size**-0.5
    k = _placed(own + (heads + group) * size, cos, sin, unit, size, pairs, D)
    v = _row(own + (heads + key_heads + group) * size, size, D)
    past = tl.load(index + row)
    places = (row * key_heads + group).to(tl.int64) * capacity * size + channels
    if head % (heads // key_heads) == 0:
        tl.store(keys + places + past * size, k.to(keys.dtype.element_ty), channels < size)
        tl.store(values + places + past * size, v.to(values.dtype.element_ty), channels < size)

    best, total, mixed = tl.sum(q * k), 1.0, v  # the new token's term comes from registers
    for start in range(0, past, S):
        states = start + tl.arange(0, S)
        inside = (states < past)[:, None] & (channels < size)[None, :]
        block = places[None, :] + states[:, None] * size
        old_keys = tl.load(keys + block, inside, other=0).to(tl.float32)
        old_values = tl.load(values + block, inside, other=0).to(tl.float32)
        scores = tl.where(states < past, tl.sum(old_keys * q[None, :], 1), -float("inf"))
        new_best = tl.maximum(best, tl.max(scores))
        weights, kept = tl.exp(scores - new_best), tl.exp(best - new_best)
        mixed = kept * mixed + tl.sum(weights[:, None] * old_values, 0)
        best, total = new_best, kept * total + tl.sum(weights)
    tl.store(out + (row * heads + head) * size + channels, mixed / total, channels < size)


@triton.jit
def expand(
    x,  # [batch, width]
    norm_weight,
    norm_bias,
    eps,
    up,
    up_bias,
    gate,  # or None
    gate_bias,
    out,  # [batch, hidden]
    width: tl.constexpr,
    hidden: tl.constexpr,
    activation: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """The norm, then N hidden units of an MLP."""
    row = _normalised(x, norm_weight, norm_bias, eps, width, K)
    outs = tl.program_id(0) * N + tl.arange(0, N)
    result = _linear(row, up, up_bias, outs, hidden, width, K)
    if gate is None:
        result = _activated(result, activation)
    else:
        result *= _activated(_linear(row, gate, gate_bias, outs, hidden, width, K), activation)
    tl.store(out + tl.program_id(1) * hidden + outs, result, outs < hidden)


@triton.jit
def write_back(
    x,  # [batch, inputs]
    weight,
    bias,
    residual,  # [batch, width]
    out,  # the same shape
    inputs: tl.constexpr,
    width: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """N channels of a linear layer, added to the residual stream."""
    outs = tl.program_id(0) * N + tl.arange(0, N)
    places = tl.program_id(1) * width + outs
    result = tl.load(residual + places, outs < width, other=0).to(tl.float32)
    row = _row(x + tl.program_id(1) * inputs, inputs, K)
    result += _linear(row, weight, bias, outs, width, inputs, K)
    tl.store(out + places, result.to(out.dtype.element_ty), outs < width)
