"""A stage: its fold, its blocks and its passes. One forward call runs all its steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loopfold.config.attention import Heads
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import EndPass, Inject, Pool, Step, Unpool, Visit
from loopfold.kernels.experts import GradientRelay
from loopfold.nn.block import Block, CopyGateBlock, SandwichBlock
from loopfold.nn.cache import Cache, Slot, StageCache
from loopfold.nn.casts import SharedCasts
from loopfold.nn.experts import Balance, Routes
from loopfold.nn.folds import AttentionPool, CausalPool, CausalUnpool, EncoderPool, EncoderUnpool
from loopfold.nn.halting import Gate, Halting, RowExits, StateExits
from loopfold.nn.layers import InitScales, Injector, Positions, build_norm
from loopfold.nn.sequence import BlockContext, EncoderFrame, SequenceInfo, ceil_div

FusedVisit = Callable[[nn.Module, Tensor, SequenceInfo, Slot, Cache, Tensor | None], Tensor | None]


class VisitRecord(NamedTuple):
    step: Visit
    state: Tensor
    routes: dict[str, Routes]
    real: Tensor  # [batch or 1, sequence]


class Discarded(list[Any]):
    """For a part of a trace that is not wanted, since a long loop's states would fill memory."""

    def append(self, record: Any) -> None:
        pass


@dataclass
class Trace:
    """Give one to a forward call to be handed its states, with each row's real ones first."""

    visits: list[VisitRecord] = field(default_factory=list)
    passes: list[tuple[EndPass, Tensor]] = field(default_factory=list)
    exits: dict[int, Tensor] = field(default_factory=dict)  # by stage: each state's passes


@dataclass
class Call:
    """What the stages of one forward call have in common."""

    config: ModelConfig
    frames: Mapping[int, SequenceInfo]  # by stride
    latest: dict[int, Tensor]  # by stride, for the skips
    cache: Cache | None
    trace: Trace | None
    halting: Mapping[int, Halting]  # by stage
    recompute: bool
    fused_visit: FusedVisit | None  # stands in for a block, unless it returns None
    balance: Balance
    casts: SharedCasts | None  # when training in mixed precision
    early: dict[int, Tensor] = field(default_factory=dict)  # by stride: skips from inside a stage


