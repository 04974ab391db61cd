"""A block's visit, or the head, as one call of the native kernel, within a cached forward pass."""

import functools
import logging
from typing import Any, Self

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.stage import StageConfig
from loopfold.decoding.binding import Binding, is_known, is_plain
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.cpu.structs import address
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Slot, StageCache
from loopfold.nn.inspection import is_plain_linear
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import BlockContext, SequenceInfo

log = logging.getLogger(__name__)


def kernel_for(x: Tensor) -> native.Kernel | None:
    kernel = native.for_inference(x)
    return kernel if kernel and _passes_self_check(kernel) else None


def visit(
    kernel: native.Kernel,
    block: nn.Module,
    x: Tensor,
    frame: SequenceInfo,
    slot: Slot,
    cache: Cache,
    scales: Tensor | None = None,
) -> Tensor | None:
    """Returns what the block would, or None if this visit is not for the kernel."""
    passes, blocks = slot.store.visits
    has_room = slot.number < passes and slot.block < blocks  # not if the stage has gained blocks
    binding = _CachedBinding.of(block, cache, frame) if has_room else None
    if binding is None:
        return None
    record, (batch, size, _) = binding.use(kernel), x.shape
    heads, parts = record.kept
    data = slot.store.with_room(x, heads, frame.past + size, record.size, parts)
    arrays = frame.count, frame.index, None if scales is None else scales.to(x).contiguous()
    store = structs.StoreStruct.of(data, slot.number, slot.block)
    place = structs.Place(batch, size, frame.stride, data.stride(3), *map(address, arrays), store)
    return kernel.visit_block(record, place, x)


def linear(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Equals `layer(x)`."""
    kernel = native.for_inference(x) if cache else None
    if cache and kernel and (binding := _CachedBinding.of(layer, cache)):
        return kernel.apply_layer(binding.use(kernel).head, x)
    return layer(x)


class _CachedBinding(Binding):
    """That of a block or a head. It lives in the cache, until its module changes."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._checked_for: object = None
        self.record = None
        if is_known(module) and module.is_as_built() and is_plain(module):
            self.record = self.bind_block(module)
        elif is_plain_linear(module) and is_plain(module) and _has_usual_shapes(module):
            self.record = structs.ModelStruct()
            self.bind_layer(self.record, "head", module)

    @classmethod
    def of(cls, module: nn.Module, cache: Cache, call: object = None) -> Self | None:
        """None if the module must run as written. Visits in one `call` share one check of it."""
        binding = cache.bound.get(module)
        is_checked = binding and call is not None and binding._checked_for is call
        if binding is None or not (is_checked or binding.holds()):
            binding = cache.bound[module] = cls(module)
        binding._checked_for = call
        return None if binding.record is None else binding


def _has_usual_shapes(layer: Any) -> bool:
    shape = layer.weight.shape
    return len(shape) == 2 and (layer.bias is None or layer.bias.shape == shape[:1])


@functools.cache
def _passes_self_check(kernel: native.Kernel) -> bool:
    """A dense block and an expert block against their definition, at sizes that fill no vector."""
    parts = MLP(activation="silu", gated=True), SigmaMoE(experts=3, active=3)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for part in parts:
            stage = StageConfig(feed_forward=part).resolve(38, isinstance(part, SigmaMoE))
            block, x = (
                Block(38, stage, InitScales(1, 1)).float().eval(),
                torch.randn(1, 5, 38).float(),
            )
            frame = SequenceInfo(torch.tensor([0]), torch.tensor([5]), 5, cached=True)
            found = visit(kernel, block, x, frame, Slot(StageCache(1, 1, 0), 0, 0), Cache())
            expected = block(x, BlockContext(frame, frame))[0]
            if found is not None and not torch.allclose(found, expected, atol=1e-2):
                log.warning("Decoding without the native kernel: it failed a self-check.")
                return False
    return True
