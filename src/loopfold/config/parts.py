"""The base classes of the configs of sublayers, loops, folds and halting, and their registration.

A part is a config and the torch module that it builds. A config imports its module only when it is
built, so that planning a model needs no torch.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args

from loopfold.config.records import Record, Size, Weight
from loopfold.errors import require, require_range, suggest
from loopfold.user_code import OWN_PARTS

if TYPE_CHECKING:
    from torch import nn

    from loopfold.config.model import ModelConfig
    from loopfold.nn.layers import InitScales

SOFTMAX = "softmax"  # as --attention: dense, or SwitchHead in a stage with e
Pooling = Literal["mean", "max", "linear", "attention"]
M = TypeVar("M", bound=type)


class PartCost(NamedTuple):
    """What one part of a block costs.

    Attributes:
        parameters: Its number of parameters.
        macs: Its multiply-adds for one state.
        activations: The numbers that it keeps for the backward pass, for one state.
        expert_stack: The parameters in each of its two stacks of experts, if it has any.
    """

    parameters: int
    macs: int
    activations: int
    expert_stack: int = 0


class Reach(NamedTuple):
    """How many queries and keys one visit of attention has."""

    tokens: int  # in the input sequence
    queries: float  # states for each of those tokens
    keys: float  # likewise; more than the queries if it reads the states from before a pool
    ratio: int  # of the queries' stride to the keys'


@dataclass(frozen=True, kw_only=True)
class Part(Record):
    """The config of a module that can be replaced. A size left as None follows from the width."""

    kind: str  # its name in flags and in a stored config

    has_experts: ClassVar[bool] = False  # if so, its stage is written with e
    flags: ClassVar[Mapping[str, str]] = {}  # by field: the model option that overrides it
    usual_kind: ClassVar[str | None] = None  # of a config that names none

    @classmethod
    def class_for(cls, data: dict[str, Any]) -> type:
        return part_named(data.get("kind", cls.usual_kind))

    @classmethod
    def from_user(cls, kind: Any, name: str) -> Any:
        """Returns the default config of a kind that is given by its name."""
        require(isinstance(kind, str), f"{name} must be a {cls.__name__}, not {kind!r:.60}")
        require(issubclass(found := part_named(kind), cls), f"{kind} is not a kind for {name}")
        return found()

    @property
    def is_own(self) -> bool:
        """Whether it is a user's part, and not one of loopfold's."""
        return self.kind in OWN_PARTS

    def build(self, width: int, scales: "InitScales", *ratio: int) -> Any:
        """Returns a new torch module for this config. That of a fold takes its `ratio` too."""
        owner, is_own = part_named(self.kind), self.is_own
        # A notebook cell that is run again makes a new class, and earlier configs keep the old one.
        is_redefined = is_own and type(self).__qualname__ == owner.__qualname__
        require(
            isinstance(self, owner) or is_redefined,
            f"{type(self).__name__} has the kind of another part; give it one of its own",
        )
        module = OWN_PARTS[self.kind][1] if is_own else self.module_class()
        return module(width, self, scales, *ratio)

    def module_class(self) -> "type[nn.Module]":
        """Imports a built-in part's module. A part of your own has it from `register_part`."""
        raise NotImplementedError

    def resolve(self, width: int) -> Self:
        """Returns the config with the sizes that were left open filled in."""
        return self

    def check_model(self, model: "ModelConfig") -> None:
        """Raises a `LoopfoldError` if it cannot be a part of this model."""

    def cost(self, width: int) -> PartCost:
        """Returns its cost. By default, each state meets each of the module's matrices once."""
        from loopfold.nn.counting import guessed_cost

        return guessed_cost(self, width)

    def planned(self, width: int) -> PartCost:
        """Returns its `cost`. A user's part that gives none has it counted by running."""
        if not self._is_counted("cost"):
            return self.cost(width)
        parameters, macs, *_ = self.measured(width)
        return self.cost(width)._replace(parameters=parameters, macs=macs)

    def measured(self, width: int, size: int = 1) -> PartCost:
        """Runs a user's part at a `size`: a length, a loop's passes or a fold's ratio."""
        from loopfold.nn.counting import measured_cost

        return measured_cost(self, OWN_PARTS[self.kind][1], width, size)

    def _is_counted(self, method: str) -> bool:
        return self.is_own and getattr(type(self), method).__module__.startswith("loopfold.")