class Stage(nn.Module):
    def __init__(
        self, config: ModelConfig, index: int, first_step: Step, scales: InitScales
    ) -> None:
        super().__init__()
        width, stage = config.width, config.stages[index]
        self.owner, self.damping = config.owner(index), stage.loop.damping
        self.revisits_blocks = config.revisits_blocks(index)
        self.fold: nn.Module | None = None
        if isinstance(first_step, Pool | Unpool):
            self.fold = _build_fold(config, first_step)
        self.inject = Injector(width, stage.loop.inject)
        self.positions = Positions(stage.loop.positions, width) if stage.loop.positions else None
        owned = config.shapes[index].blocks if self.owner == index else 0
        block = CopyGateBlock if stage.copy_gate else SandwichBlock if stage.is_sandwich else Block
        self.blocks = nn.ModuleList(block(width, stage, scales) for _ in range(owned))
        self.norm = build_norm(stage.norm if stage.loop.norm else None, width)
        self.gate = Gate(width) if stage.loop.gate else None
        if (scale := stage.loop.repeat_scale) is not None:
            self.repeat_scales = nn.Parameter(torch.full([config.shapes[index].blocks, 2], scale))

    def forward(
        self,
        x: Tensor,
        steps: Sequence[Step],
        blocks: nn.ModuleList,
        call: Call,
        initial: Tensor | None = None,
    ) -> Tensor:
        """`blocks` are this stage's own, or those that it shares."""
        if isinstance(steps[0], Pool | Unpool):
            x, steps = self._fold(x, steps[0], call), steps[1:]
        if x.shape[1] == 0:
            return x  # decoding, between two states of this stride
        index, frame = steps[0].stage, call.frames[steps[0].stride]
        loop = call.config.stages[index].loop
        state = self.inject.initial(x) if initial is None else initial
        if loop.noise and self.training and initial is None:
            state = loop.noise * torch.randn_like(x)
        if call.cache and index not in call.cache.stores:
            passes = sum(isinstance(step, Visit) for step in steps) // len(blocks)
            reserved = ceil_div(call.cache.reserved, frame.stride)
            call.cache.stores[index] = StageCache(passes, len(blocks), reserved)
        exits, window = _exits(index, frame, x, call), loop.window
        with GradientRelay() as relay:
            for passes, one_pass in enumerate(_passes(steps), 1):
                end, before = one_pass[-1], state if passes > 1 else x
                early = isinstance(end, EndPass) and window and end.remaining >= window
                with torch.no_grad() if early else nullcontext():
                    state = self._pass(state, x, frame, one_pass, blocks, call, relay)
                    if exits:
                        state, done = exits.after_pass(passes, before, state, end is steps[-1])
                        if done:
                            break
                        x, frame = exits.entry, exits.frame
        if exits:
            state = exits.finish(state, passes)
            if call.trace:
                call.trace.exits[index] = exits.passes()
        return state

    def _fold(self, x: Tensor, step: Pool | Unpool, call: Call) -> Tensor:
        assert self.fold is not None
        pools = isinstance(step, Pool)
        source = step.stride // step.ratio if pools else step.stride * step.ratio
        held = call.cache.held if call.cache else {}
        x, held[step.stage] = self.fold(
            x, call.frames[source], call.frames[step.stride], held.get(step.stage)
        )
        skip = None if pools else call.early.pop(step.stride, call.latest.get(step.stride))
        return x if skip is None else x + skip

    def _pass(
        self,
        state: Tensor,
        entry: Tensor,
        frame: SequenceInfo,
        steps: Sequence[Step],
        blocks: nn.ModuleList,
        call: Call,
        relay: GradientRelay | None,
    ) -> Tensor:
        before = state
        for step in steps:
            match step:
                case Inject():
                    state = self.inject(state, entry)
                case Visit():
                    if self.positions is not None and step.block == 0:
                        state = state + self.positions.of(frame)
                    state = self._visit(blocks[step.block], state, frame, step, call, relay)
                    before = before[:, :1] if step.first_only else before
                    if step.gives_skip:
                        call.early[step.stride] = state
                case EndPass():
                    state = self.norm(state)
                    if self.damping:
                        state = state.lerp(before.to(state.dtype), self.damping)
                    if call.trace:
                        call.trace.passes.append((step, state))
        return state

    def _scales(self, step: Visit, call: Call) -> Tensor | None:
        if call.config.stages[step.stage].loop.repeat_scale is None:
            return None
        scales = self.repeat_scales[step.block]
        if step.number:
            return scales
        return 0 * scales + 1 if self.training else None  # DDP waits for every weight's gradient

    def _visit(
        self,
        block: nn.Module,
        x: Tensor,
        frame: SequenceInfo,
        step: Visit,
        call: Call,
        relay: GradientRelay | None,
    ) -> Tensor:
        slot, scales = None, self._scales(step, call)
        if cache := call.cache:
            slot = Slot(cache.stores[step.stage], step.number, step.block)
            y = call.fused_visit(block, x, frame, slot, cache, scales) if call.fused_visit else None
            if y is not None:
                return y
        scope = _scope(step, frame, call, slot, relay)
        scope = scope if scales is None else replace(scope, scales=scales)
        context = None if step.key_stride == step.stride else call.latest[step.key_stride]
        if step.first_only:
            x, context = x[:, :1], x if context is None else context
        run = call.casts.visit(block) if call.casts and self.revisits_blocks else block
        if call.recompute and torch.is_grad_enabled() and call.cache is None:
            # The random state is replayed too, so dropout picks the same routes again.
            x, routes = checkpoint(run, x, scope, context, use_reentrant=False)
        else:
            x, routes = run(x, scope, context)
        for name, route in routes.items():
            call.balance.add((self.owner, step.block, name), route)
        if call.trace:
            call.trace.visits.append(VisitRecord(step, x, routes, scope.queries.real))
        return x


def _exits(
    stage: int, frame: SequenceInfo, entry: Tensor, call: Call
) -> RowExits | StateExits | None:
    if (rule := call.halting.get(stage)) is None:
        return None
    if call.cache:
        return StateExits(rule, frame, entry, call.cache.stores[stage])
    return RowExits(rule, frame, entry, call.balance)


def _build_fold(config: ModelConfig, step: Pool | Unpool) -> nn.Module:
    stage = config.stages[step.stage]
    sizes = config.width, step.ratio, stage.pool
    if isinstance(step, Unpool):
        return EncoderUnpool(*sizes, config.encoder) if config.encoder else CausalUnpool(*sizes)
    if config.encoder and stage.pool == "attention":
        shape = cast(Heads, stage.attention).shape
        return AttentionPool(config.width, step.ratio, config.encoder, *shape)
    return EncoderPool(*sizes, config.encoder) if config.encoder else CausalPool(*sizes)


def _scope(
    step: Visit, queries: SequenceInfo, call: Call, slot: Slot | None, relay: GradientRelay | None
) -> BlockContext:
    keys = queries if step.key_stride == step.stride else call.frames[step.key_stride]
    if isinstance(queries, EncoderFrame) and isinstance(keys, EncoderFrame):
        queries = queries.first() if step.first_only else queries
        return BlockContext(queries, keys, keys.readable, step.number, None, relay)
    return BlockContext(queries, queries, "causal", step.number, slot, relay)


def _passes(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    first = 0
    for end, step in enumerate(steps, 1):
        if isinstance(step, EndPass) or end == len(steps):
            yield steps[first:end]
            first = end
