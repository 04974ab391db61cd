"""What the config of any attention or feed-forward module tells the rest of the library."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

from loopfold.config.records import Record, Size
from loopfold.errors import require, require_range, suggest
from loopfold.registry import OWN_PARTS, PARTS, find

if TYPE_CHECKING:
    from loopfold.config.model import ModelConfig


SOFTMAX = "softmax"  # as --attention: dense, or SwitchHead in a stage with e
M = TypeVar("M", bound=type)


class PartCost(NamedTuple):
    parameters: int
    macs: int  # multiply-adds for one state
    activations: int  # numbers that one state keeps for the backward pass
    expert_stack: int = 0  # parameters in each of its two stacks of experts, if it has any


class Reach(NamedTuple):
    """What one visit of attention spans."""

    tokens: int  # in the input sequence
    queries: float  # states for each of those tokens
    keys: float  # likewise; more than the queries if it reads the states from before a pool
    ratio: int  # of the queries' stride to the keys'


@dataclass(frozen=True, kw_only=True)
class Part(Record):
    """A size left as None is derived from the model's width."""

    kind: str  # its name in the registry, and in a stored config

    has_experts: ClassVar[bool] = False  # if so, its stage is written with e
    flags: ClassVar[Mapping[str, str]] = {}  # by field: the model option that overrides it

    @classmethod
    def class_for(cls, data: dict[str, Any]) -> type:
        return part_named(data.get("kind"))

    def module_class(self) -> Any:
        require(
            isinstance(self, part_named(self.kind)),
            f"{type(self).__name__} has the kind of another part; give it one of its own",
        )
        return OWN_PARTS[self.kind][1] if self.kind in OWN_PARTS else find(PARTS[self.kind][1])

    def build(self, width: int, scales: Any) -> Any:
        """Its torch module."""
        return self.module_class()(width, self, scales)

    def resolve(self, width: int) -> Self:
        """Fills in the sizes that were left open."""
        return self

    def check_model(self, model: "ModelConfig") -> None:
        """Refuses a model that it cannot be a part of."""

    def cost(self, width: int) -> PartCost:
        """Unless a part says otherwise, each state is taken to meet each of its matrices once."""
        return find("nn.module_tools:counted_cost")(self, width)


@dataclass(frozen=True, kw_only=True)
class AttentionPart(Part):
    """Whatever mixes the states of a sequence."""

    label: ClassVar[str] = ""  # in a layout's diagram
    can_be_causal: ClassVar[bool] = True
    keeps_cache: ClassVar[bool] = False  # if not, decoding runs it on the whole text at each token
    stops_at_documents: ClassVar[bool] = False  # whether it honours `scope.queries.begins`

    def for_encoder(self) -> Self:
        """As it is in a model whose tokens see both ways."""
        return self

    def cached_numbers(self, width: int) -> int:
        """What decoding keeps of each state."""
        return width if self.keeps_cache else 2 * width

    def sequence_macs(self, width: int, reach: Reach) -> float:
        """For each token, the multiply-adds that are not counted in `cost`."""
        return 0

    def kept_scores(self, keys: float) -> float:
        """The attention scores that a query keeps for the backward pass."""
        return 0


@dataclass(frozen=True, kw_only=True)
class FeedForwardPart(Part):
    hidden: Size | None = None  # with experts, the hidden width of each


def require_routing(experts: int | None, active: int | None) -> None:
    if experts:
        require_range(f"of {experts} experts, the number active", active, 1, experts)


def part_named(kind: Any) -> Any:
    """The config class of a kind."""
    known = [*PARTS, *OWN_PARTS]
    require(
        kind in known,
        f"unknown kind of part {kind!r:.40}; if it is your own, give its file in --plugin, or in "
        f"Python import that first. Otherwise, {suggest(str(kind), known)}",
    )
    return OWN_PARTS[kind][0] if kind in OWN_PARTS else find(PARTS[kind][0])


def register_part(config: Any) -> Callable[[M], M]:
    """Decorates the module that a config of your own builds, as `module(width, config, scales)`."""
    require(
        isinstance(config, type) and issubclass(config, AttentionPart | FeedForwardPart),
        "register_part takes a subclass of AttentionPart, Heads or FeedForwardPart",
    )
    kind = getattr(config, "kind", None)
    require(
        "__dataclass_fields__" in vars(config) and "kind" in config.__annotations__,
        f'{config.__name__} must be a frozen dataclass with a field such as kind: str = "mine"',
    )
    require(
        isinstance(kind, str) and re.fullmatch("[a-z][a-z0-9_-]*", kind),
        f"the kind of {config.__name__} must default to a name in lower case, not {kind!r}",
    )

    def register(module: M) -> M:
        owner = OWN_PARTS[kind][0].__name__ if kind in OWN_PARTS else "loopfold"
        require(
            kind not in (*PARTS, *OWN_PARTS, SOFTMAX),
            f"the kind {kind!r} is registered already, by {owner}; choose another name",
        )
        OWN_PARTS[config.kind] = config, module
        return module

    return register