@dataclass(frozen=True, kw_only=True)
class AttentionPart(Part):
    """The base of configs for whatever mixes the states of a sequence.

    Its module's `forward` takes `queries, keys, values, scope`, where the first three are
    [batch, sequence, width]. It returns what is added to the state, and a dict that may hold a
    `loss` and figures for the log.

    Attributes:
        kind: Its name in `--attention` and in a stored config.
        label: A class variable, with its name in a layout's diagram.
        can_be_causal: A class variable. If false, it is for encoders only.
        keeps_cache: A class variable. If false, decoding runs it on the whole text at each token.
        stops_at_documents: A class variable, true if it honours `scope.queries.begins`.
    """

    label: ClassVar[str] = ""
    can_be_causal: ClassVar[bool] = True
    keeps_cache: ClassVar[bool] = False
    stops_at_documents: ClassVar[bool] = False

    def for_encoder(self) -> Self:
        """Returns the config for a model whose tokens see both ways."""
        return self

    def cached_numbers(self, width: int) -> int:
        """Returns how many numbers decoding keeps for each state."""
        return width if self.keeps_cache else 2 * width

    def sequence_macs(self, width: int, reach: Reach) -> float:
        """Returns the multiply-adds for each token that depend on the sequence's length."""
        return 0

    def planned_sequence_macs(self, width: int, reach: Reach) -> float:
        """Returns its `sequence_macs`. A user's part that gives none has them measured."""
        if not self._is_counted("sequence_macs"):
            return self.sequence_macs(width, reach)
        whole = self.measured(width, math.ceil(reach.tokens * reach.keys)).macs
        return max(0, whole - self.planned(width).macs) * reach.queries

    def kept_scores(self, keys: float) -> float:
        """Returns how many attention scores a query keeps for the backward pass."""
        return 0


@dataclass(frozen=True, kw_only=True)
class FeedForwardPart(Part):
    """The base of configs for whatever transforms each state by itself.

    Its module's `forward` takes `routing, x, scope`, where the first two are
    [batch, sequence, width]. It returns what is added to the state, and a dict that may hold a
    `loss` and figures for the log.

    Attributes:
        kind: Its name in `--feed-forward` and in a stored config.
        hidden: The width of its hidden layer, or with experts that of each expert.
    """

    hidden: Size | None = None


@dataclass(frozen=True, kw_only=True)
class LoopPart(Part):
    """The base of configs for what happens between a loop's passes. Its module is a `LoopModule`.

    Attributes:
        kind: Its name in `--loop-part` and in a stored config.
    """


@dataclass(frozen=True, kw_only=True)
class HaltingPart(Part):
    """The base of configs for rules that end a loop, under `loops="auto"`.

    Its module's `forward` takes `before, after, number`: the states [batch, sequence, width] on
    both sides of a pass, and that pass's number from 0. It returns each state's log-odds of
    stopping now, or a boolean, as [batch, sequence], and a dict of a `loss` and figures, if any.

    Attributes:
        kind: Its name in `--halting` and in a stored config.
        entropy: The weight of a reward for spreading the chance of stopping over the passes.
            Without it, the last pass takes all.
        weighs_losses: A class variable. If true, training weighs each pass's loss by the chance of
            stopping there, which needs a last stage. If false, it learns only from its own `loss`.
    """

    entropy: Weight = 0.05

    weighs_losses: ClassVar[bool] = True
    usual_kind = "halting-gate"


@dataclass(frozen=True, kw_only=True)
class FoldPart(Part):
    """The base of `PoolPart` and `UnpoolPart`, whose modules also take the fold's `ratio`."""

    @classmethod
    def from_user(cls, kind: Any, name: str) -> Any:
        known = [*get_args(Pooling), *(k for k in OWN_PARTS if issubclass(OWN_PARTS[k][0], cls))]
        require(kind in known, f"unknown {name} {kind!r:.40}; {suggest(str(kind), known)}")
        return super().from_user(kind, name)


