"""Describes modules to the native kernel, and tells for how long such a description holds."""

from typing import Any

import torch
from torch import Tensor, nn

from loopfold.kernels.cpu import native, structs
from loopfold.kernels.cpu.bf16_copies import Copy
from loopfold.kernels.cpu.structs import address
from loopfold.kernels.int8 import Int8Weight
from loopfold.nn.attention.convolution import GatedConvolution
from loopfold.nn.attention.softmax import (
    DenseAttention,
    NormedAttention,
    SwitchHeadAttention,
    WindowAttention,
)
from loopfold.nn.attention.stick_breaking import StickBreakingAttention
from loopfold.nn.block import Block
from loopfold.nn.feed_forward import (
    DenseFeedForward,
    ExpertFeedForward,
    SharedExpertFeedForward,
    SoftmaxExperts,
)
from loopfold.nn.inspection import Snapshot, has_global_hooks, is_hooked
from loopfold.nn.layers import TiedLinear
from loopfold.nn.positions import frequencies

BF16_COPY_AFTER = 3  # uses, so that a short text does not pay for the copies

_MIXERS = {
    DenseAttention: "attention",
    NormedAttention: "attention",
    SwitchHeadAttention: "attention",
    WindowAttention: "attention",
    StickBreakingAttention: "stick-breaking",
    GatedConvolution: "convolution",
}
_FEED_FORWARD = DenseFeedForward, ExpertFeedForward, SharedExpertFeedForward, SoftmaxExperts


class Binding:
    """The kernel's `record` of one module, which points to the weights themselves or to copies."""

    record: Any

    def __init__(self, module: nn.Module) -> None:
        tied = module._tied if isinstance(module, TiedLinear) else ()
        self._snapshot = Snapshot([*module.modules(), *tied])
        self._uses = 0
        self._alive: list[object] = []  # what the record points to, apart from the weights
        self._floats: list[tuple[structs.Matrix, Tensor]] = []
        self._copies: list[Copy] = []

    def holds(self) -> bool:
        """Whether the record still describes the module."""
        are_current = map(Copy.is_current, self._copies)
        return not has_global_hooks() and self._snapshot.holds() and all(are_current)

    def use(self, kernel: native.Kernel) -> Any:
        """Returns the record, for one call of the kernel."""
        self._uses += 1
        if self._uses == BF16_COPY_AFTER:
            for matrix, weight in self._floats:
                if copy := Copy.of(kernel, weight):
                    matrix.halves = address(copy.values)
                    self._copies.append(copy)
        return self.record

    def keep(self, value: Any) -> Any:
        self._alive.append(value)
        return value

    def bind(self, record: Any, name: str, weight: Tensor | None, bias: Any = None) -> None:
        """Sets the matrix of that name in the record."""
        setattr(record, name, structs.Matrix.of(weight, bias))
        matrix = getattr(record, name)
        if weight is not None and matrix.values:
            self._floats.append((matrix, weight))

    def bind_layer(self, record: Any, name: str, layer: Any) -> None:
        self.bind(record, name, getattr(layer, "weight", None), getattr(layer, "bias", None))

    def bind_block(self, block: Block) -> structs.BlockStruct:
        """The block must be one that `is_known`."""
        record = self.keep(structs.BlockStruct())
        record.placement = structs.PLACEMENTS.index(str(block.placement))
        record.attention_norm = norm_record(block.attention_norm)
        record.feed_forward_norm = norm_record(block.feed_forward_norm)
        self._bind_attention(record, block.attention)
        self._bind_feed_forward(record, block.feed_forward)
        return record

    def _bind_attention(self, record: structs.BlockStruct, part: Any) -> None:
        record.mixer = structs.MIXERS.index(_MIXERS[type(part)])
        if isinstance(part, GatedConvolution):
            record.span, record.width = part.taps.shape
            record.taps, record.size = address(part.taps), record.width
            self.bind_layer(record, "query", part.gate)
            self.bind_layer(record, "output", part.output)
            return
        config = part.config
        record.heads, record.size = config.shape
        record.width, record.unit_heads = part.query.in_features, config.query_key_norm
        record.span = config.span if isinstance(part, WindowAttention) else 0
        record.rotated_pairs = config.rotated_pairs
        record.frequencies = address(self.keep(frequencies(config, torch.device("cpu"))))
        if isinstance(part, NormedAttention):
            record.query_norm = norm_record(part.query_norm)
            record.key_norm = norm_record(part.key_norm)
        for name in ("query", "key", "value", "output"):
            self.bind_layer(record, name, getattr(part, name, None))
        if isinstance(part, SwitchHeadAttention):
            self._bind_experts(record.value_experts, part.value_router, part.value_experts)
            self._bind_experts(record.output_experts, part.output_router, part.output_experts)

    def _bind_feed_forward(self, record: structs.BlockStruct, part: Any) -> None:
        if not isinstance(part, DenseFeedForward):
            self._bind_experts(record.feed_forward_experts, part.router, part.up, part.down)
            part = getattr(part, "shared", None)
        if part is not None:
            record.activation = structs.ACTIVATIONS.index(part.activation)
            for name in ("gate", "up", "down"):
                self.bind_layer(record, name, getattr(part, name))

    def _bind_experts(
        self, record: structs.Experts, router: Any, first: Tensor, second: Tensor | None = None
    ) -> None:
        record.count, record.active = (1, 1) if router is None else (router.experts, router.active)
        record.weighting = structs.WEIGHTINGS.index(router.config.weighting) if router else 0
        self.bind_layer(record, "router", router)
        self.bind(record, "first", first)
        self.bind(record, "second", second)


def norm_record(norm: Any) -> structs.NormStruct:
    if isinstance(norm, nn.Identity):
        return structs.NormStruct()
    bias = getattr(norm, "bias", None)
    return structs.NormStruct(address(norm.weight), address(bias), norm.weight.numel(), norm.eps)


def is_known(block: Any) -> bool:
    """Whether the kernel computes what the block does, given that it is as its config built it."""
    if type(block) is not Block or type(block.attention) not in _MIXERS:
        return False
    part = block.feed_forward
    if type(part) not in _FEED_FORWARD or getattr(block.attention, "sides", None) is not None:
        return False
    if isinstance(part, SoftmaxExperts):
        return part.is_fused
    return getattr(part, "activation", "relu") in structs.ACTIVATIONS


def is_plain(module: nn.Module) -> bool:
    """Whether it is in eval mode, has no hook, and has only weights that the kernel can read."""
    weights = [*module.parameters(), *([module.weight] if isinstance(module, TiedLinear) else [])]
    is_idle = not (is_hooked(module) or any(part.training for part in module.modules()))
    return is_idle and all(map(_is_readable, weights))


def _is_readable(weight: Tensor) -> bool:
    if isinstance(weight, Int8Weight):
        return weight.is_cpu
    return (
        type(weight) is nn.Parameter
        and (weight.is_cpu and weight.layout == torch.strided)
        and (weight.dtype == torch.float32 or (weight.dtype, weight.ndim) == (torch.bfloat16, 3))
        and weight.is_contiguous()
        and weight.untyped_storage().nbytes() >= weight.nbytes  # not once it has been freed
    )
