"""The stages of a model: the layout string that gives their shapes, and the config of each.

A layout is stages joined by "-", each written `BLOCKS ["x" LOOPS] ["e"] ["/" STRIDE]`.
"""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

from loopfold.config.attention import Attention, SwitchHead
from loopfold.config.feed_forward import MLP, SigmaMoE
from loopfold.config.parts import (
    AttentionPart,
    FeedForwardPart,
    FoldPart,
    HaltingPart,
    LoopPart,
    PartCost,
    Pooling,
)
from loopfold.config.records import Between, Record, Share, Size, SizeOrZero, Weight
from loopfold.errors import LoopfoldError, require, require_range

MAX_CHARACTERS = 1024
MAX_STAGES = 64
MAX_BLOCKS = 1024
MAX_LOOPS = 10_000
MAX_STRIDE = 1024
MAX_VISITS = 50_000

_STAGE = re.compile(r"([0-9]+)(?:x([0-9]+))?(e)?(?:/([0-9]+))?")
_TYPED_AS = str.maketrans("×\N{EN DASH}−", "x--")  # what word processors make of x and -

Injection = Literal["none", "add", "multiply", "linear"]
Placement = Literal["pre", "post", "peri", "sandwich", "pre-post"]
NormKind = Literal["rms", "layer"]
LoopOrder = Literal["abcabc", "aabbcc"]
LoopCount = Annotated[int, Between(1, MAX_LOOPS)]


class StageShape(NamedTuple):
    """What a layout says of one stage."""

    blocks: int
    loops: int
    looped: bool  # written with x, if only as x1
    experts: bool
    stride: int

    def __str__(self) -> str:
        loops = f"x{self.loops}" if self.looped else ""
        stride = f"/{self.stride}" if self.stride > 1 else ""
        return f"{self.blocks}{loops}{'e' if self.experts else ''}{stride}"


def parse_layout(layout: str) -> tuple[StageShape, ...]:
    """Returns the stages of a layout such as "1-2x4e/2-1"."""
    require(
        len(layout) <= MAX_CHARACTERS and layout.count("-") < MAX_STAGES,
        f"layout {layout[:20]!r}... is too long: the limits are {MAX_STAGES} stages and "
        f"{MAX_CHARACTERS:,} characters",
    )
    try:
        texts = layout.lower().translate(_TYPED_AS).split("-")
        stages = tuple(_parse_stage(text.strip()) for text in texts)
        for a, b in pairwise(stage.stride for stage in stages):
            require(
                max(a, b) % min(a, b) == 0,
                f"of the neighbouring strides {a} and {b}, one must divide the other",
            )
        require_range("the number of blocks", sum(s.blocks for s in stages), 1, MAX_BLOCKS)
        visits = sum(s.blocks * s.loops for s in stages)
        require_range("the number of block visits", visits, 1, MAX_VISITS)
    except LoopfoldError as error:
        raise LoopfoldError(f"layout {layout!r}: {error}") from None
    return stages


def _parse_stage(text: str) -> StageShape:
    match = _STAGE.fullmatch(text)
    if match is None:
        raise LoopfoldError(
            f"{text!r} is not a stage; write BLOCKS[xLOOPS][e][/STRIDE], as in 1-2x4e/2-1"
        )
    blocks, loops, experts, stride = match.groups()
    stage = StageShape(int(blocks), int(loops or 1), bool(loops), bool(experts), int(stride or 1))
    require_range("a stage's blocks", stage.blocks, 1, MAX_BLOCKS)
    require_range("a stage's loops", stage.loops, 1, MAX_LOOPS)
    require_range("a stage's stride", stage.stride, 1, MAX_STRIDE)
    return stage


@dataclass(frozen=True, kw_only=True)
class Norm(Record):
    """The kind and the place of a block's norms.

    Attributes:
        kind: "rms" for RMS norm, "layer" for layer norm, or "unit" for RMS norm without weights.
        placement: "pre" normalises each sublayer's input, and "post" the sum after it. "peri"
            normalises only what routers and softmaxes read. "sandwich" is "pre" with a norm on the
            update too, and "pre-post" is both "pre" and "post". The default is "post" with a copy
            gate, "peri" with experts, and otherwise "pre".
        eps: What is added to the variance.
    """

    kind: Literal["rms", "layer", "unit"] = "rms"
    placement: Placement | None = None
    eps: Share = 1e-5


