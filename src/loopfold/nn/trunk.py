"""The trunk, which runs a layout's stages over embedded inputs. Every model has one."""

import inspect
from collections import deque
from collections.abc import Mapping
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
from loopfold.errors import LoopfoldError, require
from loopfold.kernels.operators import is_transformed
from loopfold.nn.cache import Cache, Shortcuts
from loopfold.nn.casts import SharedCasts
from loopfold.nn.extras import Extras, Figures
from loopfold.nn.folds import at_each_stride
from loopfold.nn.halting import Gated, Halting, RowCounts, Settling, Watching
from loopfold.nn.layers import InitScales, build_norm
from loopfold.nn.sequence import SequenceInfo, encoder_info, sequence_info, take, to_front
from loopfold.nn.stage import Call, Stage, Trace


class TrunkOutput(NamedTuple):
    """The result of `Trunk.forward`."""

    hidden: Tensor  # [batch, sequence, width]; fewer states if an encoder ends folded
    aux_loss: Tensor  # the weighted balancing loss, and your own parts' losses; zero in eval mode


class Trunk(nn.Module):
    """The stages of a `ModelConfig`'s layout and a final norm, without an embedding or a head.

    It is causal, unless the config has an `encoder`. Set `recompute = True` to keep only each
    visit's input for the backward pass, which saves memory.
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
        *,
        info: SequenceInfo | None = None,
        halting: Mapping[int, Halting] | None = None,
        initial: Mapping[int, Tensor] | None = None,
        figures: Figures | None = None,
    ) -> TrunkOutput:
        """Maps x [batch, sequence, width] to hidden states of that shape, and an auxiliary loss.

        Args:
            mask: [batch, sequence], True for real tokens and False for padding.
            loops: one count, or one for each looped stage. The default is the layout's.
            cache: holds the earlier tokens of a causal trunk, and is advanced in place.
            trace: collects the states after each visit and each pass.
            info: describes the tokens, if attention needs more than their positions: where their
                documents begin (`sequence_info`), or their types (`encoder_info`).
            halting: by the index of a stage, a rule that may end its loop early.
            initial: by the index of a stage, its state before the first pass.
            figures: collects the scalars that parts of your own return, in place of the trace.
        """
        self._check(x, loops, cache, info)
        counts = self._loop_counts(loops, cache)
        by_stage = (cache and cache.steps) or steps_by_stage(schedule(self.config, counts))
        x, tokens, places = self._pack(x, mask, info or self._describe(x, mask, cache))
        extras = Extras(self.training, trace.figures if trace and figures is None else figures)
        call = self._start_call(x, tokens, loops, cache, trace, halting, extras)
        stages = list(self.stages)  # indexing a ModuleList is slow enough to matter in decoding
        for index, steps in enumerate(by_stage):
            blocks = stages[self.config.owner(index)].blocks
            x = stages[index](x, steps, blocks, call, (initial or {}).get(index))
            call.latest[steps[-1].stride] = x
        if cache is not None:
            cache.lengths, cache.loops, cache.steps = tokens.start + tokens.count, counts, by_stage
        if places is not None:
            x = self._unpack(x, places, call.infos[self.config.shapes[-1].stride])
        return TrunkOutput(self.norm(x), extras.loss(x.new_zeros(())))

    def go_on(
        self,
        x: Tensor,
        state: Tensor | None,
        mask: Tensor | None = None,
        info: SequenceInfo | None = None,
        loops: Loops = None,
    ) -> tuple[TrunkOutput, Tensor]:
        """Runs `forward` with the last loop going on from `state`, and returns its new one too."""
        last = self.config.last_loop
        require(self.config.can_go_on, "a loop needs the injection add or linear to go on")
        assert last is not None
        newest: deque[Tensor] = deque(maxlen=1)
        rules, initial = {last: Watching(newest.append)}, None if state is None else {last: state}
        return self(x, mask, loops, info=info, halting=rules, initial=initial), newest[0]

    @property
    def gives_every_token(self) -> bool:
        """Whether the output has a state for each token, which an encoder's may not."""
        encoder = self.config.encoder
        return self.config.shapes[-1].stride == 1 and not (encoder and encoder.reads_first_only)

    def extra_repr(self) -> str:
        config = self.config
        loops = [str(count) for count in loop_counts(config, None)]
        parts = [stage.parts[1] for stage in config.stages]
        experts = [f"{p.active} of {p.experts}" for p in parts if isinstance(p, SigmaMoE)]
        return (
            f"layout={config.layout!r}, loops={' and '.join(loops) or None}, "
            f"experts={' and '.join(dict.fromkeys(experts)) or None}, width={config.width}"
        )

    def _check(
        self, x: Tensor, loops: Depth, cache: Cache | None, info: SequenceInfo | None
    ) -> None:
        if x.ndim != 3 or not (x.shape[2] == self.config.width or self.config.has_cells):
            shape = f"[batch, sequence, {self.config.width}]"
            raise LoopfoldError(f"a trunk's input must have the shape {shape}, not {list(x.shape)}")
        if info is not None and info.begins is not None:
            self.config.require_document_edges()
        if isinstance(loops, Auto):
            require(not self.training, "loops auto is for inference; call eval() first")
            require(cache, "a trunk needs a cache for loops auto; give it one")
        elif isinstance(loops, PerRow):
            given, windows = len(loops.counts), [stage.loop.window for stage in self.config.stages]
            require(given == len(x), f"{given} loop counts are given for {len(x)} rows")
            require(
                not (torch.is_grad_enabled() and any(windows)),
                "a count for each row cannot train with a gradient window",
            )

    def _loop_counts(self, loops: Depth, cache: Cache | None) -> tuple[int, ...]:
        """Returns the most passes that each looped stage makes in this call."""
        if isinstance(loops, Auto):
            loops = None
        elif isinstance(loops, PerRow):
            loops = max(loops.counts)
        if cache is not None and cache.loops is not None:
            require(
                loops is None or loop_counts(self.config, loops) == cache.loops,
                f"this cache was filled with loops={cache.loops}, not {loops}; make a new one",
            )
            return cache.loops
        if loops is None and self.training and any(s.loop.is_drawn for s in self.config.stages):
            return draw_loops(self.config, int(torch.randint(1 << 62, ())))
        return loop_counts(self.config, loops)

    def _describe(self, x: Tensor, mask: Tensor | None, cache: Cache | None) -> SequenceInfo:
        encoder = self.config.encoder
        return encoder_info(x, mask, encoder) if encoder else sequence_info(x, mask, cache)

    def _pack(
        self, x: Tensor, mask: Tensor | None, tokens: SequenceInfo
    ) -> tuple[Tensor, SequenceInfo, Tensor | None]:
        """Moves each row's real tokens to its front, so that no fold depends on the padding.

        The third result has each token's new place, or is None if nothing is moved.
        """
        if mask is None or (self.config.encoder and self.config.encoder.reads_padding):
            return x, tokens, None
        places, order = to_front(mask)
        return take(x.masked_fill(~mask[..., None], 0), order), tokens.packed(order), places

    def _unpack(self, x: Tensor, places: Tensor, info: SequenceInfo) -> Tensor:
        """Puts each state back where its token was."""
        if x.requires_grad:
            # Padding is zeros, at which each norm multiplies a gradient until float16 overflows.
            x = x.where(info.real[:, : x.shape[1], None], x.detach())
        return take(x, places) if self.gives_every_token else x

    def _start_call(
        self,
        x: Tensor,
        tokens: SequenceInfo,
        loops: Depth,
        cache: Cache | None,
        trace: Trace | None,
        halting: Mapping[int, Halting] | None,
        extras: Extras,
    ) -> Call:
        is_plain = tokens.begins is None and not (trace or self.training)
        shortcuts = cache.shortcuts(x) if cache and is_plain else None
        return Call(
            config=self.config,
            infos=at_each_stride(self.config, tokens),
            latest={1: x},
            cache=cache,
            shortcuts=shortcuts,
            trace=trace,
            halting=halting or self._halting_rules(loops, shortcuts),
            recompute=self.recompute and not is_transformed(),
            casts=SharedCasts.if_mixed(x) if torch.is_grad_enabled() else None,
            extras=extras,
        )

    def _halting_rules(self, loops: Depth, shortcuts: Shortcuts | None) -> dict[int, Halting]:
        if not isinstance(loops, Auto | PerRow):
            return {}

        def rule(stage: Any) -> Halting:
            if isinstance(loops, PerRow):
                return RowCounts(loops.counts)
            if stage.gate:
                return Gated(stage.odds, loops.threshold)
            return Settling(loops.threshold, shortcuts)

        return {n: rule(stage) for n, stage in enumerate(self.stages) if self.config.has_passes(n)}


def trunk_of(model: nn.Module) -> Trunk:
    """Returns the model's first `Trunk`."""
    for module in model.modules():
        if isinstance(module, Trunk):
            return module
    raise LoopfoldError(f"a {type(model).__name__} holds no loopfold.Trunk; build it around one")


_PARAMETERS = list(inspect.signature(Trunk.forward).parameters)[1:]


def named_arguments(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Maps the arguments that a hook on a `Trunk` is given to their names."""
    return dict(zip(_PARAMETERS, arguments, strict=False)) | keywords


def steps_by_stage(steps: tuple[Step, ...]) -> list[list[Step]]:
    """Splits a schedule into one list of steps for each stage."""
    stages: list[list[Step]] = [[] for _ in range(steps[-1].stage + 1)]
    for step in steps:
        stages[step.stage].append(step)
    return stages
