"""Another layout for a trained model's own blocks: looped, tied, left out, folded or upcycled.

Another layout for an encoder's own blocks: folds go between them, and some may be left out.
"""

import math
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

from loopfold.config.feed_forward import MLP, SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.overrides import ModelOptions
from loopfold.config.stage import Loop, StageConfig, StageShape, parse_layout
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


Strides = tuple[int, ...]  # the stride of each unit, or DROPPED
DROPPED = 0


class Unit(NamedTuple):
    """The smallest part that a fold cannot split: a block, a pass, or a stage with injection."""

    stage: int
    blocks: tuple[int, ...]
    loops: int

    @property
    def visits(self) -> int:
        return len(self.blocks) * self.loops


def units(config: ModelConfig) -> list[Unit]:
    found = []
    for index, (shape, stage) in enumerate(zip(config.shapes, config.stages, strict=True)):
        blocks = tuple(range(shape.blocks))
        if stage.loop != Loop(order=stage.loop.order).resolve():
            found.append(Unit(index, blocks, shape.loops))
        elif config.has_passes(index):
            found += [Unit(index, blocks, 1)] * shape.loops
        else:
            found += [Unit(index, (block,), shape.loops) for block in blocks]
    return found


def own_plan(config: ModelConfig) -> Strides:
    return tuple(config.shapes[unit.stage].stride for unit in units(config))


def relayout(config: ModelConfig, plan: Strides) -> Relayout:
    kept = [(unit, stride) for unit, stride in zip(units(config), plan, strict=True) if stride]
    stages: list[StageConfig] = []
    shapes, sources = [], []
    owners: dict[tuple[int, tuple[int, ...]], int] = {}
    old_strides, before = [1, *(shape.stride for shape in config.shapes)], 1
    for (index, stride), group in groupby(kept, lambda pair: (pair[0].stage, pair[1])):
        own, stage = [unit for unit, _ in group], config.stages[index]
        blocks = tuple(dict.fromkeys(block for unit in own for block in unit.blocks))
        loops = sum(unit.visits for unit in own) // len(blocks)
        owner = owners.setdefault((config.owner(index), blocks), len(stages))
        same_fold = stride * old_strides[index] == before * old_strides[index + 1]
        shapes.append(config.shapes[index]._replace(blocks=len(blocks), loops=loops, stride=stride))
        pool = stage.pool if same_fold else "mean"
        shares = owner if owner < len(stages) else None
        stages.append(replace(stage, pool=pool, shares=shares))
        sources.append(Source(index, tuple(((index, block),) for block in blocks)))
        before = stride
    layout = "-".join(map(str, shapes))
    return Relayout(replace(config, layout=layout, stages=tuple(stages)), sources)


def plans_for(config: ModelConfig, layout: str) -> list[Strides]:
    """The ways to give a model this layout. They differ in the blocks that they leave out."""
    shapes, all_units = parse_layout(layout), units(config)
    wanted = [shape.stride for shape in shapes for _ in range(shape.blocks * shape.loops)]
    most = sum(unit.visits for unit in all_units)
    require(
        len(wanted) <= most,
        f"layout {layout!r} makes {len(wanted)} block visits, and the model's {config.layout!r} "
        f"only {most}; blocks can be left out, but not added",
    )
    plans = []
    for count in range(1, len(all_units) + 1):
        for kept in ways_to_keep(len(all_units), count):
            plan, strides = [DROPPED] * len(all_units), list(wanted)
            for at in kept:
                own, strides = strides[: all_units[at].visits], strides[all_units[at].visits :]
                if len(own) == all_units[at].visits and len(set(own)) == 1:  # no fold inside it
                    plan[at] = own[0]
            if not strides and all(plan[at] for at in kept):
                plans.append(tuple(plan))
    if any(shape.looped or shape.experts for shape in shapes):
        written = "-".join(map(str, shapes))
        plans = [plan for plan in plans if relayout(config, plan).config.layout == written]
    require(
        plans,
        f"the blocks of {config.layout!r} cannot be laid out as {layout!r}: they keep their loops "
        "and experts, and no fold goes inside a pass",
    )
    relayout(config, plans[0])  # refuses a layout that does not suit the head
    return plans


def ways_to_keep(total: int, count: int) -> list[tuple[int, ...]]:
    """Choices of `count` units: the first few with the last few, or evenly spaced ones.

    The last unit is always kept, because the head was trained on its output.
    """
    tails = sorted({1, min(2, count), max(1, count // 2)})
    ways = [(*range(count - tail), *range(total - tail, total)) for tail in tails]
    ways.append(evenly_spaced(total, count))
    return list(dict.fromkeys(ways))
