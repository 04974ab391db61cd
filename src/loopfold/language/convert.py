"""`loopfold train lm --init`: goes on from a trained model, perhaps in another layout."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import ModelOptions, override_stages, set_in_model
from loopfold.config.recipe import Recipe
from loopfold.config.records import field_types, override
from loopfold.config.relayout import converted, loses_function
from loopfold.data.text.store import Mixture
from loopfold.errors import flag, require, require_range
from loopfold.interop.load import open_model
from loopfold.language.job import LanguageJob
from loopfold.language.objective import Imitation, NextToken
from loopfold.language.options import TrainLM
from loopfold.models.folder import digest, with_weights, write_model
from loopfold.models.language import LanguageModel
from loopfold.models.relayout import relaid_weights
from loopfold.training.corpus import Sources
from loopfold.training.distributed.group import world
from loopfold.training.objective import Objective
from loopfold.training.options import RecipeOptions, TextOptions, TextRunOptions
from loopfold.training.run_folder import locked, require_no_model

log = logging.getLogger(__name__)

# Of the model options, those that suit weights which exist already.
_FREE = ("context", "dropout", "expert_dropout", "window", "min_loops", "set")
_WITH_LAYOUT = ("experts", "ff_active", "expert_width")
_FIXED = ("preset", "config", "tokenizer", "vocab_size")
RATE_TIMES_WIDTH = 0.1
CPU_VALIDATION_MACS, LEAST_SCORED_TOKENS = 6e11, 2048


class Conversion:
    """The model of --init, and what the options make of it."""

    def __init__(self, options: TrainLM, init: Path) -> None:
        for name in (*_FIXED, *field_types(ModelOptions)):
            require(
                name in (*_FREE, *(_WITH_LAYOUT if options.layout else ()))
                or getattr(options, name) is None,
                f"--init brings its own model and tokenizer; leave out {flag(name)}",
            )
        self.options, self.init = options, init
        self.source = open_model(init, LanguageModel)
        old = self.source.config
        if old.learned_positions:
            require_range(f"for {init}, context", options.context, 1, old.context)
        require_range("context", options.context, 1)
        self.laid, self.sources = converted(old, options.layout or old.layout, options.tie, options)
        self.is_changed = loses_function(old, self.laid)

    def config(self, length: int) -> ModelConfig:
        """For training on sequences of this length."""
        laid, options = (
            self.laid,
            replace(self.options, experts=None, ff_active=None, expert_width=None),
        )
        changed = override_stages(laid.layout, laid.stages, options)
        stages = tuple(  # a draw of loops would otherwise bring an injection with it
            replace(new, loop=replace(new.loop, inject=stage.loop.inject))
            for new, stage in zip(changed, laid.stages, strict=True)
        )
        config = replace(laid, stages=stages, context=max(laid.context, length))
        config = override(config, separate_documents=options.separate_documents)
        return set_in_model(config, options.settings)

    def model(self, config: ModelConfig) -> LanguageModel:
        source = self.source
        weights = relaid_weights(source, config, self.sources)
        model = with_weights(LanguageModel, config, weights, self.init)
        model.tokenizer_json, model.chat_template = source.tokenizer_json, source.chat_template
        model.sentencepiece = source.sentencepiece
        if self.is_changed:
            log.info(
                "%s ties, drops or folds blocks, so it needs training to recover.", config.layout
            )
        return model


def convert_only(options: TrainLM, init: Path) -> Result:
    for name in (*field_types(RecipeOptions), *field_types(TextOptions), "weights", "distill"):
        require(
            getattr(options, name) in (None, ()),
            f"--steps 0 without --data only converts; leave out {flag(name)}",
        )
    options.budget()  # refuses --minutes
    with locked(options.out):
        world().on_rank_zero(lambda: require_no_model(options.out))
        conversion = Conversion(options, init)
        torch.manual_seed(options.seed)
        model = conversion.model(config := conversion.config(options.context or 1))
        world().on_rank_zero(lambda: write_model(model, model.state_dict(), options.out))
    sizes = {"layout": config.layout, "width": config.width, "parameters": cost(config).parameters}
    return {"out": str(options.out), **sizes, "steps": 0}


class FromModelJob(LanguageJob):
    """The shape, the tokenizer and the first weights are another model's."""

    default_recipe = Recipe(optimizer="adamw", weight_decay=0.01)

    def __init__(self, options: TrainLM, init: Path) -> None:
        self.conversion = Conversion(options, init)
        self.source = self.conversion.source
        self.tokenizer = self.source.corpus_tokenizer()
        super().__init__(options)
        self.distills = self.conversion.is_changed if options.distill is None else options.distill
        require(
            not (self.distills and self.config.stages[-1].loop.scores_passes),
            "distillation scores only the last pass; give --no-distill",
        )
        self.choices = {
            "init": digest(self.source),
            "tie": "spaced" if options.tie == "spaced" else None,
            "distill": self.distills or None,
        }

    @property
    def length(self) -> int:
        """Of a training sequence, which may be less than the model's context."""
        usual = min(self.source.config.context, self.default_context())
        return self.options.context or self.stored.get("context") or usual

    def longest_row(self) -> int:
        return self.source.config.context

    def settings(self) -> Result:
        return super().settings() | {"context": self.length}

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.options, tokenizer=self.tokenizer)

    def default_rate(self) -> float:
        """A new model's rate would undo what this one knows."""
        return RATE_TIMES_WIDTH / self.config.width

    def largest(self) -> tuple[ModelConfig, int]:
        return self.config, self.length

    def filled_options(self, width: int) -> TextRunOptions:
        return replace(self.options, context=self.length)

    def config_at(self, width: int, vocab_size: int, end_token: int | None = None) -> ModelConfig:
        config = self.conversion.config(self.length)
        known = config.end_token, *config.stop_tokens
        ends = [end for end in dict.fromkeys([*known, self.tokenizer.end]) if end is not None]
        if config.generation == self.source.config.generation:  # it is no setting of the run
            config = replace(config, generation=None)
        # Training ends each text with the tokenizer's end token.
        return replace(config, end_token=ends[0], stop_tokens=tuple(ends[1:]))

    def new_model(self) -> LanguageModel:
        generation = self.config.generation or self.source.config.generation
        model = self.conversion.model(replace(self.config, generation=generation))
        if not self.distills:
            self.source.to("meta")  # only its config is needed from here on
        return model

    def objective_on(self, mixture: Mixture) -> Objective:
        arguments = self.arguments_for(mixture)
        objective = Imitation(self.source, *arguments) if self.distills else NextToken(*arguments)
        if self.hardware.device.type == "cpu":
            # Counted on the source, so that all its layouts are scored on the same tokens.
            macs = cost(self.source.config, length=self.length).macs_per_token
            affordable = max(LEAST_SCORED_TOKENS, int(CPU_VALIDATION_MACS / macs))
            objective.scored_tokens = min(objective.scored_tokens, affordable)
        return objective
