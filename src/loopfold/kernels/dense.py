"""Dense layers on the native kernel, for processors on which torch's BLAS is slow.

torch's x86 builds use MKL, which leaves much of an AMD processor idle. Without this, dense
layers would slow every model down there, and make experts look faster than they are.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.errors import LoopfoldError
from loopfold.kernels import int8
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.operators import needs_definition

FEW_ROWS = 32  # up to this, packing the weights costs more than it saves; as in layers.h
MIN_ROWS = 128  # in training; a smaller product is left to torch
HALVES = torch.bfloat16, torch.float16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Equals `F.linear`. A weight in 16 bits may also meet rows in float32."""
    if isinstance(weight, int8.Int8Weight):
        return int8.linear(x, weight, bias)
    if is_widened(x, weight):
        return _Widened.apply(x, weight, bias)
    if not (x.ndim > 1 and weight.ndim == 2 and native.may_take(x, weight) and beats_blas()):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or not inputs:
        return F.linear(x, weight, bias)
    rows = x.numel() // inputs
    if kernel := native.for_inference(x):
        if rows > FEW_ROWS:
            y = kernel.matmul(x.reshape(rows, inputs), weight.T, bias)
            return y.view(*x.shape[:-1], outputs)
        weight = weight.contiguous()
        bias = None if bias is None else bias.to(x.dtype).expand(outputs).contiguous()
        return kernel.apply_layer(structs.Matrix.of(weight, bias), x)
    is_watched = torch._C._len_torch_dispatch_stack()  # a FLOP counter sees only torch's operators
    if rows < MIN_ROWS or is_watched:
        return F.linear(x, weight, bias)
    y = NativeProduct.apply(x.reshape(rows, inputs), weight)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], outputs)


def is_widened(x: Tensor, weight: Tensor) -> bool:
    """Whether a weight is in 16 bits, and has to be float32 for its product with x."""
    is_mixed = weight.dtype in HALVES and x.dtype == torch.float32
    return is_mixed and not torch.is_autocast_enabled(x.device.type)


class _Widened(torch.autograd.Function):
    """Applies a frozen layer in 16 bits. Its float32 copy lives for one product at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        is_few = weight.dtype == torch.bfloat16 and x.numel() <= FEW_ROWS * weight.shape[1]
        if is_few and (kernel := native.for_inference(x)):
            return kernel.apply_layer(structs.Matrix.of(weight, bias), x)
        return linear(x, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        for_bias = grad.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return _input_gradient(grad, ctx.saved_tensors[0].float()), None, for_bias


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    if not (native.may_take(grad) and beats_blas()):
        return grad @ weight
    return _matmul(grad.flatten(0, -2), weight).unflatten(0, grad.shape[:-1])


def gelu_tanh_(x: Tensor) -> Tensor:
    """Returns the tanh GELU of x, and may overwrite x. torch's own is slowed by an exact tanh."""
    kernel = native.for_inference(x)
    return kernel.gelu_tanh_(x) if kernel else F.gelu(x, approximate="tanh")


@functools.cache
def beats_blas() -> bool:
    """Whether the kernel's matrix product is faster than torch's on this processor.

    It is decided from the hardware and not by timing, so that a resumed run is bit-identical.
    """
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    if "AuthenticAMD" not in processor or not torch.backends.mkl.is_available():
        return False
    kernel = native.kernel()
    return kernel is not None and kernel.instructions != "plain"


class NativeProduct(torch.autograd.Function):
    """Multiplies x [rows, inputs] by the transpose of a weight [outputs, inputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        matmul: Any = torch.matmul if needs_definition(grad) else _matmul
        return matmul(grad, weight) if for_x else None, matmul(grad.T, x) if for_weight else None


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    if not (fits and a.dtype == b.dtype == torch.float32):
        raise LoopfoldError(
            f"cannot multiply {a.dtype} {tuple(a.shape)} by {b.dtype} {tuple(b.shape)}"
        )
    kernel = native.kernel()
    return kernel.matmul(a, b) if kernel else a @ b
