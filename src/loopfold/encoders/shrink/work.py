"""The shapes that an encoder can be shrunk to, and the work that each takes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch

from loopfold.config.attention import Heads
from loopfold.config.model import ModelConfig
from loopfold.config.relayout import Place, Strides, Width, own_plan, units, width_of
from loopfold.models.relayout import Merits

# The time of a visit's norms and sums, for each channel of the state, and that of attention's
# scores, in multiply-adds. In int8 these stay in float32, so they weigh more.
OVERHEAD, INT8_OVERHEAD, INT8_SCORES = 200, 1000, 4
HIDDEN_STEP = 64  # an MLP is cut by this many units at a time, or by an eighth if that is fewer

Blocks = tuple[Place, ...]  # those of a unit, which all have one width


class Shape(NamedTuple):
    """Says what becomes of each of the original's units: its stride, if it stays, and its width."""

    plan: Strides
    widths: tuple[Width, ...]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(tuple(record["plan"]), tuple(Width(*one) for one in record["widths"]))

    def as_record(self) -> dict[str, list[Any]]:
        return {"plan": list(self.plan), "widths": list(map(list, self.widths))}


def whole_shape(config: ModelConfig) -> Shape:
    """Returns the shape in which a model is unchanged."""
    return Shape(own_plan(config), tuple(width_of(config, u.stage) for u in units(config)))


class Work:
    """Counts the multiply-adds for each token, in texts of these `lengths`."""

    def __init__(self, config: ModelConfig, lengths: Sequence[int], int8: bool) -> None:
        assert config.encoder
        self.config, self.encoder, self.lengths, self.int8 = config, config.encoder, lengths, int8
        self.units = units(config)
        self.whole = whole_shape(config)
        self._blocks = [
            tuple((config.owner(unit.stage), block) for block in unit.blocks) for unit in self.units
        ]
        self._length = sum(length**2 for length in lengths) / sum(lengths)  # of a token's text

    def of(self, shape: Shape) -> float:
        """Returns the work of the model in this shape."""
        (plan, widths), total = shape, 0.0
        for at, overhead, prices in self._visits(plan):
            shares = (
                new / old if old else 1
                for new, old in zip(widths[at], self.whole.widths[at], strict=True)
            )
            total += overhead + sum(map(float.__mul__, prices, shares))
        return total

    def narrowed(self, plan: Strides, share: float, merits: Merits) -> Shape:
        """Returns the plan with this `share` of the work that narrowing can cut.

        Heads and hidden units leave in the order of their merit for their work, from any block.
        """
        counts, prices = dict[tuple[Blocks, int], int](), defaultdict[Any, float](float)
        for at, _, own in self._visits(plan):
            for index, count in enumerate(self.whole.widths[at]):
                if count:
                    counts[self._blocks[at], index] = count
                    prices[self._blocks[at], index] += own[index] / count
        cuts = []
        for (blocks, index), count in counts.items():
            step = max(1, min(HIDDEN_STEP, count // 8)) if index else 1
            ranked: Any = sum(merits[block, index].sort(descending=True).values for block in blocks)
            for kept, rest in enumerate(ranked.split(step)[1:], 1):
                worth = float(rest.mean()) / prices[blocks, index]
                cuts.append((worth, -kept * step, blocks, index))
        excess = (1 - share) * sum(counts[key] * prices[key] for key in counts)
        for _, fewer, blocks, index in sorted(cuts):
            if excess <= 0:
                break
            excess -= (counts[blocks, index] + fewer) * prices[blocks, index]
            counts[blocks, index] = -fewer
        widths = (
            Width(*(counts.get((blocks, index), count) for index, count in enumerate(full)))
            for blocks, full in zip(self._blocks, self.whole.widths, strict=True)
        )
        return Shape(plan, tuple(widths))

    def merits_by_unit(self, merits: Merits) -> list[float]:
        return [
            sum(float(own.sum()) for (block, _), own in merits.items() if block in blocks)
            for blocks in self._blocks
        ]

    def equal_merits(self) -> Merits:
        """Returns merits that serve for a model which is only timed."""
        return {
            (block, index): torch.ones(count)
            for blocks, width in zip(self._blocks, self.whole.widths, strict=True)
            for block in blocks
            for index, count in enumerate(width)
        }

    def gains(self, shape: Shape, measured: float) -> dict[str, float]:
        """Shares out a measured gain among drops, folds and narrowing, by the work each saves."""
        unfolded = tuple(
            old if new else new for old, new in zip(self.whole.plan, shape.plan, strict=True)
        )
        steps = (
            self.whole,
            Shape(unfolded, self.whole.widths),
            Shape(shape.plan, self.whole.widths),
            shape,
        )
        saved = [math.log(self.of(before) / self.of(after)) for before, after in pairwise(steps)]
        names = "drop_gain", "fold_gain", "narrow_gain"
        return {
            name: measured ** (own / (sum(saved) or 1))
            for name, own in zip(names, saved, strict=True)
        }

    def in_words(self, shape: Shape) -> str:
        """Describes a shape, such as "5 of the 6 blocks, with 40% of their heads"."""
        if shape == self.whole:
            return "the original"
        kept = [
            at for at, unit in enumerate(self.units) for _ in range(unit.visits) if shape.plan[at]
        ]
        total = sum(unit.visits for unit in self.units)
        parts = [
            f"all {total} blocks" if len(kept) == total else f"{len(kept)} of the {total} blocks"
        ]
        narrowed = []
        for index, name in enumerate(["attention heads", "hidden units"]):
            new, old = (
                sum(own[at][index] for at in kept) for own in (shape.widths, self.whole.widths)
            )
            narrowed += [f"{new / old:.0%} of their {name}"] if new < old else []
        parts += ["with " + " and ".join(narrowed)] if narrowed else []
        if folded := sum(shape.plan[at] > self.whole.plan[at] for at in kept):
            parts.append(f"{folded} of them reading a pooled text")
        return ", ".join(parts)

    def _visits(self, plan: Strides) -> Iterator[tuple[int, float, tuple[float, float]]]:
        """Yields each visit's unit, its overhead, and the work of its sublayers at full width."""
        width, before = self.config.width, 1
        visited = [at for at, unit in enumerate(self.units) for _ in range(unit.visits) if plan[at]]
        for number, at in enumerate(visited, 1):
            attention, mlp = self.config.stages[self.units[at].stage].parts
            queries = self._share(plan[at])
            keys = self._share(min(before, plan[at])) if self.encoder.query_only else queries
            if number == len(visited) and self.encoder.reads_first_only:
                queries = len(self.lengths) / sum(self.lengths)
            inner = math.prod(attention.shape) if isinstance(attention, Heads) else width
            scores = 2 * inner * self._length * queries * keys * (INT8_SCORES if self.int8 else 1)
            attending = attention.cost(width).macs * (queries + keys) / 2 + scores
            overhead = (INT8_OVERHEAD if self.int8 else OVERHEAD) * width * queries
            yield at, overhead, (attending, mlp.cost(width).macs * queries)
            before = plan[at]

    def _share(self, stride: int) -> float:
        """Returns the share of the sequence that is left at a stride."""
        return sum(self.encoder.states(one, stride) for one in self.lengths) / sum(self.lengths)
