"""The one trunk: runs a layout's schedule over embedded inputs."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import (
    Auto,
    Depth,
    Loops,
    PerRow,
    Step,
    Visit,
    draw_loops,
    loop_counts,
    schedule,
)
from loopfold.decoding import native_step
from loopfold.errors import LoopfoldError, require
from loopfold.kernels.cpu.native import Kernel
from loopfold.kernels.operators import is_transformed
from loopfold.nn.cache import Cache
from loopfold.nn.casts import SharedCasts
from loopfold.nn.experts import Balance
from loopfold.nn.folds import encoder_frames
from loopfold.nn.halting import Gated, Halting, RowCounts, Settling
from loopfold.nn.layers import InitScales, build_norm
from loopfold.nn.sequence import FixedSequenceInfo, SequenceInfo, take, to_front
from loopfold.nn.stage import Call, Stage, Trace


class TrunkOutput(NamedTuple):
    hidden: Tensor  # [batch, sequence, width]; fewer states if an encoder ends folded
    aux_loss: Tensor  # weighted; zero without experts and in eval mode


class Trunk(nn.Module):
    """Causal, unless the config is an encoder's.

    Set `recompute` to keep only each visit's input for the backward pass.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.encoder is None:
            config.require_causal()
        self.config, self.recompute = config, False
        steps = schedule(config)
        depth = sum(isinstance(step, Visit) for step in steps)
        scales = InitScales.of(config.init, depth, sum(shape.blocks for shape in config.shapes))
        self.stages = nn.ModuleList(
            Stage(config, index, own[0], scales) for index, own in enumerate(steps_by_stage(steps))
        )
        self.norm = build_norm(config.final_norm, config.width)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        loops: Depth = None,
        cache: Cache | None = None,
        trace: Trace | None = None,
        initial: Mapping[int, Tensor] | None = None,
        halting: Mapping[int, Halting] | None = None,
        types: Tensor | None = None,
        readable: Tensor | None = None,
        frame: SequenceInfo | None = None,
        document_start: Tensor | None = None,
    ) -> TrunkOutput:
        """x is [batch, sequence, width], and the boolean `mask` marks its real tokens.

        `initial` gives a stage, by its index, the state before its first pass. `halting` gives it
        a rule that may end its loop sooner. An encoder also takes token `types`, and which real
        tokens are `readable` as keys. A model whose attention needs more than positions passes
        its own `frame`. In a causal trunk, `document_start` [batch, sequence] keeps each token from
        reading any before that place, which is where its document begins.
        """
        if x.ndim != 3 or x.shape[2] != self.config.width:
            shape = f"[batch, sequence, {self.config.width}]"
            raise LoopfoldError(f"a trunk's input must have the shape {shape}, not {list(x.shape)}")
        if document_start is not None:
            self.config.require_document_edges()
            require(mask is None and cache is None, "begins takes no mask and no cache")
        depth = loops
        if isinstance(loops, Auto):
            require(not self.training, "loops auto is for inference; call eval() first")
            # The states that go on read the keys of those that have left, from a cache.
            loops, cache = None, cache or Cache(x.shape[1] + 1)
        elif isinstance(loops, PerRow):
            self._require_counts(loops, len(x))
            loops = max(loops.counts)
        counts = self._loop_counts(loops, cache)
        by_stage = (cache and cache.steps) or steps_by_stage(schedule(self.config, counts))
        tokens = frame or token_frame(x, mask, cache)
        tokens.begins = document_start
        encoder, places = self.config.encoder, None
        if mask is not None and not (encoder and encoder.reads_padding):
            # With the real tokens moved to the front, no window depends on the padding.
            places, order = to_front(mask)
            x = take(x.masked_fill(~mask[..., None], 0), order)
            mask = tokens.real
            types, readable = (None if t is None else t.gather(1, order) for t in (types, readable))
        frames: Mapping[int, SequenceInfo]
        if encoder:
            frames = encoder_frames(self.config, tokens, mask, types, readable)
        else:
            strides = {shape.stride for shape in self.config.shapes} - {1}
            frames = {stride: tokens.coarser(stride) for stride in strides} | {1: tokens}
        may_fuse = cache and document_start is None and not (trace or self.training)
        kernel = native_step.kernel_for(x) if may_fuse else None
        call = Call(
            config=self.config,
            frames=frames,
            latest={1: x},
            cache=cache,
            trace=trace,
            halting=halting or self._rules(depth, kernel),
            recompute=self.recompute and not is_transformed(),
            fused_visit=partial(native_step.visit, kernel) if kernel else None,
            balance=Balance(),
            casts=SharedCasts.if_mixed(x) if torch.is_grad_enabled() else None,
        )
        for index, steps in enumerate(by_stage):
            blocks = self.stages[self.config.owner(index)].blocks
            x = self.stages[index](x, steps, blocks, call, (initial or {}).get(index))
            call.latest[steps[-1].stride] = x
        if cache is not None:
            cache.lengths, cache.loops, cache.steps = tokens.start + tokens.count, counts, by_stage

        if places is not None and x.requires_grad:
            # Padding is zeros, at which each norm multiplies a gradient until float16 overflows.
            real = frames[self.config.shapes[-1].stride].real[:, : x.shape[1]]
            x = x.where(real[..., None], x.detach())
        if places is not None and self.gives_every_token:
            x = take(x, places)
        return TrunkOutput(self.norm(x), call.balance.loss(x.new_zeros(())))

    def extra_repr(self) -> str:
        config = self.config
        loops = [str(count) for count in loop_counts(config, None)]
        parts = [stage.parts[1] for stage in config.stages]
        experts = [f"{p.active} of {p.experts}" for p in parts if isinstance(p, SigmaMoE)]
        return (
            f"layout={config.layout!r}, loops={' and '.join(loops) or None}, "
            f"experts={' and '.join(dict.fromkeys(experts)) or None}, width={config.width}"
        )

    @property
    def gives_every_token(self) -> bool:
        encoder = self.config.encoder
        return self.config.shapes[-1].stride == 1 and not (encoder and encoder.reads_first_only)

    def _rules(self, depth: Depth, kernel: Kernel | None) -> dict[int, Halting]:
        if not isinstance(depth, Auto | PerRow):
            return {}

        def rule(stage: Any) -> Halting:
            if isinstance(depth, PerRow):
                return RowCounts(depth.counts)
            if stage.gate:
                return Gated(stage.gate, depth.threshold)
            return Settling(depth.threshold, kernel)

        return {n: rule(stage) for n, stage in enumerate(self.stages) if self.config.has_passes(n)}

    def _require_counts(self, loops: PerRow, rows: int) -> None:
        given, windows = len(loops.counts), [stage.loop.window for stage in self.config.stages]
        require(given == rows, f"{given} loop counts are given for {rows} rows")
        require(
            not (torch.is_grad_enabled() and any(windows)),
            "a count for each row cannot train with a gradient window",
        )

    def _loop_counts(self, loops: Loops, cache: Cache | None) -> tuple[int, ...]:
        if cache is not None and cache.loops is not None:
            require(
                loops is None or loop_counts(self.config, loops) == cache.loops,
                f"this cache was filled with loops={cache.loops}, not {loops}; make a new one",
            )
            return cache.loops
        draws = any(stage.loop.is_drawn for stage in self.config.stages)
        if loops is None and draws and self.training:
            return draw_loops(self.config, int(torch.randint(1 << 62, ())))
        return loop_counts(self.config, loops)


