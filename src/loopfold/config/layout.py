"""The layout string: stages joined by "-", each `BLOCKS ["x" LOOPS] ["e"] ["/" STRIDE]`."""

import re
from itertools import pairwise
from typing import NamedTuple

from loopfold.errors import LoopfoldError, require, require_range

MAX_CHARACTERS = 1024
MAX_STAGES = 64
MAX_BLOCKS = 1024
MAX_LOOPS = 10_000
MAX_STRIDE = 1024
MAX_VISITS = 50_000

_STAGE = re.compile(r"([0-9]+)(?:x([0-9]+))?(e)?(?:/([0-9]+))?")
_TYPED_AS = str.maketrans("×\N{EN DASH}−", "x--")  # what word processors make of x and -


class StageShape(NamedTuple):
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
