"""Counts what a user's part costs by running it, and what a visit's adapters cost."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.nn.adapters import Adapter, Adapters
from loopfold.nn.block import checked_update
from loopfold.nn.extras import Extras, checked_pair
from loopfold.nn.layers import InitScales
from loopfold.nn.loops import Checked, LoopModule, Nested
from loopfold.nn.module_tools import skeleton
from loopfold.nn.sequence import BlockContext, encoder_info, sequence_info
from loopfold.nn.stage import build_block

ROWS, STATES = 2, 6  # of the input. They differ, so that swapped axes are noticed
MOST_REAL_STATES = 1024  # of a sequence, for a part that needs real values


@functools.lru_cache(256)
def guessed_cost(part: Part, width: int) -> PartCost:
    """Returns the cost of a part in which each state meets each matrix once."""
    with skeleton():
        return _of_weights(part.build(width, InitScales(1, 1)))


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
    error = None
    for place, is_causal in ((skeleton, True), (_on_cpu, True), (_on_cpu, False)):
        try:
            return _measured(part, width, size, place, is_causal)
        except LoopfoldError:
            raise
        except Exception as raised:  # a user's code may raise anything
            error = error if place is _on_cpu and not is_causal else raised
    assert error
    raise LoopfoldError(
        f"the part {part.kind!r} cannot run at width {width} ({first_line(error)})"
    ) from error


def _on_cpu() -> AbstractContextManager[Any]:
    return torch.device("cpu")


def _measured(
    part: Part,
    width: int,
    size: int,
    place: Callable[[], AbstractContextManager[Any]],
    causal: bool,
) -> PartCost:
    from torch.nn.attention import SDPBackend, sdpa_kernel  # the counter is slow to import
    from torch.utils.flop_counter import FlopCounterMode

    states = size if isinstance(part, AttentionPart) else STATES
    states = min(states, MOST_REAL_STATES) if place is _on_cpu else states
    with torch.random.fork_rng([]), torch.no_grad():
        with place():
            module = part.build(width, InitScales(1, 1), *[size] * isinstance(part, FoldPart))
            x = torch.randn(ROWS, states, width)
        info = sequence_info(x) if causal else encoder_info(x, None, EncoderConfig())
        scope = BlockContext(info, info, "causal" if causal else info.real)
        with (
            nullcontext() if x.is_cpu else torch.device("meta"),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            _run(part, module.eval(), x, scope, size)
    return _of_weights(module)._replace(macs=round(counter.get_total_flops() / (2 * ROWS * states)))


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
        loop = Nested([Checked(module, kind)], Extras(is_training=False))
        state = loop.start(x)
        for number in range(size):
            scope = BlockContext(scope.queries, scope.keys, scope.visible, number)
            entered = loop.enter(state, x, scope)
            state = loop.leave(state, entered, entered, scope)
        loop.read(state)


@functools.lru_cache(256)
def adapters_cost(stage: StageConfig, width: int, is_revisited: bool) -> PartCost:
    """Returns the cost of one visit's adapters."""
    with skeleton():
        block = build_block(width, stage, InitScales(1, 1))
        adapters = Adapters(block, stage.adapter_rank, is_revisited)
    ranks = sum(len(one.down) for one in adapters.values() if isinstance(one, Adapter))
    return _of_weights(adapters)._replace(activations=ranks)
