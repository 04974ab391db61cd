"""The options of the commands for language models."""

from typing import Literal

from loopfold.config.options import (
    DEVICE,
    INT8,
    LOOPS,
    MODEL,
    OR_MODEL,
    CommandOptions,
    Files,
    LoopsOrAutoOption,
    MaybeModel,
    OneModel,
    Options,
    Plots,
    PluginOptions,
    Scoring,
    argument,
    option,
)
from loopfold.config.records import Count, Many, Size
from loopfold.config.relayout import Tying
from loopfold.config.sampling import SamplingOptions
from loopfold.config.schedule import DEFAULT_THRESHOLD
from loopfold.errors import require
from loopfold.training.options import OR_TEXTS, RECIPE_DEFAULTS, TextRunOptions

THRESHOLD = "With --loops auto, a higher one leaves a language model's loop sooner."
THRESHOLDS = (0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.65, 0.8)


class LanguageOptions(Options):
    """`train lm` takes these, and so does `compare`."""

    group = "language model"

    init: MaybeModel = option(
        "A model to go on from, as a folder or a hub name.", in_python=OR_MODEL
    )
    separate_documents: bool | None = option("Let no token read an earlier document of its row.")
    tie: Tying | None = option(
        "How --layout makes one block of several: their mean, or evenly spaced ones.", unset="mean"
    )
    distill: bool | None = option(
        "Learn from the --init model's predictions.", unset="if the model starts damaged"
    )
    lora: Size | None = option(
        "Freeze the --init model, and train an adapter of this rank for each visit."
    )


class TrainLM(LanguageOptions, TextRunOptions):
    """Train a language model."""

    defaults = RECIPE_DEFAULTS | {
        "layout": "1e-2e with --outer convolution, few experts and, in a long run, bigrams",
        "batch_size": "8; more on a GPU, and in a long run without --layout",
        "optimizer": "muon, or adamw with --init",
        "learning_rate": f"{RECIPE_DEFAULTS['learning_rate']}; with --init, 0.1 / width, or "
        "1 / width with --lora",
        "weight_decay": "0.1, or 0.01 with --init",
    }

    data: Files = option("Text, chats or token files, or folders of them.", (), in_python=OR_TEXTS)

    @property
    def only_converts(self) -> bool:
        return self.steps == 0 and self.init is not None

    def check(self) -> None:
        super().check()
        require(self.init or self.distill is None, "--distill needs the model of --init")
        require(self.init or not self.lora, "--lora adapts a trained model; give one in --init")
        require(not (self.lora and self.shard), "--lora leaves little to shard; leave out --shard")
        require((self.init and self.layout) or not self.tie, "--tie needs --init and --layout")


class Generate(PluginOptions, SamplingOptions, CommandOptions, kw_only=False):
    """Continue text with a language model."""

    model: OneModel = argument(MODEL, in_python=OR_MODEL)
    prompt: Many[str] = option("The text to continue. Several make a batch.", (), repeats=True)
    stop: Many[str] = option("End a text just before this. Repeatable.", (), repeats=True)
    loops: LoopsOrAutoOption = option(f"{LOOPS} Or auto.", unset="as written")
    threshold: float | None = option(THRESHOLD, unset=DEFAULT_THRESHOLD)
    stream: bool | None = option(
        "Print text as it comes.", unset="on the command line, unless the result is JSON"
    )
    device: str = option(DEVICE, "auto")
    chat: bool = option("Answer by the model's chat template. Without a prompt, converse.", False)
    system: str | None = option("A chat's system message.", unset="the template's")
    int8: bool = option("Round the weights to 8 bits, for speed and memory on a CPU.", False)

    def check(self) -> None:
        super().check()
        require(self.chat or self.system is None, "--system is for --chat; give both")
        require(self.prompt or self.chat, "--prompt is required, unless you give --chat")
        require(all(self.prompt), "the prompt is empty; give some text in --prompt")
        require(all(self.stop), "a stop string is empty; give some text in --stop")


class _OnText(Scoring, kw_only=False):
    threshold: float | None = option(THRESHOLD, unset=DEFAULT_THRESHOLD)
    sweep: bool = option("Plot a language model's quality against its decoding speed.", False)
    thresholds: Many[float] = option("The thresholds of the sweep.", (), unset=THRESHOLDS)
    tasks: Many[str] = option(
        "Zero-shot tasks: lambada, blimp, cbt, hellaswag, piqa, arc_easy, all, or any "
        "task of lm-eval.",
        (),
    )
    limit: Count | None = option("Score the first so many items of each task, or of each part.")


class LanguageScoring(Plots, _OnText):
    context: Size | None = option("Tokens in a window of text.", unset="the model's")
    precision: Literal["float32", "bfloat16"] = option(
        "The precision of a language model's products.", "float32"
    )
    int8: bool | None = option(INT8)

    def check(self) -> None:
        super().check()
        require(self.tasks or self.limit is None, "--limit is for --tasks; give both")
        require(
            not (self.int8 and self.precision != "float32"),
            "--int8 and --precision are two ways to round; give one",
        )
        require(self.sweep or not self.thresholds, "--thresholds is for --sweep; give both")
        require(
            not self.sweep or not (self.tasks or self.loops or self.threshold),
            "--sweep tries every count on text, so it takes no --tasks, --loops or --threshold",
        )
