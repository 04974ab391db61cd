"""The language model, as a kind of model."""

from loopfold.config.kind import ModelKind, token_embedding_and_head_cost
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

    def embedding_and_head_cost(self, config: ModelConfig) -> tuple[PartCost, PartCost]:
        return token_embedding_and_head_cost(config)
