"""What a training command tells `fit`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loopfold.config.cost import Footprint, cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.overrides import SetOptions, set_in_recipe
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import field_types, override, to_plain
from loopfold.errors import require
from loopfold.hardware import Hardware
from loopfold.training.command_line import command_line
from loopfold.training.distributed.group import world
from loopfold.training.loop import Position
from loopfold.training.objective import Objective
from loopfold.training.options import RecipeOptions, RunOptions
from loopfold.training.run_folder import RunFolder


class Job(ABC):
    """Its constructor sets `config` and `recipe`, refuses bad options, and writes nothing."""

    config: ModelConfig
    recipe: Recipe
    budget: Budget
    metrics: tuple[str, ...] = ("loss",)  # in the result. The first ranks a study; lower is better
    # The job's own flags that change the result. A run resumes only if they are the same, and a
    # study lists them.
    choices: Mapping[str, Any] = {}
    saves_tokenizer = False
    scores_passes = False  # whether its objective honours a halting gate and `Loop.pass_loss`
    prefers_float32 = False  # bfloat16 has too few digits for errors of a thousandth

    def __init__(self, options: RunOptions) -> None:
        self.options, self.budget = options, options.budget()
        self.hardware = hardware_of(options, self.prefers_float32)

    @abstractmethod
    def objective(self) -> Objective | None:
        """Builds the model, with torch's generator seeded. None if there is nothing to train."""

    @abstractmethod
    def describe(self) -> str:
        """What is trained on what, for the first line of progress."""

    def settings(self) -> Result:
        """What must be the same for a run to resume."""
        return {
            **self.choices,
            "seed": self.options.seed,
            "model": to_plain(self.config),
            "recipe": to_plain(self.recipe),
        }

    def refuse_idle_settings(self) -> None:
        require(
            self.scores_passes or not self.config.stages[-1].loop.scores_passes,
            "this objective takes no halting gate or pass_loss; train lm and train reasoning do",
        )

    def check(self) -> None:  # noqa: B027
        """Slow refusals, which a run that has finished is spared. It writes nothing."""

    def prepare(self, run: RunFolder) -> Result:
        """Long work in the locked folder, before the model is built. Gives entries for run.json."""
        return {}

    def largest(self) -> tuple[ModelConfig, int]:
        """The model and the sequence length that a micro-batch must have room for."""
        return self.config, self.config.context

    def repeatable_options(self) -> RunOptions:
        """The options that give this run on any machine."""
        return self.options

    def command(self) -> str:
        """The command line that gives this run. There is none for a config from Python."""
        options = self.repeatable_options()
        return "" if getattr(options, "config", None) else command_line(options)

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        """`objective` holds the best model, and `at.valid` its scores."""
        config = objective.trunk.config
        return {
            "layout": config.layout,
            "width": config.width,
            "parameters": cost(config).parameters,
            "steps": at.step,
            "best_step": at.valid["step"],
            "tokens": at.tokens,
            "seconds": at.seconds,
            **{name: at.valid[name] for name in self.metrics},
        }

    def tidy(self, run: RunFolder) -> None:  # noqa: B027
        """Called once the result is on record."""

    def micro_batch(self) -> int:
        """It refuses a model that cannot fit in memory."""
        (config, length), hardware = self.largest(), self.hardware
        counted = cost(config, recompute=self.options.recompute, length=length)
        weights = Footprint(config, "adamw", world().size, hardware.shard).peak_bytes(0, 1)
        fitting = hardware.micro_batch(length, weights, counted.activation_bytes_per_token)
        return self.options.micro_batch or fitting

    def with_flags(self, recipe: Recipe) -> Recipe:
        given = {name: getattr(self.options, name) for name in field_types(RecipeOptions)}
        recipe = override(recipe, **given)
        if isinstance(self.options, SetOptions):
            recipe = set_in_recipe(recipe, self.options.settings)
        recipe.batch_per_rank(world().size)  # refused now, before any long work
        return recipe

    @property
    def model_name(self) -> str:
        config = self.config
        return f"{config.layout} at width {config.width} ({cost(config).parameters:,} parameters)"


def hardware_of(options: RunOptions, prefers_float32: bool) -> Hardware:
    precision = "float32" if prefers_float32 and options.precision == "auto" else options.precision
    chosen = Hardware.choose(options.device, precision)
    require(
        world().is_distributed or not options.shard,
        "--shard needs several processes; start it as torchrun --nproc-per-node N -m loopfold ...",
    )
    return replace(chosen, shard=options.shard, compile=options.compile)
