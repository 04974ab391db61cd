"""The options of the commands for reasoners."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from loopfold.config.model import Unit
from loopfold.config.options import FileOptions, Files, Plots, Prediction, Scoring, TaskName, option
from loopfold.config.overrides import ModelOptions
from loopfold.config.recipe import Recipe
from loopfold.config.records import Between, Converted, Count, Many, MaybeMany
from loopfold.errors import flag, require
from loopfold.reasoning.tasks import TASKS
from loopfold.training.options import RunOptions

HEADS = 4
RECIPE = Recipe(learning_rate=0.005, batch_size=48, weight_decay=0.05, warmup_steps=30)
PROBLEMS, MOST_CELLS = 1000, 400_000  # that eval scores at each length
BY_RACE = "by the task, or by a short race"
GRID = "The rows and columns of grids that are written on one line, as in 9x9."


class Reading(NamedTuple):
    """How the user asks for a file to be read. What is None is found from the file."""

    encoding: str | None = None
    header: bool | None = None
    text: str | None = None  # the prompt's column, by its name or its number
    target: str | None = None  # the answer's column


class ProblemFiles(FileOptions):
    """A column is given by its name, or by its number from 1. Those not given are inferred."""

    text: Many[str] = option("The column of the prompt.", ())
    target: MaybeMany[str] = option("The column of the answer.")
    header: bool | None = option("Whether the file names its columns.")
    grid: str | None = option(GRID)

    @property
    def reading(self) -> Reading:
        text, target = self.text or (None,), self.target or (None,)
        require(
            len(text) == len(target) == 1, "for a reasoner, --text and --target take one column"
        )
        return Reading(self.encoding, self.header, text[0], target[0])


class ReasonerOptions(ProblemFiles):
    """`train reasoning` takes these, and so does `compare`."""

    group = "reasoner"

    max_length: Count | None = option(
        "The length of a task's longest training problem.", unset="by the task"
    )
    symbols: Unit | None = option("What a prompt is split into.", unset="inferred")
    aligned: bool | None = option(
        "Read each symbol of the answer on its own symbol of the prompt.", unset="if all fit"
    )
    two_sided: bool | None = option("Let tokens see later ones.", unset=BY_RACE)
    lines: bool | None = option("Give a grid heads for rows, columns and boxes.", unset=BY_RACE)
    augment: Converted[TaskName | Sequence[TaskName], tuple[TaskName, ...]] = option(
        "Vary the problems by symmetries, relabel, or FILE.py:FUNCTION.",
        (),
        in_python="Or the function itself.",
    )
    digit_positions: bool | None = option("Mark each digit's place.", unset="by the task")
    nested: bool | None = option("Suit the model to expressions in brackets.", unset="by the task")


class TrainReasoning(ReasonerOptions, ModelOptions, RunOptions):
    """Train a model on short problems, to solve long ones."""

    usual_precision = "float32"
    defaults = vars(RECIPE) | {
        "learning_rate": "by the problems",
        "batch_size": "by the problems",
        "width": "by the problems",
        "heads": HEADS,
        "attention": "grid for aligned answers, or else stick-breaking",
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
        "The stages. The loop count is that of a step for aligned answers, and otherwise that of "
        "the longest training problem.",
        unset="one looped block",
    )

    def check(self) -> None:
        super().check()
        require((self.task is None) == bool(self.data), "give either --task or --data")
        for name in ("valid", "encoding", "text", "target", "header"):
            is_given = getattr(self, name) not in (None, ())
            require(self.data or not is_given, f"{flag(name)} is for files, in --data")
        require(self.aligned is not False or not self.grid, "--grid needs aligned answers")
        require(
            not (self.data and self.max_length), "--max-length is for a task; a file has its own"
        )
        for name in ("context", "min_loops", "loop_order"):
            require(
                getattr(self, name) is None,
                f"a reasoner's lengths and loops follow its problems; leave out {flag(name)}",
            )


class ReasonerPrediction(ProblemFiles, Prediction, kw_only=False):
    pass


class ReasonerScoring(ProblemFiles, Plots, Scoring, kw_only=False):
    sweep: bool = option("Plot the accuracy against the passes.", False)
    task: TaskName | None = option("A model's task.", unset="that of its training")
    threshold: float | None = option("With --loops auto, a higher one leaves the loop sooner.")
    lengths: Many[int] = option(
        "The lengths of a reasoner's problems.",
        (),
        unset="1, 2 and 4 times the longest in training",
    )
    problems: Annotated[int, Between(1, 1_000_000)] | None = option(
        "Problems at each length.", unset=f"{PROBLEMS}, or fewer large grids"
    )
