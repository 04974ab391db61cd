"""The job of a new language model."""

from dataclasses import replace
from typing import Any

from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.parts import SOFTMAX
from loopfold.config.records import override
from loopfold.config.sizing import tokens_within
from loopfold.data.text.mixture import Mixture
from loopfold.errors import require
from loopfold.language.objective import NextToken
from loopfold.language.options import TrainLM
from loopfold.models.language import LanguageModel
from loopfold.training.distributed.group import world
from loopfold.training.objective import Objective
from loopfold.training.options import TextRunOptions
from loopfold.training.text_job import TextJob

LONG_RUN_TOKENS = 2_000_000
LONG_RUN_BIGRAMS, LONG_RUN_BATCH = 32_768, 16


class LanguageJob(TextJob):
    options: TrainLM
    metrics = ("bits_per_byte", "perplexity")
    scores_passes = True
    default_bigrams = 0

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

    @property
    def has_default_model(self) -> bool:
        options = self.options
        return not (options.layout or options.preset or options.config or options.init)

    def size_for(self, mixture: Mixture, threads: int) -> None:
        super().size_for(mixture, threads)
        if self.has_default_model and world().broadcast(self._is_long_run(mixture, threads)):
            self.default_bigrams = LONG_RUN_BIGRAMS
            self.default_recipe = replace(self.default_recipe, batch_size=LONG_RUN_BATCH)
            super().size_for(mixture, threads)

    def _is_long_run(self, mixture: Mixture, threads: int) -> bool:
        """On a CPU, and without repeating its text, which a table of bigrams would memorise."""
        if self.earlier or not self.budget.minutes or self.hardware.device.type != "cpu":
            return False
        speed = self.hardware.speed(threads)
        tokens = tokens_within(self.budget.minutes, self.config, speed, world().size)
        return LONG_RUN_TOKENS <= tokens <= mixture.train_tokens

    def filled_options(self, width: int) -> TextRunOptions:
        options = super().filled_options(width)
        rows = self.earlier.bigrams if self.earlier else self.default_bigrams
        if rows and self.has_default_model and ("bigrams",) not in options.settings:
            return replace(options, set=(*options.set, f"bigrams={rows}"))
        return options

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