@dataclass(frozen=True, kw_only=True)
class PoolPart(FoldPart):
    """The base of configs for pooling.

    Its module is built as `module(width, config, scales, ratio)`. `forward` takes `windows`
    [batch, windows, ratio, width] and `real` [batch, windows, ratio], which is false for the zeros
    that fill a short window. It returns [batch, windows, width], and a dict of a `loss` and
    figures, if any.

    Attributes:
        kind: Its name in `--pool` and in a stored config.
    """


@dataclass(frozen=True, kw_only=True)
class UnpoolPart(FoldPart):
    """The base of configs for unpooling. Its module is built as a `PoolPart`'s is.

    `forward` takes coarse states [batch, windows, width]. It returns the fine ones as
    [batch, windows, ratio, width], and a dict of a `loss` and figures, if any.

    Attributes:
        kind: Its name in `--unpool` and in a stored config.
    """


PART_BASES = AttentionPart, FeedForwardPart, LoopPart, HaltingPart, PoolPart, UnpoolPart


def require_routing(experts: int | None, active: int | None) -> None:
    """Refuses more active experts than there are."""
    if experts:
        require_range(f"of {experts} experts, the number active", active, 1, experts)


@functools.cache
def built_in_parts() -> dict[str, type[Part]]:
    """Returns loopfold's own config classes by their kinds. To add a part, list it here."""
    from loopfold.config import attention, feed_forward, stage  # which import this module
    from loopfold.icl.config import CellAttention, CellMLP
    from loopfold.tabular.config import Neighbours

    parts: list[Any] = [
        attention.Attention,
        attention.SwitchHead,
        attention.Window,
        attention.StickBreaking,
        attention.DistanceBias,
        attention.Relative,
        attention.Convolution,
        attention.Grid,
        Neighbours,
        CellAttention,
        CellMLP,
        feed_forward.MLP,
        feed_forward.SigmaMoE,
        feed_forward.SoftmaxMoE,
        stage.HaltingGate,
    ]
    return {part.kind: part for part in parts}


def part_named(kind: Any) -> Any:
    """Returns the config class of a built-in or registered kind."""
    known = [*built_in_parts(), *OWN_PARTS]
    require(
        kind in known,
        f"unknown kind of part {kind!r:.40}; if it is your own, give its file in --plugin, or in "
        f"Python import that first. Otherwise, {suggest(str(kind), known)}",
    )
    return OWN_PARTS[kind][0] if kind in OWN_PARTS else built_in_parts()[kind]


def register_part(config: type[Part]) -> Callable[[M], M]:
    """Returns a class decorator that makes a torch module the one that `config` builds.

    `config` is a frozen, keyword-only dataclass that extends `AttentionPart`, `Heads`,
    `FeedForwardPart`, `LoopPart`, `HaltingPart`, `PoolPart` or `UnpoolPart`, with a field such as
    `kind: str = "mine"`. The module is built as `module(width, config, scales)`. Registering a kind
    again replaces it, unless it is built in.

        @loopfold.register_part(Sine)
        class SineLayer(torch.nn.Module): ...
    """
    require(
        isinstance(config, type) and issubclass(config, PART_BASES),
        f"register_part takes a subclass of {', '.join(base.__name__ for base in PART_BASES)}",
    )
    kind = getattr(config, "kind", "")
    require(
        "__dataclass_fields__" in vars(config) and "kind" in config.__annotations__,
        f'{config.__name__} must be a frozen dataclass with a field such as kind: str = "mine"',
    )
    require(
        isinstance(kind, str) and re.fullmatch("[a-z][a-z0-9_-]*", kind),
        f"the kind of {config.__name__} must default to a name in lower case, not {kind!r}",
    )
    require(
        kind not in (*built_in_parts(), SOFTMAX),
        f"the kind {kind!r} is registered already, by loopfold; choose another name",
    )

    def register(module: M) -> M:
        OWN_PARTS[kind] = config, module
        return module

    return register
