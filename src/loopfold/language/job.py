"""The job of a new language model."""

from typing import Any

from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.parts import SOFTMAX
from loopfold.config.records import override
from loopfold.data.text.mixture import Mixture
from loopfold.errors import require
from loopfold.language.objective import NextToken
from loopfold.language.options import TrainLM
from loopfold.models.language import LanguageModel
from loopfold.training.objective import Objective
from loopfold.training.text_job import TextJob


class LanguageJob(TextJob):
    options: TrainLM
    metrics = ("bits_per_byte", "perplexity")
    scores_passes = True

    def default_model(self, width: int) -> dict[str, Any]:
        """The best that we have measured at a budget of minutes."""
        given = {"active": self.options.ff_active, "hidden": self.options.expert_width}
        active = override(SigmaMoE(), **given).resolve(width).active or 1
        experts = {"attention_experts": self.options.attention_active or 1, "experts": 2 * active}
        if (
            self.options.attention not in (None, SOFTMAX)
            or ("attention", "kind") in self.options.settings
        ):
            del experts["attention_experts"]
        if self.options.feed_forward or ("feed_forward", "kind") in self.options.settings:
            return {"layout": "1-2", "outer": "convolution"}
        return {"layout": "1e-2e", "outer": "convolution", **experts}

    def adapted(self, config: ModelConfig) -> ModelConfig:
        require(
            config.kind == "language",
            f"{self.options.preset or 'the config'} is {kind_named(config.kind).noun}, and not a "
            "language model; for an encoder, use train mlm or electra",
        )
        config.require_causal()
        return override(config, separate_documents=self.options.separate_documents)

    def new_model(self) -> LanguageModel:
        return LanguageModel(self.config)

    def objective_on(self, mixture: Mixture) -> Objective:
        return NextToken(*self.arguments_for(mixture))

    def arguments_for(self, mixture: Mixture) -> tuple[LanguageModel, Mixture, int, int, int]:
        chats = [store.tokenizer.chat for store in mixture.stores if store.train.answers]
        require(
            not (chats and self.config.separate_documents),
            "--separate-documents is not for conversations, whose turns may end as documents do",
        )
        model = self.new_model()
        model.tokenizer_json = mixture.tokenizer.to_json()
        model.chat_template = model.chat_template or next(filter(None, chats), None)
        return model, mixture, self.recipe.batch_size, self.options.seed, self.largest()[1]
