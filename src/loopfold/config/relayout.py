"""Plans a new layout of a trained model's blocks: looped, tied, dropped, folded, narrow or sparse.

A plan is a `Relayout`: the new config, and the source of each new block. `converted` chooses the
sources that fill a layout string, and `relayout` those that give each block a new stride. Both
leave the config to `_planned`, and `models.relayout` applies the plan to the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

from loopfold.config.attention import Attention
from loopfold.config.feed_forward import MLP, SoftmaxMoE
from loopfold.config.model import ModelConfig
from loopfold.config.overrides import ModelOptions
from loopfold.config.stage import Loop, StageConfig, StageShape, parse_layout
from loopfold.errors import LoopfoldError, flag, require

Tying = Literal["mean", "spaced"]
Place = tuple[int, int]  # an old block's stage, and its index in that stage
Strides = tuple[int, ...]  # a stride, or DROPPED, for each of a model's `units`

DROPPED = 0
DECODER_BLOCKS = 2
SLICES, COPIES = 4, 2  # an upcycled MLP is cut into this many experts, each copied this often


class Width(NamedTuple):
    """A block's inner sizes. Each is 0 if that sublayer cannot be narrowed."""

    heads: int
    hidden: int


class Origin(NamedTuple):
    """Says what one new stage is made of."""

    shape: StageShape
    first: Place  # where it starts. That old stage gives its config and its other weights
    blocks: tuple[tuple[Place, ...], ...]  # each new block is the mean of some old ones
    shares: int | None  # an earlier new stage, if that one holds the blocks
    width: Width | None = None  # if its blocks are narrowed
    visited: tuple[Place, ...] = ()  # in a conversion: the old blocks that its visits stand for


class Relayout(NamedTuple):
    """A plan: the new model's config, and a source for each of its stages."""

    config: ModelConfig
    sources: list[Origin]


class Unit(NamedTuple):
    """The smallest part that a fold cannot split: a block, a pass, or a stage with injection."""

    stage: int
    blocks: tuple[int, ...]
    loops: int

    @property
    def visits(self) -> int:
        return len(self.blocks) * self.loops


def converted(config: ModelConfig, layout: str, tie: Tying | None, sizes: ModelOptions) -> Relayout:
    """Plans to fill `layout` with a model's blocks, in their order.

    A layout with as many blocks keeps them all. A layout with fewer takes one old block for each
    visit, and ties those that a loop now shares. `sizes` are for the experts that it adds.
    """
    shapes, old = parse_layout(layout), _places(config)
    keeps_all = sum(shape.blocks for shape in shapes) == len(old)
    counts = [shape.blocks * (1 if keeps_all else shape.loops) for shape in shapes]
    if sum(counts) > len(old):
        raise LoopfoldError(
            f"the {len(old)} blocks of {config.layout!r} cannot fill {layout!r}, which needs as "
            f"many blocks, or no more visits; the nearest is {_nearest(shapes, len(old))}"
        )
    require(
        tie is None or counts != [shape.blocks for shape in shapes],
        f"--tie is for a layout that loops fewer blocks than the model's {len(old)}",
    )
    kept = (old[at] for at in _evenly_spaced(len(old), sum(counts)))
    sources: list[Origin] = []
    new_index: dict[int | None, int] = {}  # of each old stage
    for shape, count in zip(shapes, counts, strict=True):
        own = list(islice(kept, count))
        _require_fit(config, own, shape)
        blocks = tuple(tuple(own[at :: shape.blocks]) for at in range(shape.blocks))
        if tie == "spaced":
            blocks = tuple((own[at],) for at in _evenly_spaced(count, shape.blocks))
        stage = own[0][0]
        new_index.setdefault(stage, len(sources))
        shares = new_index.get(config.stages[stage].shares)
        sources.append(Origin(shape, own[0], blocks, shares, visited=tuple(own)))
    if not any(adds_experts(config, source) for source in sources):
        for name in ("experts", "ff_active", "expert_width"):
            require(getattr(sizes, name) is None, f"{flag(name)} is for a layout that adds an e")
    return _planned(config, sources, sizes)