def norm_parameters(norm: Norm | None, width: int) -> int:
    """Returns a norm's number of parameters, or 0 for no norm."""
    return 0 if norm is None else width * {"unit": 0, "rms": 1, "layer": 2}[norm.kind]


@dataclass(frozen=True, kw_only=True)
class CopyGate(Record):
    """A gate that lets a block leave any channel of a state as it was.

    Attributes:
        hidden: The hidden width of the gate's MLP. By default the model's width.
    """

    hidden: Size | None = None

    def cost(self, width: int) -> PartCost:
        assert self.hidden
        weights = 2 * width * self.hidden
        return PartCost(weights + self.hidden + width, weights, self.hidden + 2 * width)


@dataclass(frozen=True, kw_only=True)
class HaltingGate(HaltingPart):
    """A gate that learns after which pass to stop, from the loss of every pass.

    Attributes:
        entropy: The weight of a reward for spreading the chance of stopping over the passes.
            Without it, the last pass takes all.
    """

    kind: Literal["halting-gate"] = "halting-gate"

    def module_class(self) -> Any:
        from loopfold.nn.halting import Gate

        return Gate

    def cost(self, width: int) -> PartCost:
        return PartCost(width + 1, width, 1)


@dataclass(frozen=True, kw_only=True)
class Loop(Record):
    """How a stage repeats its blocks. The number of passes is in the layout.

    A pass is Z = norm(blocks(inject(Z, E) + positions)), where E is the stage's input.

    Attributes:
        inject: How E enters each pass. By default "add" if there is a window, a drawn count or
            noise, and otherwise "none".
        order: "abcabc" repeats the whole group of blocks, and "aabbcc" each block in turn.
        window: If given, only so many last passes keep gradients.
        min_loops: If given, each training step draws its count from here to the written count.
        norm: Whether each pass ends in a norm.
        positions: The rows of a learned table of positions, which is added in each pass.
        damping: The share of the old Z that a pass keeps.
        gate: A `HaltingGate`, for a loop in the last stage, or a `HaltingPart` of your own.
        noise: The standard deviation of a random first Z in training. Inference starts from zero.
        poisson: If given, training draws its count from a log-normal Poisson with this σ.
        pass_loss: Whether training takes the mean of every pass's loss.
        repeat_scale: If given, passes after the first scale each sublayer's update by a learned
            number, which starts at this value.
        inject_scale: If given, the first Z is E, and an injection moves Z by a learned share of its
            usual step. That share starts at this value.
        part: A `LoopPart` of your own. Its state surrounds the injection, the blocks and the norm.
    """

    inject: Injection | None = None
    order: LoopOrder = "abcabc"
    window: LoopCount | None = None
    min_loops: LoopCount | None = None
    norm: bool = False
    positions: SizeOrZero = 0
    damping: float = 0.0
    gate: HaltingPart | None = None
    noise: Weight = 0.0
    poisson: Annotated[float, Between(0, 2)] | None = None
    pass_loss: bool = False
    repeat_scale: Weight | None = None
    inject_scale: Weight | None = None
    part: LoopPart | None = None

    @property
    def is_drawn(self) -> bool:
        """Whether the count varies from one training step to the next."""
        return bool(self.min_loops) or self.poisson is not None

    @property
    def scores_passes(self) -> bool:
        """Whether training needs a loss after every pass."""
        return self.pass_loss or bool(self.gate and self.gate.weighs_losses)

    def check(self) -> None:
        require(0 <= self.damping < 1, f"damping must be from 0 to below 1, not {self.damping}")
        require(
            not (self.window and self.inject == "none" and not self.part),
            "a gradient window needs injection, or earlier stages get no gradient; use inject add",
        )
        require(
            not (self.noise and self.inject in ("none", "multiply")),
            "a random first state needs the injection add or linear",
        )
        require(
            self.inject_scale is None or not (self.noise or self.injection == "none"),
            "inject_scale needs an injection, and no random first state",
        )
        require(
            not self.min_loops or self.poisson is None,
            "min_loops and poisson are two ways to draw the count; give one",
        )
        require(
            not (self.gate and self.gate.weighs_losses and self.pass_loss),
            "a halting gate weighs every pass's loss itself; leave out pass_loss",
        )
        extras: list[object] = [self.window, self.is_drawn, self.norm, self.positions, self.damping]
        extras += [self.noise, self.pass_loss, self.gate, self.part]
        require(
            self.order == "abcabc" or not (any(extras) or self.inject not in (None, "none")),
            "the aabbcc order has no passes, so it takes no injection, window, drawn loops, "
            "damping, noise, pass norm, pass positions, pass loss, halting gate or part",
        )

    def changed(self, **values: Any) -> Self:
        """Derives the injection again if it is "none", since a new window or draw needs one."""
        return super().changed(**({"inject": None} | values if self.inject == "none" else values))

    @property
    def injection(self) -> Injection:
        """`inject`, or else its default."""
        return self.inject or ("add" if self.window or self.is_drawn or self.noise else "none")

    def resolve(self) -> Self:
        return replace(self, inject=self.injection)


