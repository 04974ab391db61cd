"""Another layout for an encoder's own blocks: folds go between them, and some may be left out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, groupby, pairwise
from typing import NamedTuple

from loopfold.config.layout import parse_layout
from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Relayout, Source, evenly_spaced
from loopfold.config.stage import Loop, StageConfig
from loopfold.errors import require

Strides = tuple[int, ...]  # the stride of each unit, or DROPPED
DROPPED = 0

FOLDS = ((2,), (3,), (4,), (8,), (2, 4), (3, 6), (2, 8), (4, 8))  # the strides that are tried
MAX_PLACES = 12  # the most positions that are tried for a fold, and the most depths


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
        for kept in _ways_to_keep(len(all_units), count):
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


def all_plans(config: ModelConfig, folds: bool, drops: bool) -> list[Strides]:
    """The plans that a search chooses from, with or without folds and dropped blocks."""
    assert config.encoder
    own, head = own_plan(config), config.encoder.head
    unfolds = bool(head and head.per_token) or not (
        config.encoder.summarises_first_only or config.encoder.pools_each_token_once
    )
    plans = {own: None}
    for count in _spread(range(1, len(own) + 1)) if drops else [len(own)]:
        for kept in _ways_to_keep(len(own), count):
            for strides in _foldings(count, unfolds) if folds else [[1] * count]:
                plan = [DROPPED] * len(own)
                for at, stride in zip(kept, strides, strict=True):
                    plan[at] = max(stride, own[at])
                if all(max(pair) % min(pair) == 0 for pair in pairwise(filter(None, plan))):
                    plans[tuple(plan)] = None
    return list(plans)


def _ways_to_keep(total: int, count: int) -> list[tuple[int, ...]]:
    """Choices of `count` units: the first few with the last few, or evenly spaced ones.

    The last unit is always kept, because the head was trained on its output.
    """
    tails = sorted({1, min(2, count), max(1, count // 2)})
    ways = [(*range(count - tail), *range(total - tail, total)) for tail in tails]
    ways.append(evenly_spaced(total, count))
    return list(dict.fromkeys(ways))


def _foldings(count: int, unfolds: bool) -> Iterator[list[int]]:
    """Strides for `count` units. No fold goes just before the last, where it would save nothing."""
    yield [1] * count
    for strides in FOLDS:
        for places in combinations(_spread(range(count - 1)), len(strides)):
            folded = [(1, *strides)[sum(at >= place for place in places)] for at in range(count)]
            if not unfolds:
                yield folded
                continue
            for tail in (1, 2):
                if count - tail > places[-1]:
                    yield folded[:-tail] + [1] * tail


def _spread(values: range) -> range:
    """At most MAX_PLACES evenly spaced values, including the last."""
    return values[:: -max(1, -(-len(values) // MAX_PLACES))][::-1]
