"""What the commands that train a new model on text share: the token store, and sizes to suit it."""

from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from loopfold.config import sizing
from loopfold.config.model import MAX_WIDTH, ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import (
    DEFAULT_VOCABULARY,
    from_config,
    from_layout,
    from_preset,
    set_in_model,
)
from loopfold.config.presets import preset, preset_training
from loopfold.config.recipe import Recipe
from loopfold.config.records import convert
from loopfold.data.text.store import Mixture, by_source
from loopfold.errors import require_range
from loopfold.models.stored import read_config
from loopfold.training.corpus import Sources
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import building_own_shards
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.objective import Objective
from loopfold.training.options import TextRunOptions
from loopfold.training.run_folder import RECORD, RunFolder


class TextJob(Job):
    """Until `size_for` has seen the tokens, `config` is the stored model or the smallest one."""

    options: TextRunOptions
    default_recipe = Recipe()
    saves_tokenizer = True

    def __init__(self, options: TextRunOptions, stored: Result | None = None) -> None:
        """`stored` settings stand in for those in the run's folder."""
        super().__init__(options)
        self.speed, source = self.hardware.speed(), options.out / RECORD
        self.stored = (
            RunFolder(options.out).record.get("settings", {}) if stored is None else stored
        )
        self.earlier = old = (
            read_config(self.stored["model"], source) if "model" in self.stored else None
        )
        if old is None:
            self.config = self.config_at(sizing.WIDTHS[0], vocab_size=1)
        else:
            self.config = self.config_at(old.width, max(1, old.vocab_size), old.end_token)
        self.recipe = self._recipe()

    @abstractmethod
    def default_model(self, width: int) -> dict[str, Any]:
        """The options that stand in for a layout."""

    @abstractmethod
    def adapted(self, config: ModelConfig) -> ModelConfig:
        """A layout's or a preset's config as this command's kind of model."""

    @abstractmethod
    def objective_on(self, mixture: Mixture) -> Objective: ...

    def default_context(self) -> int:
        return sizing.derive_context(self.speed, self.budget)

    def default_rate(self) -> float:
        return sizing.derive_rate(self.default_recipe, self.speed, self.config.width)

    def vocabulary(self, mixture: Mixture) -> int:
        return mixture.tokenizer.size

    @cached_property
    def sources(self) -> Sources:
        options = self.options
        given = preset(options.preset) if options.preset else options.config
        return Sources(options, (given and given.vocab_size) or DEFAULT_VOCABULARY)

    def settings(self) -> Result:
        return self.sources.source | super().settings()

    def prepare(self, run: RunFolder) -> Result:
        self.mixture = self.sources.mixture(run.tokens)
        self.size_for(self.mixture, torch.get_num_threads())
        stores = [
            str(folder.resolve() if corpus.ready else folder.relative_to(run.path))
            for corpus, folder in zip(
                self.sources.corpora, self.sources.folders(run.tokens), strict=True
            )
        ]
        if len(stores) == 1:
            return {"store": stores[0]}
        return {"stores": stores, "sources": list(self.mixture.names)}

    def size_for(self, mixture: Mixture, threads: int) -> None:
        config_at = partial(
            self.config_at, vocab_size=self.vocabulary(mixture), end_token=mixture.tokenizer.end
        )
        given = self.earlier or self.options.config
        width = given.width if given else self.options.width
        if width is None:
            batch_size, speed = self.recipe.batch_size, self.hardware.speed(threads)
            width = sizing.derive_width(
                config_at, self.budget, batch_size, mixture.train_tokens, speed, world().size
            )
        self.config = config_at(world().broadcast(width))
        self.recipe = self._recipe()

    def config_at(self, width: int, vocab_size: int, end_token: int | None = None) -> ModelConfig:
        """`width` stands in for one that the options leave open."""
        options = self.filled_options(width)
        if options.preset is not None:
            config = from_preset(options.preset, options, vocab_size)
        elif options.config is not None:
            config = from_config(options.config, options, vocab_size)
        else:
            assert options.layout is not None and options.width is not None
            config = from_layout(options.layout, options, options.width, vocab_size)
        return set_in_model(self.adapted(replace(config, end_token=end_token)), options.settings)

    def filled_options(self, width: int) -> TextRunOptions:
        """With a layout, a width and a context, unless there is a preset or a config."""
        options = self.options
        if options.preset is not None or options.config is not None:
            return options
        width = width if options.width is None else options.width
        require_range("width", width, 2, MAX_WIDTH)
        defaults = self.default_model(width) if options.layout is None else {}
        defaults["context"] = self.earlier.context if self.earlier else self.default_context()
        unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
        return replace(options, width=width, **unset)

    def repeatable_options(self) -> TextRunOptions:
        options, recipe = self.filled_options(self.config.width), self.recipe
        return replace(options, batch_size=recipe.batch_size, learning_rate=recipe.learning_rate)

    def objective(self) -> Objective:
        with building_own_shards() if self.hardware.shard else nullcontext():
            return self.objective_on(self.mixture)

    def describe(self) -> str:
        step = f"{self.recipe.batch_size} sequences of {self.largest()[1]} at a step"
        return f"Training {self.model_name} on {self.mixture.train_tokens:,} tokens, {step}"

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        return super().result(run, objective, at) | by_source(at.valid, self.metrics[0])

    def _recipe(self) -> Recipe:
        """A flag overrides the stored recipe, and that overrides the preset's or the device's."""
        options, default = self.options, self.default_recipe
        if "recipe" in self.stored:
            default = convert(Recipe, self.stored["recipe"], f"{options.out / RECORD}: recipe")
        elif options.preset is not None:
            default = preset_training(options.preset)[0]
        else:
            length = self.largest()[1]
            size = sizing.derive_batch_size(default, self.speed, self.budget, length, world().size)
            default = replace(default, batch_size=size, learning_rate=self.default_rate())
        return self.with_flags(default)
