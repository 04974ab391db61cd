"""Every job's options, once: they are the command's flags and help, and the function's keywords.

Nothing heavy is imported here, so help and mistakes are quick.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from loopfold.config.layout import MAX_LOOPS
from loopfold.config.parts import MAX_SIZE, Injection, LoopOrder, NormKind, Placement, Pooling
from loopfold.config.presets import PRESETS
from loopfold.config.recipe import Decay, Optimizer
from loopfold.config.records import Record
from loopfold.config.sampling import MAX_SEED, Sampling
from loopfold.errors import LoopfoldError, first_line, flag, require, require_extra, require_range

Result = dict[str, Any]
TaskName = str | Callable[..., Any]  # in Python, a function class may be given as it is
_Options = TypeVar("_Options")
_Keywords = ParamSpec("_Keywords")


def takes(
    options: Callable[_Keywords, _Options],
) -> Callable[[Callable[[_Options], Result]], Callable[_Keywords, Result]]:
    """Turns a function of an options object into one that takes the object's fields."""

    def decorate(job: Callable[[_Options], Result]) -> Callable[_Keywords, Result]:
        @functools.wraps(job)
        def call(*args: _Keywords.args, **keywords: _Keywords.kwargs) -> Result:
            try:
                return job(options(*args, **keywords))
            except OSError as error:  # such as a name that is too long, or a forbidden folder
                if error.filename is None:
                    raise
                raise LoopfoldError(f"{error.filename!s:.200}: {first_line(error)}") from None

        call.__wrapped__ = options  # type: ignore[assignment]  # so that help() shows the fields
        return call

    return decorate


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Record):
    """Each one that is given overrides the default, or the preset, in every stage it fits."""

    width: int | None = None
    """Of the residual stream. Default: derived from the layout and the budget; 256 in plan."""
    context: int | None = None
    """Tokens in a row. Default: 256; on a GPU up to 1024, by the budget."""
    heads: int | None = None
    """Attention heads. Default: one for every 64 of the width."""
    experts: int | None = None
    """Feed-forward experts in a block. Default: eight times those active."""
    ff_active: int | None = None
    """Feed-forward experts that a token uses. Default: enough for twice the width."""
    expert_width: int | None = None
    """Hidden width of a feed-forward expert. Default: 128, or the width if less."""
    attention_experts: int | None = None
    """Attention experts for each head. Default: 4."""
    attention_active: int | None = None
    """Attention experts that a token uses in each head. Default: 1."""
    expert_dropout: float | None = None
    """The chance that an expert is barred from a token in training. Default: 0."""
    dropout: float | None = None
    """On what each sublayer adds to the residual stream. Default: 0."""
    norm: NormKind | None = None
    """Default: rms."""
    norm_placement: Placement | None = None
    """Default: peri in expert stages, otherwise pre."""
    outer: Literal["attention", "convolution"] | None = None
    """Language models: what the first stage mixes by, and the last of three or more."""
    pool: Pooling | None = None
    """How folds pool and unpool. Default: mean."""
    inject: Injection | None = None
    """How a stage's input enters each pass. Default: add with --window or --min-loops."""
    loop_order: LoopOrder | None = None
    """Default: abcabc."""
    window: int | None = None
    """Keep gradients for this many last passes of a loop. Default: all."""
    min_loops: int | None = None
    """Draw each step's loop count between this and the written count."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Record):
    optimizer: Optimizer | None = None
    """Default: muon, with AdamW for embeddings, norms and routers."""
    learning_rate: float | None = None
    """The peak. Default: 0.008; on a GPU less for a wide model."""
    weight_decay: float | None = None
    """Default: 0.1."""
    batch_size: int | None = None
    """Rows in a step, over all processes. Default: 8; on a GPU more, by the budget."""
    clip: float | None = None
    """The largest gradient norm; 0 is no limit. Default: 1."""
    warmup_steps: int | None = None
    """Default: 20."""
    decay: Decay | None = None
    """Of the learning rate. Default: linear."""


@dataclass(frozen=True, kw_only=True)
class TextOptions(Record):
    valid: tuple[Path, ...] = ()
    """Text to validate on. Default: some of the data is held out."""
    field: str | None = None
    """The JSON field or Parquet column with the text. Default: text, or else content."""
    tokenizer: str | None = None
    """bpe (trained on the data), bytes, a tokenizer.json or a hub name. Default: bpe."""
    vocab_size: int | None = None
    """Of a BPE. Default: 4096."""

    def check(self) -> None:
        super().check()
        require_range("vocab_size", self.vocab_size, 257, 1 << 20)
        require(
            self.vocab_size is None or self.tokenizer in (None, "bpe"),
            f"the tokenizer {self.tokenizer} has a size of its own; leave out --vocab-size",
        )


@dataclass(frozen=True, kw_only=True)
class _Text(Record):
    data: tuple[Path, ...]
    """Text, JSON Lines or Parquet files, or folders of them."""
    out: Path
    """The folder to write."""

    def check(self) -> None:
        require(self.data, "no data is given; name at least one file or folder in --data")


@dataclass(frozen=True, kw_only=True)
class Prepare(TextOptions, _Text):
    """Tokenise text ahead of time, into a folder that `train --data` takes."""

    quiet: bool = False
    """Show only warnings and the result."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(RecipeOptions):
    minutes: float | None = None
    """Wall time to train for, counted across resumes. Default: 10."""
    steps: int | None = None
    """Steps to train for, in place of minutes."""
    seed: int = 0
    """Of the weights, the order of the data and all else that is drawn."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps ..."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products in training."""
    micro_batch: int | None = None
    """Rows in one forward pass; gradients are accumulated. Default: what fits."""
    recompute: bool = False
    """Save memory by running each block again in the backward pass."""
    shard: bool = False
    """Under torchrun: part the weights and the optimiser's state among the processes."""
    compile: bool | None = None
    """Compile the step, and on CUDA replay it as a graph. Default: on CUDA, if it repays."""
    save_every: int | None = None
    """Steps between validations and checkpoints. Default: a tenth of the budget."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    tensorboard: bool = False
    """Also log to the folder tensorboard, in --out."""
    quiet: bool = False
    """Show only warnings and the result."""

    def check(self) -> None:
        super().check()
        require_range("seed", self.seed, 0, MAX_SEED)
        for name in ("micro_batch", "save_every", "log_every"):
            require_range(name, getattr(self, name), 1)
        if self.tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")


@dataclass(frozen=True, kw_only=True)
class NewRunOptions(RunOptions):
    layout: str | None = None
    """Such as 1-2x4e/2-1. Default: 1e-2e with --outer convolution; for an encoder, 4."""
    preset: str | None = None
    """A paper's model and recipe, such as moeut-44m or funnel-b4-4-4, in place of a layout."""

    def check(self) -> None:
        super().check()
        require(None in (self.layout, self.preset), "give --layout or --preset, not both")
        require((self.layout or "").lower() not in PRESETS, f"give {self.layout} as --preset")


