"""Softmax and stick-breaking attention, on the native kernel where that is faster than torch.

On short sequences torch spends more time setting up each head's matrix products than computing
them. Where its BLAS is slow, the kernel takes long causal sequences too. It always takes ranges of
keys, such as windows and documents, since torch would compute all that a mask hides.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from loopfold.errors import require
from loopfold.kernels import dense
from loopfold.kernels.cpu import native
from loopfold.kernels.key_ranges import KeyRanges
from loopfold.kernels.operators import gradients_of, is_exporting, is_transformed, needs_definition

SHORT, LONG = (255, 48), (4096, 128)  # the largest causal sequence length and head size
MAX_KEYS = 256  # for an encoder's attention, which is native only in inference
MIN_QUERIES = 16  # against a longer cache, which the kernel would first have to copy
CHUNK = 64  # queries that share their keys in a band, for each 256 that it reaches

QUERIES_AT_ONCE = 256  # in stick-breaking without the kernel; each part is recomputed


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """Returns softmax attention, causal without a mask. q, k, v: [batch, heads, sequence, size]."""
    kernel = native.vectorised(q, k, v) if mask is None and not dropout else None
    if kernel and _is_small(q, k, v):
        ranges = KeyRanges.causal(q.shape[2], q.device)
        return _natively(kernel, "softmax", ranges, partial(_by_mask, ranges), q, k, v)
    if mask is not None and not dropout and (kernel := native.for_inference(q, k, v)):
        by_key = mask.dtype == torch.bool and mask.shape[1:3] == (1, 1) and q.shape[2] > 1
        if by_key and k.shape[1] == q.shape[1] and k.shape[2] <= MAX_KEYS:
            return kernel.full_attention(q, k, v, mask[:, 0, 0])
    group = q.shape[1] // k.shape[1]
    if group == 1 or _fuses_groups(q, mask):
        return sdpa(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=group > 1)
    if mask is not None and q.shape[2] == mask.shape[1] == 1:
        # A group's heads become the queries of one head, so that the cache is not copied.
        return sdpa(q.reshape(*k.shape[:2], group, -1), k, v, mask, dropout).reshape(q.shape)
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    return sdpa(q, k, v, mask, dropout, is_causal=mask is None)


def _is_small(q: Tensor, k: Tensor, v: Tensor) -> bool:
    max_length, max_size = LONG if dense.beats_blas() else SHORT
    fits = k.shape == v.shape and q.shape[::2] == k.shape[::2] and q.shape[3] == k.shape[3]
    return fits and 0 < q.shape[2] <= max_length and q.shape[3] <= max_size


def ranged_attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, dropout: float = 0.0
) -> Tensor:
    """Equals `attention` under the mask of the ranges."""
    if not dropout and _suits_kernel(q, k) and (kernel := native.vectorised(q, k, v)):
        return _natively(kernel, "softmax", ranges, partial(_by_mask, ranges), q, k, v)
    if ranges.band and not is_exporting() and q.shape[2] > CHUNK + sum(ranges.band):
        return _in_bands(q, k, v, ranges, dropout)
    return attention(q, k, v, ranges.mask(k.shape[2]), dropout)


def _suits_kernel(q: Tensor, k: Tensor) -> bool:
    return q.shape[2] >= min(k.shape[2], MIN_QUERIES) and q.shape[::3] == k.shape[::3]


def _natively(
    kernel: native.Kernel,
    weighing: str,
    ranges: KeyRanges,
    definition: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: Tensor | None = None,
) -> Tensor:
    """Equals `definition(q, k, v, sides)`. The kernel wants the sequence before the heads."""
    require(
        k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0,
        "the queries, keys and values of an attention do not fit together",
    )

    def turned(*tensors: Tensor | None) -> list[Any]:
        return [None if x is None else x.transpose(1, 2) for x in tensors]

    def defined(*inputs: Tensor | None) -> Tensor:
        return definition(*turned(*inputs)).transpose(1, 2)

    routine = partial(kernel.attention, weighing, ranges)
    return native.differentiable(routine, defined, *turned(q, k, v, sides)).transpose(1, 2)


def _by_mask(ranges: KeyRanges, q: Tensor, k: Tensor, v: Tensor, sides: None) -> Tensor:
    """Defines the kernel's softmax attention in plain PyTorch."""
    return _unfused(q, k, v, ranges.mask(k.shape[2]), enable_gqa=True)


def _in_bands(q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, dropout: float) -> Tensor:
    """Attends in chunks of queries, each a row of the batch with only the keys in its reach."""
    assert ranges.band
    (behind, ahead), (batch, _, length, _) = ranges.band, q.shape
    size = CHUNK * ((behind + ahead) // 256 + 1)
    spare, keys = -length % size, behind + size + ahead

    def chunks(x: Tensor, before: int = 0, after: int = 0) -> Tensor:
        """Cuts [batch, heads, length, n] into [batch × chunks, heads, before + size + after, n]."""
        windows = F.pad(x, (0, 0, before, spare + after)).unfold(2, before + size + after, size)
        return windows.permute(0, 2, 1, 4, 3).flatten(0, 1).contiguous()

    def by_chunk(x: Tensor, *reach: int) -> Tensor:
        return chunks(x.expand(batch, length)[:, None, :, None], *reach)[:, 0, :, 0]

    first_key = torch.arange(length, device=q.device) // size * size - behind
    own = KeyRanges(
        by_chunk(ranges.first.clamp_min(0) - first_key),
        by_chunk(ranges.end.clamp_max(length) - first_key).clamp_min(1),  # spare queries read one
        None if ranges.seen is None else by_chunk(ranges.seen, behind, ahead),
    )
    inputs = chunks(q), chunks(k, behind, ahead), chunks(v, behind, ahead)
    out = attention(*inputs, own.mask(keys), dropout)
    return out.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)[:, :, :length]