def trunk_of(model: nn.Module) -> Trunk:
    """The first one in it."""
    for module in model.modules():
        if isinstance(module, Trunk):
            return module
    raise LoopfoldError(f"a {type(model).__name__} holds no loopfold.Trunk; build it around one")


def named_arguments(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of a call of `Trunk.forward`, for a hook."""
    return dict(zip(_PARAMETERS, arguments, strict=False)) | keywords


_PARAMETERS = list(inspect.signature(Trunk.forward).parameters)[1:]


def token_frame(x: Tensor, mask: Tensor | None, cache: Cache | None) -> SequenceInfo:
    batch, size = x.shape[:2]
    start = x.new_zeros(1, dtype=torch.long) if cache is None else cache.start(batch, x.device)
    count = start.new_full(start.shape, size) if mask is None else mask.sum(1)
    if cache is not None and cache.due is not None:
        return FixedSequenceInfo(
            start, count, size, cached=True, due=cache.due, reserved=cache.reserved
        )
    return SequenceInfo(start, count, size, cached=cache is not None)


def steps_by_stage(steps: tuple[Step, ...]) -> list[list[Step]]:
    stages: list[list[Step]] = [[] for _ in range(steps[-1].stage + 1)]
    for step in steps:
        stages[step.stage].append(step)
    return stages
