"""The options of the commands that serve every kind of model."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal

from loopfold.config.model import ModelConfig
from loopfold.config.options import (
    INT8,
    LOOPS,
    MODEL,
    OR_MODEL,
    OR_ROWS,
    CommandOptions,
    Files,
    OneModel,
    OnePath,
    PluginOptions,
    TaskName,
    argument,
    option,
    required,
)
from loopfold.config.overrides import DEFAULT_VOCABULARY, ModelOptions
from loopfold.config.recipe import Optimizer
from loopfold.config.records import (
    MAX_SEED,
    Between,
    Converted,
    Count,
    Many,
    MaybeMany,
    Share,
    Size,
)
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.encoders.options import (
    EncoderPrediction,
    EncoderScoring,
    PretrainingOptions,
    TrainElectra,
    TrainMLM,
)
from loopfold.errors import require, require_range, suggest
from loopfold.icl.options import LearnerOptions, LearnerScoring, TrainICL
from loopfold.language.options import LanguageOptions, LanguageScoring, TrainLM
from loopfold.reasoning.options import (
    ReasonerOptions,
    ReasonerPrediction,
    ReasonerScoring,
    TrainReasoning,
)
from loopfold.tabular.options import TrainTable
from loopfold.training.options import (
    RECIPE_DEFAULTS,
    CorpusOptions,
    MixtureOptions,
    RunOptions,
    TextOptions,
)

PLAN_WIDTH, STUDY_STEPS = 256, 1000
MAX_LAYOUTS, MAX_SEEDS, MAX_BUDGETS = 100, 100, 20
OBJECTIVES: dict[str, type[RunOptions]] = {
    "lm": TrainLM,
    "reasoning": TrainReasoning,
    "mlm": TrainMLM,
    "electra": TrainElectra,
    "icl": TrainICL,
    "table": TrainTable,
}

Match = Literal["time", "steps", "macs", "parameters"]


class Plan(PluginOptions, ModelOptions, CommandOptions, kw_only=False):
    """Draw a model and count what it costs, without building it."""

    defaults = RECIPE_DEFAULTS | {"width": f"{PLAN_WIDTH}, or by --device and the budget"}

    layout: str = argument("A layout, such as 1-2x4e/2-1, or a preset, such as moeut-44m.")
    vocab_size: int | None = option("Tokens in the vocabulary.", unset=DEFAULT_VOCABULARY)
    loops: MaybeMany[int] = option(LOOPS, unset="as written")
    encoder: bool = option("Count it as an encoder with no head.", False)
    batch_size: Size | None = option("Sequences in a step, over all processes.")
    micro_batch: Size | None = option("Sequences in one forward pass.")
    processes: Size = option("Ranks under torchrun.", 1)
    shard: bool = option("Count the weights as sharded by FSDP2.", False)
    recompute: bool = option("Count the blocks as run again in the backward pass.", False)
    optimizer: Optimizer | None = option("The optimiser, whose state takes memory.")
    device: str | None = option("Show train lm's defaults for a device, or for a GPU such as H100.")
    minutes: float | None = option("The budget of those defaults.", unset=DEFAULT_MINUTES)
    steps: int | None = option("A budget of steps, in place of minutes.")


class Prepare(CorpusOptions):
    """Tokenise text ahead of time, into a folder that `train --data` takes."""


class Evaluate(EncoderScoring, ReasonerScoring, LearnerScoring, LanguageScoring, kw_only=False):
    """Score a model on text, a labelled file, prompts or problems."""

    threshold: float | None = option("With --loops auto, a higher one leaves the loop sooner.")
    sweep: bool = option(
        "Plot a language model's quality against its decoding speed, or a reasoner's accuracy "
        "against its passes.",
        False,
    )
    _: KW_ONLY
    int8: bool | None = option(INT8, unset="off; for an encoder, on if it has such a graph")


class Predict(EncoderPrediction, ReasonerPrediction):
    """Write a file's rows, each with its prediction, embedding or answer."""