def _fuses_groups(q: Tensor, mask: Tensor | None) -> bool:
    """Whether `enable_gqa` has a fused kernel. Without one, torch would hold every score."""
    return q.is_cpu or (q.is_cuda and mask is None and q.dtype == torch.bfloat16)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0, **options: Any
) -> Tensor:
    """Equals `F.scaled_dot_product_attention`, with the derivatives that its fused kernels lack."""
    if is_transformed():
        return _unfused(q, k, v, mask, dropout_p=dropout, **options)
    if mask is not None and mask.dtype == torch.bool and is_exporting():
        # For a mask of booleans the exporter adds a search for NaN, which is slow.
        mask = torch.where(mask, 0.0, torch.finfo(q.dtype).min).to(q.dtype)
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, **options)
    if not out.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return out
    is_unfused = q.is_cpu and mask is not None and mask.requires_grad
    if is_unfused or dropout:  # the definition would drop other weights
        return out
    return _Fused.apply(partial(_unfused, **options), out, q, k, v, mask)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


class _Fused(torch.autograd.Function):
    """Leaves a plain backward pass to torch's fused attention, and others to the definition."""

    @staticmethod
    def forward(ctx: Any, definition: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.definition = definition
        ctx.save_for_backward(*inputs)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not needs_definition(grad):
            return None, grad, None, None, None, None

        def as_autocast_did(*inputs: Any) -> Tensor:
            cast = (x if x is None or x.dtype == torch.bool else x.to(grad.dtype) for x in inputs)
            return ctx.definition(*cast)

        return None, None, *gradients_of(as_autocast_did, ctx.saved_tensors, grad)


class Spacing(NamedTuple):
    """The positions in two-sided attention, where it matters which of two keys is nearer."""

    queries: Tensor  # [batch or 1, queries]
    keys: Tensor  # [keys]
    are_even: bool  # query i is at key i, and all neighbours are equally far apart


def stick_breaking(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: KeyRanges,
    sides: Tensor | None = None,
    positions: Spacing | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Weighs a key by its chance of matching, times the chance that no nearer key has matched.

    q, k and v are [batch, heads, sequence, size]. Nothing is renormalised, and a query does not
    read its own key, which is the last of its range.

    With `sides` [batch, heads, queries, 2] and `positions` it is two-sided, and reads every seen
    key. A score then gains the first term if its key is on the left, and otherwise the second.
    """
    definition = partial(_sticks, ranges, positions, dropout)
    inputs = (q, k, v) if sides is None else (q, k, v, sides)
    is_even = positions is None or positions.are_even
    if not dropout and is_even and _suits_kernel(q, k) and (kernel := native.vectorised(*inputs)):
        weighing = "stick" if sides is None else "two-sided stick"
        return _natively(kernel, weighing, ranges, definition, q, k, v, sides)
    if is_exporting() or is_transformed() or q.shape[2] <= QUERIES_AT_ONCE:
        return definition(q, k, v, sides)
    parts = []
    for first in range(0, q.shape[2], QUERIES_AT_ONCE):
        own = slice(first, first + QUERIES_AT_ONCE)
        some = KeyRanges(ranges.first[:, own], ranges.end[:, own], ranges.seen)
        places = positions and positions._replace(queries=positions.queries[:, own])
        given = q[:, :, own], k, v, None if sides is None else sides[:, :, own]
        parts.append(checkpoint(_sticks, some, places, dropout, *given, use_reentrant=False))
    return torch.cat(parts, 2)


def _sticks(
    ranges: KeyRanges,
    positions: Spacing | None,
    dropout: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: Tensor | None,
) -> Tensor:
    """Defines stick-breaking attention in plain PyTorch."""
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if sides is None or positions is None:
        seen = ranges._replace(end=ranges.end - 1).mask(k.shape[2])
        weights = _broken(scores.flip(-1), seen.flip(-1)).flip(-1)
    else:
        back = positions.queries[:, None, :, None] - positions.keys
        seen, (left, right) = (back != 0) & ranges.mask(k.shape[2]), sides.split(1, -1)
        order = (2 * back.abs() + (back > 0)).argsort(-1)  # of two as near, the right first
        scores = _reordered(scores + left.where(back > 0, right), order)
        weights = _reordered(_broken(scores, _reordered(seen, order)), order.argsort(-1))
    return F.dropout(weights, dropout, training=dropout > 0).to(v.dtype) @ v


def _reordered(values: Tensor, order: Tensor) -> Tensor:
    """Equals `take_along_dim`, which is slower since it wraps every index."""
    return values.gather(-1, order.expand_as(values))


def _broken(scores: Tensor, seen: Tensor) -> Tensor:
    """Returns the weights of keys that come nearest first. log σ(z) is z − softplus(z)."""
    scores = scores.masked_fill(~seen, -torch.inf)
    return (scores - F.softplus(scores).cumsum(-1)).exp()
