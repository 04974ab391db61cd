"""Softmax attention: native for short sequences, and otherwise torch's.

On short sequences torch spends more time setting up each head's matrix products than computing
them. Where its BLAS is slow, the kernel takes long causal sequences too.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopfold.kernels import dense
from loopfold.kernels.cpu import native
from loopfold.kernels.derivatives import gradients_of, is_transformed, needs_definition
from loopfold.kernels.operators import is_exporting

SHORT, LONG = (255, 48), (4096, 128)  # the largest causal sequence length and head size
MAX_KEYS = 256  # for an encoder's attention, which is native only in inference


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """All are [batch, heads, sequence, size]. Without a mask it is causal."""
    kernel = native.vectorised(q, k, v) if mask is None and not dropout else None
    if kernel and _is_small(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return native.differentiable(kernel.attention, _causal, q, k, v).transpose(1, 2)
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


def _fuses_groups(q: Tensor, mask: Tensor | None) -> bool:
    """Whether `enable_gqa` has a fused kernel. Without one, torch would hold every score."""
    return q.is_cpu or (q.is_cuda and mask is None and q.dtype == torch.bfloat16)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0, **options: Any
) -> Tensor:
    """`F.scaled_dot_product_attention`, with the derivatives that its fused kernels lack."""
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


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The definition of `Kernel.attention`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return _unfused(q, k, v, None, is_causal=True).transpose(1, 2)


class _Fused(torch.autograd.Function):
    """Sends a gradient back through torch's fused attention, or round it by the definition."""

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


def _is_small(q: Tensor, k: Tensor, v: Tensor) -> bool:
    max_length, max_size = LONG if dense.beats_blas() else SHORT
    return q.shape == k.shape == v.shape and 0 < q.shape[2] <= max_length and q.shape[3] <= max_size
