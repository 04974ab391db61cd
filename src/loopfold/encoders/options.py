"""The options of the commands for encoders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loopfold.config.encoder import TaskKind
from loopfold.config.options import ColumnOptions, RunOptions, ServingOptions, TextRunOptions
from loopfold.config.recipe import Budget, Optimizer
from loopfold.config.records import Record
from loopfold.errors import require, require_range

DEFAULT_SPEEDUP = 2.0


@dataclass(frozen=True, kw_only=True)
class TrainElectra(TextRunOptions):
    """Pretrain an encoder to spot replaced tokens. The same command again resumes it."""

    context: int | None = None
    """Tokens in a row. Default: 128."""
    batch_size: int | None = None
    """Rows in a step. Default: 16."""
    masking: Literal["tokens", "spans"] | None = None
    """Single tokens, or runs of one to five whole words. Default: tokens."""
    positions: Literal["rotary", "relative", "learned"] | None = None
    """Default: rotary."""
    separate_cls: bool | None = None
    """Keep the first token out of every pool. Default: on."""
    query_only: bool | None = None
    """Let the block after a pool read the unpooled states. Default: on."""

    def check(self) -> None:
        super().check()
        require_range("context", self.context, 8)
        require(
            self.outer is None, "--outer is for language models, which read earlier tokens only"
        )


@dataclass(frozen=True, kw_only=True)
class TrainMLM(TrainElectra):
    """Pretrain an encoder to fill in masked tokens. The same command again resumes it."""

    hide_masks: bool | None = None
    """Let no token attend to a mask. Default: only with a preset."""


@dataclass(frozen=True)
class _Source(Record):
    model: Path
    """The folder of an encoder, or a hub name."""


@dataclass(frozen=True, kw_only=True)
class _Tuning(RunOptions, ColumnOptions, _Source):
    optimizer: Optimizer | None = None
    """Default: adamw."""
    learning_rate: float | None = None
    """The peak. Default: by the model's kind and width; 3e-5 for BERT, or 6e-5 in shrink."""
    weight_decay: float | None = None
    """Default: 0.01."""
    batch_size: int | None = None
    """Rows in a step. Default: 32, or 16 for under 10,000 rows; in shrink, about 768 tokens."""
    warmup_steps: int | None = None
    """Default: a tenth of the budget."""


@dataclass(frozen=True, kw_only=True)
class Finetune(_Tuning):
    """Train an encoder on a labelled file. The same command again resumes it."""

    data: Path
    """A CSV, TSV, xlsx, JSON, Parquet, CoNLL or SQuAD file."""
    out: Path
    """The folder to write."""
    valid: Path | None = None
    """A file to validate on. Default: a tenth of the data is held out, at most 1,000 rows."""
    task: TaskKind | None = None
    """Default: inferred from the file."""
    epochs: float | None = None
    """Passes over the data, in place of steps or minutes. Default: 3."""
    minutes: float | None = None
    """Wall time to train for, counted across resumes."""
    layout: str | None = None
    """Fold the model's blocks first, as in 2-2/2-2/4. Fewer leave out some below the last."""
    decoder: bool = False
    """Keep the stages after the coarsest one, even for a task that reads only the first state."""
    layer_decay: float = 1.0
    """Each block's learning rate, as a share of the next one's."""
    dropout: float | None = None
    """In the blocks and the head. Default: the model's own, and 0.1 in the head."""

    def check(self) -> None:
        super().check()
        budgets = self.epochs, self.steps, self.minutes
        require(budgets.count(None) >= 2, "give only one of --epochs, --steps and --minutes")
        require(
            self.epochs is None or self.epochs > 0, f"epochs must be above 0, not {self.epochs}"
        )
        require_range("epochs", self.epochs, 0, 1e6)
        require_range("layer_decay", self.layer_decay, 0, 1)
        require_range("dropout", self.dropout, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Shrink(_Tuning):
    """Make an encoder faster, and keep its answers. The same command again resumes it."""

    data: Path
    """Texts like those it will be given, with or without labels, in any file that predict reads."""
    out: Path
    """The folder to write."""
    test: Path | None = None
    """A file to judge the result on. Default: a fifth of the data, at most 1,000 rows."""
    speedup: float | None = None
    """Over transformers, or else over the original. Default: 2."""
    max_drop: float | None = None
    """In place of a speed: the points of its score, or without labels of agreement, it may lose."""
    layout: str | None = None
    """In place of a search: one such as 2-2/2-2/4."""
    folds: bool = True
    """Let the search put in folds."""
    drops: bool = True
    """Let the search leave out blocks."""
    minutes: float | None = None
    """Wall time for search and recovery together, counted across resumes. Default: 10."""
    steps: int | None = None
    """Steps of recovery. The minutes then bound only the search."""

    @property
    def goal_speedup(self) -> float | None:
        unsaid = (self.speedup, self.max_drop, self.layout) == (None, None, None)
        return DEFAULT_SPEEDUP if unsaid else self.speedup

    def check(self) -> None:
        super().check()
        goals = self.speedup, self.max_drop, self.layout
        require(goals.count(None) >= 2, "give only one of --speedup, --max-drop and --layout")
        require(self.folds or self.drops, "with neither folds nor drops there is nothing to try")
        require_range("speedup", self.speedup, 1)
        require_range("max_drop", self.max_drop, 0, 100)
        if self.minutes is not None:  # both may be given here, so each is checked alone
            Budget(minutes=self.minutes)
        if self.steps is not None:
            Budget(steps=self.steps)


@dataclass(frozen=True)
class Predict(ServingOptions):
    """Write a file's rows as CSV, each with an encoder's prediction or embedding."""

    model: Path
    """The folder of an encoder, or a hub name."""
    file: Path
    """A CSV, TSV, xlsx, JSON, Parquet, CoNLL, SQuAD or text file."""
    out: Path | None = None
    """The CSV file to write. Default: standard output."""
    loops: tuple[int, ...] | None = None
    """One count for all looped stages, or one for each. Default: as written."""
