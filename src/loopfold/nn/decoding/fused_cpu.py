"""Decoding's fast path on a CPU: a block's visit, or the head, as one call of the native kernel."""

import ctypes
import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.stage import StageConfig
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.cpu.structs import address
from loopfold.kernels.reference import is_gated
from loopfold.nn.attention import NormedAttention, SwitchHeadAttention
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Slot, StageCache
from loopfold.nn.convolution import GatedConvolution
from loopfold.nn.decoding.binding import Binding, has_room
from loopfold.nn.feed_forward import ExpertFeedForward
from loopfold.nn.frame import Frame, Scope
from loopfold.nn.layers import InitScales
from loopfold.nn.rotary import frequencies
from loopfold.nn.softmax_experts import SoftmaxExperts

log = logging.getLogger(__name__)

MAX_STATES = 64  # in a call; for more, packed products and torch's attention are faster
BF16_COPY_AFTER = 3  # uses, so that a cache that soon ends does not pay for the copy
SAMPLED = 32  # values of a copied weight, which are compared at every token


def kernel_for(x: Tensor) -> native.Kernel | None:
    kernel = native.for_inference(x)
    return kernel if kernel and _passes_self_check(kernel) else None


def visit(
    kernel: native.Kernel,
    block: nn.Module,
    x: Tensor,
    frame: Frame,
    slot: Slot,
    cache: Cache,
    scales: Tensor | None = None,
) -> Tensor | None:
    """What the block would give, or None if this visit is not for the kernel."""
    batch, size, _ = x.shape
    fits = batch * size <= MAX_STATES and has_room(slot)
    scales = None if scales is None else scales.to(x).contiguous()
    binding = _NativeBinding.of(block, x, cache, frame) if fits else None
    if binding is None:
        return None
    record = binding.use(kernel)
    heads, parts = (1, 1) if record.span else (record.key.outputs // record.size, 2)
    data = slot.store.with_room(x, heads, frame.past + size, record.size, parts)
    strides = data.stride()
    start = data.data_ptr() + 4 * (slot.number * strides[0] + slot.block * strides[1])
    count, index = frame.count, frame.index
    place = structs.Place(
        batch,
        size,
        frame.stride,
        data.shape[5],
        count.data_ptr(),
        index.data_ptr(),
        start,
        address(scales),
    )
    return kernel.visit_block(record, place, x)


def linear(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Equals `layer(x)`."""
    few_rows = cache is not None and x.numel() <= MAX_STATES * x.shape[-1]
    kernel = native.for_inference(x) if few_rows else None
    if cache and kernel and (binding := _NativeBinding.of(layer, x, cache)):
        return kernel.few_product(binding.use(kernel), x)
    return layer(x)


class _Copy:
    """A weight's bfloat16 copy, and the means to notice that the weight has been written to."""

    def __init__(self, weight: Tensor, copy: Tensor) -> None:
        self.weight, self.copy, self._is_versioned = weight, copy, not weight.is_inference()
        # A write through `.data` raises no version, so some values are watched as well.
        values = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        self._sample = memoryview(values)[:: weight.numel() // SAMPLED | 1]
        self._then = self._state()

    def is_current(self) -> bool:
        """It reads the weight's old address, so ask only once that is known to be the same."""
        return self._state() == self._then

    def _state(self) -> tuple[int, bytes]:
        return self.weight._version if self._is_versioned else 0, self._sample.tobytes()


class _NativeBinding(Binding):
    """A module's record for the kernel, which points to the weights themselves or to copies."""

    def __init__(self, module: Any, x: Tensor) -> None:
        super().__init__(module, x)
        self._uses = 0
        self._layers: list[tuple[structs.Dense, Tensor]] = []
        self._stacks: list[tuple[structs.Experts, str, Tensor]] = []
        self._copies: list[_Copy] = []
        self.fits = self.fits and (not isinstance(module, Block) or _is_known(module))
        if self.fits and isinstance(module, Block):
            self.record: Any = structs.BlockStruct()
            self._bind_attention(module.attention)
            self._bind_feed_forward(module.feed_forward)
            self._bind_norms(module)
        elif self.fits:
            self.record = structs.Dense()
            self._bind(self.record, module)

    def holds(self, x: Tensor) -> bool:
        return super().holds(x) and all(map(_Copy.is_current, self._copies))

    def use(self, kernel: native.Kernel) -> Any:
        """The record, for one call of the kernel."""
        self._uses += 1
        if self._uses == BF16_COPY_AFTER:
            self._use_bf16_copies(kernel)
        return self.record

    def _use_bf16_copies(self, kernel: native.Kernel) -> None:
        """Weights from a bfloat16 file lose nothing in that form, and are half as much to read."""
        for record, weight in self._layers:
            if (copy := kernel.bf16_copy(weight)) is not None:
                record.weight, record.is_bf16 = address(copy), True
                self._copies.append(_Copy(weight, copy))
        for experts, name, weight in self._stacks:
            if (copy := kernel.bf16_copy(weight)) is not None:
                setattr(experts, name, address(copy))
                self._copies.append(_Copy(weight, copy))

    def _bind(self, record: structs.Dense, layer: Any) -> None:
        if layer is not None:
            record.outputs, record.inputs = layer.weight.shape
            record.bias = address(getattr(layer, "bias", None))
            record.weight = address(layer.weight)
            self._layers.append((record, layer.weight))

    def _bind_experts(
        self, record: structs.Experts, router: Any, first: Tensor, second: Tensor | None = None
    ) -> None:
        record.count, record.active = (1, 1) if router is None else (router.experts, router.active)
        record.first, record.second = address(first), address(second)
        record.weighting = structs.WEIGHTINGS.index(router.config.weighting) if router else 0
        record.is_gated = is_gated(first, second)
        for name, stack in ("first_copy", first), ("second_copy", second):
            if stack is not None and stack.dtype == torch.bfloat16:
                setattr(record, name, address(stack))
            elif stack is not None:
                self._stacks.append((record, name, stack))
        self._bind(record.router, router)

    def _bind_attention(self, part: Any) -> None:
        record = self.record
        if isinstance(part, GatedConvolution):
            record.span, record.width = part.taps.shape
            record.taps, record.size = address(part.taps), record.width
            self._bind(record.query, part.gate)
            self._bind(record.output, part.output)
            return
        config = part.config
        record.heads, record.size = config.shape
        record.width, record.unit_heads = part.query.in_features, config.query_key_norm
        self._frequencies = frequencies(config, torch.device("cpu"))
        record.rotated_pairs, record.frequencies = config.rotated_pairs, address(self._frequencies)
        if isinstance(part, NormedAttention):
            record.normed_together = part.query_norm.weight.numel() > record.size
            record.query_norm = address(part.query_norm.weight)
            record.key_norm = address(part.key_norm.weight)
        for name in ("query", "key", "value", "output"):
            self._bind(getattr(record, name), getattr(part, name, None))
        if isinstance(part, SwitchHeadAttention):
            self._bind_experts(record.value_experts, part.value_router, part.value_experts)
            self._bind_experts(record.output_experts, part.output_router, part.output_experts)

    def _bind_feed_forward(self, part: Any) -> None:
        record = self.record
        if isinstance(part, ExpertFeedForward | SoftmaxExperts):
            record.hidden = part.down.shape[1]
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
            setattr(self.record, name, structs.NormStruct(*map(address, weights)))


def _is_known(block: Block) -> bool:
    attention, feed_forward = block.attention, block.feed_forward
    if isinstance(block.attention_norm, torch.nn.Identity):
        return False
    if (
        isinstance(attention, NormedAttention)
        and attention.query_norm.eps != block.attention_norm.eps
    ):
        return False
    if isinstance(feed_forward, SoftmaxExperts):
        return feed_forward.is_fused
    return getattr(feed_forward, "activation", "relu") in structs.ACTIVATIONS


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
