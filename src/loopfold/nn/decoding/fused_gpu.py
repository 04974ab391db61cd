"""Decoding's fast path on a GPU: a dense block's visit by one token, as five Triton kernels."""

import functools
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import MLP
from loopfold.config.stage import StageConfig
from loopfold.kernels.derivatives import is_transformed
from loopfold.kernels.gpu.launches import block_size, cdiv, device_of
from loopfold.kernels.gpu.support import IS_INTERPRETED, fault_of, wants_triton
from loopfold.nn.attention import DenseAttention
from loopfold.nn.block import Block
from loopfold.nn.cache import Cache, Slot, StageCache
from loopfold.nn.decoding.binding import Binding, has_room
from loopfold.nn.feed_forward import DenseFeedForward
from loopfold.nn.frame import Frame, Scope
from loopfold.nn.layers import InitScales
from loopfold.nn.rotary import angles_of

log = logging.getLogger(__name__)

MAX_ROWS = 8  # each reads the weights again, so for more a matrix product is faster
MAX_INPUTS = 1 << 14  # of a layer, since a program holds them all
MAX_HEAD_SIZE = 256
WEIGHTS_AT_ONCE = 4096  # in a program


def can_decode(x: Tensor) -> bool:
    """Whether the kernels may decode these states [batch, sequence, width]."""
    if x.is_cpu and not IS_INTERPRETED:  # first, since there each microsecond of a token counts
        return False
    is_watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or is_transformed()
    if is_watched or torch.compiler.is_compiling() or not wants_triton(x.device, x.dtype):
        return False
    fits = len(x) <= MAX_ROWS and x.shape[1] == 1 and not torch.is_autocast_enabled(x.device.type)
    return fits and _passes_self_check(x.device, x.dtype)


def visit(
    block: Any, x: Tensor, frame: Frame, slot: Slot, cache: Cache, scales: Tensor | None = None
) -> Tensor | None:
    """What the block would give, or None if it is not for the kernels."""
    if scales is not None or not (has_room(slot) and _TritonBinding.of(block, x, cache, frame)):
        return None
    from loopfold.kernels.gpu import decoding_kernels

    with device_of(x):
        x = _attention(decoding_kernels, block, x.contiguous(), frame, slot)
        return _feed_forward(decoding_kernels, block, x)


class _TritonBinding(Binding):
    def __init__(self, block: Any, x: Tensor) -> None:
        super().__init__(block, x)
        self.fits = self.fits and _is_known(block)


def _is_known(block: Any) -> bool:
    return (
        type(block.attention) is DenseAttention
        and type(block.feed_forward) is DenseFeedForward
        and block.placement == "pre"
        and not isinstance(block.attention_norm, nn.Identity)
        and block.attention.size <= MAX_HEAD_SIZE
        and all(max(w.shape) <= MAX_INPUTS for w in block.parameters())
    )


def _attention(kernels: Any, block: Any, x: Tensor, frame: Frame, slot: Slot) -> Tensor:
    part, (batch, _, width) = block.attention, x.shape
    config, queries, keys = part.config, part.query.out_features, part.key.out_features
    blocks = _blocks(width)
    blocks["N"] = math.gcd(blocks["N"], keys)
    projected = x.new_empty(batch, queries + 2 * keys, dtype=torch.float32)
    kernels.project[projected.shape[1] // blocks["N"], batch](
        x,
        *_norm(block.attention_norm),
        *_layer(part.query),
        *_layer(part.key),
        *_layer(part.value),
        projected,
        width,
        queries,
        keys,
        **blocks,
    )
    data = slot.store.with_room(x, config.cached_heads, frame.past + 1, part.size, parts=2)
    mixed, channels = projected.new_empty(batch, queries), block_size(part.size, MAX_HEAD_SIZE)
    kernels.attend[part.heads, batch](
        projected,
        *angles_of(frame, config, torch.float32) or (None, None),
        frame.index,
        *data[slot.number, slot.block],
        mixed,
        capacity=data.shape[5],
        heads=part.heads,
        key_heads=config.cached_heads,
        size=part.size,
        pairs=config.rotated_pairs,
        unit=config.query_key_norm,
        S=min(256, 16384 // channels),
        D=channels,
        num_warps=8,
    )
    return _write_back(kernels, part.output, mixed, x)


def _feed_forward(kernels: Any, block: Any, x: Tensor) -> Tensor:
    part, (batch, _, width) = block.feed_forward, x.shape
    hidden, blocks = x.new_empty(batch, part.up.out_features, dtype=torch.float32), _blocks(width)
    kernels.expand[cdiv(hidden.shape[1], blocks["N"]), batch](
        x,
        *_norm(block.feed_forward_norm),
        *_layer(part.up),
        *_layer(part.gate),
        hidden,
        width,
        hidden.shape[1],
        part.activation,
        **blocks,
    )
    return _write_back(kernels, part.down, hidden, x)


def _write_back(kernels: Any, layer: nn.Linear, update: Tensor, x: Tensor) -> Tensor:
    out, blocks = torch.empty_like(x), _blocks(layer.in_features)
    kernels.write_back[cdiv(layer.out_features, blocks["N"]), len(x)](
        update, *_layer(layer), x, out, layer.in_features, layer.out_features, **blocks
    )
    return out


def _blocks(inputs: int) -> dict[str, int]:
    size = block_size(inputs, MAX_INPUTS)
    warps = 4 if size <= WEIGHTS_AT_ONCE else 8
    return {"N": max(1, WEIGHTS_AT_ONCE // size), "K": size, "num_warps": warps}


def _layer(layer: nn.Linear | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if layer is None else (layer.weight, layer.bias)


def _norm(norm: Any) -> tuple[Tensor, Tensor | None, float]:
    return norm.weight, getattr(norm, "bias", None), norm.eps


@functools.cache
def _passes_self_check(device: torch.device, dtype: torch.dtype) -> bool:
    if fault := fault_of(lambda: _agrees(device, dtype), device):
        log.warning("Decoding without the Triton kernels: %s.", fault)
    return fault is None


def _agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Two tokens in turn, against the block's own pass over both."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        stage = StageConfig(feed_forward=MLP(activation="silu", gated=True)).resolve(38, False)
        block, x = Block(38, stage, InitScales(1, 1)).float().eval(), torch.randn(1, 2, 38).float()
        frame = Frame(torch.tensor([0]), torch.tensor([2]), 2)
        expected = block(x, Scope(frame, frame))[0]
    block, x, slot = block.to(device, dtype), x.to(device, dtype), Slot(StageCache(1, 1, 2), 0, 0)
    for index in range(2):
        start, count = torch.tensor([[index], [1]], device=device)
        found = visit(block, x[:, index, None], Frame(start, count, 1, cached=True), slot, Cache())
    return found is None or torch.allclose(found.cpu().float(), expected[:, 1:], 0.05, 0.1)
