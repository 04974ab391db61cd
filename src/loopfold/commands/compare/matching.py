"""Solves for the expert count or the width at which a layout has a given size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from loopfold.commands.compare.entries import Entry
from loopfold.config.cost import cost
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.records import MAX_SIZE
from loopfold.errors import LoopfoldError

MIN_WIDTH = 8
NEAR = 8  # values on either side to look at, since rounded heads make sizes rise unevenly
UNITS = {"parameters": "parameters", "macs": "MACs a token"}


class Goal(NamedTuple):
    match: str
    size: int
    tolerance: float


class _Choice(NamedTuple):
    name: str
    value: int
    size: int


def size_of(config: ModelConfig, match: str) -> int:
    return cost(config).parameters if match == "parameters" else cost(config).macs_per_token


def experts_of(config: ModelConfig) -> list[Any]:
    return [stage.feed_forward for stage in config.stages if stage.parts[1].has_experts]


def matched(entry: Entry, build: Callable[[Entry], ModelConfig], goal: Goal) -> Entry:
    """It tries the number of experts before the width, since that changes nothing else."""
    config, (match, target, tolerance) = build(entry), goal
    as_given, nearest = _Choice("width", config.width, size_of(config, match)), []

    def fits(choice: _Choice) -> bool:
        return abs(choice.size - target) <= tolerance * target

    if fits(as_given):
        return entry
    for name, values in _free(entry, config, match).items():

        def choice(value: int, name: str = name) -> _Choice:
            return _Choice(name, value, size_of(build(entry.given(**{name: value})), match))

        at = bisect_left(values, target, key=lambda value: choice(value).size)
        near = [choice(value) for value in values[max(0, at - NEAR) : at + NEAR]]
        near.sort(key=lambda one: abs(one.size - target))
        if fitting := list(filter(fits, near)):  # widths that are multiples of 8 run faster
            best = min(fitting, key=lambda one: name == "width" and one.value % 8 > 0)
            return entry.given(**{name: best.value})
        nearest += sorted(near[:2])
    sizes = ", ".join(
        f"{one.size:,} ({one.size / target - 1:+.1%}) at {one.name} {one.value}"
        for one in nearest or [as_given]
    )
    raise LoopfoldError(
        f"it cannot have the first layout's {target:,} {UNITS[match]} to within "
        f"{100 * tolerance:g}%; the nearest it can have: {sizes}. Raise --tolerance, or "
        f"{'change the first layout' if nearest else 'give a layout whose width is left open'}"
    )


def _free(entry: Entry, config: ModelConfig, match: str) -> dict[str, Sequence[int]]:
    free: dict[str, Sequence[int]] = {}
    active = [part.active or 1 for part in experts_of(config)]
    is_set = any(".experts" in text for text in entry.keywords.get("set", ()))
    is_open = not is_set and "experts" not in entry.keywords
    if active and match == "parameters" and is_open and config.vocab_size:
        free["experts"] = range(max(active) + 1, MAX_SIZE)
    if "width" not in entry.own and not entry.has_own_width:
        free["width"] = range(MIN_WIDTH, MAX_WIDTH + 1, 2)
    return free
