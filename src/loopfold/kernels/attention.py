"""Softmax attention: native for short sequences, and otherwise torch's.

On short sequences torch spends more time setting up each head's matrix products than computing
them. Where its BLAS is slow, the kernel takes long causal sequences too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.kernels import dense
from loopfold.kernels.cpu import native

SHORT, LONG = (255, 48), (4096, 128)  # the largest causal sequence length and head size
MAX_KEYS = 256  # for an encoder's attention, which is native only in inference


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """All are [batch, heads, sequence, size]. Without a mask it is causal."""
    kernel = native.vectorised(q, k, v) if mask is None and not dropout else None
    if kernel and _is_small(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return native.Differentiable.apply(kernel.attention, q, k, v).transpose(1, 2)
    if mask is not None and not dropout and (kernel := native.for_inference(q, k, v)):
        by_key = mask.dtype == torch.bool and mask.shape[1:3] == (1, 1) and q.shape[2] > 1
        if by_key and k.shape[1] == q.shape[1] and k.shape[2] <= MAX_KEYS:
            return kernel.full_attention(q, k, v, mask[:, 0, 0])
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, enable_gqa=grouped)


def _is_small(q: Tensor, k: Tensor, v: Tensor) -> bool:
    max_length, max_size = LONG if dense.beats_blas() else SHORT
    return q.shape == k.shape == v.shape and 0 < q.shape[2] <= max_length and q.shape[3] <= max_size