def relayout(config: ModelConfig, plan: Strides, widths: Sequence[Width] = ()) -> Relayout:
    """Plans to run each of a model's `units` at the stride that `plan` gives it, or to drop it.

    With `widths`, it also narrows each unit. Units that share blocks must have the same width.
    """
    given: Sequence[Width | None] = widths
    by_unit = zip(units(config), plan, given or [None] * len(plan), strict=True)
    kept = [(unit, (unit.stage, stride, width)) for unit, stride, width in by_unit if stride]
    sources: list[Origin] = []
    owners: dict[tuple[int, tuple[int, ...]], int] = {}
    for (stage, stride, width), group in groupby(kept, lambda pair: pair[1]):
        own = [unit for unit, _ in group]
        blocks = tuple(dict.fromkeys(block for unit in own for block in unit.blocks))
        loops = sum(unit.visits for unit in own) // len(blocks)
        shape = config.shapes[stage]._replace(blocks=len(blocks), loops=loops, stride=stride)
        shares = owners.get(key := (config.owner(stage), blocks))
        owners.setdefault(key, len(sources))
        places = tuple(((stage, block),) for block in blocks)
        sources.append(Origin(shape, (stage, blocks[0]), places, shares, width))
    return _planned(config, sources)


def _planned(
    config: ModelConfig, sources: list[Origin], sizes: ModelOptions | None = None
) -> Relayout:
    """Completes a plan: each new stage gets the config of its source, adapted to its new shape."""
    keeps_all = sum(source.shape.blocks for source in sources) == len(_places(config))
    stages, stride_before = [], 1
    for source in sources:
        shape, index = source.shape, source.first[0]
        stage, loop = config.stages[index], config.stages[index].loop
        if loop.min_loops:
            loop = replace(loop, min_loops=min(loop.min_loops, shape.loops))
        if keeps_all and shape.looped and not config.shapes[index].looped and not stage.copy_gate:
            loop = replace(loop, repeat_scale=0.0)  # so that the added passes change nothing yet
        pool = stage.pool if _keeps_fold(config, source, stride_before) else "mean"
        stage = replace(stage, loop=loop, pool=pool, shares=source.shares)
        stage = with_width(stage, source.width) if source.width else stage
        stages.append(_upcycled(stage, sizes) if sizes and adds_experts(config, source) else stage)
        stride_before = shape.stride
    layout = "-".join(str(source.shape) for source in sources)
    return Relayout(replace(config, layout=layout, stages=tuple(stages)), sources)


def _keeps_fold(config: ModelConfig, source: Origin, stride_before: int) -> bool:
    """Tells whether the fold in front of the old stage also serves the new one."""
    stage, block = source.first
    old_before, old = [1, *(shape.stride for shape in config.shapes)][stage : stage + 2]
    if config.encoder:  # its fold serves wherever the stride changes by the same factor
        return source.shape.stride * old_before == stride_before * old
    return block == 0 and (stride_before, source.shape.stride) == (old_before, old)


def width_of(config: ModelConfig, index: int) -> Width:
    """Returns the heads and the hidden units of a stage's blocks, as far as they can be cut."""
    stage, owner = config.stages[index], config.owner(index)
    users = [one for at, one in enumerate(config.stages) if config.owner(at) == owner]
    is_scaled = any(one.loop.repeat_scale is not None for one in users)
    attention: Any = stage.attention
    mlp: Any = stage.feed_forward
    if stage.copy_gate or stage.is_sandwich or is_scaled:
        return Width(0, 0)  # their updates are not simply added to the state
    has_own_heads = attention.kind in ("dense", "window", "relative", "distance-bias")
    if isinstance(attention, Attention):
        has_own_heads = attention.cached_heads == attention.heads and not attention.learned_norm
    return Width(attention.heads if has_own_heads else 0, (type(mlp) is MLP and mlp.hidden) or 0)


def with_width(stage: StageConfig, width: Width) -> StageConfig:
    """Returns the config of a stage with other inner sizes."""
    attention: Any = stage.attention
    mlp: Any = stage.feed_forward
    if width.heads:
        keys = {"key_heads": width.heads} if isinstance(attention, Attention) else {}
        attention = replace(attention, heads=width.heads, **keys)
    mlp = replace(mlp, hidden=width.hidden) if width.hidden else mlp
    loses_pool = stage.pool == "attention" and attention != stage.attention  # it has the same heads
    return replace(
        stage, attention=attention, feed_forward=mlp, pool="mean" if loses_pool else stage.pool
    )


def adds_experts(config: ModelConfig, source: Origin) -> bool:
    """Tells whether a new stage has experts where the old one had an MLP."""
    return source.shape.experts and not config.shapes[source.first[0]].experts


def _upcycled(stage: StageConfig, sizes: ModelOptions) -> StageConfig:
    """Turns the MLP into experts: its slices, of which a token at first chooses whole copies."""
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


