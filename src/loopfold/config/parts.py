"""The base classes of a block's attention and feed-forward configs, and their registration.

A part is a config and the torch module that it builds. A config imports its module only when it is
built, so that planning a model needs no torch.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

from loopfold.config.records import Record, Size
from loopfold.errors import require, require_range, suggest
from loopfold.user_code import OWN_PARTS

if TYPE_CHECKING:
    from torch import nn

    from loopfold.config.model import ModelConfig
    from loopfold.nn.layers import InitScales

SOFTMAX = "softmax"  # as --attention: dense, or SwitchHead in a stage with e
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
    """The config of one half of a block. A size left as None is derived from the model's width."""

    kind: str  # its name in flags and in a stored config

    has_experts: ClassVar[bool] = False  # if so, its stage is written with e
    flags: ClassVar[Mapping[str, str]] = {}  # by field: the model option that overrides it

    @classmethod
    def class_for(cls, data: dict[str, Any]) -> type:
        return part_named(data.get("kind"))

    def build(self, width: int, scales: "InitScales") -> Any:
        """Returns a new torch module for this config."""
        owner, is_own = part_named(self.kind), self.kind in OWN_PARTS
        # A notebook cell that is run again makes a new class, and earlier configs keep the old one.
        is_redefined = is_own and type(self).__qualname__ == owner.__qualname__
        require(
            isinstance(self, owner) or is_redefined,
            f"{type(self).__name__} has the kind of another part; give it one of its own",
        )
        module = OWN_PARTS[self.kind][1] if is_own else self.module_class()
        return module(width, self, scales)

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
        from loopfold.nn.module_tools import counted_cost

        return counted_cost(self, width)


@dataclass(frozen=True, kw_only=True)
class AttentionPart(Part):
    """The base of configs for whatever mixes the states of a sequence.

    Its module's `forward` takes `queries, keys, values, scope`, where the first three are
    [batch, sequence, width]. It returns what is added to the state, and a dict of routes.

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

    def kept_scores(self, keys: float) -> float:
        """Returns how many attention scores a query keeps for the backward pass."""
        return 0


@dataclass(frozen=True, kw_only=True)
class FeedForwardPart(Part):
    """The base of configs for whatever transforms each state by itself.

    Its module's `forward` takes `routing, x, scope`, where the first two are
    [batch, sequence, width]. It returns what is added to the state, and a dict of routes.

    Attributes:
        kind: Its name in `--feed-forward` and in a stored config.
        hidden: The width of its hidden layer, or with experts that of each expert.
    """

    hidden: Size | None = None


def require_routing(experts: int | None, active: int | None) -> None:
    """Refuses more active experts than there are."""
    if experts:
        require_range(f"of {experts} experts, the number active", active, 1, experts)


@functools.cache
def built_in_parts() -> dict[str, type[Part]]:
    """Returns loopfold's own config classes by their kinds. To add a part, list it here."""
    from loopfold.config import attention, feed_forward  # which import this module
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

    `config` is a frozen, keyword-only dataclass that extends `AttentionPart`, `Heads` or
    `FeedForwardPart`, with a field such as `kind: str = "mine"`. The module is built as
    `module(width, config, scales)`. Registering a kind again replaces it, unless it is built in.

        @loopfold.register_part(Sine)
        class SineLayer(torch.nn.Module): ...
    """
    require(
        isinstance(config, type) and issubclass(config, AttentionPart | FeedForwardPart),
        "register_part takes a subclass of AttentionPart, Heads or FeedForwardPart",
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
