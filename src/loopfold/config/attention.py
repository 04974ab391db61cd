"""The configs of attention, and of the convolution that can take its place."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from loopfold.config.parts import AttentionPart, PartCost, Reach, require_routing
from loopfold.config.records import Between, Record, Share, Size, SizeOrZero, Weight
from loopfold.errors import require, require_range

if TYPE_CHECKING:
    from torch import nn

    from loopfold.config.model import ModelConfig

HEAD_SIZE = 64  # unless the heads are given


@dataclass(frozen=True, kw_only=True)
class RotaryScaling(Record):
    """Llama 3's scaling of rotary positions, which slows the pairs of channels that turn slowly.

    Attributes:
        factor: How many times slower those pairs turn.
        context: The context before it was extended, over which a pair's turns are counted.
        low: A pair with fewer turns than this is slowed by the whole factor.
        high: A pair with more turns than this is left alone.
    """

    factor: Annotated[float, Between(1)] = 8.0
    context: Size = 8192
    low: Weight = 1.0
    high: Weight = 4.0

    def check(self) -> None:
        require(self.low < self.high, f"low ({self.low}) must be below high ({self.high})")


@dataclass(frozen=True, kw_only=True)
class LearnedNorm(Record):
    """An RMS norm with learned weights, for queries and for keys."""

    across_heads: bool = False  # as in OLMoE; Qwen3 normalises each head by itself
    eps: Share = 1e-6


@dataclass(frozen=True, kw_only=True)
class Heads(AttentionPart):
    """The base of configs for multi-head attention. Its costs are those of dense attention.

    Attributes:
        heads: The number of heads. By default the width over the head size, or over 64.
        head_size: The channels in a head. By default the width over the heads.
        rotary: The share of each head's channels that carries rotary positions.
        rotary_base: The base of their frequencies.
        rotary_scaling: Llama 3's scaling of them, as a dict of `factor`, `context`, `low`, `high`.
        query_key_norm: Whether queries and keys get an RMS norm without weights.
        dropout: Dropout on the attention probabilities.
    """

    heads: Size | None = None
    head_size: Size | None = None
    rotary: Share = 1.0
    rotary_base: Annotated[float, Between(1)] = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    query_key_norm: bool = True
    dropout: Share = 0.0

    keeps_cache = True
    flags: ClassVar = {"heads": "heads"}

    def resolve(self, width: int) -> Self:
        heads = self.heads or max(1, round(width / (self.head_size or HEAD_SIZE)))
        return replace(self, heads=heads, head_size=self.head_size or max(2, width // heads))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of heads and their size, once the config is resolved."""
        assert self.heads and self.head_size
        return self.heads, self.head_size

    @property
    def cached_heads(self) -> int:
        return self.shape[0]

    @property
    def rotated_pairs(self) -> int:
        return int(self.shape[1] * self.rotary) // 2

    @property
    def has_bias(self) -> bool:
        return False

    def cost(self, width: int) -> PartCost:
        inner, keys_and_values = math.prod(self.shape), self.cached_numbers(width)
        weights = width * (2 * inner + keys_and_values)
        biases = inner + keys_and_values + width if self.has_bias else 0
        return PartCost(weights + biases, weights, (6 if self.query_key_norm else 4) * inner)

    def cached_numbers(self, width: int) -> int:
        return 2 * self.cached_heads * self.shape[1]

    def key_macs(self, width: int) -> int:
        """Returns the multiply-adds that make one state's key and value."""
        return width * self.cached_numbers(width)

    def sequence_macs(self, width: int, reach: Reach) -> float:
        scores = 2 * math.prod(self.shape) * reach.tokens * reach.queries * reach.keys
        return scores + self.key_macs(width) * (reach.keys - reach.queries)

    def kept_scores(self, keys: float) -> float:
        return 3 * self.shape[0] * keys if self.dropout else 0  # a fused softmax keeps none


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    """Ordinary softmax attention, which is the default. It also has the fields of `Heads`.

    Attributes:
        key_heads: The heads of keys and values. Fewer than `heads` gives grouped-query attention.
        bias: Whether the projections have biases.
        learned_norm: A norm with weights in place of `query_key_norm`, as a dict of `across_heads`
            and `eps`.
    """

    kind: Literal["dense"] = "dense"
    key_heads: Size | None = None
    bias: bool = False
    learned_norm: LearnedNorm | None = None

    stops_at_documents = True
    flags: ClassVar = {"heads": "heads", "key_heads": "heads"}

    def check(self) -> None:
        require(
            not (self.heads and self.key_heads) or self.heads % self.key_heads == 0,
            f"key_heads ({self.key_heads}) must divide heads ({self.heads})",
        )
        require(
            not (self.learned_norm and self.query_key_norm),
            "a learned_norm replaces query_key_norm; set that to false",
        )

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.softmax import DenseAttention, NormedAttention

        return NormedAttention if self.learned_norm else DenseAttention

    @property
    def norm_sizes(self) -> tuple[int, int]:
        """The number of weights in the learned norm of queries, and in that of keys."""
        heads, size = self.shape
        if self.learned_norm is None:
            return 0, 0
        if self.learned_norm.across_heads:
            return heads * size, self.cached_heads * size
        return size, size

    def cost(self, width: int) -> PartCost:
        plain = super().cost(width)
        return plain._replace(parameters=plain.parameters + sum(self.norm_sizes))

    def changed(self, **values: Any) -> Self:
        """Lets `key_heads` follow a new number of heads, if the two were equal."""
        follows = "heads" in values and self.key_heads == self.heads
        return super().changed(**({"key_heads": None} | values if follows else values))

    def resolve(self, width: int) -> Self:
        resolved = super().resolve(width)
        return replace(resolved, key_heads=resolved.cached_heads)

    @property
    def cached_heads(self) -> int:
        return self.key_heads or self.shape[0]

    @property
    def has_bias(self) -> bool:
        return self.bias


