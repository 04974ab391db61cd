"""Mixed precision for blocks that are visited more than once.

Autocast alone would cast their matrices at each visit, or sum their gradients in bfloat16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.kernels.operators import is_transformed
from loopfold.nn.attention.softmax import SwitchHeadAttention
from loopfold.nn.experts import ExpertFeedForward, Router
from loopfold.nn.layers import Linear


class SharedCasts:
    """Casts each block's matrices once in a forward pass, and sums their gradients in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._weights: dict[nn.Module, dict[str, Tensor]] = {}
        self._copies: dict[nn.Module, list[Tensor]] = {}

    @classmethod
    def if_mixed(cls, x: Tensor) -> "SharedCasts | None":
        """Returns the casts for a call on x, or None unless it is eager and under autocast."""
        traced = torch.compiler.is_compiling() or is_transformed()
        if traced or x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return None
        return cls(torch.get_autocast_dtype(x.device.type))

    def visit(self, block: nn.Module) -> Callable[..., Any]:
        """Returns a function that runs the block on its cast matrices, for one visit."""
        if block not in self._weights:
            self._weights[block] = _matrices(block)
            self._copies[block] = [w.detach().to(self.dtype) for w in self._weights[block].values()]
        weights, copies = self._weights[block], self._copies[block]
        if torch.is_grad_enabled() and weights:
            outputs = _Visit.apply(copies, *weights.values())
            copies = outputs[: len(weights)]
            weights.update(zip(weights, outputs[len(weights) :], strict=True))
        named = dict(zip(weights, copies, strict=True))
        return lambda *inputs: torch.func.functional_call(block, named, inputs, tie_weights=False)


def _matrices(block: nn.Module) -> dict[str, Tensor]:
    """Returns the trained matrices that autocast would cast. A CPU's experts are not cast."""
    return {
        name: weight
        for prefix, module in block.named_modules()
        for name, weight in module.named_parameters(prefix, recurse=False)
        if type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.dtype == torch.float32
        and weight.ndim > 1
        and (
            isinstance(module, Linear | Router)
            or (isinstance(module, SwitchHeadAttention | ExpertFeedForward) and not weight.is_cpu)
        )
    }


class _Visit(torch.autograd.Function):
    """Gives the copies to one visit, and hands the float32 weights on to the next.

    The gradient comes back along that chain, and each visit adds its own to it in place.
    """

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in (*copies, *weights))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(grads) // 2
        return None, *map(_added, grads[count:], grads[:count])


def _added(total: Tensor | None, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return total
    return grad.float() if total is None else total.add_(grad)
