"""`loopfold train lm`"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loopfold.config.feed_forward import SigmaMoE
from loopfold.config.kind import kind_named
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.overrides import ModelOptions, override_stages
from loopfold.config.parts import SOFTMAX
from loopfold.config.recipe import Recipe
from loopfold.config.records import field_types, override
from loopfold.config.settings import set_in_model
from loopfold.data.text.mixture import Mixture
from loopfold.errors import flag, require, require_range
from loopfold.interop.loading import load
from loopfold.interop.opening import as_kind, tokenizer_of
from loopfold.language.objective import NextToken
from loopfold.language.options import TrainLM
from loopfold.models.folder import digest, with_weights
from loopfold.models.language import LanguageModel
from loopfold.training.fit import fit_job
from loopfold.training.objective import Objective
from loopfold.training.options import TextRunOptions
from loopfold.training.sources import Sources
from loopfold.training.text_job import TextJob

# Of the model options, those that suit weights which exist already.
_FREE = ("context", "dropout", "expert_dropout", "window", "min_loops", "set")
_FIXED = ("layout", "preset", "config", "tokenizer", "vocab_size")
RATE_TIMES_WIDTH = 0.1


@takes(TrainLM)
def train_lm(options: TrainLM) -> Result:
    """Trains a language model in the folder `out`, or resumes the run that is there."""
    return fit_job(
        LanguageJob(options) if options.init is None else _FromModel(options, options.init)
    )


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
        model = self.new_model()
        model.tokenizer_json = mixture.tokenizer.to_json()
        return NextToken(
            model, mixture, self.recipe.batch_size, self.options.seed, self.largest()[1]
        )


class _FromModel(LanguageJob):
    """The shape, the tokenizer and the first weights are another model's."""

    default_recipe = Recipe(optimizer="adamw", weight_decay=0.01)

    def __init__(self, options: TrainLM, init: Path) -> None:
        for name in (*_FIXED, *field_types(ModelOptions)):
            require(
                name in _FREE or getattr(options, name) is None,
                f"--init brings its own model and tokenizer; leave out {flag(name)}",
            )
        self.init, self.source = init, as_kind(load(init), LanguageModel, init)
        self.tokenizer, config = tokenizer_of(self.source, init), self.source.config
        if config.learned_positions:
            require_range(f"for {init}, context", options.context, 1, config.context)
        require_range("context", options.context, 1)
        super().__init__(options)
        self.choices = {"init": digest(self.source), "context": self.length}

    @property
    def length(self) -> int:
        """Of a training sequence, which may be less than the model's context."""
        usual = min(self.source.config.context, self.default_context())
        return self.options.context or self.stored.get("context") or usual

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
        old = self.source.config
        changed = override_stages(old.layout, old.stages, self.options)
        stages = tuple(  # a draw of loops would otherwise bring an injection with it
            replace(new, loop=replace(new.loop, inject=stage.loop.inject))
            for new, stage in zip(changed, old.stages, strict=True)
        )
        known = old.end_token, *old.stop_tokens
        ends = [end for end in dict.fromkeys([*known, self.tokenizer.end]) if end is not None]
        config = replace(
            old,
            stages=stages,
            context=max(old.context, self.length),
            end_token=ends[0],
            stop_tokens=tuple(ends[1:]),  # training ends each text with the tokenizer's end token
        )
        return set_in_model(self.adapted(config), self.options.settings)

    def new_model(self) -> LanguageModel:
        model = with_weights(LanguageModel, self.config, self.source.state_dict(), self.init)
        self.source.to("meta")  # only its config is needed from here on
        return model
