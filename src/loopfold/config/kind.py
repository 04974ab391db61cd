"""What a kind of model tells the rest of the library. Each application describes its own."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from loopfold.config.parts import PartCost
from loopfold.errors import require
from loopfold.registry import MODELS, find

if TYPE_CHECKING:
    from loopfold.config.model import ModelConfig


class ModelKind(ABC):
    """`model`, `evaluate` and `predict` are places, as in `registry`."""

    noun: str  # in messages
    model: str | None = None  # its torch module
    evaluate: str | None = None  # scores a model. Its `options` parameter says which flags it takes
    predict: str | None = None  # runs a model on a file
    export_format: str | None = None
    advice: str = ""  # what scores it, if `eval` does not
    source: str = ""  # where to get one, as the end of a message

    @abstractmethod
    def check(self, config: "ModelConfig") -> None:
        """Refuses a config that is not a whole model of this kind."""

    @abstractmethod
    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        """The costs of the input map and of the head."""


class TrunkKind(ModelKind):
    """What goes before and after the trunk is the user's own module."""

    noun = "a trunk with no vocabulary"

    def check(self, config: "ModelConfig") -> None:
        for name in ("learned_positions", "digit_positions", "head_bias", "tied_head"):
            require(not getattr(config, name), f"{name} needs a vocab_size")

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        return PartCost(0, 0, 0), PartCost(0, 0, 0)


def token_embedding_and_head_cost(config: "ModelConfig") -> tuple[PartCost, PartCost]:
    """Those of embeddings, and of a head with a logit for each token."""
    outputs, weights = config.vocab_size, config.width * config.vocab_size
    biases = outputs if config.head_bias else 0
    head = PartCost(weights + biases, weights, outputs + outputs // 4)
    return PartCost(0 if config.tied_head else weights, 0, 0), head


def kind_named(name: str) -> ModelKind:
    return find(MODELS[name])()