@dataclass(frozen=True, kw_only=True)
class StageConfig(Record):
    """What the blocks of a stage are made of, and how it loops and folds.

    Attributes:
        attention: The attention's config. By default `Attention`, or `SwitchHead` with an e.
        feed_forward: The feed-forward config. By default `MLP`, or `SigmaMoE` with an e.
        copy_gate: A `CopyGate` for each block, if any.
        norm: The `Norm` of the blocks.
        loop: The stage's `Loop`.
        pool: How the fold that leads into this stage pools or unpools, by name or as a
            `PoolPart` or an `UnpoolPart`.
        dropout: Dropout on what each sublayer adds to the residual stream.
        shares: The index of an earlier stage whose blocks this one runs.
        normalises_attention: Whether attention has a norm. ModernBERT's first block has none.
        adapter_rank: The rank of the adapters that each visit adds to its block's dense matrices.
    """

    attention: AttentionPart | None = None
    feed_forward: FeedForwardPart | None = None
    copy_gate: CopyGate | None = None
    norm: Norm = Norm()
    loop: Loop = Loop()
    pool: Pooling | FoldPart = "mean"
    dropout: Share = 0.0
    shares: int | None = None
    normalises_attention: bool = True
    adapter_rank: SizeOrZero = 0

    @property
    def parts(self) -> tuple[AttentionPart, FeedForwardPart]:
        """The attention and feed-forward configs, once the stage is resolved."""
        assert self.attention and self.feed_forward
        return self.attention, self.feed_forward

    def with_default_parts(self, experts: bool) -> Self:
        attention = self.attention or (SwitchHead() if experts else Attention())
        feed_forward = self.feed_forward or (SigmaMoE() if experts else MLP())
        return replace(self, attention=attention, feed_forward=feed_forward)

    def resolve(self, width: int, experts: bool, is_encoder: bool = False) -> Self:
        """Returns the config with every default and size filled in."""
        attention, feed_forward = self.with_default_parts(experts).parts
        require(
            experts == (attention.has_experts or feed_forward.has_experts),
            "a stage has parts with experts exactly when the layout marks it with e",
        )
        gate = self.copy_gate
        default: Placement = "post" if gate else "peri" if experts else "pre"
        require(
            not gate or self.norm.placement in (None, "post"),
            f"a copy gate has its norms after the sublayers, not {self.norm.placement}",
        )
        require(not gate or self.loop.repeat_scale is None, "a copy gate takes no repeat_scale")
        return replace(
            self,
            attention=(attention.for_encoder() if is_encoder else attention).resolve(width),
            feed_forward=feed_forward.resolve(width),
            copy_gate=gate and CopyGate(hidden=gate.hidden or width),
            norm=replace(self.norm, placement=self.norm.placement or default),
            loop=self.loop.resolve(),
        )

    @property
    def normalises_feed_forward(self) -> bool:
        """Whether the feed-forward part has a norm. Under "peri" only a router needs one."""
        return self.norm.placement != "peri" or self.parts[1].has_experts

    @property
    def is_sandwich(self) -> bool:
        """Whether each sublayer has a norm on both sides."""
        return self.norm.placement in ("sandwich", "pre-post")

    def block_cost(self, width: int) -> PartCost:
        """Returns the cost of one block, with its norms and its copy gate."""
        count = 4 if self.is_sandwich else 2 if self.normalises_feed_forward else 1
        count -= 0 if self.normalises_attention else 1
        norms = count * norm_parameters(self.norm, width)
        costs = [PartCost(norms, 0, 4 * width), *(part.planned(width) for part in self.parts)]
        costs += [self.copy_gate.cost(width)] if self.copy_gate else []
        return PartCost._make(map(sum, zip(*costs, strict=True)))
