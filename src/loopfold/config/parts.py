"""The config of each part of a stage. A size left as None is derived from the model's width."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from loopfold.config.layout import MAX_LOOPS
from loopfold.config.records import Record
from loopfold.errors import require, require_range

MAX_SIZE = 1 << 20  # of any one dimension
MAX_SPAN = 256

Injection = Literal["none", "add", "multiply", "linear"]
Placement = Literal["pre", "post", "peri"]
NormKind = Literal["rms", "layer"]
Pooling = Literal["mean", "max", "linear"]
LoopOrder = Literal["abcabc", "aabbcc"]


def _require_sizes(part: Record, *names: str) -> None:
    for name in names:
        require_range(name, getattr(part, name), 1, MAX_SIZE)


def _require_routing(part: "SwitchHead | SigmaMoE") -> None:
    _require_sizes(part, "experts", "active")
    if part.experts:
        require_range(f"of {part.experts} experts, the number active", part.active, 1, part.experts)
    require_range("expert_dropout", part.expert_dropout, 0, 1)
    require_range("balance", part.balance, 0)


@dataclass(frozen=True, kw_only=True)
class Heads(Record):
    """What all kinds of attention have in common."""

    heads: int | None = None
    head_size: int | None = None
    rotary: float = 1.0  # the share of each head's channels that carries positions
    rotary_base: float = 10_000.0
    query_key_norm: bool = True
    dropout: float = 0.0  # on the probabilities

    def check(self) -> None:
        require_range("dropout", self.dropout, 0, 1)
        _require_sizes(self, "heads", "head_size")
        require_range("rotary", self.rotary, 0, 1)
        require_range("rotary_base", self.rotary_base, 1)

    def resolve(self, width: int) -> Self:
        heads = self.heads or max(1, round(width / (self.head_size or 64)))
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


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    kind: Literal["dense"] = "dense"
    key_heads: int | None = None  # fewer than heads shares each key and value among a group
    bias: bool = False

    def check(self) -> None:
        super().check()
        _require_sizes(self, "key_heads")
        require(
            not (self.heads and self.key_heads) or self.heads % self.key_heads == 0,
            f"key_heads ({self.key_heads}) must divide heads ({self.heads})",
        )

    def resolve(self, width: int) -> Self:
        resolved = super().resolve(width)
        return replace(resolved, key_heads=resolved.cached_heads)

    @property
    def cached_heads(self) -> int:
        return self.key_heads or self.shape[0]


@dataclass(frozen=True, kw_only=True)
class Relative(Heads):
    """Funnel's attention, whose scores have terms for distance and for token types."""

    kind: Literal["relative"] = "relative"
    rotary: float = 0.0
    query_key_norm: bool = False
    sinusoid_dropout: float = 0.0

    def check(self) -> None:
        super().check()
        require(not self.rotary, "relative attention takes no rotary positions")
        require_range("sinusoid_dropout", self.sinusoid_dropout, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Neighbours(Heads):
    """The table learner's attention, in which a row's cells take the part of its position."""

    kind: Literal["neighbours"] = "neighbours"
    heads: int | None = 3  # those with a softmax
    linear_heads: int = 6
    head_size: int | None = 8
    rotary: float = 0.0
    query_key_norm: bool = False

    def check(self) -> None:
        super().check()
        _require_sizes(self, "linear_heads")
        require(
            not (self.rotary or self.query_key_norm or self.dropout),
            "attention between a table's rows takes no rotary, query_key_norm or dropout",
        )


@dataclass(frozen=True, kw_only=True)
class SwitchHead(Heads):
    kind: Literal["switchhead"] = "switchhead"
    experts: int = 4  # for each head
    active: int = 1
    value_router: bool = True  # the authors' library has none when there is one expert
    expert_dropout: float = 0.0
    balance: float = 0.001

    def check(self) -> None:
        super().check()
        _require_routing(self)
        require(self.value_router or self.experts == 1, "several experts need a value_router")


@dataclass(frozen=True, kw_only=True)
class Convolution(Record):
    """In a causal model, a short gated convolution in place of attention."""

    kind: Literal["convolution"] = "convolution"
    span: int = 4  # states that it reads, its own among them

    def check(self) -> None:
        require_range("span", self.span, 1, MAX_SPAN)

    def resolve(self, width: int) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class MLP(Record):
    kind: Literal["mlp"] = "mlp"
    hidden: int | None = None
    activation: Literal["relu2", "relu", "gelu", "gelu_tanh", "silu"] = "relu2"
    gated: bool = False
    bias: bool = False

    def check(self) -> None:
        _require_sizes(self, "hidden")

    def resolve(self, width: int) -> Self:
        return replace(self, hidden=self.hidden or (8 * width // 3 if self.gated else 4 * width))


@dataclass(frozen=True, kw_only=True)
class SigmaMoE(Record):
    kind: Literal["sigma-moe"] = "sigma-moe"
    experts: int | None = None
    active: int | None = None
    hidden: int | None = None  # of one expert
    expert_dropout: float = 0.0
    balance: float = 0.01

    def check(self) -> None:
        _require_sizes(self, "hidden")
        _require_routing(self)

    def resolve(self, width: int) -> Self:
        hidden = self.hidden or min(128, width)
        active = self.active or min(max(2, round(2 * width / hidden)), self.experts or MAX_SIZE)
        return replace(self, hidden=hidden, active=active, experts=self.experts or 8 * active)


@dataclass(frozen=True, kw_only=True)
class Norm(Record):
    kind: NormKind = "rms"
    placement: Placement | None = None  # peri in an expert stage, otherwise pre
    eps: float = 1e-5

    def check(self) -> None:
        require_range("eps", self.eps, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Loop(Record):
    """A pass is Z = norm(blocks(inject(Z, E) + positions)), where E is the stage's input."""

    inject: Injection | None = None  # add if there is a window or a draw, otherwise none
    order: LoopOrder = "abcabc"
    window: int | None = None  # only this many last passes keep gradients
    min_loops: int | None = None  # training draws the count from here to the written one
    norm: bool = False
    positions: int = 0  # rows of a learned table
    damping: float = 0.0  # the share of the old Z that a pass keeps

    def check(self) -> None:
        require_range("window", self.window, 1, MAX_LOOPS)
        require_range("min_loops", self.min_loops, 1, MAX_LOOPS)
        require_range("positions", self.positions, 0, MAX_SIZE)
        require(0 <= self.damping < 1, f"damping must be from 0 to below 1, not {self.damping}")
        require(
            not (self.window and self.inject == "none"),
            "a gradient window needs injection, or earlier stages get no gradient; use inject add",
        )
        extras = self.window, self.min_loops, self.norm, self.positions, self.damping
        require(
            self.order == "abcabc" or not (any(extras) or self.inject not in (None, "none")),
            "the aabbcc order has no passes, so it takes no injection, window, drawn loops, "
            "damping, pass norm or pass positions",
        )

    def resolve(self) -> Self:
        default: Injection = "add" if self.window or self.min_loops else "none"
        return replace(self, inject=self.inject or default)


@dataclass(frozen=True, kw_only=True)
class StageConfig(Record):
    attention: Attention | Relative | SwitchHead | Neighbours | Convolution | None = None
    feed_forward: MLP | SigmaMoE | None = None
    norm: Norm = Norm()
    loop: Loop = Loop()
    pool: Pooling = "mean"  # of the fold that leads into this stage
    dropout: float = 0.0
    shares: int | None = None  # the index of an earlier stage whose blocks this one runs

    def check(self) -> None:
        require_range("dropout", self.dropout, 0, 1)

    def resolve(self, width: int, experts: bool) -> Self:
        attention = self.attention or (SwitchHead() if experts else Attention())
        feed_forward = self.feed_forward or (SigmaMoE() if experts else MLP())
        require(
            experts == (isinstance(attention, SwitchHead) or isinstance(feed_forward, SigmaMoE)),
            "a stage has SwitchHead or SigmaMoE parts exactly when the layout marks it with e",
        )
        default: Placement = "peri" if experts else "pre"
        return replace(
            self,
            attention=attention.resolve(width),
            feed_forward=feed_forward.resolve(width),
            norm=replace(self.norm, placement=self.norm.placement or default),
            loop=self.loop.resolve(),
        )

    @property
    def normalises_feed_forward(self) -> bool:
        """Peri-layernorm feeds only routers and softmaxes, and a dense MLP has neither."""
        return self.norm.placement != "peri" or isinstance(self.feed_forward, SigmaMoE)