class Compare(
    ReasonerOptions,
    LearnerOptions,
    PretrainingOptions,
    LanguageOptions,
    ModelOptions,
    RunOptions,
    MixtureOptions,
    TextOptions,
):
    """Train several layouts on equal terms, and rank them."""

    defaults = RECIPE_DEFAULTS | {
        "width": "derived for the first layout",
        "steps": f"{STUDY_STEPS} if --match is macs or parameters",
    }

    layouts: Converted[
        Mapping[str, str | ModelConfig] | Sequence[str | ModelConfig],
        Mapping[str, str | ModelConfig] | tuple[str | ModelConfig, ...],
    ] = argument(
        "Layouts or presets; the first is the baseline. Each may carry flags and fields of its "
        "own, as in 2x2e,experts=8,loop.damping=0.3.",
        kw_only=False,
        in_python="A dict gives them names, and a ModelConfig may stand for one.",
    )
    data: Files = option(
        "Text, a prepared folder, problems or tables, as train takes.", (), in_python=OR_ROWS
    )
    objective: str = option(f"What to train: {', '.join(OBJECTIVES)}.", "lm")
    match: Match | None = option("What is held equal.", unset="the budget")
    budgets: Many[float] = option(
        "A study for each, in minutes, or in steps if --match is not time.", ()
    )
    tolerance: Share = option("How far a matched size may be off, as a share.", 0.02)
    seeds: int = option("Runs of each layout, from --seed on.", 3)
    tune: Annotated[int, Between(0, 32)] = option(
        "Learning rates to try for each layout, and more while the best is at an edge.", 0
    )
    tune_share: Annotated[float, Between(0.001, 1)] = option("Of the budget, for a trial.", 0.25)
    test: Files = option("Text to rank by, which no tuning sees.", (), unset="the held-out text")
    workers: Annotated[int, Between(1, 256)] = option("Runs at a time, sharing the threads.", 1)
    task: TaskName | None = option("The task of train icl or train reasoning.")
    hide_masks: bool | None = option("In train mlm, let no token attend to a mask.")
    examples: int | None = option("The most examples in a prompt of train icl or train table.")

    @property
    def matched(self) -> Match:
        return self.match or ("time" if self.steps is None else "steps")

    @property
    def has_command_line(self) -> bool:
        return isinstance(self.layouts, tuple) and all(isinstance(one, str) for one in self.layouts)

    def check(self) -> None:
        super().check()
        require(
            2 <= len(self.layouts) <= MAX_LAYOUTS,
            f"give from 2 to {MAX_LAYOUTS} layouts, as in loopfold compare 4 2x2 2x2e",
        )
        require(
            self.objective in OBJECTIVES,
            f"unknown objective {self.objective!r:.40}; {suggest(self.objective, OBJECTIVES)}",
        )
        require_range("seeds", self.seeds, 1, min(MAX_SEEDS, MAX_SEED - self.seed + 1))
        require(self.tune != 1, "one trial leaves nothing to choose; give --tune 2 or more")
        if self.match in ("time", "steps"):
            wanted, other = ("minutes", "steps") if self.match == "time" else ("steps", "minutes")
            require(
                getattr(self, other) is None,
                f"--match {self.match} takes --{wanted}, not --{other}",
            )
        require(
            not self.budgets or (self.minutes, self.steps) == (None, None),
            "--budgets takes the place of --minutes and --steps; for steps, give --match steps",
        )
        require(
            not self.budgets or 2 <= len(set(self.budgets)) == len(self.budgets) <= MAX_BUDGETS,
            f"--budgets takes from 2 to {MAX_BUDGETS} different numbers, as in --budgets 1 4 16",
        )
        require(not self.shard, "compare takes no --shard, since it does not run under torchrun")
        require(self.objective == "lm" or not self.test, "--test is for --objective lm")


class Report(PluginOptions, CommandOptions):
    """Write the report.html of a run or a study again."""

    folder: OnePath = argument("The --out of a run or a study, finished or not.", kw_only=False)
    figures: Literal["pdf", "svg", "png"] | None = option(
        "Also write each chart to FOLDER/figures, with its numbers as CSV."
    )


class Export(PluginOptions, CommandOptions, kw_only=False):
    """Write a model for ONNX Runtime, transformers, sentence-transformers or llama.cpp."""

    model: OneModel = argument(MODEL, in_python=OR_MODEL)
    out: OnePath = required("The folder to write.")
    format: Literal["onnx", "transformers", "plain", "sentence-transformers"] | None = option(
        "The format. plain is the standard architecture that a model unrolls to.",
        unset="onnx for an encoder, or else transformers",
    )
    _: KW_ONLY
    precision: Literal["float32", "bfloat16"] = option(
        "Of a language model's weights. bfloat16 halves the file.", "float32"
    )


class ImportMoeut(CommandOptions, kw_only=False):
    """Turn a checkpoint of the MoEUT authors' code into a model folder."""

    file: OnePath = argument("A safetensors or torch file.")
    depth: Count = required("Layers in all: the group size times the loops.")
    ff_active: int = required("Feed-forward experts that a token uses.")
    attention_active: int = required("Attention experts that a token uses in each head.")
    out: OnePath = required("The folder to write.")
    tokenizer: str | None = option("A tokenizer.json or a hub name. Without one it takes only ids.")
