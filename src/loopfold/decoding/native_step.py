"""Runs a block's visit, or the head, as one call of the native kernel in a cached forward pass.

A binding describes a module to the kernel, and tells when that description is out of date.
"""

import functools
import logging
from ctypes import addressof
from typing import Any, Self

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.stage import StageConfig
from loopfold.kernels.cpu import native, structs
from loopfold.kernels.cpu.memory import Copy
from loopfold.kernels.cpu.structs import address
from loopfold.kernels.int8 import Int8Weight
from loopfold.nn.adapters import Adapter
from loopfold.nn.attention.convolution import GatedConvolution
from loopfold.nn.attention.softmax import (
    DenseAttention,
    NormedAttention,
    SwitchHeadAttention,
    WindowAttention,
    frequencies,
)
from loopfold.nn.attention.stick_breaking import StickBreakingAttention
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Shortcuts, Slot, StageCache
from loopfold.nn.experts import (
    ExpertFeedForward,
    SharedExpertFeedForward,
    SoftmaxExperts,
)
from loopfold.nn.layers import DenseFeedForward, InitScales, TiedLinear
from loopfold.nn.module_tools import Snapshot, has_global_hooks, is_hooked, is_plain_linear
from loopfold.nn.sequence import BlockContext, SequenceInfo

log = logging.getLogger(__name__)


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
    """Holds the kernel's `record` of one module, which points to its weights or to copies."""

    record: Any

    def __init__(self, module: nn.Module, adapters: nn.Module | None = None) -> None:
        tied = module._tied if isinstance(module, TiedLinear) else ()
        self._snapshot = Snapshot(
            [*module.modules(), *tied, *(adapters.modules() if adapters else ())]
        )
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
        """Keeps alive a value that the record points to, and returns it."""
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

    def bind_block(self, block: Block, adapters: Any = None) -> structs.BlockStruct:
        """Returns the record of a block, for which `is_known` must be true."""
        record = self.keep(structs.BlockStruct())
        record.placement = structs.PLACEMENTS.index(str(block.placement))
        record.attention_norm = norm_record(block.attention_norm)
        record.feed_forward_norm = norm_record(block.feed_forward_norm)
        self._bind_attention(record, block.attention)
        self._bind_feed_forward(record, block.feed_forward)
        for name, own in adapters.items() if adapters else ():
            if isinstance(own, Adapter):
                pair = structs.Matrix.of(own.down), structs.Matrix.of(own.up, own.bias)
                getattr(record, name).adapter = addressof(self.keep((structs.Matrix * 2)(*pair)))
            else:
                setattr(record, name, norm_record(own))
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
    """Describes a norm, or the identity, to the kernel."""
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


class NativeCache(Cache):
    """A cache with which blocks and the head run on the native kernel wherever they can."""

    def __init__(self, tokens: int = 0) -> None:
        super().__init__(tokens)
        self.bound: dict[tuple[nn.Module, nn.Module | None], _CachedBinding] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"bound": {}}  # addresses cannot be copied

    def selected(self, rows: Tensor) -> Self:
        cache = super().selected(rows)
        cache.bound = self.bound
        return cache

    def shortcuts(self, x: Tensor) -> Shortcuts | None:
        kernel = kernel_for(x)
        return Shortcuts(functools.partial(_visit, kernel, self), kernel.turn) if kernel else None


def kernel_for(x: Tensor) -> native.Kernel | None:
    """Returns the native kernel, if it can decode states such as x."""
    kernel = native.for_inference(x)
    return kernel if kernel and _passes_self_check(kernel) else None


def _visit(
    kernel: native.Kernel,
    cache: NativeCache,
    block: nn.Module,
    x: Tensor,
    info: SequenceInfo,
    slot: Slot,
    scales: Tensor | None = None,
    adapters: nn.Module | None = None,
) -> Tensor | None:
    """Returns what the block would, or None if this visit is not for the kernel."""
    passes, blocks = slot.store.visits
    has_room = slot.number < passes and slot.block < blocks  # not if the stage has gained blocks
    binding = _CachedBinding.of(block, cache, info, adapters) if has_room else None
    if binding is None:
        return None
    record, (batch, size, _) = binding.use(kernel), x.shape
    heads, parts = record.kept
    data = slot.store.with_room(x, heads, info.past + size, record.size, parts)
    arrays = info.count, info.index, None if scales is None else scales.to(x).contiguous()
    store = structs.StoreStruct.of(data, slot.number, slot.block)
    place = structs.Place(batch, size, info.stride, data.stride(3), *map(address, arrays), store)
    return kernel.visit_block(record, place, x)


def linear(layer: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """Equals `layer(x)`, and runs on the native kernel if the cache allows it."""
    if not (isinstance(cache, NativeCache) and (kernel := native.for_inference(x))):
        return layer(x)
    if binding := _CachedBinding.of(layer, cache):
        return kernel.apply_layer(binding.use(kernel).head, x)
    return layer(x)


class _CachedBinding(Binding):
    """The binding of a block or a head, which the cache keeps until the module changes."""

    def __init__(self, module: Any, adapters: Any) -> None:
        super().__init__(module, adapters)
        self._checked_for: object = None
        self.record = None
        if is_known(module) and module.is_as_built() and is_plain(module):
            fits = adapters is None or (adapters.is_as_built() and is_plain(adapters))
            self.record = self.bind_block(module, adapters) if fits else None
        elif is_plain_linear(module) and is_plain(module) and _has_usual_shapes(module):
            self.record = structs.ModelStruct()
            self.bind_layer(self.record, "head", module)

    @classmethod
    def of(
        cls,
        module: nn.Module,
        cache: NativeCache,
        call: object = None,
        adapters: nn.Module | None = None,
    ) -> "_CachedBinding | None":
        """Returns None if the module must run as written. Visits in one `call` share a check."""
        binding = cache.bound.get(key := (module, adapters))
        is_checked = binding and call is not None and binding._checked_for is call
        if binding is None or not (is_checked or binding.holds()):
            binding = cache.bound[key] = cls(module, adapters)
        binding._checked_for = call
        return None if binding.record is None else binding


def _has_usual_shapes(layer: Any) -> bool:
    shape = layer.weight.shape
    return len(shape) == 2 and (layer.bias is None or layer.bias.shape == shape[:1])


@functools.cache
def _passes_self_check(kernel: native.Kernel) -> bool:
    """Compares a dense and an expert block with torch's, at sizes that fill no SIMD vector."""
    parts = MLP(activation="silu", gated=True), SigmaMoE(experts=3, active=3)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for part in parts:
            stage = StageConfig(feed_forward=part).resolve(38, isinstance(part, SigmaMoE))
            block = Block(38, stage, InitScales(1, 1)).float().eval()
            x = torch.randn(1, 5, 38).float()
            info = SequenceInfo(torch.tensor([0]), torch.tensor([5]), 5, cached=True)
            found = _visit(kernel, NativeCache(), block, x, info, Slot(StageCache(1, 1, 0), 0, 0))
            expected = block(x, BlockContext(info, info))[0]
            if found is not None and not torch.allclose(found, expected, atol=1e-2):
                log.warning("Decoding without the native kernel: it failed a self-check.")
                return False
    return True
