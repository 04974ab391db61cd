"""Decoding's fast path on a CPU: a block's visit, or the head, as one call of the native kernel.

What is derived from a module lives in the cache, so a new cache sees new weights.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.stage import StageConfig
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.self_check import CPU
from loopfold.nn.attention import DenseAttention, SwitchHeadAttention
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Slot, StageCache
from loopfold.nn.convolution import GatedConvolution
from loopfold.nn.feed_forward import DenseFeedForward, ExpertFeedForward
from loopfold.nn.frame import Frame, Scope
from loopfold.nn.layers import InitScales, Linear, RMSNorm, TiedLinear
from loopfold.nn.routing import Router

log = logging.getLogger(__name__)

MAX_STATES = 64  # in a call; for more, packed products and torch's attention are faster
BF16_COPY_AFTER = 3  # uses, so that a cache that soon ends does not pay for the copy

_KNOWN = (
    *(Block, DenseAttention, SwitchHeadAttention, DenseFeedForward, ExpertFeedForward, Router),
    *(GatedConvolution, Linear, TiedLinear, RMSNorm, nn.LayerNorm, nn.Identity),
)


def kernel_for(x: Tensor) -> native.Kernel | None:
    kernel = native.for_inference(x)
    return kernel if kernel and _passes_self_check(kernel) else None


def visit(
    kernel: native.Kernel, block: nn.Module, x: Tensor, frame: Frame, slot: Slot, cache: Cache
) -> Tensor | None:
    """What the block would give, or None if this visit is not for the kernel."""
    batch, size, _ = x.shape
    record = _record(kernel, block, cache) if batch * size <= MAX_STATES else None
    if record is None:
        return None
    heads, parts = (1, 1) if record.span else (record.key.outputs // record.size, 2)
    data = slot.store.with_room(x, heads, frame.past + size, record.size, parts)
    strides = data.stride()
    start = data.data_ptr() + 4 * (slot.number * strides[0] + slot.block * strides[1])
    count, index = frame.count, frame.index
    place = structs.Place(
        batch, size, frame.stride, data.shape[5], count.data_ptr(), index.data_ptr(), start
    )
    return kernel.visit_block(record, place, x)


def linear(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Equals `layer(x)`."""
    few_rows = cache is not None and x.numel() <= MAX_STATES * x.shape[-1]
    if cache and few_rows and (kernel := native.for_inference(x)):
        record = _record(kernel, layer, cache)
        if record is not None:
            return kernel.few_product(record, x)
    return layer(x)


def _record(kernel: native.Kernel, module: nn.Module, cache: Cache) -> Any:
    if module not in cache.bound:
        cache.bound[module] = _Binding(module) if is_plain(module, CPU, torch.float32) else None
    binding = cache.bound[module]
    if binding is None:
        return None
    binding.uses += 1
    if binding.uses == BF16_COPY_AFTER:
        binding.use_bf16_copies(kernel)
    return binding.record


def is_plain(module: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """An adapter, a hook or a quantised layer that a user has put in must still run."""
    everywhere = nn.modules.module._global_forward_hooks
    return not everywhere and all(
        type(part) in _KNOWN
        and not (part.training or part._forward_hooks or part._forward_pre_hooks)
        and "forward" not in vars(part)
        and all(
            type(weight) is nn.Parameter and (weight.device, weight.dtype) == (device, dtype)
            for weight in part.parameters(recurse=False)
        )
        for part in module.modules()
    )


class _Binding:
    """A module's record for the kernel, and the tensors that it points to."""

    def __init__(self, module: Any) -> None:
        self.uses = 0
        self._tensors: list[Tensor] = []
        self._layers: list[tuple[structs.Dense, Tensor]] = []
        if isinstance(module, Block):
            self.record: Any = structs.BlockStruct()
            self._bind_attention(module.attention)
            self._bind_feed_forward(module.feed_forward)
            self._bind_norms(module)
        else:
            self.record = structs.Dense()
            self._bind(self.record, module)

    def use_bf16_copies(self, kernel: native.Kernel) -> None:
        """Weights from a bfloat16 file lose nothing in that form, and are half as much to read."""
        for record, weight in self._layers:
            if (copy := kernel.bf16_copy(weight)) is not None:
                record.weight, record.is_bf16 = self._hold(copy), True

    def _hold(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._tensors.append(tensor.detach().contiguous())
        return self._tensors[-1].data_ptr()

    def _bind(self, record: structs.Dense, layer: Any) -> None:
        if layer is not None:
            record.outputs, record.inputs = layer.weight.shape
            record.bias = self._hold(getattr(layer, "bias", None))
            record.weight = self._hold(layer.weight)
            self._layers.append((record, self._tensors[-1]))

    def _bind_experts(
        self, record: structs.Experts, router: Any, first: Tensor, second: Tensor | None = None
    ) -> None:
        record.count, record.active = (1, 1) if router is None else (router.experts, router.active)
        record.first, record.second = self._hold(first), self._hold(second)
        self._bind(record.router, router)

    def _bind_attention(self, part: Any) -> None:
        record = self.record
        if isinstance(part, GatedConvolution):
            record.span, record.width = part.taps.shape
            record.taps, record.size = self._hold(part.taps), record.width
            self._bind(record.query, part.gate)
            self._bind(record.output, part.output)
            return
        config = part.config
        record.heads, record.size = config.shape
        record.width, record.unit_heads = part.query.in_features, config.query_key_norm
        record.rotated_pairs, record.rotary_base = config.rotated_pairs, config.rotary_base
        for name in ("query", "key", "value", "output"):
            self._bind(getattr(record, name), getattr(part, name, None))
        if isinstance(part, SwitchHeadAttention):
            self._bind_experts(record.value_experts, part.value_router, part.value_experts)
            self._bind_experts(record.output_experts, part.output_router, part.output_experts)

    def _bind_feed_forward(self, part: Any) -> None:
        record = self.record
        if isinstance(part, ExpertFeedForward):
            record.hidden = part.up.shape[2]
            self._bind_experts(record.feed_forward_experts, part.router, part.up, part.down)
            return
        record.hidden = part.up.out_features
        record.activation = structs.ACTIVATIONS.index(part.activation)
        for name in ("gate", "up", "down"):
            self._bind(getattr(record, name), getattr(part, name))

    def _bind_norms(self, block: Block) -> None:
        self.record.placement = structs.PLACEMENTS.index(str(block.placement))
        self.record.eps = block.attention_norm.eps
        for name in ("attention_norm", "feed_forward_norm"):
            weights = (getattr(getattr(block, name), part, None) for part in ("weight", "bias"))
            setattr(self.record, name, structs.NormStruct(*map(self._hold, weights)))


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
            frame = Frame(torch.tensor([0]), torch.tensor([5]), 5, cached=True)
            found = visit(kernel, block, x, frame, Slot(StageCache(1, 1, 0), 0, 0), Cache())
            expected = block(x, Scope(frame, frame))[0]
            if found is not None and not torch.allclose(found, expected, atol=1e-2):
                log.warning("Decoding without the native kernel: it failed a self-check.")
                return False
    return True
