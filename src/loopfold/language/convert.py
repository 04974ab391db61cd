"""`loopfold train lm --init`: goes on from a trained model, perhaps in another layout."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from loopfold.config.cost import adapter_parameters, cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import ModelOptions, override_model, override_stages
from loopfold.config.parts import SOFTMAX
from loopfold.config.records import field_types, override
from loopfold.config.relayout import adds_experts, converted, loses_function
from loopfold.config.stage import Loop
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import flag, require, require_range
from loopfold.interop.load import open_model
from loopfold.language.options import TrainLM
from loopfold.models.additions import Weights, first_adapters, new_weights, without_unfitting
from loopfold.models.folder import digest, with_weights, write_model
from loopfold.models.language import LanguageModel
from loopfold.models.relayout import relaid_weights
from loopfold.training.distributed.group import world
from loopfold.training.options import RecipeOptions, TextOptions
from loopfold.training.run_folder import Identity, locked, require_no_model
from loopfold.training.setup import Stored

log = logging.getLogger(__name__)

# Of the model options, those that suit weights which exist already.
_FREE: tuple[str, ...] = (
    "context",
    "dropout",
    "expert_dropout",
    "window",
    "min_loops",
    "set",
    "inject",
    "span",
)
_FREE += ("halting_gate", "halting", "loop_part", "pool", "unpool", "attention", "feed_forward")
_WITH_LAYOUT = ("experts", "ff_active", "expert_width")
_FIXED = ("preset", "config", "tokenizer", "vocab_size")
CPU_VALIDATION_MACS, LEAST_SCORED_TOKENS = 6e11, 2048
COMPARED_TOKENS, TOLERANCE = 24, 1e-3  # to tell whether a changed model still gives the same logits


class Conversion:
    """The model of --init, and what the options make of it."""

    def __init__(self, options: TrainLM, stored: Identity | None = None) -> None:
        """`stored` is the identity of the run, if it has begun."""
        init = options.init
        assert init is not None
        for name in (*_FIXED, *field_types(ModelOptions)):
            require(
                name in (*_FREE, *(_WITH_LAYOUT if options.layout else ()))
                or getattr(options, name) is None,
                f"--init brings its own model and tokenizer; leave out {flag(name)}",
            )
        self.options, self.init = options, init
        self.source = open_model(init, LanguageModel, to_rebuild=True, to_freeze=bool(options.lora))
        old = self.source.config
        if old.learned_positions:
            require_range(f"for {init}, context", options.context, 1, old.context)
        require_range("context", options.context, 1)
        self.laid, self.block_sources = converted(
            old, options.layout or old.layout, options.tie, options
        )
        if rank := max(stage.adapter_rank for stage in old.stages):
            require(
                self.laid.layout == old.layout and options.lora in (None, rank),
                f"{init} has adapters of rank {rank} for the visits of {old.layout}, so it keeps "
                "both; to change them, start from its export with --format plain",
            )
        require(
            not (options.lora and any(adds_experts(old, one) for one in self.block_sources)),
            "experts get no adapters, so new ones could not learn; leave out --lora or the e",
        )
        self._changed = self._with_options(Stored.of(stored or {}, options.out).config)
        self._new_weights = self._drawn_weights()
        self.damage = self._damage()
        self.distills = bool(stored.get("distill") if stored else self.damage)
        self.distills = self.distills if options.distill is None else options.distill

    def _damage(self) -> str | None:
        """Says why the new model does not start as the original, or returns None if it does."""
        old, rank = self.source.config, self.options.lora or 0
        if loses_function(old, self.laid, has_full_adapters=rank >= old.width):
            return f"{self.laid.layout} ties, drops or folds blocks"
        if self._changed == self.laid:
            return None
        size = min(COMPARED_TOKENS, self.laid.context)
        ids = torch.linspace(0, self.laid.vocab_size - 1, size).long()[None]
        with torch.no_grad(), torch.random.fork_rng([]):
            before, after = (
                self._built(config, self._kept_weights(config) | new, copies=False)(ids).logits
                for config, new in ((self.laid, {}), (self._changed, self._new_weights))
            )
        is_same = torch.allclose(after, before, TOLERANCE, TOLERANCE)
        return None if is_same else "With these changes the model does not start as the original"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.source.corpus_tokenizer()

    @cached_property
    def identity(self) -> Identity:
        """What a conversion adds to the identity of a run."""
        tie = "spaced" if self.options.tie == "spaced" else None
        choices = {"tie": tie, "distill": self.distills or None, "lora": self.options.lora}
        return {"init": digest(self.source)} | choices

    def config(self, length: int) -> ModelConfig:
        """Returns the new model's config, with room for sequences of this length."""
        config = self._changed
        stages = (override(stage, adapter_rank=self.options.lora) for stage in config.stages)
        config = replace(config, stages=tuple(stages), context=max(config.context, length))
        require(
            not self.options.lora or adapter_parameters(config),
            f"--lora adapts softmax attention and dense MLPs, and {self.init} has neither",
        )
        return config

    def _with_options(self, stored: ModelConfig | None) -> ModelConfig:
        """Returns the laid model's config with the flags and `--set` applied."""
        laid, given = self.laid, self.options
        kinds = {"attention": given.attention, "feed_forward": given.feed_forward}
        texts = [
            f"{name}.kind={kind}" for name, kind in kinds.items() if kind not in (None, SOFTMAX)
        ]
        options = replace(given, experts=None, ff_active=None, expert_width=None)
        options = replace(options, set=(*given.set, *texts))
        config = replace(laid, stages=override_stages(laid.layout, laid.stages, options))
        config = override(config, separate_documents=options.separate_documents)
        config = override_model(config, options.overrides)
        resumed = stored.stages if stored and stored.layout == laid.layout else laid.stages
        stages = (
            replace(new, loop=self._starting_as_laid(index, new.loop, old.loop))
            for index, (new, old) in enumerate(zip(config.stages, resumed, strict=True))
        )
        return replace(config, stages=tuple(stages))

    def _starting_as_laid(self, index: int, loop: Loop, resumed: Loop) -> Loop:
        """Returns a stage's loop so that an injection which is new to it changes nothing yet."""
        laid, options = self.laid.stages[index].loop, self.options
        if laid.inject != "none" or loop.inject == "none" or loop == resumed:
            return loop
        if not (options.inject or any(path[-1] == "inject" for path in options.overrides)):
            loop = replace(loop, inject="linear" if loop.window or loop.noise else "none")
        if loop.inject == "none" or loop.inject_scale is not None:
            return loop
        was_looped = self.source.config.shapes[self.block_sources[index].first[0]].looped
        if (
            loop.inject == "linear"
            and loop.repeat_scale == laid.repeat_scale == 0
            and not was_looped
        ):
            return replace(loop, repeat_scale=None)  # every pass starts as the original's one
        return loop if loop.noise else replace(loop, inject_scale=0.0)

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
        source, has_lora = self.source, bool(self.options.lora)
        config = replace(config, generation=config.generation or source.config.generation)
        weights = self._kept_weights(config) | self._new_weights
        if adapter_parameters(config) and not adapter_parameters(source.config):
            weights |= first_adapters(source, config, self.block_sources, weights)
        model = self._built(config, weights, copies=not has_lora)
        model.tokenizer_json, model.chat_template = source.tokenizer_json, source.chat_template
        model.sentencepiece = source.sentencepiece
        for name, weight in model.named_parameters() if has_lora else ():
            is_of_loop = name.startswith("trunk.stages.") and ".blocks." not in name
            if is_of_loop or name in self._new_weights:
                weight.data = weight.data.to(torch.float32, copy=True)  # a teacher keeps its own
            else:
                weight.requires_grad = False
        if self.damage:
            log.info("%s, so it needs training to recover.", self.damage)
        return model

    @property
    def frozen_bytes(self) -> int:
        """The memory of the weights that --lora freezes, or 0 without it."""
        return sum(w.nbytes for w in self.source.parameters()) if self.options.lora else 0

    def _kept_weights(self, config: ModelConfig) -> Weights:
        weights = relaid_weights(self.source, config, self.block_sources)
        return without_unfitting(weights, self.laid, config)

    def _drawn_weights(self) -> Weights:
        if self._changed == self.laid:
            return {}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.options.seed)
            return new_weights(self._changed, self._kept_weights(self._changed))

    def _built(self, config: ModelConfig, weights: Weights, copies: bool) -> LanguageModel:
        name = self.init.path or Path("the model")
        return with_weights(LanguageModel, config, weights, name, "float32" if copies else "shared")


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
