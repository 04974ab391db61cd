"""The operators between a training step's matrix products: norms, RoPE, activations, the loss.

torch makes several passes over memory for each, and the native kernel one. Each has a definition
in plain torch, which runs wherever the kernel does not.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.kernels.cpu import native
from loopfold.kernels.operators import gradients_of, needs_definition

IGNORED = -100  # torch's mark for a target that does not count

Angles = tuple[Tensor, Tensor]  # cosines and sines, [batch or 1, sequence, 1, pairs]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Equals `F.rms_norm` over the last axis."""
    fits = eps is not None and x.shape[-1:] == weight.shape  # to torch, None is a default eps
    if fits and (kernel := native.vectorised(x, weight)):
        return _native_norm(kernel, eps, x, weight, None, None)
    return F.rms_norm(x, weight.shape, weight, eps)


def normalised(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Equals `F.rms_norm` over the last axis, without a weight."""
    return qk_norm_and_rope(x.reshape(1, -1, 1, x.shape[-1]), eps, None).view(x.shape)


def qk_norm_and_rope(x: Tensor, eps: float | None, angles: Angles | None) -> Tensor:
    """Normalises and rotates queries or keys [batch, sequence, heads, size].

    With an `eps`, each head is RMS-normalised. With `angles`, channels j and j + pairs of each head
    are then rotated together, for j < pairs.
    """
    if eps is None and angles is None:
        return x
    in_step = angles is None or angles[0].shape[1] == x.shape[1]
    cos, sin = angles or (None, None)
    if in_step and (kernel := native.vectorised(x, *angles or ())):
        return _native_norm(kernel, eps, x, None, cos, sin)
    return _norm(eps, x, None, cos, sin)


def _native_norm(kernel: native.Kernel, eps: float | None, *inputs: Tensor | None) -> Tensor:
    return native.differentiable(partial(kernel.norm, eps), partial(_norm, eps), *inputs)


def _norm(eps: float | None, x: Tensor, weight: Tensor | None, cos: Any, sin: Any) -> Tensor:
    if eps is not None:
        x = F.rms_norm(x, x.shape[-1:], weight, eps)
    if cos is None:
        return x
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    """Convolves each channel of x [batch, sequence, width] causally: y[i] = Σ taps[k] x[i − k]."""
    if x.shape[2:] == taps.shape[1:] and (kernel := native.vectorised(x, taps)):
        return native.differentiable(kernel.convolve, _convolve, x, taps)
    return _convolve(x, taps)


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    span, length = taps.shape[0], x.shape[1]
    padded = F.pad(x, (0, 0, span - 1, 0))
    shifted = (taps[k] * padded.narrow(1, span - 1 - k, length) for k in range(1, span))
    return sum(shifted, taps[0] * x)


def squared_relu(x: Tensor) -> Tensor:
    """Equals `F.relu(x).square()`."""
    if kernel := native.vectorised(x):
        return native.differentiable(kernel.squared_relu, _squared_relu, x)
    return _squared_relu(x)


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the summed cross-entropy of logits [batch, classes], without `IGNORED` targets."""
    if kernel := native.vectorised(logits):
        numbers = targets.numpy()
        known = (numbers >= 0) & (numbers < logits.shape[1]) | (numbers == IGNORED)
        if targets.shape == logits.shape[:1] and known.all():  # else torch raises the error
            return _CrossEntropy.apply(kernel, logits, targets.long())
    return _cross_entropy(logits, targets)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="sum")


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: native.Kernel, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.kernel, totals = kernel, kernel.log_sum_exp(logits)
        ctx.save_for_backward(logits, totals, targets)
        right = logits.gather(1, targets.clamp_min(0)[:, None])[:, 0]
        return (totals - right).masked_fill(targets == IGNORED, 0).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, totals, targets = ctx.saved_tensors
        if needs_definition(grad):
            return None, *gradients_of(_cross_entropy, (logits, targets), grad)
        scale = float(grad.numpy())
        return None, ctx.kernel.entropy_gradient(logits, totals, targets, scale), None