@dataclass(frozen=True, kw_only=True)
class Window(Heads):
    """Softmax attention over the nearest states only. It also has the fields of `Heads`.

    Attributes:
        span: How many states a query reads on a side, counting its own.
    """

    kind: Literal["window"] = "window"
    span: Size = 4

    label, stops_at_documents = "in a window", True
    flags: ClassVar = {"heads": "heads", "span": "span"}

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.softmax import WindowAttention

        return WindowAttention

    def sequence_macs(self, width: int, reach: Reach) -> float:
        keys = reach.tokens * reach.keys
        unread = 2 * math.prod(self.shape) * reach.queries * (keys - self._scored(keys))
        return super().sequence_macs(width, reach) - unread

    def kept_scores(self, keys: float) -> float:
        return super().kept_scores(self._scored(keys))

    def _scored(self, keys: float) -> float:
        """Queries go in chunks of about 64, and each scores all the keys that its chunk reads."""
        return min(keys, 64 + 2 * self.span)


@dataclass(frozen=True, kw_only=True)
class DistanceBias(Heads):
    """MPNet's attention, in which each head adds a bias by distance. The biases are not trained."""

    kind: Literal["distance-bias"] = "distance-bias"
    rotary: Share = 0.0
    query_key_norm: bool = False
    reach: Size = 128  # a greater distance counts as this

    can_be_causal = False
    has_bias = True

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.softmax import DistanceBiasAttention

        return DistanceBiasAttention


