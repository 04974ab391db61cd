"""The flat list of steps that a layout stands for.

The forward pass, the cache, the cost model and the diagram all read it, and none works it out.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from loopfold.config.model import ModelConfig
from loopfold.config.records import convert
from loopfold.config.stage import MAX_LOOPS, MAX_VISITS, Loop, LoopCount
from loopfold.errors import require, require_range

DEFAULT_THRESHOLD = 0.15
POISSON_LIMIT = 4  # times the written count, so that a rare draw cannot exhaust the memory


@dataclass(frozen=True)
class Auto:
    """A depth at which each state leaves a loop once it settles, or when a halting gate says."""

    threshold: float = DEFAULT_THRESHOLD


@dataclass(frozen=True)
class PerRow:
    """A depth with one loop count for each row of the batch, in all looped stages."""

    counts: tuple[int, ...]


Loops = int | Sequence[int] | None
LoopsOrAuto = Loops | Literal["auto"]
Depth = Loops | Auto | PerRow


@dataclass(frozen=True)
class Step:
    """One thing that the trunk does to its state."""

    stage: int
    stride: int  # of the state that the step leaves


@dataclass(frozen=True)
class Pool(Step):
    """Shortens the sequence by `ratio`."""

    ratio: int


@dataclass(frozen=True)
class Unpool(Step):
    """Lengthens the sequence by `ratio`."""

    ratio: int


@dataclass(frozen=True)
class Inject(Step):
    """Makes the blocks' input from the loop's state and the stage's input."""


@dataclass(frozen=True)
class Visit(Step):
    """Runs one block once."""

    block: int
    number: int  # how often this stage has run the block before. The two name its cache slot
    key_stride: int  # finer than the stride, if it reads the states from before the pool
    first_only: bool = False  # it updates the first state alone, since no other will be read
    gives_skip: bool = False  # the next unpool to this stride adds its result


@dataclass(frozen=True)
class EndPass(Step):
    """Ends one pass through a stage's blocks."""

    remaining: int  # passes after this one


def schedule(config: ModelConfig, loops: Loops = None) -> tuple[Step, ...]:
    """Returns the steps of a forward pass, at the written loop counts unless `loops` is given."""
    steps: list[Step] = []
    previous = 1
    for stage, passes in enumerate(_passes(config, loop_counts(config, loops))):
        stride = config.shapes[stage].stride
        if stride > previous:
            steps.append(Pool(stage, stride, stride // previous))
        elif stride < previous:
            steps.append(Unpool(stage, stride, previous // stride))
        own = list(_stage_steps(config, stage, passes))
        if config.encoder and config.encoder.query_only and stride > previous:
            _amend_visit(own, 0, key_stride=previous)
        if stage == 0 and _skips_early(config):
            _amend_visit(own, config.shapes[0].blocks - 1, gives_skip=True)
        steps.extend(own)
        previous = stride
    if config.encoder and config.encoder.reads_first_only:
        _amend_visit(steps, -1, first_only=True)
    return tuple(steps)


def _skips_early(config: ModelConfig) -> bool:
    if not (config.encoder and config.encoder.early_skip and len(config.shapes) > 1):
        return False
    return config.stages[0].loop.order == "aabbcc" and config.pools(1)


def _amend_visit(steps: list[Step], which: int, **changes: Any) -> None:
    """Changes the visit that has the index `which` among the visits, in place."""
    at = [index for index, step in enumerate(steps) if isinstance(step, Visit)][which]
    steps[at] = replace(steps[at], **changes)


def _stage_steps(config: ModelConfig, stage: int, passes: int) -> Iterator[Step]:
    shape, loop = config.shapes[stage], config.stages[stage].loop
    if loop.order == "aabbcc":
        for block, number in product(range(shape.blocks), range(passes)):
            yield Visit(stage, shape.stride, block, number, shape.stride)
        return
    for number in range(passes):
        for block in range(shape.blocks):
            if (loop.inject != "none" or loop.part) and (block == 0 or not shape.looped):
                yield Inject(stage, shape.stride)
            yield Visit(stage, shape.stride, block, number, shape.stride)
        yield EndPass(stage, shape.stride, remaining=passes - number - 1)


def _passes(config: ModelConfig, counts: tuple[int, ...]) -> list[int]:
    given = iter(counts)
    passes = [next(given) if shape.looped else 1 for shape in config.shapes]
    visits = sum(n * shape.blocks for n, shape in zip(passes, config.shapes, strict=True))
    require_range("the number of block visits", visits, 1, MAX_VISITS)
    return passes


def loop_counts(config: ModelConfig, loops: Loops) -> tuple[int, ...]:
    """Returns one count for each stage with x. None stands for the written counts."""
    written = tuple(shape.loops for shape in config.shapes if shape.looped)
    if loops is None:
        return written
    counts: tuple[int, ...] = convert(tuple[int, ...], loops, "loops")
    for value in counts:
        require_range("loops", value, 1, MAX_LOOPS)
    if len(counts) == 1:
        return counts * len(written)
    require(
        len(counts) == len(written),
        f"layout {config.layout!r} has {len(written)} looped stages, but {len(counts)} loop "
        "counts are given",
    )
    return counts


def depth_of(config: ModelConfig, loops: LoopsOrAuto, threshold: float | None) -> Depth:
    """Returns the depth that a user's `loops` and `threshold` stand for."""
    if not (isinstance(loops, str) and loops == "auto"):
        require(threshold is None, "a threshold is for loops auto; give both")
        return loops
    require(
        any(map(config.has_passes, range(len(config.shapes)))),
        f"loops auto needs a stage with x in the abcabc order, and {config.layout!r} has none",
    )
    if threshold is None:
        return Auto()
    require_range("threshold", convert(float, threshold, "threshold"), 0)
    return Auto(threshold)


def per_row(config: ModelConfig, counts: object) -> PerRow:
    """Returns the depth for a tensor of loop counts, which is given as its `tolist()`."""
    looped = [index for index, shape in enumerate(config.shapes) if shape.looped]
    require(
        looped and all(map(config.has_passes, looped)),
        f"a count for each row needs loops in the abcabc order, unlike {config.layout!r}",
    )
    require(isinstance(counts, list), "a tensor of loops must have the shape [batch]")
    return PerRow(convert(tuple[LoopCount, ...], counts, "loops"))


def draw_loops(config: ModelConfig, seed: int) -> tuple[int, ...]:
    """Returns the loop counts of one training step, drawn at random where a stage asks for it."""
    generator = random.Random(seed)
    return tuple(
        _drawn(stage.loop, shape.loops, generator)
        for stage, shape in zip(config.stages, config.shapes, strict=True)
        if shape.looped
    )


def _drawn(loop: Loop, written: int, generator: random.Random) -> int:
    """Draws uniformly from `min_loops` up, or one more than a Poisson count of mean `written`."""
    if loop.poisson is None:
        return generator.randint(loop.min_loops or written, written)
    rate = written * generator.lognormvariate(-(loop.poisson**2) / 2, loop.poisson)
    count, most = 1, min(POISSON_LIMIT * written, MAX_LOOPS)
    while count < most and (rate := rate - generator.expovariate(1)) > 0:
        count += 1
    return count
