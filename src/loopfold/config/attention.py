"""The configs of attention, and of the convolution that can take its place."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from loopfold.config.parts import AttentionPart, PartCost, Reach, require_routing
from loopfold.config.records import Between, Record, Share, Size, SizeOrZero, Weight
from loopfold.errors import require, require_range
from loopfold.registry import find

HEAD_SIZE = 64  # unless the heads are given

if TYPE_CHECKING:
    from loopfold.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class RotaryScaling(Record):
    """Llama 3's: pairs that turn few times in the first context are slowed, and fast ones not."""

    factor: Annotated[float, Between(1)] = 8.0
    context: Size = 8192
    low: Weight = 1.0  # with fewer turns than this, a pair is slowed by the whole factor
    high: Weight = 4.0  # with more, it is left alone

    def check(self) -> None:
        require(self.low < self.high, f"low ({self.low}) must be below high ({self.high})")


@dataclass(frozen=True, kw_only=True)
class LearnedNorm(Record):
    """An RMS norm of queries and of keys that has weights."""

    across_heads: bool = False  # as in OLMoE; Qwen3 normalises each head by itself
    eps: Share = 1e-6


@dataclass(frozen=True, kw_only=True)
class Heads(AttentionPart):
    """Attention with queries and keys. Its costs are those of dense attention."""

    heads: Size | None = None
    head_size: Size | None = None
    rotary: Share = 1.0  # the share of each head's channels that carries positions
    rotary_base: Annotated[float, Between(1)] = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    query_key_norm: bool = True
    dropout: Share = 0.0  # on the probabilities

    keeps_cache = True
    flags: ClassVar = {"heads": "heads"}

    def resolve(self, width: int) -> Self:
        heads = self.heads or max(1, round(width / (self.head_size or HEAD_SIZE)))
        return replace(self, heads=heads, head_size=self.head_size or max(2, width // heads))

    @property
    def shape(self) -> tuple[int, int]:
        """Heads and their size, once resolved."""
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
        """Those of `cost` that make a state's key and value."""
        return width * self.cached_numbers(width)

    def sequence_macs(self, width: int, reach: Reach) -> float:
        scores = 2 * math.prod(self.shape) * reach.tokens * reach.queries * reach.keys
        return scores + self.key_macs(width) * (reach.keys - reach.queries)

    def kept_scores(self, keys: float) -> float:
        return 3 * self.shape[0] * keys if self.dropout else 0  # a fused softmax keeps none


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    kind: Literal["dense"] = "dense"
    key_heads: Size | None = None  # fewer than heads shares each key and value among a group
    bias: bool = False
    learned_norm: LearnedNorm | None = None  # in place of query_key_norm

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

    def module_class(self) -> Any:
        return (
            find("nn.attention.softmax:NormedAttention")
            if self.learned_norm
            else super().module_class()
        )

    @property
    def norm_sizes(self) -> tuple[int, int]:
        """Of the learned norm of queries, and of keys."""
        heads, size = self.shape
        if self.learned_norm is None:
            return 0, 0
        return (
            (heads * size, self.cached_heads * size)
            if self.learned_norm.across_heads
            else (size, size)
        )

    def cost(self, width: int) -> PartCost:
        plain = super().cost(width)
        return plain._replace(parameters=plain.parameters + sum(self.norm_sizes))

    def changed(self, **values: Any) -> Self:
        """Keys that were one to a head stay so."""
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
    """Softmax attention over the nearest states."""

    kind: Literal["window"] = "window"
    span: Size = 4  # states that it reads on a side, its own among them

    label, stops_at_documents = "in a window", True
    flags: ClassVar = {"heads": "heads", "span": "span"}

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
    """MPNet's attention: each head adds a number for the distance. Training leaves those alone."""

    kind: Literal["distance-bias"] = "distance-bias"
    rotary: Share = 0.0
    query_key_norm: bool = False
    reach: Size = 128  # a greater distance counts as this

    can_be_causal = False
    has_bias = True


@dataclass(frozen=True, kw_only=True)
class StickBreaking(Heads):
    """Attention to the nearest key that matches, which needs no positions."""

    kind: Literal["stick-breaking"] = "stick-breaking"
    rotary: Share = 0.0
    query_key_norm: bool = False
    two_sided: bool = False  # an encoder sets it. A query then adds a term for left or for right
    matching_heads: SizeOrZero = 0  # that start by attending to like states, however far away

    label, stops_at_documents = "stick-breaking", True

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
        return 3 * self.shape[0] * min(keys, 256)  # off the kernel; longer rows are weighed again


@dataclass(frozen=True, kw_only=True)
class Relative(Heads):
    """Funnel's attention, whose scores have terms for distance and for token types."""

    kind: Literal["relative"] = "relative"
    rotary: Share = 0.0
    query_key_norm: bool = False
    sinusoid_dropout: Share = 0.0

    can_be_causal = False
    has_bias = True

    def check(self) -> None:
        require(not self.rotary, "relative attention takes no rotary positions")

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
    kind: Literal["switchhead"] = "switchhead"
    experts: Size = 4  # for each head
    active: Size = 1
    value_router: bool = True  # the authors' library has none when there is one expert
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

    def cost(self, width: int) -> PartCost:
        matrix, routers = width * math.prod(self.shape), 2 if self.value_router else 1
        always = 2 * matrix + routers * self.shape[0] * self.experts * width
        return (
            super()
            .cost(width)
            ._replace(
                parameters=always + 2 * self.experts * matrix,
                macs=always + 2 * self.active * matrix,
                expert_stack=self.experts * matrix,
            )
        )

    def key_macs(self, width: int) -> int:
        scores = self.shape[0] * self.experts if self.value_router else 0
        return width * ((1 + self.active) * math.prod(self.shape) + scores)


@dataclass(frozen=True, kw_only=True)
class Convolution(AttentionPart):
    """In a causal model, a short gated convolution in place of attention."""

    kind: Literal["convolution"] = "convolution"
    span: Annotated[int, Between(1, 256)] = 4  # states that it reads, its own among them

    label = "convolution"
    keeps_cache = stops_at_documents = True
    flags: ClassVar = {"span": "span"}

    def check_model(self, model: "ModelConfig") -> None:
        require(
            not model.encoder, "a convolution reads only earlier tokens, so it is not for encoders"
        )

    def cost(self, width: int) -> PartCost:
        return PartCost((2 * width + self.span) * width, 2 * width * width, 3 * width)
