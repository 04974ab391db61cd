"""The reasoner as a kind of model, and its default shape and recipe."""

from loopfold.config.kind import ModelKind, token_embedding_and_head_cost
from loopfold.config.model import ModelConfig
from loopfold.config.parts import PartCost
from loopfold.config.recipe import Recipe
from loopfold.errors import require

WIDTH, HEADS = 64, 4
RECIPE = Recipe(learning_rate=0.005, batch_size=48, weight_decay=0.05, warmup_steps=30)


class ReasonerKind(ModelKind):
    noun = "a reasoner"
    model = "reasoning.model:Reasoner"
    evaluate = "reasoning.evaluate:evaluate_reasoner"
    predict = "reasoning.evaluate:predict_file"

    def check(self, config: ModelConfig) -> None:
        assert config.problems
        size = config.problems.vocab_size
        require(config.vocab_size == size, f"these symbols need a vocab_size of {size}")
        require(not (config.encoder and config.encoder.head), "a reasoner has a head of its own")
        config.require_full_length_output("a reasoner")

    def embedding_and_head_cost(self, config: ModelConfig) -> tuple[PartCost, PartCost]:
        return token_embedding_and_head_cost(config)
