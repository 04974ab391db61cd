"""A run on text: a new language model's, and the base of the other kinds."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from loopfold.config import overrides
from loopfold.config.cost import cost
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.options import Result, TextRunOptions
from loopfold.config.parts import SigmaMoE
from loopfold.config.presets import preset, preset_training
from loopfold.config.recipe import Recipe
from loopfold.config.records import convert, to_plain
from loopfold.config.sizing import (
    WIDTHS,
    derive_batch_size,
    derive_context,
    derive_rate,
    derive_width,
)
from loopfold.data.text.store import Store
from loopfold.errors import require, require_range
from loopfold.language.objective import NextToken
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER, read_config
from loopfold.models.language import LanguageModel
from loopfold.training.corpus import Corpus
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import keeping_own_parts
from loopfold.training.fit import (
    Planned,
    describe,
    earlier_result,
    hardware_of,
    micro_batch,
    new_run_budget,
    record_result,
    train,
    with_flags,
)
from loopfold.training.objective import Objective
from loopfold.training.run_folder import RECORD, RunFolder, locked
from loopfold.training.update import Updater

log = logging.getLogger(__name__)


class TextRun:
    """A run on a token store. Another kind of model overrides the methods that follow `train`."""

    default_recipe = Recipe()
    metrics: tuple[str, ...] = ("bits_per_byte", "perplexity")  # the first picks the best model

    def __init__(self, options: TextRunOptions, stored: Result | None = None) -> None:
        """`stored` settings stand in for those in the run's folder."""
        self.options, self.hardware = options, hardware_of(options)
        self.budget, self.speed = new_run_budget(options), self.hardware.speed()
        if stored is None:
            stored = RunFolder(options.out).record.get("settings", {})
        self.stored = stored or {}
        self.stored_config = None
        if "model" in self.stored:
            self.stored_config = read_config(self.stored["model"], options.out / RECORD)
        self.settings: Result = {"seed": options.seed}

    def train(self) -> Result:
        options = self.options
        # What can be refused is refused now, before the text is tokenised or anything is written.
        self._micro_batch(self.smallest)
        self.recipe(self.smallest)
        corpus = self.corpus()
        self.settings = corpus.source | self.settings
        if result := earlier_result(self._open_run(), self.budget, TOKENIZER):
            return result

        with locked(options.out):
            run = self._open_run()  # again, now that no one else can change it
            store = corpus.store(run.tokens)
            stored, size = run.record.get("settings", {}).get("model", {}), self.vocabulary(store)
            threads = torch.get_num_threads()
            width = world().broadcast(stored.get("width") or self._derive_width(store, threads))
            config = self.config(width, size, store.tokenizer.end)
            updater = self._updater(config, store)
            run.update(
                settings=self._settings(config),
                store=str(corpus.ready.resolve()) if corpus.ready else run.tokens.name,
            )
            at = train(updater, run, self.budget, self.settled(config))
            result = record_result(run, config, at, *self.metrics)
        if at.best[self.metrics[0]] < 0.98 * at.valid[self.metrics[0]] and at.tokens > len(
            store.train
        ):
            log.warning(
                "The held-out score was better at step %d, and that model is in %s. The run read "
                "its text %.0f times; more text or a shorter budget would help.",
                *(at.best["step"], run.best, at.tokens / len(store.train)),
            )
        return result

    def plan(self, store: Store | None, threads: int) -> Planned:
        """What `train` would build, if it had these tokens."""
        config = self.smallest
        if store is not None:
            width = self.options.width or self._derive_width(store, threads)
            config = self.config(width, self.vocabulary(store), store.tokenizer.end)
        others = {name: self.settings[name] for name in self.settings.keys() - {"seed"}}
        return Planned(config, self.recipe(config), others)

    def settled(self, config: ModelConfig) -> TextRunOptions:
        """The options that give this model on any machine."""
        options, recipe = self.spelt_out(config.width), self.recipe(config)
        return replace(options, batch_size=recipe.batch_size, learning_rate=recipe.learning_rate)

    def recipe(self, config: ModelConfig) -> Recipe:
        """A flag beats the stored recipe, and that the preset's or the device's."""
        if "recipe" in self.stored:
            default = convert(Recipe, self.stored["recipe"], f"{self.options.out / RECORD}: recipe")
        elif self.options.preset is not None:
            default = preset_training(self.options.preset)[0]
        else:
            length, default = self.row_length(config), self.default_recipe
            rows = derive_batch_size(default, self.speed, self.budget, length, world().size)
            default = replace(default, batch_size=rows, learning_rate=self.default_rate(config))
        return with_flags(default, self.options)

    def default_rate(self, config: ModelConfig) -> float:
        return derive_rate(self.default_recipe, self.speed, config.width)

    def default_context(self) -> int:
        return derive_context(self.speed, self.budget)

    def default_model(self, width: int) -> dict[str, Any]:
        """The flags that stand in for a layout: those that won the study."""
        given = {"active": self.options.ff_active, "hidden": self.options.expert_width}
        active = overrides.override(SigmaMoE(), **given).resolve(width).active or 1
        experts = {"attention_experts": self.options.attention_active or 1, "experts": 2 * active}
        return {"layout": "1e-2e", "outer": "convolution", **experts}

    def corpus(self) -> Corpus:
        vocabulary = preset(self.options.preset).vocab_size if self.options.preset else None
        return Corpus(self.options, vocabulary or overrides.DEFAULT_VOCABULARY)

    def row_length(self, config: ModelConfig) -> int:
        return config.context

    def new_model(self, config: ModelConfig) -> LanguageModel:
        return LanguageModel(config)

    def finish_config(self, config: ModelConfig) -> ModelConfig:
        require(
            config.encoder is None,
            f"the preset {self.options.preset} is an encoder; train it with train mlm or electra",
        )
        config.require_causal()
        return config

    def vocabulary(self, store: Store) -> int:
        return store.tokenizer.size

    def objective(self, config: ModelConfig, store: Store) -> Objective:
        model, length = self.new_model(config), self.row_length(config)
        self.equip(model, store.tokenizer.to_json())
        return NextToken(model, store, self.recipe(config).batch_size, self.options.seed, length)

    def equip(self, model: LanguageModel | Encoder, tokenizer_json: str) -> None:
        model.tokenizer_json, model.trunk.recompute = tokenizer_json, self.options.recompute

    @cached_property
    def smallest(self) -> ModelConfig:
        return self.config(WIDTHS[0], vocab_size=1)

    def config(self, width: int, vocab_size: int, end_token: int | None = None) -> ModelConfig:
        """`width` stands in for one that the options leave open."""
        options = self.spelt_out(width)
        if options.preset is not None:
            config = overrides.from_preset(options.preset, options, vocab_size)
        else:
            assert options.layout is not None and options.width is not None
            config = overrides.from_layout(options.layout, options, options.width, vocab_size)
        return self.finish_config(replace(config, end_token=end_token))

    def spelt_out(self, width: int) -> TextRunOptions:
        options = self.options
        if options.preset is not None:
            return options
        width = width if options.width is None else options.width
        require_range("width", width, 2, MAX_WIDTH)
        defaults = self.default_model(width) if options.layout is None else {}
        stored = self.stored_config
        defaults["context"] = stored.context if stored else self.default_context()
        unsaid = {name: value for name, value in defaults.items() if getattr(options, name) is None}
        return replace(options, width=width, **unsaid)

    def _settings(self, config: ModelConfig) -> Result:
        return self.settings | {"model": to_plain(config), "recipe": to_plain(self.recipe(config))}

    def _open_run(self) -> RunFolder:
        run, settings = RunFolder(self.options.out), self.settings
        if stored := run.record.get("settings", {}).get("model"):
            old = read_config(stored, run.path / RECORD)
            settings = self._settings(self.config(old.width, max(1, old.vocab_size), old.end_token))
        run.require_same(settings)
        return run

    def _derive_width(self, store: Store, threads: int) -> int:
        vocab_size = self.vocabulary(store)
        return derive_width(
            lambda width: self.config(width, vocab_size),
            self.budget,
            self.recipe(self.smallest).batch_size,
            len(store.train),
            self.hardware.speed(threads),
            world().size,
        )

    def _micro_batch(self, config: ModelConfig) -> int:
        return micro_batch(config, self.row_length(config), self.options, self.hardware)

    def _updater(self, config: ModelConfig, store: Store) -> Updater:
        rows = self._micro_batch(config)
        torch.manual_seed(self.options.seed)
        building = keeping_own_parts() if self.hardware.shard else nullcontext()
        with building:
            objective = self.objective(config, store)
        recipe = self.recipe(config)
        log.info(
            "Training %s at width %d (%s parameters) on %s tokens, %d rows of %d at a step: %s.",
            *(config.layout, config.width, f"{cost(config).parameters:,}", f"{len(store.train):,}"),
            *(recipe.batch_size, self.row_length(config), describe(self.hardware)),
        )
        return Updater(objective, recipe, self.hardware, rows, self.budget)
