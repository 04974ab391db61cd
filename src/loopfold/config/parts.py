"""What the config of any attention or feed-forward module tells the rest of the library."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from loopfold.config.records import Record, Size
from loopfold.errors import require, require_range, suggest
from loopfold.registry import PARTS, find

if TYPE_CHECKING:
    from loopfold.config.model import ModelConfig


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

    kind: str  # its name in `registry.PARTS`, and in a stored config

    has_experts: ClassVar[bool] = False  # if so, its stage is written with e
    flags: ClassVar[Mapping[str, str]] = {}  # by field: the model option that overrides it

    @classmethod
    def class_for(cls, data: dict[str, Any]) -> type:
        return find(_places(data.get("kind"))[0])

    def build(self, width: int, scales: Any) -> Any:
        """Its torch module."""
        return find(_places(self.kind)[1])(width, self, scales)

    def resolve(self, width: int) -> Self:
        """Fills in the sizes that were left open."""
        return self

    def check_model(self, model: "ModelConfig") -> None:
        """Refuses a model that it cannot be a part of."""

    def cost(self, width: int) -> PartCost:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class AttentionPart(Part):
    """Whatever mixes the states of a sequence."""

    label: ClassVar[str] = ""  # in a layout's diagram
    can_be_causal: ClassVar[bool] = True

    def for_encoder(self) -> Self:
        """As it is in a model whose tokens see both ways."""
        return self

    def cached_numbers(self, width: int) -> int:
        """What decoding keeps of each state."""
        return width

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


def _places(kind: Any) -> tuple[str, str]:
    require(str(kind) in PARTS, f"unknown kind of part {kind!r:.40}; {suggest(str(kind), PARTS)}")
    return PARTS[kind]