@dataclass(frozen=True, kw_only=True)
class StickBreaking(Heads):
    """Attention to the nearest key that matches, which needs no positions.

    It also has the fields of `Heads`.

    Attributes:
        two_sided: Whether a query adds a term for left and one for right. An encoder sets it.
        matching_heads: How many of an encoder's heads start by attending to states like their own,
            however far away.
    """

    kind: Literal["stick-breaking"] = "stick-breaking"
    rotary: Share = 0.0
    query_key_norm: bool = False
    two_sided: bool = False
    matching_heads: SizeOrZero = 0

    label, stops_at_documents = "stick-breaking", True

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.stick_breaking import StickBreakingAttention

        return StickBreakingAttention

    def for_encoder(self) -> Self:
        return replace(self, two_sided=True)

    def check_model(self, model: "ModelConfig") -> None:
        require(model.encoder or not self.two_sided, "two-sided attention is for encoders")
        require(self.two_sided or not self.matching_heads, "matching heads are for encoders")
        require_range("matching_heads", self.matching_heads, 0, self.shape[0])

    def cost(self, width: int) -> PartCost:
        dense, sides = super().cost(width), 2 * self.shape[0] if self.two_sided else 0
        return dense._replace(
            parameters=dense.parameters + (width + 1) * sides, macs=dense.macs + width * sides
        )

    def kept_scores(self, keys: float) -> float:
        # This is without the kernel. The weights of longer rows are computed again, and not kept.
        return 3 * self.shape[0] * min(keys, 256)


Line = Literal["row", "column", "box"]


@dataclass(frozen=True, kw_only=True)
class Grid(Heads):
    """Attention to a cell's neighbours in a grid, with a learned bias for each offset and head.

    Its cost is linear in the cells. It also has the fields of `Heads`, and is for encoders.

    Attributes:
        span: How many cells a query reads in each direction, counting its own.
        axes: 2 for a grid, or 1 for a sequence.
        diagonals: Whether it reads the whole square around a cell, and not only a cross.
        lines: What each of the first heads reads instead: the cell's "row", "column" or "box". A
            box is as in Sudoku, with as many cells as the grid has columns.
    """

    kind: Literal["grid"] = "grid"
    rotary: Share = 0.0
    query_key_norm: bool = False
    span: Annotated[int, Between(2, 16)] = 2
    axes: Annotated[int, Between(1, 2)] = 2
    diagonals: bool = False
    lines: tuple[Line, ...] = ()

    label, can_be_causal = "on a grid", False
    flags: ClassVar = {"heads": "heads", "span": "span"}

    def check(self) -> None:
        require(not self.dropout, "attention on a grid takes no dropout")

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.grid import GridAttention

        return GridAttention

    def check_model(self, model: "ModelConfig") -> None:
        is_flat = all(shape.stride == 1 for shape in model.shapes)
        require(is_flat, f"attention on a grid takes no folds, and {model.layout!r} has some")
        require_range(f"with {len(self.lines)} lines, heads", self.shape[0], len(self.lines))

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """The rows and columns from a cell to each that it reads, the nearest first."""
        steps = range(1 - self.span, self.span)
        square = product(steps if self.axes == 2 else [0], steps)
        read = (pair for pair in square if self.diagonals or 0 in pair)
        return sorted(read, key=lambda pair: math.hypot(*pair))

    def cost(self, width: int) -> PartCost:
        dense, biases = super().cost(width), (self.shape[0] - len(self.lines)) * len(self.offsets)
        return dense._replace(parameters=dense.parameters + biases)

    def sequence_macs(self, width: int, reach: Reach) -> float:
        return 2 * self.shape[1] * self._read(reach.tokens)

    def kept_scores(self, keys: float) -> float:
        return (
            2 * (self.shape[1] + 1) * self._read(keys)
        )  # without the kernel, with keys and values

    def _read(self, cells: float) -> float:
        """Returns the keys of all of a query's heads, in a square grid."""
        lines = len(self.lines)
        return (self.shape[0] - lines) * len(self.offsets) + lines * math.isqrt(int(cells))


def box_of(columns: int) -> tuple[int, int]:
    """Returns the rows and columns of Sudoku's box: the nearest to a square with so many cells."""
    rows = max(n for n in range(1, math.isqrt(columns) + 1) if columns % n == 0)
    return rows, columns // rows


