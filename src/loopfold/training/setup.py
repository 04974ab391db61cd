"""What a run trains, as decided from its options before anything is built or written."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from loopfold.config.cost import FLOAT_BYTES, Footprint, adapter_parameters, cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import ModelSource, flag_fields
from loopfold.config.overrides import SetOptions, override_recipe
from loopfold.config.recipe import Recipe
from loopfold.config.records import convert, field_types, override, to_plain
from loopfold.data.in_memory import InMemoryPath
from loopfold.errors import flag, require
from loopfold.hardware import Hardware
from loopfold.models.stored import read_config
from loopfold.training.distributed.group import world
from loopfold.training.options import RecipeOptions, RunOptions
from loopfold.training.run_folder import RECORD, Identity

# A CPU tunes a model on so many bytes of activations at a time, or tokens if that is more. A model
# that large gains no speed from more.
TUNING_BYTES, TUNING_TOKENS = 1 << 30, 512


@dataclass(frozen=True)
class Setup:
    """A run's model and recipe. Each command has a function that derives one from its options."""

    options: RunOptions  # with the defaults that depend on the machine filled in
    config: ModelConfig
    recipe: Recipe
    identity: Identity  # what must be the same for the run to resume
    choices: Mapping[str, Any] = field(default_factory=dict)  # a study lists any that differ
    length: int | None = None  # of the longest sequence, if that is not the model's context
    deepest: ModelConfig | None = None  # the model at its most passes, if a curriculum adds some
    is_tuning: bool = False  # whether it starts from a trained language model
    frozen_bytes: int = 0  # of the model's weights, if only its adapters train

    def with_data(self, data: Identity) -> Self:
        """Returns a copy whose identity also has the fingerprints of the data."""
        return replace(self, identity=data | self.identity)

    def micro_batch(self) -> int:
        """Returns the sequences of one forward pass, and refuses a model that cannot fit."""
        options, hardware = self.options, hardware_for(self.options)
        config, length = self.deepest or self.config, self.length or self.config.context
        counted = cost(config, recompute=options.recompute, length=length)
        weights = Footprint(config, "adamw", world().size, hardware.shard).peak_bytes(0, 1)
        if self.frozen_bytes:  # An adapter has a gradient and two moments.
            weights = self.frozen_bytes + 4 * FLOAT_BYTES * adapter_parameters(config)
        fitting = hardware.micro_batch(length, weights, counted.activation_bytes_per_token)
        if self.is_tuning and hardware.device.type == "cpu":
            tokens = max(TUNING_TOKENS, TUNING_BYTES // counted.activation_bytes_per_token)
            fitting = min(fitting, max(1, tokens // length))
        return options.micro_batch or fitting

    def require_memory(self) -> None:
        """Refuses a model that cannot train in the device's memory."""
        self.micro_batch()

    @property
    def model_name(self) -> str:
        config = self.config
        return f"{config.layout} at width {config.width} ({cost(config).parameters:,} parameters)"


class Stored(NamedTuple):
    """What a run has stored of its setup. All is None for a new run."""

    config: ModelConfig | None = None
    recipe: Recipe | None = None
    length: int | None = None  # of a sequence, if the model came with a context of its own

    @classmethod
    def of(cls, identity: Identity, folder: Path) -> Self:
        """Parses the `identity` that the run or the study in `folder` has stored."""
        if "model" not in identity:
            return cls()
        recipe = convert(Recipe | None, identity.get("recipe"), f"{folder / RECORD}: recipe")
        return cls(read_config(identity["model"], folder / RECORD), recipe, identity.get("context"))


def identity_of(options: RunOptions, config: ModelConfig, recipe: Recipe) -> Identity:
    """Returns the part of a run's identity that all objectives have."""
    return {"seed": options.seed, "model": to_plain(config), "recipe": to_plain(recipe)}


def recipe_for(options: RunOptions, default: Recipe) -> Recipe:
    """Returns the default recipe with the user's flags and `--set` overrides."""
    given = {name: getattr(options, name) for name in field_types(RecipeOptions)}
    recipe = override(default, **given)
    if isinstance(options, SetOptions):
        recipe = override_recipe(recipe, options.overrides)
    recipe.batch_per_rank(world().size)  # an uneven split is refused before any long work
    return recipe


def hardware_for(options: RunOptions) -> Hardware:
    """Returns the device and the precision that the options ask for."""
    precision = options.usual_precision if options.precision == "auto" else options.precision
    chosen = Hardware.choose(options.device, precision)
    require(
        world().is_distributed or not options.shard,
        "--shard needs several processes; start it as torchrun --nproc-per-node N -m loopfold ...",
    )
    return replace(chosen, shard=options.shard, compile=options.compile)


def reject_pass_loss(config: ModelConfig) -> None:
    """Refuses a loss on every pass, for an objective that scores only the last one."""
    require(
        not config.stages[-1].loop.scores_passes,
        "this objective takes no halting gate or pass_loss; train lm and train reasoning do",
    )


def command_line(options: RunOptions) -> str:
    """Returns the command that stands for the options, or "" if only Python can give them."""
    values = [one for value in vars(options).values() for one in _items(value)]
    if not options.has_command_line or any(map(_is_from_python, values)):
        return ""
    words = ["loopfold", *re.sub("^Train", "train ", type(options).__name__).lower().split()]
    if world().is_distributed:
        words[:0] = ["torchrun", "--nproc-per-node", str(world().size), "-m"]
    for one in sorted(flag_fields(options), key=lambda one: "is_argument" not in one.metadata):
        value = getattr(options, one.name)
        if value == one.default or one.name == "quiet":
            continue
        if isinstance(value, bool):
            words.append(flag(one.name if value else f"no_{one.name}"))
            continue
        for number, item in enumerate(_items(value)):
            if "is_argument" not in one.metadata and (one.metadata["repeats"] or not number):
                words.append(flag(one.name))
            words.append(
                f"FILE.py:{getattr(item, '__name__', 'F')}" if callable(item) else str(item)
            )
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _is_from_python(value: object) -> bool:
    return isinstance(value, InMemoryPath) or (
        isinstance(value, ModelSource) and bool(value.loaded)
    )


def _items(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)
