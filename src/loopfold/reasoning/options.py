"""The options of the commands for reasoners."""

from typing import Annotated

from loopfold.config.model import Unit
from loopfold.config.options import FileOptions, Files, Options, Scoring, TaskName, option
from loopfold.config.overrides import ModelOptions
from loopfold.config.recipe import Recipe
from loopfold.config.records import Between, Count, Many
from loopfold.errors import flag, require
from loopfold.reasoning.tasks import TASKS
from loopfold.training.options import RunOptions

WIDTH, HEADS = 64, 4
RECIPE = Recipe(learning_rate=0.005, batch_size=48, weight_decay=0.05, warmup_steps=30)
PROBLEMS = 1000


class ReasonerOptions(Options):
    """`train reasoning` takes these, and so does `compare`."""

    group = "reasoner"

    max_length: Count | None = option(
        "The length of a task's longest training problem.", unset="by the task"
    )
    symbols: Unit | None = option("What a prompt is split into.", unset="inferred")
    two_sided: bool | None = option("Let tokens see later ones.", unset="by the task")
    digit_positions: bool | None = option("Mark each digit's place.", unset="by the task")
    nested: bool | None = option("Suit the model to expressions in brackets.", unset="by the task")


class TrainReasoning(ReasonerOptions, ModelOptions, RunOptions, FileOptions):
    """Train a model on short problems, to solve long ones."""

    usual_precision = "float32"
    defaults = vars(RECIPE) | {
        "width": WIDTH,
        "heads": HEADS,
        "attention": "stick-breaking",
        "inject": "add",
    }

    task: TaskName | None = option(
        f"The task: {', '.join(TASKS)}, or FILE.py:FUNCTION.", in_python="Or the function itself."
    )
    data: Files = option(
        "Files of prompts and completions, in place of a task.",
        (),
        in_python="Or pairs, records or a data frame.",
    )
    valid: Files = option("Files to validate on.", (), unset="held out from the data")
    layout: str | None = option(
        "The stages, with the loop count of the longest training problem.", unset="one looped block"
    )

    def check(self) -> None:
        super().check()
        require((self.task is None) == bool(self.data), "give either --task or --data")
        for name in ("valid", "encoding"):
            require(self.data or not getattr(self, name), f"{flag(name)} is for files, in --data")
        require(
            not (self.data and self.max_length), "--max-length is for a task; a file has its own"
        )
        for name in ("context", "min_loops", "loop_order"):
            require(
                getattr(self, name) is None,
                f"a reasoner's lengths and loops follow its problems; leave out {flag(name)}",
            )


class ReasonerScoring(Scoring, kw_only=False):
    task: TaskName | None = option("A model's task.", unset="that of its training")
    threshold: float | None = option("With --loops auto, a higher one leaves the loop sooner.")
    lengths: Many[int] = option(
        "The lengths of a reasoner's problems.",
        (),
        unset="1, 2 and 4 times the longest in training",
    )
    problems: Annotated[int, Between(1, 1_000_000)] | None = option(
        "Problems at each length.", unset=PROBLEMS
    )
