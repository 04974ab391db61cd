"""`loopfold train lm --init`: goes on from a trained model, perhaps in another layout."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import ModelOptions, override_model, override_stages
from loopfold.config.records import field_types, override
from loopfold.config.relayout import converted, loses_function
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import flag, require, require_range
from loopfold.interop.load import open_model
from loopfold.language.options import TrainLM
from loopfold.models.folder import digest, with_weights, write_model
from loopfold.models.language import LanguageModel
from loopfold.models.relayout import relaid_weights
from loopfold.training.distributed.group import world
from loopfold.training.options import RecipeOptions, TextOptions
from loopfold.training.run_folder import Identity, locked, require_no_model

log = logging.getLogger(__name__)

# Of the model options, those that suit weights which exist already.
_FREE = ("context", "dropout", "expert_dropout", "window", "min_loops", "set")
_WITH_LAYOUT = ("experts", "ff_active", "expert_width")
_FIXED = ("preset", "config", "tokenizer", "vocab_size")
CPU_VALIDATION_MACS, LEAST_SCORED_TOKENS = 6e11, 2048


class Conversion:
    """The model of --init, and what the options make of it."""

    def __init__(self, options: TrainLM) -> None:
        init = options.init
        assert init is not None
        for name in (*_FIXED, *field_types(ModelOptions)):
            require(
                name in (*_FREE, *(_WITH_LAYOUT if options.layout else ()))
                or getattr(options, name) is None,
                f"--init brings its own model and tokenizer; leave out {flag(name)}",
            )
        self.options, self.init = options, init
        self.source = open_model(init, LanguageModel, to_rebuild=True)
        old = self.source.config
        if old.learned_positions:
            require_range(f"for {init}, context", options.context, 1, old.context)
        require_range("context", options.context, 1)
        self.laid, self.block_sources = converted(
            old, options.layout or old.layout, options.tie, options
        )
        self.needs_recovery = loses_function(old, self.laid)
        self.distills = self.needs_recovery if options.distill is None else options.distill

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.source.corpus_tokenizer()

    @cached_property
    def identity(self) -> Identity:
        """What a conversion adds to the identity of a run."""
        tie = "spaced" if self.options.tie == "spaced" else None
        return {"init": digest(self.source), "tie": tie, "distill": self.distills or None}

    def config(self, length: int) -> ModelConfig:
        """Returns the new model's config, with room for sequences of this length."""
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
        return override_model(config, options.overrides)

    def config_to_train(self, length: int) -> ModelConfig:
        """Returns `config`, knowing that training ends each text with the tokenizer's end token."""
        config = self.config(length)
        known = config.end_token, *config.stop_tokens, self.tokenizer.end
        end, *stops = (token for token in dict.fromkeys(known) if token is not None)
        if config.generation == self.source.config.generation:  # it is no part of the identity
            config = replace(config, generation=None)
        return replace(config, end_token=end, stop_tokens=tuple(stops))

    def affordable_tokens(self, length: int) -> int:
        """Returns how many held-out tokens a CPU scores, which is the same for every layout."""
        macs = cost(self.source.config, length=length).macs_per_token
        return max(LEAST_SCORED_TOKENS, int(CPU_VALIDATION_MACS / macs))

    def model(self, config: ModelConfig) -> LanguageModel:
        """Builds a model of this config from the source's weights."""
        source = self.source
        config = replace(config, generation=config.generation or source.config.generation)
        weights = relaid_weights(source, config, self.block_sources)
        model = with_weights(LanguageModel, config, weights, self.init.path or Path("the model"))
        model.tokenizer_json, model.chat_template = source.tokenizer_json, source.chat_template
        model.sentencepiece = source.sentencepiece
        if self.needs_recovery:
            log.info(
                "%s ties, drops or folds blocks, so it needs training to recover.", config.layout
            )
        return model


def convert_only(options: TrainLM) -> Result:
    """Writes the converted model without training it."""
    for name in (*field_types(RecipeOptions), *field_types(TextOptions), "weights", "distill"):
        require(
            getattr(options, name) in (None, ()),
            f"--steps 0 without --data only converts; leave out {flag(name)}",
        )
    require(options.minutes is None, "give --steps or --minutes, not both")
    with locked(options.out):
        world().on_rank_zero(lambda: require_no_model(options.out))
        conversion = Conversion(options)
        torch.manual_seed(options.seed)
        model = conversion.model(config := conversion.config(options.context or 1))
        world().on_rank_zero(lambda: write_model(model, model.state_dict(), options.out))
    sizes = {"layout": config.layout, "width": config.width, "parameters": cost(config).parameters}
    return {"out": str(options.out), **sizes, "steps": 0}
