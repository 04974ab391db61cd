"""Softmax attention: native for short rows, and otherwise torch's.

On such rows torch spends more on setting up each head's products than on the products. Where
its BLAS is slow, the kernel takes long causal rows too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from loopfold.kernels import dense
from loopfold.kernels.cpu import native

SHORT, LONG = (255, 48), (4096, 128)  # the most states in a causal row, and channels in a head
MAX_KEYS = 256  # of an encoder's, which are native only in inference


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """All are [batch, heads, sequence, size]. Without a mask it is causal."""
    kernel = native.vectorised(q, k, v) if mask is None and not dropout else None
    if kernel and _is_small(q, k, v):
        return _Causal.apply(kernel, *(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    if mask is not None and not dropout and (kernel := native.for_inference(q, k, v)):
        by_key = mask.dtype == torch.bool and mask.shape[1:3] == (1, 1) and q.shape[2] > 1
        if by_key and k.shape[1] == q.shape[1] and k.shape[2] <= MAX_KEYS:
            return kernel.full_attention(q, k, v, mask[:, 0, 0])
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, enable_gqa=grouped)


def _is_small(q: Tensor, k: Tensor, v: Tensor) -> bool:
    (*_, states, size), most = q.shape, LONG if dense.beats_blas() else SHORT
    return q.shape == k.shape == v.shape and 0 < states <= most[0] and size <= most[1]


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: native.Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(q, k, v)
        return kernel.attention(q, k, v, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.attention(*ctx.saved_tensors, grad)
