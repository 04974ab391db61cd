"""The options of the commands for encoders."""

from typing import Annotated, Literal

from loopfold.config.encoder import TaskKind
from loopfold.config.options import (
    MODEL,
    OR_MODEL,
    OR_ROWS,
    ROW_FILES,
    File,
    FileOptions,
    MaybeFile,
    OneModel,
    Options,
    Prediction,
    Scoring,
    argument,
    option,
    required,
)
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import Between, Many, MaybeMany, Share, Size
from loopfold.errors import require, require_range
from loopfold.training.options import RECIPE_DEFAULTS, RunOptions, TextRunOptions

DEFAULT_LAYOUT, DEFAULT_CONTEXT, DEFAULT_EPOCHS = "4", 128, 3
SCORE_LIMIT, AGREEMENT_LIMIT = 1.0, 5.0  # the points that `shrink` may lose
PRETRAINING = Recipe(batch_size=16)
TUNING = Recipe(
    optimizer="adamw",
    weight_decay=0.01,
    epsilon=1e-6,
    warmup_steps=0,
    warmup_share=0.1,
    decay_share=0.9,
    final_share=0.0,
)


class PretrainingOptions(Options):
    """`train mlm` and `train electra` take these, and so does `compare`."""

    group = "pretraining"

    masking: Literal["tokens", "spans"] | None = option(
        "Mask single tokens, or spans of whole words.", unset="tokens"
    )
    positions: Literal["rotary", "relative", "learned"] | None = option(
        "How tokens get their positions.", unset="rotary"
    )
    separate_cls: bool | None = option("Keep the first token out of every pool.", unset=True)
    query_only: bool | None = option("The block after a pool reads unpooled states.", unset=True)


class TrainElectra(PretrainingOptions, TextRunOptions):
    """Pretrain an encoder to spot replaced tokens."""

    defaults = RECIPE_DEFAULTS | {
        "layout": DEFAULT_LAYOUT,
        "context": DEFAULT_CONTEXT,
        "batch_size": f"{PRETRAINING.batch_size}; more on a GPU",
    }

    def check(self) -> None:
        super().check()
        require_range("context", self.context, 8)
        require(
            self.outer is None, "--outer is for language models, which read earlier tokens only"
        )


class TrainMLM(TrainElectra):
    """Pretrain an encoder to fill in masked tokens."""

    hide_masks: bool | None = option("Let no token attend to a mask.", unset="only with a preset")


class ColumnOptions(FileOptions):
    """A column is given by its name, or by its number from 1. Those not given are inferred."""

    group = "column"

    text: Many[str] = option("The column of the text, or the two of a pair.", ())
    target: MaybeMany[str] = option("The column of the label, or one for each label.")
    choices: Many[str] = option("A column of lists, or a column for each choice.", ())
    header: bool | None = option("Whether the file names its columns.")
    max_length: Size | None = option("The most tokens in a sequence.", unset="the model's")


class Tuning(RunOptions, ColumnOptions):
    """The options of training an encoder that has been trained before."""

    defaults = vars(TUNING) | {"warmup_steps": f"{TUNING.warmup_share:.0%} of the budget"}

    model: OneModel = argument(MODEL, in_python=OR_MODEL, kw_only=False)


class Finetune(Tuning):
    """Train an encoder on a labelled file."""

    defaults = Tuning.defaults | {
        "learning_rate": "3e-5 × 768 / width if imported or a preset, or else 2e-3 × 128 / width",
        "batch_size": "32, or 16 for under 10,000 rows",
        "minutes": "no limit",
    }

    data: File = required(ROW_FILES, in_python=OR_ROWS)
    valid: MaybeFile = option("A file to validate on.", unset="a tenth, up to 1,000 rows")
    task: TaskKind | None = option("What the model is to predict.", unset="inferred")
    epochs: float | None = option(
        "Passes over the data, in place of steps or minutes.", unset=DEFAULT_EPOCHS
    )
    layout: str | None = option("Fold the model's blocks first, as in 2-2/2-2/4.")
    decoder: bool = option("Keep the stages after the coarsest, even for a whole-text task.", False)
    layer_decay: Share = option("Each block's learning rate, as a share of the next one's.", 1.0)
    dropout: Share | None = option(
        "The dropout in every block and in the head.", unset="the model's own, and 0.1 in the head"
    )

    def check(self) -> None:
        super().check()
        budgets = self.epochs, self.steps, self.minutes
        require(budgets.count(None) >= 2, "give only one of --epochs, --steps and --minutes")
        require(
            self.epochs is None or self.epochs > 0, f"epochs must be above 0, not {self.epochs}"
        )
        require_range("epochs", self.epochs, 0, 1e6)


class Shrink(Tuning):
    """Make an encoder faster, and keep its answers."""

    defaults = Tuning.defaults | {
        "learning_rate": "as in finetune, but half to twice that if imported or a preset",
        "batch_size": "about 768 tokens",
    }

    data: MaybeFile = option(
        "Texts like those it will be given, with or without labels. Only --int8 --speedup 1 needs "
        "none.",
        in_python=OR_ROWS,
    )
    test: MaybeFile = option("A file to judge the result on.", unset="a fifth, up to 1,000 rows")
    speedup: Annotated[float, Between(1)] | None = option(
        "The speed to reach, over transformers or else over the original.",
        unset="the most within the limit",
    )
    max_drop: Annotated[float, Between(0, 100)] | None = option(
        "The points that it may lose: of its score, or else of agreement.",
        unset=f"{SCORE_LIMIT:g}, or {AGREEMENT_LIMIT:g} without labels",
    )
    layout: str | None = option("The new layout, in place of a search.")
    int8: bool = option("Time, judge and save it as an int8 graph for ONNX Runtime.", False)
    folds: bool = option("Let the search put in folds.", True)
    drops: bool = option("Let the search leave out blocks.", True)
    narrow: bool = option("Let the search cut heads and hidden units.", True)
    steps: int | None = option("Steps of recovery. The minutes then bound only the search.")

    def drop_limit(self, has_score: bool) -> float:
        """Returns the points that the result may lose."""
        default = SCORE_LIMIT if has_score else AGREEMENT_LIMIT
        return default if self.max_drop is None else self.max_drop

    def check(self) -> None:
        super().check()
        require(
            self.layout is None or self.speedup is None,
            "--layout leaves nothing to search for, so it takes no --speedup",
        )
        require(
            self.folds or self.drops or self.narrow,
            "without folds, drops and narrowing there is nothing to try",
        )
        only_quantises = (
            self.int8 and self.speedup == 1 and (self.test, self.max_drop) == (None, None)
        )
        require(
            self.data or only_quantises,
            "give --data to fit and judge the model on; only --int8 --speedup 1 needs none",
        )
        if self.minutes is not None:  # steps may be given too, so the minutes are checked alone
            Budget(minutes=self.minutes)

    def budget(self, default: Budget | None = None) -> Budget:
        return super().budget() if self.steps is None else Budget(steps=self.steps)


class InferenceOptions(ColumnOptions):
    abstain: bool | None = option("Whether a question may go unanswered.", unset="as trained")
    int8: bool | None = option("Run the graph from shrink --int8.", unset="if there is one")


class EncoderScoring(InferenceOptions, Scoring):
    pass


class EncoderPrediction(InferenceOptions, Prediction):
    pass
