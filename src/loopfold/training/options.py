"""The options that the training commands share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from loopfold.config.model import ModelConfig
from loopfold.config.options import (
    DEVICE,
    CommandOptions,
    FileOptions,
    Files,
    OnePath,
    Options,
    PluginOptions,
    keyword,
    option,
    required,
)
from loopfold.config.overrides import DEFAULT_VOCABULARY, ModelOptions
from loopfold.config.presets import PRESETS, preset_training
from loopfold.config.recipe import MAX_STEPS, Budget, Decay, Optimizer, Recipe
from loopfold.config.records import Between, Count, Many, Seed, Weight
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.errors import require, require_extra, require_range

OR_TEXTS = "Or a list of texts, of chats or of records."
RECIPE_DEFAULTS = vars(Recipe()) | {
    "learning_rate": f"{Recipe.learning_rate}; less for a wide model on a GPU",
    "batch_size": f"{Recipe.batch_size}; more on a GPU",
}


class RecipeOptions(Options):
    """Each of these that is given overrides the command's default recipe, or the preset's."""

    group, defaults = "recipe", RECIPE_DEFAULTS

    optimizer: Optimizer | None = option(
        "The optimiser. Muon leaves embeddings, norms and routers to AdamW."
    )
    learning_rate: float | None = option("The peak of the learning rate.")
    weight_decay: float | None = option("The decoupled weight decay.")
    batch_size: int | None = option("Sequences in a step, over all processes.")
    clip: float | None = option("The largest gradient norm; 0 is no limit.")
    warmup_steps: int | None = option(
        "Steps in which the rate rises to its peak, within a quarter of the budget."
    )
    decay: Decay | None = option("How the learning rate falls at the end.")


class RunOptions(PluginOptions, RecipeOptions, CommandOptions):
    group = "run"
    # What "auto" means for --precision. bfloat16 has too few digits for errors of a thousandth.
    usual_precision: ClassVar[Literal["auto", "float32"]] = "auto"

    out: OnePath = required("The folder to write. The same command again resumes the run there.")
    minutes: float | None = option(
        "The budget of wall time, counted across resumes.", unset=DEFAULT_MINUTES
    )
    steps: int | None = option("A budget of steps, in place of minutes.")
    seed: Seed = option("The seed of the weights, the order of the data and all else.", 0)
    device: str = option(DEVICE, "auto")
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "The precision of matrix products.", "auto"
    )
    micro_batch: Count | None = option("Sequences in one forward pass.", unset="what fits")
    recompute: bool = option("Save memory by running blocks again in the backward pass.", False)
    shard: bool = option("Under torchrun, use FSDP2 in place of DDP.", False)
    compile: bool | None = option(
        "Compile the step, and replay it as a CUDA graph.", unset="on CUDA, if the budget repays it"
    )
    save_every: Count | None = option("Steps between checkpoints.", unset="a tenth of the budget")
    log_every: Count = option("Steps between lines of metrics.jsonl.", 10)
    tensorboard: bool = option("Also log to OUT/tensorboard.", False)
    wandb: str | None = option("Also log to this project of Weights & Biases.")
    on_log: Callable[..., Any] | None = keyword(
        "A function that is given each entry of metrics.jsonl, as a dict."
    )

    def check(self) -> None:
        super().check()
        require_range("steps", self.steps, 0 if self.only_converts else 1, MAX_STEPS)
        for name in ("tensorboard", "wandb"):
            if getattr(self, name):
                require_extra(name, f"--{name}", name)

    def budget(self, default: Budget | None = None) -> Budget:
        """Returns the steps or minutes that are given, or else the default."""
        if self.steps is None and self.minutes is None:
            return default or Budget(minutes=DEFAULT_MINUTES)
        return Budget(steps=self.steps, minutes=self.minutes)


class NewRunOptions(RunOptions):
    layout: str | None = option(
        "Stages joined by -, each BLOCKS[xLOOPS][e][/STRIDE]. In 1-2x4e/2-1, the second has two "
        "blocks with experts, run four times on a sequence that is pooled by 2."
    )
    preset: str | None = option("A paper's model and recipe, in place of a layout.")

    def check(self) -> None:
        super().check()
        require(None in (self.layout, self.preset), "give --layout or --preset, not both")
        require((self.layout or "").lower() not in PRESETS, f"give {self.layout} as --preset")

    def budget(self, default: Budget | None = None) -> Budget:
        return super().budget(default if self.preset is None else preset_training(self.preset)[1])


class TextOptions(FileOptions):
    group = "text"

    valid: Files = option("Text to validate on.", (), unset="held out from the data")
    field: str | None = option("The field or column with the text.", unset="text, or else content")
    tokenizer: str | None = option("bpe, bytes, a tokenizer.json or a hub name.", unset="bpe")
    vocab_size: Annotated[int, Between(257, 1 << 20)] | None = option(
        "The size of a BPE, which is trained on the data.", unset=DEFAULT_VOCABULARY
    )

    def check(self) -> None:
        super().check()
        require(
            self.vocab_size is None or self.tokenizer in (None, "bpe"),
            f"the tokenizer {self.tokenizer} has a size of its own; leave out --vocab-size",
        )


class CorpusOptions(TextOptions, CommandOptions):
    data: Files = required(
        "Text, JSON Lines, Parquet or token files, or folders of them.", in_python=OR_TEXTS
    )
    out: OnePath = required("The folder to write.")

    def check(self) -> None:
        super().check()
        require(
            self.data or self.only_converts,
            "no data is given; name at least one file or folder in --data",
        )


class MixtureOptions(Options):
    weights: Many[Weight] = option(
        "The share of the rows for each path in --data.", (), unset="by their sizes"
    )


class TextRunOptions(ModelOptions, NewRunOptions, MixtureOptions, CorpusOptions):
    config: ModelConfig | None = keyword("The model, in place of a layout or a preset.")

    @property
    def has_command_line(self) -> bool:
        return self.config is None

    def check(self) -> None:
        super().check()
        require(
            self.config is None or (self.layout, self.preset) == (None, None),
            "a config is the whole model; leave out the layout and the preset",
        )
