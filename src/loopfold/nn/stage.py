"""A stage of a layout, which folds its input and loops over its blocks, and the trace of that."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loopfold.config.attention import Heads
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import EndPass, Inject, Pool, Step, Unpool, Visit
from loopfold.kernels.experts import GradientRelay
from loopfold.nn.block import Block, CopyGateBlock, SandwichBlock
from loopfold.nn.cache import Cache, Shortcuts, Slot, StageCache
from loopfold.nn.casts import SharedCasts
from loopfold.nn.experts import Balance, Routes
from loopfold.nn.folds import AttentionPool, CausalPool, CausalUnpool, EncoderPool, EncoderUnpool
from loopfold.nn.halting import Gate, Halting, RowExits, StateExits
from loopfold.nn.layers import InitScales, Injector, Positions, build_norm
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo, SequenceInfo, ceil_div


class VisitRecord(NamedTuple):
    """The result of one visit of a block, as a `Trace` keeps it."""

    step: Visit
    state: Tensor  # [batch, sequence, width]
    routes: dict[str, Routes]  # by router: feed_forward, value or output
    real: Tensor  # [batch or 1, sequence]


class Discarded(list[Any]):
    """A list that stays empty, for a part of a `Trace` that would only fill memory."""

    def append(self, record: Any) -> None:
        pass


@dataclass
class Trace:
    """Collects what happens inside a forward call that is given it as `trace`, with gradients.

    Every state is [batch, sequence, width], with each row's real states first.

    Attributes:
        visits: for each visit of a block, its `state`, its experts' `routes`, and a `step` with
            its `stage`, `block` and pass `number`.
        passes: a (step, state) pair for the end of each pass, before the trunk's final norm.
        exits: by stage, the passes that each state had [batch, sequence], if they may end early.
    """

    visits: list[VisitRecord] = field(default_factory=list)
    passes: list[tuple[EndPass, Tensor]] = field(default_factory=list)
    exits: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class Call:
    """Holds what the stages of one forward call share."""

    config: ModelConfig
    infos: Mapping[int, SequenceInfo]  # by stride
    latest: dict[int, Tensor]  # by stride: the last stage's output, for the skip connections
    cache: Cache | None
    shortcuts: Shortcuts | None
    trace: Trace | None
    halting: Mapping[int, Halting]  # by stage
    recompute: bool
    casts: SharedCasts | None  # when training in mixed precision
    balance: Balance
    early: dict[int, Tensor] = field(default_factory=dict)  # by stride: skips from inside a stage


class Stage(nn.Module):
    """One stage of a layout: a fold if its stride is new, and then its passes over its blocks."""

    def __init__(
        self, config: ModelConfig, index: int, first_step: Step, scales: InitScales
    ) -> None:
        super().__init__()
        width, stage, shape = config.width, config.stages[index], config.shapes[index]
        self.owner, self.damping = config.owner(index), stage.loop.damping
        self.revisits_blocks = config.revisits_blocks(index)
        shares = "" if self.owner == index else f", shares={self.owner}"
        self._summary = (
            f"blocks={shape.blocks}, looped={shape.looped}, stride={shape.stride}{shares}"
        )
        self.fold: nn.Module | None = None
        if isinstance(first_step, Pool | Unpool):
            self.fold = _build_fold(config, first_step)
        self.inject = Injector(width, stage.loop.inject)
        self.positions = Positions(stage.loop.positions, width) if stage.loop.positions else None
        owned = shape.blocks if self.owner == index else 0
        block = CopyGateBlock if stage.copy_gate else SandwichBlock if stage.is_sandwich else Block
        self.blocks = nn.ModuleList(block(width, stage, scales) for _ in range(owned))
        self.norm = build_norm(stage.norm if stage.loop.norm else None, width)
        self.gate = Gate(width) if stage.loop.gate else None
        if (scale := stage.loop.repeat_scale) is not None:
            self.repeat_scales = nn.Parameter(torch.full([shape.blocks, 2], scale))

    def extra_repr(self) -> str:
        return self._summary

    def forward(
        self,
        x: Tensor,
        steps: Sequence[Step],
        blocks: nn.ModuleList,
        call: Call,
        initial: Tensor | None = None,
    ) -> Tensor:
        """Runs its steps on x [batch, sequence, width], with its own `blocks` or shared ones."""
        if isinstance(steps[0], Pool | Unpool):
            x, steps = self._fold(x, steps[0], call), steps[1:]
        if x.shape[1] == 0:
            return x  # decoding, between two states of this stride

        index, info = steps[0].stage, call.infos[steps[0].stride]
        loop = call.config.stages[index].loop
        state = self.inject.initial(x) if initial is None else initial
        if loop.noise and self.training and initial is None:
            state = loop.noise * torch.randn_like(x)
        if call.cache and index not in call.cache.stores:
            passes = sum(isinstance(step, Visit) for step in steps) // len(blocks)
            reserved = ceil_div(call.cache.reserved, info.stride)
            call.cache.stores[index] = StageCache(passes, len(blocks), reserved)

        exits, window = _exits(index, info, x, call), loop.window
        with GradientRelay() as relay:
            # Only the passes in the gradient window, which are the last, get gradients.
            for passes, one_pass in enumerate(_passes(steps), 1):
                end, before = one_pass[-1], state if passes > 1 else x
                is_before_window = isinstance(end, EndPass) and window and end.remaining >= window
                with torch.no_grad() if is_before_window else nullcontext():
                    state = self._pass(state, x, info, one_pass, blocks, call, relay)
                    if exits:
                        state, done = exits.after_pass(passes, before, state, end is steps[-1])
                        if done:
                            break
                        x, info = exits.entry, exits.info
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
            x, call.infos[source], call.infos[step.stride], held.get(step.stage)
        )
        skip = None if pools else call.early.pop(step.stride, call.latest.get(step.stride))
        return x if skip is None else x + skip

    def _pass(
        self,
        state: Tensor,
        entry: Tensor,
        info: SequenceInfo,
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
                        state = state + self.positions.of(info)
                    state = self._visit(blocks[step.block], state, info, step, call, relay)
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
        """Returns the learned scales of a block's two updates, which apply after its first pass."""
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
        info: SequenceInfo,
        step: Visit,
        call: Call,
        relay: GradientRelay | None,
    ) -> Tensor:
        slot, scales = None, self._scales(step, call)
        if cache := call.cache:
            slot = Slot(cache.stores[step.stage], step.number, step.block)
            y = call.shortcuts.visit(block, x, info, slot, scales) if call.shortcuts else None
            if y is not None:
                return y
        keys = info if step.key_stride == step.stride else call.infos[step.key_stride]
        if isinstance(info, EncoderSequenceInfo) and isinstance(keys, EncoderSequenceInfo):
            queries = info.first() if step.first_only else info
            scope = BlockContext(queries, keys, keys.readable, step.number, None, relay, scales)
        else:
            scope = BlockContext(info, info, "causal", step.number, slot, relay, scales)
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
    stage: int, info: SequenceInfo, entry: Tensor, call: Call
) -> RowExits | StateExits | None:
    if (rule := call.halting.get(stage)) is None:
        return None
    if call.cache:
        return StateExits(rule, info, entry, call.cache.stores[stage])
    return RowExits(rule, info, entry, call.balance)


def _build_fold(config: ModelConfig, step: Pool | Unpool) -> nn.Module:
    stage = config.stages[step.stage]
    sizes = config.width, step.ratio, stage.pool
    if isinstance(step, Unpool):
        return EncoderUnpool(*sizes, config.encoder) if config.encoder else CausalUnpool(*sizes)
    if config.encoder and stage.pool == "attention":
        shape = cast(Heads, stage.attention).shape
        return AttentionPool(config.width, step.ratio, config.encoder, *shape)
    return EncoderPool(*sizes, config.encoder) if config.encoder else CausalPool(*sizes)


def _passes(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Splits a stage's steps after the end of each pass."""
    first = 0
    for end, step in enumerate(steps, 1):
        if isinstance(step, EndPass) or end == len(steps):
            yield steps[first:end]
            first = end
