"""Another layout for a trained model's own blocks: looped, tied, left out, folded or upcycled."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

from loopfold.config.feed_forward import MLP, SoftmaxMoE
from loopfold.config.layout import StageShape, parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.overrides import ModelOptions
from loopfold.config.stage import Loop, StageConfig
from loopfold.errors import LoopfoldError, flag, require

Tying = Literal["mean", "spaced"]
Place = tuple[int, int]  # of a block: its stage, and its number there

SLICES, COPIES = 4, 2  # an upcycled MLP is cut into so many experts, and each copied so often
_OF_EXPERTS = "experts", "ff_active", "expert_width"


class Source(NamedTuple):
    """Where a new stage's weights come from."""

    stage: int  # for those outside its blocks
    blocks: tuple[tuple[Place, ...], ...]  # each block is the mean of these


class Relayout(NamedTuple):
    config: ModelConfig
    sources: list[Source]


def evenly_spaced(total: int, count: int) -> tuple[int, ...]:
    """So many of `total` places, with the last, and with the first if there are several."""
    return *(place * (total - 1) // (count - 1) for place in range(count - 1)), total - 1


def converted(config: ModelConfig, layout: str, tie: Tying | None, sizes: ModelOptions) -> Relayout:
    """A layout with as many blocks keeps them all. One with fewer ties one for each visit."""
    shapes, old = parse_layout(layout), _places(config)
    is_whole = sum(shape.blocks for shape in shapes) == len(old)
    counts = [shape.blocks * (1 if is_whole else shape.loops) for shape in shapes]
    if sum(counts) > len(old):
        raise LoopfoldError(
            f"the {len(old)} blocks of {config.layout!r} cannot fill {layout!r}, which needs as "
            f"many blocks, or no more visits; the nearest is {_nearest(shapes, len(old))}"
        )
    require(
        tie is None or counts != [shape.blocks for shape in shapes],
        f"--tie is for a layout that loops fewer blocks than the model's {len(old)}",
    )
    kept = [old[place] for place in evenly_spaced(len(old), sum(counts))]
    stages: list[StageConfig] = []
    sources: list[Source] = []
    before = 1
    for shape, count, end in zip(shapes, counts, accumulate(counts), strict=True):
        own = kept[end - count : end]
        stage = _stage_for(config, own, shape, adds_passes=is_whole)
        if stage.shares is not None:
            stage = replace(stage, shares=[source.stage for source in sources].index(stage.shares))
        if not _has_fold(config, own[0], before, shape.stride):
            stage = replace(stage, pool="mean")
        stages.append(
            _upcycled(stage, sizes)
            if shape.experts and not config.shapes[own[0][0]].experts
            else stage
        )
        blocks = tuple(tuple(own[at :: shape.blocks]) for at in range(shape.blocks))
        if tie == "spaced":
            blocks = tuple((own[at],) for at in evenly_spaced(count, shape.blocks))
        sources.append(Source(own[0][0], blocks))
        before = shape.stride
    upcycles = any(
        new.experts and not config.shapes[source.stage].experts
        for new, source in zip(shapes, sources, strict=True)
    )
    for name in () if upcycles else _OF_EXPERTS:
        require(getattr(sizes, name) is None, f"{flag(name)} is for a layout that adds an e")
    return Relayout(replace(config, layout=layout, stages=tuple(stages)), sources)


def loses_function(old: ModelConfig, new: ModelConfig) -> bool:
    """Whether blocks were tied, left out or folded."""

    def strides(config: ModelConfig) -> list[int]:
        return [config.shapes[stage].stride for stage, _ in _places(config)]

    return strides(old) != strides(new)


def _places(config: ModelConfig) -> list[Place]:
    return [(n, block) for n, shape in enumerate(config.shapes) for block in range(shape.blocks)]


def _has_fold(config: ModelConfig, first: Place, before: int, stride: int) -> bool:
    """Whether the old model has the same fold in front of this block."""
    strides = [1, *(shape.stride for shape in config.shapes)]
    return first[1] == 0 and strides[first[0] : first[0] + 2] == [before, stride]


def _stage_for(
    config: ModelConfig, own: list[Place], shape: StageShape, adds_passes: bool
) -> StageConfig:
    index = own[0][0]
    stage, old = config.stages[index], config.shapes[index]
    where = f"the blocks of {config.layout!r} cannot be laid out with a stage {shape}"
    remedy = f"keep the stages of {config.layout}, and change their loops"
    for other in {stage for stage, _ in own}:
        is_plain = (
            not config.revisits_blocks(other) and config.stages[other].loop == Loop().resolve()
        )
        is_same = own == [(other, block) for block in range(config.shapes[other].blocks)]
        is_same = is_same and len(own) == shape.blocks and (shape.looped or not old.looped)
        require(is_plain or is_same, f"{where}, which would change a loop's blocks; {remedy}")
        require(config.stages[other] == stage, f"{where}, which would mix kinds of block; {remedy}")
    require(shape.experts or not old.experts, f"{where}, since they have experts; write it with e")
    loop = stage.loop
    if loop.min_loops:
        loop = replace(loop, min_loops=min(loop.min_loops, shape.loops))
    if adds_passes and shape.looped and not old.looped and not stage.copy_gate:
        loop = replace(loop, repeat_scale=0.0)
    return replace(stage, loop=loop)


def _upcycled(stage: StageConfig, sizes: ModelOptions) -> StageConfig:
    """The MLP is cut into slices, and a token starts by choosing whole copies of them."""
    mlp = stage.feed_forward
    require(
        type(mlp) is MLP and stage.norm.placement != "peri",
        "only an MLP with a norm of its own can be upcycled into experts",
    )
    assert isinstance(mlp, MLP) and mlp.hidden
    slices = math.gcd(mlp.hidden, sizes.ff_active or SLICES, sizes.experts or 0)
    if sizes.experts and not sizes.ff_active:
        slices = math.gcd(slices, sizes.experts // 2) if sizes.experts % 2 == 0 else 1
    hidden = sizes.expert_width or mlp.hidden // slices
    require(
        hidden > 0 and mlp.hidden % hidden == 0,
        f"--expert-width must divide the MLP's hidden width, {mlp.hidden}",
    )
    slices = mlp.hidden // hidden
    active = sizes.ff_active or slices
    experts = sizes.experts or COPIES * active
    require(
        active % slices == experts % slices == 0,
        f"{slices} experts of width {hidden} make up the MLP, so --experts and --ff-active must be "
        f"multiples of {slices}",
    )
    same = {name: getattr(mlp, name) for name in ("activation", "gated", "bias")}
    return replace(
        stage, feed_forward=SoftmaxMoE(experts=experts, active=active, hidden=hidden, **same)
    )


def _nearest(shapes: tuple[StageShape, ...], blocks: int) -> str:
    """The layout with just so many blocks. The widest stages change first, and loops last."""
    sizes = [shape.blocks for shape in shapes[:blocks]]
    while excess := sum(sizes) - blocks:
        free = [at for at, size in enumerate(sizes) if size > 1 or excess < 0]
        at = max(free, key=lambda at: (not shapes[at].looped, sizes[at], at))
        sizes[at] -= 1 if excess > 0 else -1
    return "-".join(str(shape._replace(blocks=n)) for shape, n in zip(shapes, sizes, strict=False))
