"""Which modules a fused path may stand in for, and for how long."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from loopfold.nn.attention import DenseAttention, NormedAttention, SwitchHeadAttention
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Slot
from loopfold.nn.convolution import GatedConvolution
from loopfold.nn.feed_forward import DenseFeedForward, ExpertFeedForward
from loopfold.nn.layers import TiedLinear
from loopfold.nn.softmax_experts import SoftmaxExperts
from loopfold.nn.surgery import Snapshot, has_global_hooks, is_hooked, is_plain_linear

_ATTENTION = DenseAttention, NormedAttention, SwitchHeadAttention, GatedConvolution
_FEED_FORWARD = DenseFeedForward, ExpertFeedForward, SoftmaxExperts


class Binding:
    """What a fused path knows of one module. It lives in the cache, until the module changes."""

    def __init__(self, module: Any, x: Tensor) -> None:
        tied = module._tied if isinstance(module, TiedLinear) else ()
        self._snapshot = Snapshot([*module.modules(), *tied])
        self._checked_for: object = None
        self._kind = x.device, x.dtype
        self.fits = _is_plain(module, x)

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, cache: Cache, call: object = None) -> Self | None:
        """None if the module must run as written. Visits in one `call` share one check of it."""
        if has_global_hooks():
            return None
        binding: Any = cache.bound.get((cls, module))
        is_checked = binding and call is not None and binding._checked_for is call
        if not (is_checked or (binding and binding.holds(x))):
            binding = cache.bound[cls, module] = cls(module, x)
        binding._checked_for = call
        return binding if binding.fits else None

    def holds(self, x: Tensor) -> bool:
        return self._kind == (x.device, x.dtype) and self._snapshot.holds()


def has_room(slot: Slot) -> bool:
    """Not if a stage has gained blocks. A kernel would write past the end of the cache."""
    passes, blocks = slot.store.visits
    return slot.number < passes and slot.block < blocks


def _is_plain(module: Any, x: Tensor) -> bool:
    if isinstance(module, Block):
        weights = list(module.parameters())
        is_known = (
            module.is_as_built()
            and type(module.attention) in _ATTENTION
            and type(module.feed_forward) in _FEED_FORWARD
            and not (is_hooked(module) or any(part.training for part in module.modules()))
        )
    elif is_known := is_plain_linear(module):
        weights = [weight for weight in (module.weight, module.bias) if weight is not None]
        shape = module.weight.shape
        is_known = len(shape) == 2 and (module.bias is None or module.bias.shape == shape[:1])
    return is_known and all(
        type(weight) is nn.Parameter
        and (weight.device, weight.layout) == (x.device, torch.strided)
        and (weight.dtype == x.dtype or (weight.dtype, weight.ndim) == (torch.bfloat16, 3))
        and weight.is_contiguous()
        and weight.data_ptr()  # 0 once its storage has been freed
        for weight in weights
    )