@dataclass(frozen=True, kw_only=True)
class Relative(Heads):
    """Funnel-Transformer's attention for encoders, which scores distances and token types too.

    It also has the fields of `Heads`, but takes no rotary positions.

    Attributes:
        sinusoid_dropout: Dropout on the sinusoids that encode the distances.
    """

    kind: Literal["relative"] = "relative"
    rotary: Share = 0.0
    query_key_norm: bool = False
    sinusoid_dropout: Share = 0.0

    can_be_causal = False
    has_bias = True

    def check(self) -> None:
        require(not self.rotary, "relative attention takes no rotary positions")

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.relative import RelativeAttention

        return RelativeAttention

    def cost(self, width: int) -> PartCost:
        inner = math.prod(self.shape)
        macs = (4 * width + 2) * inner  # with two products for the token types
        return PartCost((5 * width + 7) * inner + width, macs, 10 * inner)

    def sequence_macs(self, width: int, reach: Reach) -> float:
        distances = reach.ratio * reach.queries + reach.keys
        by_distance = math.prod(self.shape) * distances * (width + reach.tokens * reach.queries)
        return super().sequence_macs(width, reach) + by_distance

    def kept_scores(self, keys: float) -> float:
        return 3 * self.shape[0] * keys


@dataclass(frozen=True, kw_only=True)
class SwitchHead(Heads):
    """Attention whose value and output projections are mixtures of experts, as in MoEUT.

    It is the default in a stage with e, and also has the fields of `Heads`.

    Attributes:
        experts: The number of experts for each head.
        active: How many of them a token uses.
        value_router: Whether values have a router. The authors' code has none with one expert.
        expert_dropout: The chance that an expert is barred from a token in training.
        balance: The weight of the load-balancing loss.
    """

    kind: Literal["switchhead"] = "switchhead"
    experts: Size = 4
    active: Size = 1
    value_router: bool = True
    expert_dropout: Share = 0.0
    balance: Weight = 0.001

    has_experts = stops_at_documents = True
    weighting = "sigmoid"
    flags: ClassVar = {
        "heads": "heads",
        "experts": "attention_experts",
        "active": "attention_active",
        "expert_dropout": "expert_dropout",
    }

    def check(self) -> None:
        require_routing(self.experts, self.active)
        require(self.value_router or self.experts == 1, "several experts need a value_router")

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.softmax import SwitchHeadAttention

        return SwitchHeadAttention

    def cost(self, width: int) -> PartCost:
        matrix, routers = width * math.prod(self.shape), 2 if self.value_router else 1
        always = 2 * matrix + routers * self.shape[0] * self.experts * width
        return PartCost(
            parameters=always + 2 * self.experts * matrix,
            macs=always + 2 * self.active * matrix,
            activations=super().cost(width).activations,
            expert_stack=self.experts * matrix,
        )

    def key_macs(self, width: int) -> int:
        scores = self.shape[0] * self.experts if self.value_router else 0
        return width * ((1 + self.active) * math.prod(self.shape) + scores)


@dataclass(frozen=True, kw_only=True)
class Convolution(AttentionPart):
    """A short gated convolution that takes the place of attention in a causal model.

    Attributes:
        span: How many states it reads, counting its own.
    """

    kind: Literal["convolution"] = "convolution"
    span: Annotated[int, Between(1, 256)] = 4

    label = "convolution"
    keeps_cache = stops_at_documents = True
    flags: ClassVar = {"span": "span"}

    def module_class(self) -> "type[nn.Module]":
        from loopfold.nn.attention.convolution import GatedConvolution

        return GatedConvolution

    def check_model(self, model: "ModelConfig") -> None:
        require(
            not model.encoder, "a convolution reads only earlier tokens, so it is not for encoders"
        )

    def cost(self, width: int) -> PartCost:
        return PartCost((2 * width + self.span) * width, 2 * width * width, 3 * width)