@dataclass(frozen=True, kw_only=True)
class TextRunOptions(ModelOptions, NewRunOptions, Prepare):
    pass


@dataclass(frozen=True, kw_only=True)
class TrainLM(TextRunOptions):
    """Train a language model. The same command again resumes it."""

    init: Path | None = None
    """A language model to go on from, as a folder or a hub name, in place of a layout."""


@dataclass(frozen=True)
class Plan(ModelOptions):
    """Draw a model and count what it costs, without building it."""

    layout: str
    """A layout, such as 1-2x4e/2-1, or a preset, such as moeut-44m."""
    vocab_size: int | None = None
    """Default: 4096."""
    loops: tuple[int, ...] | None = None
    """One count for all looped stages, or one for each. Default: as written."""
    encoder: bool = False
    """Count a layout as an encoder with no head, and not as a language model."""
    batch_size: int | None = None
    """Rows in a training step, over all processes. Default: as in train."""
    micro_batch: int | None = None
    """Rows in one forward pass. Default: all of a process's."""
    processes: int = 1
    """That train together."""
    shard: bool = False
    """As in train."""
    recompute: bool = False
    """As in train."""
    optimizer: Optimizer | None = None
    """Default: the preset's, or muon."""
    device: str | None = None
    """Show train's defaults for auto, cpu, cuda, or a GPU by its name, such as H100."""
    minutes: float | None = None
    """The budget that those defaults are for. Default: 10."""
    steps: int | None = None
    """The same in steps."""

    def check(self) -> None:
        super().check()
        for name in ("batch_size", "micro_batch", "processes"):
            require_range(name, getattr(self, name), 1, MAX_SIZE)


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Record):
    """How an encoder reads a file. A column is given by its name, or by its number from 1."""

    text: tuple[str, ...] = ()
    """The column of the text, or the two of a pair. Default: inferred."""
    target: str | None = None
    """The column to predict: the label. Default: inferred."""
    choices: tuple[str, ...] = ()
    """For multiple choice, a column of lists, or a column for each choice. Default: inferred."""
    header: bool | None = None
    """Whether the file names its columns. Default: inferred."""
    max_length: int | None = None
    """The most tokens in an encoder's row. Default: the model's."""

    def check(self) -> None:
        super().check()
        require_range("max_length", self.max_length, 1, MAX_SIZE)


