"""The job of a new language model."""

from dataclasses import replace
from typing import Any

from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.parts import SOFTMAX
from loopfold.config.records import override
from loopfold.config.sizing import tokens_within
from loopfold.data.text.store import Mixture
from loopfold.data.text.windows import has_window
from loopfold.errors import require
from loopfold.language.objective import NextToken
from loopfold.language.options import TrainLM
from loopfold.models.language import LanguageModel
from loopfold.training.distributed.group import world
from loopfold.training.loop import Position
from loopfold.training.objective import Objective
from loopfold.training.options import TextRunOptions
from loopfold.training.run_folder import RunFolder
from loopfold.training.text_job import TextJob

LONG_RUN_TOKENS = 2_000_000
LONG_RUN_BIGRAMS, LONG_RUN_BATCH = 32_768, 16
CHAT_ROW_STEP, MAX_CHAT_ROW, LEAST_CHAT_BATCH = 64, 8192, 4


class LanguageJob(TextJob):
    options: TrainLM
    metrics = ("bits_per_byte", "perplexity")
    scores_passes = True
    default_bigrams = 0
    chat_row = 0  # the tokens of a row that holds the longest conversation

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

    def default_context(self) -> int:
        return max(super().default_context(), self.chat_row)

    def longest_row(self) -> int:
        return MAX_CHAT_ROW

    def size_for(self, mixture: Mixture, threads: int) -> None:
        usual = super().default_context()
        longest = max(s.train.answers.longest if s.train.answers else 0 for s in mixture.stores)
        self.chat_row = min(longest + -longest % CHAT_ROW_STEP, self.longest_row())
        if self.chat_row > usual and not self.options.context:  # a step keeps about its tokens
            rows = max(LEAST_CHAT_BATCH, self.default_recipe.batch_size * usual // self.chat_row)
            self.default_recipe = replace(self.default_recipe, batch_size=rows)
        super().size_for(mixture, threads)
        if self.has_default_model and world().broadcast(self._is_long_run(mixture, threads)):
            self.default_bigrams = LONG_RUN_BIGRAMS
            self.default_recipe = replace(self.default_recipe, batch_size=LONG_RUN_BATCH)
            super().size_for(mixture, threads)

    def _is_long_run(self, mixture: Mixture, threads: int) -> bool:
        """On a CPU, and without repeating its text, which a table of bigrams would memorise."""
        is_cpu = self.hardware.device.type == "cpu"
        if self.earlier or self.chat_row or not (self.budget.minutes and is_cpu):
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
        model.config = _stopping_after_answers(model.config, mixture)
        return model, mixture, self.recipe.batch_size, self.options.seed, self._row(mixture)

    def _row(self, mixture: Mixture) -> int:
        """A run of format 1 cut its conversations, so its rows may be too short to hold any."""
        length = self.largest()[1]
        splits = [split for store in mixture.stores for split in (store.train, store.valid)]
        if self.earlier and not all(has_window(split, length) for split in splits):
            return length if self.options.context else max(length, self.chat_row)
        return length

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        counted = {"conversations_left_out": objective.left_out} if objective.left_out else {}
        return super().result(run, objective, at) | counted


def _stopping_after_answers(config: ModelConfig, mixture: Mixture) -> ModelConfig:
    """A special token that ends a learnt answer also ends a generation."""
    stops, tokenizer = dict.fromkeys(config.stop_tokens), mixture.tokenizer
    for split in (store.train for store in mixture.stores):
        for before, last in split.answers.endings(split.tokens) if split.answers else ():
            token = before if tokenizer.decode([last]).isspace() else last
            if tokenizer.marker_pattern.fullmatch(tokenizer.spelling(token)):
                stops[token] = None
    new = [token for token in stops if token in config.stop_tokens or token != config.end_token]
    return replace(config, stop_tokens=tuple(new))
