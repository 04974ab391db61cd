"""The options of `compare` and `report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loopfold.config.options import ModelOptions, RunOptions, TaskName, TextOptions
from loopfold.config.records import Record
from loopfold.config.sampling import MAX_SEED
from loopfold.errors import require, require_range

MAX_LAYOUTS, MAX_SEEDS, MAX_TRIALS, MAX_WORKERS = 100, 100, 32, 256

Match = Literal["time", "steps", "macs", "parameters"]


@dataclass(frozen=True)
class _Study(Record):
    layouts: tuple[str, ...]
    """Layouts or presets. Each may carry flags of train for itself, as in 2x2e,experts=8."""


@dataclass(frozen=True, kw_only=True)
class _Terms(_Study):
    out: Path
    """The folder to write."""
    data: tuple[Path, ...] = ()
    """As in train: text, a prepared folder, or a learner's tables."""
    objective: Literal["lm", "mlm", "electra", "icl", "table"] = "lm"
    """What to train, as in train."""
    match: Match | None = None
    """What all have alike; macs and parameters are the first layout's. Default: the budget."""
    tolerance: float = 0.02
    """How far a matched size may be off, as a share."""
    seeds: int = 3
    """Runs of each layout."""
    tune: int = 0
    """Learning rates to try for each layout first."""
    tune_share: float = 0.25
    """The budget of each such trial, as a share of a run's."""
    test: tuple[Path, ...] = ()
    """Language models: text to rank by, which no tuning sees. Default: the held-out text."""
    workers: int = 1
    """Runs at a time, which share the threads evenly."""
    task: TaskName | None = None
    """Learners: the function class, as in train icl."""
    dims: int | None = None
    """Learners: of x."""
    examples: int | None = None
    """Learners: the most in a prompt or a table."""


@dataclass(frozen=True, kw_only=True)
class Compare(ModelOptions, RunOptions, TextOptions, _Terms):
    """Train several layouts on equal terms, and rank them. The same command again resumes it."""

    width: int | None = None
    """Of every layout, unless it is solved for. Default: derived for the first."""
    minutes: float | None = None
    """Wall time for each run. Default: 10, when time is matched."""
    steps: int | None = None
    """Steps of each run, in place of minutes. Default: 1000, unless time is matched."""
    seed: int = 0
    """The first seed."""

    @property
    def matched(self) -> Match:
        return self.match or ("time" if self.steps is None else "steps")

    def check(self) -> None:
        super().check()
        require(
            2 <= len(self.layouts) <= MAX_LAYOUTS,
            f"give from 2 to {MAX_LAYOUTS} layouts, as in loopfold compare 4 2x2 2x2e",
        )
        require_range("seeds", self.seeds, 1, min(MAX_SEEDS, MAX_SEED - self.seed + 1))
        require_range("tune", self.tune, 0, MAX_TRIALS)
        require(self.tune != 1, "one trial leaves nothing to choose; give --tune 2 or more")
        require_range("tune_share", self.tune_share, 0.001, 1)
        require_range("tolerance", self.tolerance, 0, 1)
        require_range("workers", self.workers, 1, MAX_WORKERS)
        require(
            self.match != "time" or self.steps is None, "--match time takes --minutes, not --steps"
        )
        require(
            self.match != "steps" or self.minutes is None,
            "--match steps takes --steps, not --minutes",
        )
        require(not self.shard, "compare takes no --shard, since it does not run under torchrun")
        require(self.objective == "lm" or not self.test, "--test is for --objective lm")


@dataclass(frozen=True)
class Report(Record):
    """Write the report.html of a run or a study again."""

    folder: Path
    """The --out of a run or a study, finished or not."""
