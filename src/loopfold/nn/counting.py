"""Counts what a user's part costs by running it, and what a visit's adapters cost."""

import functools
import logging
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from loopfold.config.encoder import EncoderConfig
from loopfold.config.parts import (
    AttentionPart,
    FeedForwardPart,
    FoldPart,
    HaltingPart,
    Part,
    PartCost,
    PoolPart,
)
from loopfold.config.stage import StageConfig
from loopfold.errors import LoopfoldError, require
from loopfold.nn.adapters import Adapter, Adapters
from loopfold.nn.block import checked_update
from loopfold.nn.extras import Extras, checked_pair
from loopfold.nn.layers import InitScales
from loopfold.nn.loops import Checked, LoopModule, Nested
from loopfold.nn.module_tools import skeleton
from loopfold.nn.sequence import BlockContext, encoder_info, sequence_info
from loopfold.nn.stage import build_block

log = logging.getLogger(__name__)

ROWS, STATES = 2, 6  # of the input. They differ, so that swapped axes are noticed
MOST_REAL_STATES = 1024  # of a sequence, for a part that needs real values


@functools.lru_cache(256)
def guessed_cost(part: Part, width: int, *ratio: int) -> PartCost:
    """Returns the cost of a part in which each state meets each matrix once."""
    with skeleton():
        return _of_weights(part.build(width, InitScales(1, 1), *ratio))


def _of_weights(module: nn.Module) -> PartCost:
    weights = list(module.parameters())
    matrices = [weight for weight in weights if weight.ndim >= 2]
    return PartCost(
        parameters=sum(weight.numel() for weight in weights),
        macs=sum(weight.numel() for weight in matrices),
        activations=sum(weight.shape[0] for weight in matrices),
    )


@functools.lru_cache(1024)
def measured_cost(part: Part, module_class: type, width: int, size: int) -> PartCost:
    """Returns a part's cost for one state, with the multiply-adds that torch counts as it runs.

    `size` is the sequence's length for attention, the passes for a loop and the ratio for a fold.
    `module_class` only keys the cache, since a kind may be registered again. The part runs on the
    meta device, which takes no time, unless it reads a tensor's values.
    """
    ratio = [size] if isinstance(part, FoldPart) else []
    for place, is_causal in (skeleton, True), (_on_cpu, True), (_on_cpu, False):
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                with place():
                    module = part.build(width, InitScales(1, 1), *ratio).eval()
                    x = torch.randn(ROWS, _states(part, size, place is _on_cpu), width)
                return _of_weights(module)._replace(macs=_macs(part, module, x, size, is_causal))
        except LoopfoldError:
            raise
        except Exception:  # a user's code may raise anything
            log.debug("%s did not run.", part.kind, exc_info=True)
    _say_guessed(part.kind)
    return guessed_cost(part, width, *ratio)


@functools.cache
def _say_guessed(kind: str) -> None:
    log.warning(
        "The part %r fails on a sample input, so its MACs are guessed from its weights.", kind
    )


def _states(part: Part, size: int, are_real: bool) -> int:
    states = size if isinstance(part, AttentionPart) else STATES
    return min(states, MOST_REAL_STATES) if are_real else states


def _on_cpu() -> AbstractContextManager[Any]:
    return torch.device("cpu")


def _macs(part: Part, module: nn.Module, x: Tensor, size: int, is_causal: bool) -> int:
    from torch.nn.attention import SDPBackend, sdpa_kernel  # the counter is slow to import
    from torch.utils.flop_counter import FlopCounterMode

    info = sequence_info(x) if is_causal else encoder_info(x, None, EncoderConfig())
    scope = BlockContext(info, info, "causal" if is_causal else info.real)
    with x.device, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        _run(part, module, x, scope, size)
    return round(counter.get_total_flops() / (2 * x.shape[0] * x.shape[1]))


def _run(part: Part, module: nn.Module, x: Tensor, scope: BlockContext, size: int) -> None:
    """Calls a part as the trunk would, and so refuses a wrong result before any training."""
    kind, windows = part.kind, x[:, :, None].expand(-1, -1, size, -1)
    if isinstance(part, AttentionPart):
        checked_update(module(x, x, x, scope), x, kind)
    elif isinstance(part, FeedForwardPart):
        checked_update(module(x, x, scope), x, kind)
    elif isinstance(part, HaltingPart):
        checked_pair(module(x, x, 0), x.shape[:2], kind)
    elif isinstance(part, PoolPart):
        real = torch.ones_like(windows[..., 0], dtype=torch.bool)
        checked_pair(module(windows.contiguous(), real), x.shape, kind)
    elif isinstance(part, FoldPart):
        checked_pair(module(x), windows.shape, kind)
    else:
        require(
            isinstance(module, LoopModule),
            f"the module of the part {kind!r} must extend loopfold.LoopModule",
        )
        loop = Nested([Checked(module, kind, x.shape[2])], Extras(is_training=False))
        state = loop.start(x)
        for number in range(size):
            scope = BlockContext(scope.queries, scope.keys, scope.visible, number)
            state = loop.leave(state, loop.enter(state, x, scope), scope)
        loop.read(state)


@functools.lru_cache(256)
def adapters_cost(stage: StageConfig, width: int, is_revisited: bool) -> PartCost:
    """Returns the cost of one visit's adapters."""
    with skeleton():
        block = build_block(width, stage, InitScales(1, 1))
        adapters = Adapters(block, stage.adapter_rank, is_revisited)
    ranks = sum(len(one.down) for one in adapters.values() if isinstance(one, Adapter))
    return _of_weights(adapters)._replace(activations=ranks)
