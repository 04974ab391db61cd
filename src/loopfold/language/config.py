"""The language model, as a kind of model."""

from loopfold.config.kind import ModelKind
from loopfold.config.model import MAX_VOCABULARY, ModelConfig
from loopfold.config.parts import PartCost
from loopfold.errors import require_range


class LanguageKind(ModelKind):
    noun = "a language model"
    model = "models.language:LanguageModel"
    evaluate = "language.evaluate:evaluate_language_model"
    export_format = "transformers"

    def check(self, config: ModelConfig) -> None:
        require_range("vocab_size", config.vocab_size, 1, MAX_VOCABULARY)

    def ends(self, config: ModelConfig) -> tuple[PartCost, PartCost]:
        outputs, weights = config.vocab_size, config.width * config.vocab_size
        biases = outputs if config.head_bias else 0
        head = PartCost(weights + biases, weights, outputs + outputs // 4)
        return PartCost(0 if config.tied_head else weights, 0, 0), head
