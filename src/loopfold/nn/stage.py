"""A stage of a layout, which folds its input and loops over its blocks, and the trace of that."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import EndPass, Inject, Pool, Step, Unpool, Visit
from loopfold.config.stage import Loop, StageConfig
from loopfold.kernels.experts import GradientRelay
from loopfold.nn.adapters import Adapters
from loopfold.nn.block import Block, CopyGateBlock, SandwichBlock
from loopfold.nn.cache import Cache, Shortcuts, Slot, StageCache
from loopfold.nn.casts import SharedCasts
from loopfold.nn.experts import Routes
from loopfold.nn.extras import Extras, Figures, checked_pair
from loopfold.nn.folds import build_fold
from loopfold.nn.halting import Halting, RowExits, StateExits
from loopfold.nn.layers import InitScales, Positions, build_norm
from loopfold.nn.loops import Checked, Damping, Injector, LoopHooks, Nested, PassNorm, RandomStart
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo, SequenceInfo, ceil_div

CERTAIN = 100.0  # the log-odds that stand for True from a halting part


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
        figures: by "kind.name", each scalar that a part of your own has returned.
    """

    visits: list[VisitRecord] = field(default_factory=list)
    passes: list[tuple[EndPass, Tensor]] = field(default_factory=list)
    exits: dict[int, Tensor] = field(default_factory=dict)
    figures: Figures = field(default_factory=dict)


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
    extras: Extras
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
        loop, is_fold = stage.loop, isinstance(first_step, Pool | Unpool)
        self.fold = build_fold(config, first_step, scales) if is_fold else None
        self.inject = Injector(width, loop)
        self.positions = Positions(loop.positions, width) if loop.positions else None
        owned = shape.blocks if self.owner == index else 0
        self.blocks = nn.ModuleList(build_block(width, stage, scales) for _ in range(owned))
        self.norm = build_norm(stage.norm if loop.norm else None, width)
        self.gate = loop.gate and loop.gate.build(width, scales)
        self.part = loop.part and loop.part.build(width, scales)
        self._gate_kind = loop.gate and loop.gate.kind
        self.adapters = _adapters(config, index, self.blocks) if stage.adapter_rank else None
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
        config = call.config.stages[index].loop
        loop = Nested(self._hooks(config, x.shape[2], is_fresh=initial is None), call.extras)
        state = loop.start(x) if initial is None else initial
        if call.cache and index not in call.cache.stores:
            passes = sum(isinstance(step, Visit) for step in steps) // len(blocks)
            reserved = ceil_div(call.cache.reserved, info.stride)
            call.cache.stores[index] = StageCache(passes, len(blocks), reserved)

        exits, window, hidden = _exits(index, info, x, call), config.window, x
        with GradientRelay() as relay:
            # Only the passes in the gradient window, which are the last, get gradients.
            for number, one_pass in enumerate(_passes(steps)):
                end, before = one_pass[-1], hidden
                is_before_window = isinstance(end, EndPass) and window and end.remaining >= window
                with torch.no_grad() if is_before_window else nullcontext():
                    scope = BlockContext(info, info, number=number, relay=relay)
                    state = self._pass(state, x, scope, one_pass, blocks, loop, call)
                    is_watched = exits or call.trace or self.gate
                    hidden = loop.read(state) if is_watched or end is steps[-1] else hidden
                    if call.trace and isinstance(end, EndPass):
                        call.trace.passes.append((end, hidden))
                    if self.training and config.gate and config.gate.is_own:
                        self.odds(before, hidden, number, call.extras)
                    leave = exits and exits.after_pass(number + 1, before, hidden, end is steps[-1])
                if leave is True:
                    break
                if exits and leave:
                    state, x, info = leave(state), exits.entry, exits.info
                    hidden = leave(hidden) if self.part else state
        if exits:
            hidden = exits.finish(hidden, number + 1)
            if call.trace:
                call.trace.exits[index] = exits.passes()
        return hidden

    def odds(
        self, before: Tensor, after: Tensor, number: int, extras: Extras | None = None
    ) -> Tensor:
        """Returns the gate's log-odds [batch, sequence] of stopping after the pass `number`."""
        assert self.gate and self._gate_kind
        result = self.gate(before, after, number)
        odds, found = checked_pair(result, after.shape[:2], self._gate_kind)
        if extras:
            extras.add(found)
        if odds.dtype == torch.bool:
            return torch.where(odds, CERTAIN, -CERTAIN)
        return odds.to(torch.promote_types(odds.dtype, torch.float32))

    def adapters_at(self, step: Visit) -> Adapters | None:
        """Returns a visit's adapters. A pass beyond the written count has those of the last."""
        by_pass: Any = self.adapters
        return by_pass and by_pass[min(step.number, len(by_pass) - 1)][step.block]

    def _hooks(self, config: Loop, width: int, is_fresh: bool) -> list[LoopHooks]:
        """Returns the layers of its loop, from the one nearest to the blocks outwards."""
        layers = (
            self.inject,
            RandomStart(config.noise) if config.noise and self.training and is_fresh else None,
            PassNorm(self.norm),
            Checked(self.part, config.part.kind, width) if config.part else None,
            Damping(self.damping) if self.damping else None,
        )
        return [layer for layer in layers if layer is not None]

    def _fold(self, x: Tensor, step: Pool | Unpool, call: Call) -> Tensor:
        assert self.fold is not None
        pools = isinstance(step, Pool)
        source = step.stride // step.ratio if pools else step.stride * step.ratio
        held = call.cache.held if call.cache else {}
        x, held[step.stage] = self.fold(
            x, call.infos[source], call.infos[step.stride], held.get(step.stage), call.extras
        )
        skip = None if pools else call.early.pop(step.stride, call.latest.get(step.stride))
        return x if skip is None else x + skip

    def _pass(
        self,
        state: Tensor,
        entry: Tensor,
        scope: BlockContext,
        steps: Sequence[Step],
        blocks: nn.ModuleList,
        loop: Nested,
        call: Call,
    ) -> Tensor:
        """Returns the loop's state after one pass."""
        x = state
        for step in steps:
            match step:
                case Inject():
                    x = loop.enter(x, entry, scope)
                case Visit():
                    if self.positions is not None and step.block == 0:
                        x = x + self.positions.of(scope.queries)
                    x = self._visit(blocks[step.block], x, scope.queries, step, call, scope.relay)
                    if step.first_only:
                        state = state[:, :1]
                        loop.keep_first()
                    if step.gives_skip:
                        call.early[step.stride] = x
                case EndPass():
                    x = loop.leave(state, x, scope)
        return x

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
        slot, own = None, (self._scales(step, call), self.adapters_at(step))
        if cache := call.cache:
            slot = Slot(cache.stores[step.stage], step.number, step.block)
            y = call.shortcuts.visit(block, x, info, slot, *own) if call.shortcuts else None
            if y is not None:
                return y
        keys = info if step.key_stride == step.stride else call.infos[step.key_stride]
        if isinstance(info, EncoderSequenceInfo) and isinstance(keys, EncoderSequenceInfo):
            queries = info.first() if step.first_only else info
            scope = BlockContext(queries, keys, keys.readable, step.number, None, relay, *own)
        else:
            scope = BlockContext(info, info, "causal", step.number, slot, relay, *own)
        context = None if step.key_stride == step.stride else call.latest[step.key_stride]
        if step.first_only:
            x, context = x[:, :1], x if context is None else context
        run = call.casts.visit(block) if call.casts and self.revisits_blocks else block
        if call.recompute and torch.is_grad_enabled() and call.cache is None:
            # The random state is replayed too, so dropout picks the same routes again.
            x, found = checkpoint(run, x, scope, context, use_reentrant=False)
        else:
            x, found = run(x, scope, context)
        routes = call.extras.add(found, (self.owner, step.block))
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
    return RowExits(rule, info, entry, call.extras.balance)


def build_block(width: int, config: StageConfig, scales: InitScales) -> Block:
    """Returns a block of the class that the config needs."""
    block = CopyGateBlock if config.copy_gate else SandwichBlock if config.is_sandwich else Block
    return block(width, config, scales)


def _adapters(config: ModelConfig, index: int, blocks: Any) -> nn.ModuleList:
    """Returns a stage's adapters, by pass and then by block."""
    stage, shape = config.stages[index], config.shapes[index]
    like = blocks[0] if blocks else build_block(config.width, stage, InitScales(1, 1))
    is_revisited = config.revisits_blocks(index)
    return nn.ModuleList(
        nn.ModuleList(Adapters(like, stage.adapter_rank, is_revisited) for _ in range(shape.blocks))
        for _ in range(shape.loops)
    )


def _passes(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Splits a stage's steps after the end of each pass."""
    first = 0
    for end, step in enumerate(steps, 1):
        if isinstance(step, EndPass) or end == len(steps):
            yield steps[first:end]
            first = end
