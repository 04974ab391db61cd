"""A run on text: a new language model's, and the base of the other kinds."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from loopfold.config.cost import cost
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.parts import SigmaMoE
from loopfold.config.presets import preset
from loopfold.config.recipe import Recipe
from loopfold.config.records import to_plain
from loopfold.config.sizing import WIDTHS, derive_width
from loopfold.data.store import Store
from loopfold.errors import require, require_range
from loopfold.jobs import configure
from loopfold.jobs.options import Result, TextRunOptions
from loopfold.jobs.prepare import Corpus
from loopfold.jobs.running import (
    Planned,
    describe,
    earlier_result,
    hardware_of,
    micro_batch,
    recipe_and_budget,
    record_result,
    train,
)
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER, read_config
from loopfold.models.language import LanguageModel
from loopfold.training.next_token import NextToken
from loopfold.training.objective import Objective
from loopfold.training.run_folder import RECORD, RunFolder, locked
from loopfold.training.shards import keeping_own_parts
from loopfold.training.team import team
from loopfold.training.update import Updater

log = logging.getLogger(__name__)


class TextRun:
    """A run on a token store. Another kind of model overrides the methods that follow `train`."""

    default_recipe = Recipe()
    metrics: tuple[str, ...] = ("bits_per_byte", "perplexity")  # the first picks the best model

    def __init__(self, options: TextRunOptions) -> None:
        self.options = options
        self.recipe, self.budget = recipe_and_budget(options, self.default_recipe)
        self.hardware = hardware_of(options)
        self.settings: Result = {"seed": options.seed, "recipe": to_plain(self.recipe)}

    def train(self) -> Result:
        options = self.options
        # What can be refused is refused now, before the text is tokenised or anything is written.
        self._micro_batch(self.smallest)
        corpus = self.corpus()
        self.settings = corpus.source | self.settings
        if result := earlier_result(self._open_run(), self.budget, TOKENIZER):
            return result

        with locked(options.out):
            run = self._open_run()  # again, now that no one else can change it
            store = corpus.store(run.tokens)
            stored, size = run.record.get("settings", {}).get("model", {}), self.vocabulary(store)
            threads = torch.get_num_threads()
            width = team().leads_own(stored.get("width") or self._derive_width(store, threads))
            config = self.config(width, size, store.tokenizer.end)
            updater = self._updater(config, store)
            run.update(
                settings={**self.settings, "model": to_plain(config)},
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
        others = {name: self.settings[name] for name in self.settings.keys() - {"seed", "recipe"}}
        return Planned(config, self.recipe, others)

    def settled(self, config: ModelConfig) -> TextRunOptions:
        """The options that give this model on any machine."""
        return self._spelt_out(config.width)

    def default_model(self, width: int) -> dict[str, Any]:
        """The flags that stand in for a layout: those that won the study."""
        given = {"active": self.options.ff_active, "hidden": self.options.expert_width}
        active = configure.override(SigmaMoE(), **given).resolve(width).active or 1
        experts = {"attention_experts": self.options.attention_active or 1, "experts": 2 * active}
        return {"layout": "1e-2e", "outer": "convolution", **experts}

    def corpus(self) -> Corpus:
        vocabulary = preset(self.options.preset).vocab_size if self.options.preset else None
        return Corpus(self.options, vocabulary or configure.DEFAULT_VOCABULARY)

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
        return NextToken(model, store, self.recipe.batch_size, self.options.seed, length)

    def equip(self, model: LanguageModel | Encoder, tokenizer_json: str) -> None:
        model.tokenizer_json, model.trunk.recompute = tokenizer_json, self.options.recompute

    @cached_property
    def smallest(self) -> ModelConfig:
        return self.config(WIDTHS[0], vocab_size=1)

    def config(self, width: int, vocab_size: int, end_token: int | None = None) -> ModelConfig:
        """`width` stands in for one that the options leave open."""
        options = self._spelt_out(width)
        if options.preset is not None:
            config = configure.from_preset(options.preset, options, vocab_size)
        else:
            assert options.layout is not None and options.width is not None
            config = configure.from_layout(options.layout, options, options.width, vocab_size)
        return self.finish_config(replace(config, end_token=end_token))

    def _spelt_out(self, width: int) -> TextRunOptions:
        options = self.options
        if options.preset is not None:
            return options
        width = width if options.width is None else options.width
        require_range("width", width, 2, MAX_WIDTH)
        defaults = self.default_model(width) if options.layout is None else {}
        unsaid = {name: value for name, value in defaults.items() if getattr(options, name) is None}
        return replace(options, width=width, **unsaid)

    def _open_run(self) -> RunFolder:
        run, settings = RunFolder(self.options.out), self.settings
        if stored := run.record.get("settings", {}).get("model"):
            old = read_config(stored, run.path / RECORD)
            config = self.config(old.width, max(1, old.vocab_size), old.end_token)
            settings = {**settings, "model": to_plain(config)}
        run.require_same(settings)
        return run

    def _derive_width(self, store: Store, threads: int) -> int:
        vocab_size = self.vocabulary(store)
        return derive_width(
            lambda width: self.config(width, vocab_size),
            self.budget,
            self.recipe.batch_size,
            len(store.train),
            threads if self.hardware.device.type == "cpu" else None,
            team().size,
        )

    def _micro_batch(self, config: ModelConfig) -> int:
        return micro_batch(config, self.row_length(config), self.options, self.hardware)

    def _updater(self, config: ModelConfig, store: Store) -> Updater:
        rows = self._micro_batch(config)
        torch.manual_seed(self.options.seed)
        building = keeping_own_parts() if self.hardware.shard else nullcontext()
        with building:
            objective = self.objective(config, store)
        log.info(
            "Training %s at width %d (%s parameters) on %s tokens: %s.",
            *(config.layout, config.width, f"{cost(config).parameters:,}", f"{len(store.train):,}"),
            describe(self.hardware),
        )
        return Updater(objective, self.recipe, self.hardware, rows)