@dataclass(frozen=True, kw_only=True)
class ServingOptions(ColumnOptions):
    abstain: bool | None = None
    """Whether a question may go unanswered. Default: if the model was trained on such."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps ..."""
    quiet: bool = False
    """Show only warnings and the result."""


@dataclass(frozen=True)
class Evaluate(ServingOptions):
    """Score a language model on text, an encoder on a labelled file, or a learner on prompts."""

    model: Path
    """The folder of a model or a run, or a hub name."""
    data: tuple[Path, ...] = ()
    """Files or folders. Default: the text, or the table, that the run held out."""
    field: str | None = None
    """The JSON field or Parquet column with the text. Default: text, or else content."""
    loops: Literal["auto"] | tuple[int, ...] | None = None
    """One count for all looped stages, one for each, or auto. Default: as written."""
    threshold: float | None = None
    """Language models, with --loops auto: higher leaves the loop sooner. Default: 0.15."""
    sweep: bool = False
    """Language models: plot quality against decoding speed, over loop counts and thresholds."""
    thresholds: tuple[float, ...] = ()
    """Those of the sweep. Default: from 0.05 to 0.8."""
    tasks: tuple[str, ...] = ()
    """Language models: lambada, blimp, cbt, hellaswag, piqa, arc_easy, all, or any of lm-eval's."""
    limit: int | None = None
    """Score the first this many items of each task, or of each part of one. Default: all."""
    task: TaskName | None = None
    """Learners: the function class to score on. Default: the one that it was trained on."""
    prompts: int | None = None
    """Learners: how many prompts. Default: 1280."""
    baselines: tuple[str, ...] | None = None
    """Learners: some by name, all, or none. Default: the paper's for the task."""
    shifts: bool = False
    """Learners: also score prompts that are unlike those of training."""
    max_loops: int | None = None
    """The end of the sweep. Default: as written; for learners 100, or five times that."""
    out: Path | None = None
    """The folder for the plots. Default: plots, in the model's folder."""

    def check(self) -> None:
        super().check()
        require_range("limit", self.limit, 1)
        require(self.tasks or self.limit is None, "--limit is for --tasks; give both")
        require(self.sweep or not self.thresholds, "--thresholds is for --sweep; give both")
        require(
            not self.sweep or not (self.tasks or self.loops or self.threshold),
            "--sweep tries every count on text, so it takes no --tasks, --loops or --threshold",
        )
        require_range("prompts", self.prompts, 2, 100_000)
        require_range("max_loops", self.max_loops, 1, MAX_LOOPS)

    @property
    def plots(self) -> Path:
        """A folder with a hub model's name would hide that model from then on."""
        return self.out or (self.model if self.model.is_dir() else Path()) / "plots"

    def refuse(self, kind: str, *names: str) -> None:
        """The options that mean nothing to this kind of model."""
        for name in names:
            require(not getattr(self, name), f"{self.model} is {kind}, so it takes no {flag(name)}")


@dataclass(frozen=True)
class Generate(Sampling):
    """Continue text with a language model."""

    model: Path
    """The folder of a model or a run, or a hub name."""
    prompt: tuple[str, ...]
    """The text to continue. Repeat the flag for a batch. Write --prompt=-x for -x."""
    stop: tuple[str, ...] = ()
    """End a text just before this one. Repeat the flag for several."""
    loops: Literal["auto"] | tuple[int, ...] | None = None
    """One count for all looped stages, one for each, or auto. Default: as written."""
    threshold: float | None = None
    """With --loops auto: higher leaves the loop sooner. Default: 0.15."""
    stream: bool | None = None
    """Print the text as it comes. Default: on, but not with --json or in Python."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps ..."""

    def check(self) -> None:
        super().check()
        require(self.prompt and all(self.prompt), "the prompt is empty; give some text in --prompt")
        require(all(self.stop), "a stop string is empty; give some text in --stop")


@dataclass(frozen=True)
class Export(Record):
    """Write a model for ONNX Runtime or for transformers."""

    model: Path
    """The folder of a model or a run, or a hub name."""
    out: Path
    """The folder to write."""
    format: Literal["onnx", "transformers"] | None = None
    """Default: onnx for an encoder, and transformers for a language model."""


@dataclass(frozen=True)
class ImportMoeut(Record):
    """Turn a checkpoint of the MoEUT authors' code into a model folder."""

    file: Path
    """A safetensors or torch file."""
    depth: int
    """Layers in all: the group size times the loops."""
    ff_active: int
    """Feed-forward experts that a token uses."""
    attention_active: int
    """Attention experts that a token uses in each head."""
    out: Path
    """The folder to write."""
    tokenizer: str | None = None
    """A tokenizer.json or a hub name. Without one the model takes ids, from Python."""

    def check(self) -> None:
        require_range("depth", self.depth, 1)
