"""The kinds of model, by the name that config.json stores: their rules, costs and modules.

A kind imports its torch module only when asked for it, so configs and plans need no torch.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from loopfold.config.parts import PartCost
from loopfold.config.stage import norm_parameters
from loopfold.errors import LoopfoldError, require, require_range

if TYPE_CHECKING:
    from loopfold.config.model import ModelConfig
    from loopfold.models.base import Model

MAX_VOCABULARY = 1 << 24


class ModelKind(ABC):
    """What the rest of the library knows of a kind of model."""

    noun: str  # its name in messages
    source: str = ""  # where to get one, as the end of a message

    @abstractmethod
    def check(self, config: "ModelConfig") -> None:
        """Refuses a config that is not a whole model of this kind."""

    @abstractmethod
    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        """Returns the costs of what goes before the trunk, and of what goes after it."""

    @abstractmethod
    def model_class(self) -> "type[Model]":
        """Returns the module that a config of this kind builds."""


class TrunkKind(ModelKind):
    noun = "a trunk with no vocabulary"

    def check(self, config: "ModelConfig") -> None:
        for name in ("learned_positions", "digit_positions", "head_bias", "tied_head"):
            require(not getattr(config, name), f"{name} needs a vocab_size")

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        return PartCost(0, 0, 0), PartCost(0, 0, 0)

    def model_class(self) -> "type[Model]":
        raise LoopfoldError("the module around a bare trunk is the user's own")


class LanguageKind(ModelKind):
    noun = "a language model"

    def check(self, config: "ModelConfig") -> None:
        require_range("vocab_size", config.vocab_size, 1, MAX_VOCABULARY)

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        outputs, weights = config.vocab_size, config.width * config.vocab_size
        biases = outputs if config.head_bias else 0
        head = PartCost(weights + biases, weights, outputs + outputs // 4)
        return PartCost(0 if config.tied_head else weights, 0, 0), head

    def model_class(self) -> "type[Model]":
        from loopfold.models.language import LanguageModel

        return LanguageModel


class ReasonerKind(LanguageKind):
    noun = "a reasoner"

    def check(self, config: "ModelConfig") -> None:
        assert config.problems
        size = config.problems.vocab_size
        require(config.vocab_size == size, f"these symbols need a vocab_size of {size}")
        require(not (config.encoder and config.encoder.head), "a reasoner has a head of its own")
        config.require_full_length_output("a reasoner")

    def model_class(self) -> "type[Model]":
        from loopfold.reasoning.model import Reasoner

        return Reasoner


class EncoderKind(ModelKind):
    noun = "an encoder"
    source = ", as from train mlm or the hub"

    def check(self, config: "ModelConfig") -> None:
        encoder = config.encoder
        assert encoder
        require_range("vocab_size", config.vocab_size, 1, MAX_VOCABULARY)
        if encoder.head and encoder.head.per_token:
            config.require_full_length_output("a head for each token")
        if not (encoder.summarises_first_only or encoder.pools_each_token_once):
            config.require_full_length_output(f"a {encoder.summary} summary")
        if encoder.head and encoder.head.task == "masked" and not encoder.head.activation:
            require(config.embed_width == config.width, "this masked head needs a hidden layer")
        if config.learned_positions:
            require_range(
                "with learned positions, max_length", encoder.max_length, 1, config.context
            )

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        assert config.encoder
        encoder, width, embed = config.encoder, config.width, config.embed_width
        projection = width if encoder.embed_width else 0
        tables = (config.vocab_size + encoder.token_types) * embed
        tables += norm_parameters(encoder.embed_norm, embed)
        input_map = PartCost(tables + (embed + 1) * projection, embed * projection, 0)
        layers = zip(encoder.summary_layers, encoder.summary_widths(width), strict=False)
        of_summary = sum(layer.parameters(inputs) for layer, inputs in layers)
        if encoder.head is None:
            return input_map, PartCost(of_summary, 0, 0)
        outputs, is_tied = encoder.head.outputs(config.vocab_size), encoder.head.task == "masked"
        inputs = embed if is_tied else width  # of the last layer
        hidden = inputs if encoder.head.activation else 0
        # A masked head has a norm after its hidden layer, and its last matrix is the embeddings.
        parameters = (width + 1) * hidden + outputs + (0 if is_tied else inputs * outputs)
        parameters += 2 * hidden if is_tied or encoder.head.norm else 0
        macs = width * hidden + inputs * outputs
        return input_map, PartCost(parameters + of_summary, macs, outputs // 2 + 3 * hidden)

    def model_class(self) -> "type[Model]":
        from loopfold.models.encoder import Encoder

        return Encoder


class LearnerKind(ModelKind):
    noun = "an in-context learner"

    def check(self, config: "ModelConfig") -> None:
        require(not config.vocab_size, "give a vocab_size or a prompt, not both")
        require(config.encoder is None, "give an encoder or a prompt, not both")
        if config.has_cells:
            from loopfold.icl.config import obstacle_to_cells

            obstacle = obstacle_to_cells(config)
            require(obstacle is None, f"a learner with cells needs {obstacle}")

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        assert config.prompt
        width, inputs, outputs = config.width, config.prompt.inputs, config.prompt.outputs
        biases = outputs if config.head_bias else 0
        head = PartCost(width * outputs + biases, width * outputs, outputs)
        if config.has_cells:
            from loopfold.icl.config import input_cost

            return input_cost(config.prompt, width), head
        return PartCost((inputs + 1) * width, inputs * width, 0), head

    def model_class(self) -> "type[Model]":
        from loopfold.icl.learner import Learner

        return Learner


class TableKind(ModelKind):
    noun = "a table learner"
    source = ", which is a folder from train table"

    def check(self, config: "ModelConfig") -> None:
        attention, *others = {stage.parts[0] for stage in config.stages}
        is_flat = all(shape.stride == 1 for shape in config.shapes)
        require(
            config.column_width and is_flat and attention.kind == "neighbours" and not others,
            "a table learner has a column_width, no folds, and the same neighbours attention in "
            "every stage",
        )
        require(
            not (config.vocab_size or config.encoder or config.prompt),
            "a table learner takes no vocab_size, encoder or prompt",
        )

    def embedding_and_head_cost(self, config: "ModelConfig") -> tuple[PartCost, PartCost]:
        from loopfold.tabular.config import input_and_head_cost

        return input_and_head_cost(config)

    def model_class(self) -> "type[Model]":
        from loopfold.tabular.learner import TableLearner

        return TableLearner


KINDS: dict[str, ModelKind] = {
    "language": LanguageKind(),
    "reasoner": ReasonerKind(),
    "encoder": EncoderKind(),
    "learner": LearnerKind(),
    "table": TableKind(),
    "trunk": TrunkKind(),
}
