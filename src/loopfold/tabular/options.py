"""The options of the jobs on tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loopfold.config.layout import MAX_LOOPS
from loopfold.config.options import RunOptions
from loopfold.config.records import Record
from loopfold.errors import require_range
from loopfold.report.sheet import STANDARD_OUTPUT
from loopfold.tabular import config

PERMUTATIONS, MAX_PERMUTATIONS = 4, 1024


@dataclass(frozen=True, kw_only=True)
class TrainTable(RunOptions):
    """Pretrain a table learner on synthetic tables. The same command again resumes it."""

    out: Path
    """The folder to write."""
    layout: str = config.LAYOUT
    """Without experts or folds."""
    width: int = config.WIDTH
    """Of the residual stream."""
    examples: int = config.EXAMPLES
    """The most rows with a known target in a table."""
    learning_rate: float | None = None
    """The peak. Default: 0.004."""
    weight_decay: float | None = None
    """Default: 0.02."""
    batch_size: int | None = None
    """Bundles of tables in a step, each of another size. Default: 4."""
    warmup_steps: int | None = None
    """Default: 50."""

    def check(self) -> None:
        super().check()
        require_range("examples", self.examples, 2, 8192)


@dataclass(frozen=True)
class Table(Record):
    """Predict a column of a table, or say how well it can be predicted. Nothing is trained."""

    file: Path
    """A CSV, TSV, xlsx, JSON or Parquet file with the rows to learn from."""
    new: Path | None = None
    """Rows to predict. Default: those whose target is empty; if there are none, cross-validate."""
    target: str = ""
    """The column to predict, by its name or its number from 1. Required."""
    task: Literal["classify", "regress"] | None = None
    """Default: inferred from the target's cells."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    keep: tuple[str, ...] = ()
    """Columns to use although they look like identifiers."""
    categories: tuple[str, ...] = ()
    """Columns to read as categories although they hold numbers or dates."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark. Default: inferred."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024. Default: inferred."""
    out: Path | None = None
    """The CSV file to write. Default: standard output; in Python, the result."""
    model: Path | None = None
    """A folder from train table. Default: the learner in the package."""
    loops: int | None = None
    """Fewer are faster. Default: as written, which is 4."""
    permutations: int = PERMUTATIONS
    """Runs to average. Fewer are faster."""
    seed: int = 0
    """Of the permutations and the cross-validation."""
    quiet: bool = False
    """Show only warnings and the result."""

    def check(self) -> None:
        require_range("loops", self.loops, 1, MAX_LOOPS)
        require_range("permutations", self.permutations, 1, MAX_PERMUTATIONS)
        require_range("seed", self.seed, 0, (1 << 32) - 1)

    @property
    def writes_file(self) -> bool:
        return self.out not in (None, STANDARD_OUTPUT)