def _require_fit(config: ModelConfig, own: list[Place], shape: StageShape) -> None:
    """Refuses old blocks that cannot make one stage of this shape."""
    stage, old = config.stages[own[0][0]], config.shapes[own[0][0]]
    where = f"the blocks of {config.layout!r} cannot be laid out with a stage {shape}"
    remedy = f"keep the stages of {config.layout}, and change their loops"
    for index in {index for index, _ in own}:
        other = config.stages[index]
        is_plain = not config.revisits_blocks(index) and other.loop == Loop().resolve()
        is_same = own == [(index, block) for block in range(config.shapes[index].blocks)]
        is_same = is_same and len(own) == shape.blocks and (shape.looped or not old.looped)
        require(is_plain or is_same, f"{where}, which would change a loop's blocks; {remedy}")
        require(other == stage, f"{where}, which would mix kinds of block; {remedy}")
    require(shape.experts or not old.experts, f"{where}, since they have experts; write it with e")


def _nearest(shapes: tuple[StageShape, ...], blocks: int) -> str:
    """Returns a like layout with this many blocks. Large stages change first, and loops last."""
    sizes = [shape.blocks for shape in shapes[:blocks]]
    while excess := sum(sizes) - blocks:
        free = [at for at, size in enumerate(sizes) if size > 1 or excess < 0]
        at = max(free, key=lambda at: (not shapes[at].looped, sizes[at], at))
        sizes[at] -= 1 if excess > 0 else -1
    return "-".join(str(shape._replace(blocks=n)) for shape, n in zip(shapes, sizes, strict=False))


def loses_function(old: ModelConfig, new: ModelConfig, has_full_adapters: bool = False) -> bool:
    """Tells whether blocks were tied, dropped or folded, which changes the model's outputs.

    Adapters of full rank give dense blocks back what tying took.
    """

    def strides(config: ModelConfig) -> list[int]:
        return [config.shapes[stage].stride for stage, _ in _places(config)]

    visits = [shape.stride for shape in new.shapes for _ in range(shape.blocks * shape.loops)]
    is_restored = has_full_adapters and not any(shape.experts for shape in new.shapes)
    return strides(old) not in (strides(new), is_restored and visits)


def with_decoder(config: ModelConfig) -> ModelConfig:
    """Gives an encoder that ends folded a last stage at full length, like its first."""
    if config.shapes[-1].stride == 1:
        return config
    stage = replace(config.stages[0], loop=Loop())
    layout = f"{config.layout}-{DECODER_BLOCKS}{'e' if config.shapes[0].experts else ''}"
    return replace(config, layout=layout, stages=(*config.stages, stage))


def without_decoder(config: ModelConfig) -> ModelConfig:
    """Drops an encoder's stages after the last of those with the largest stride."""
    shapes = config.shapes
    kept = 1 + max(range(len(shapes)), key=lambda index: (shapes[index].stride, index))
    return replace(config, layout="-".join(map(str, shapes[:kept])), stages=config.stages[:kept])


def units(config: ModelConfig) -> list[Unit]:
    """Returns the model's units, in the order in which they run."""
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
    """Returns the strides that the model's units have now."""
    return tuple(config.shapes[unit.stage].stride for unit in units(config))


def unchanged_visits(config: ModelConfig, plan: Strides, widths: Sequence[Width]) -> int:
    """Returns how many of a model's first visits are the same at these strides and widths."""
    count = 0
    for unit, old, *new in zip(units(config), own_plan(config), plan, widths, strict=True):
        if new != [old, width_of(config, unit.stage)]:
            break
        count += unit.visits
    return count


def plans_for(config: ModelConfig, layout: str) -> list[Strides]:
    """Returns the `Strides` that give a model this layout. They differ in what they drop."""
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
    """Returns choices of `count` units: the first few with the last few, or evenly spaced ones.

    The last unit is always kept, because the head was trained on its output.
    """
    tails = sorted({1, min(2, count), max(1, count // 2)})
    ways = [(*range(count - tail), *range(total - tail, total)) for tail in tails]
    ways.append(_evenly_spaced(total, count))
    return list(dict.fromkeys(ways))


def _evenly_spaced(total: int, count: int) -> tuple[int, ...]:
    """Returns `count` indices below `total`, with the last, and with 0 if there are several."""
    return *(place * (total - 1) // (count - 1) for place in range(count - 1)), total - 1


def _places(config: ModelConfig) -> list[Place]:
    return [(n, block) for n, shape in enumerate(config.shapes) for block in range(shape.blocks)]
