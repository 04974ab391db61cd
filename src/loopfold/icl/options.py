"""The options of the commands for in-context learners."""

from typing import Annotated

from loopfold.config.options import FileOptions, Files, Options, Plots, Scoring, TaskName, option
from loopfold.config.overrides import SetOptions
from loopfold.config.presets import PAPER_DIMS
from loopfold.config.records import Between, Count, MaybeMany
from loopfold.config.stage import Injection
from loopfold.errors import flag, require
from loopfold.icl.config import CELL_CURRICULUM, FREQUENCIES, HEADS, RECIPE, WIDTH, Pacing, Scored
from loopfold.training.options import NewRunOptions

PROMPTS = 1280
_USUAL = CELL_CURRICULUM


class LearnerOptions(Options):
    """`train icl` takes these, and so does `compare`."""

    group = "learner"

    dims: int | None = option("Dimensions of x.", unset=PAPER_DIMS)
    hold_out: str | None = option("The table in --data to leave for eval.")
    blocks: Count | None = option("Blocks in each pass.", unset=1)
    loops: Count | None = option("Passes in training: the paper's b.", unset=24)
    damping: float | None = option("The share of the old state that a pass keeps.", unset=0)
    curriculum: Pacing | None = option("What raises the difficulty.", unset=_USUAL.curriculum)
    curriculum_steps: int | None = option(
        "Steps between the rises of the paper's curriculum.", unset=_USUAL.curriculum_steps
    )
    loop_curriculum: bool | None = option("Start with few loops.", unset=_USUAL.loop_curriculum)
    draw_loops: bool | None = option("Vary the loop count by step.", unset=_USUAL.draw_loops)
    loss: Scored | None = option("Which passes are scored.", unset=_USUAL.loss)
    settle: float | None = option(
        "The weight of a penalty on the last pass's change.", unset=_USUAL.settle
    )
    symmetric: bool | None = option(
        "Treat all coordinates alike, with a state for each cell. Otherwise the learner is dense.",
        unset="on, unless there are experts, folds or other parts",
    )
    frequencies: Annotated[int, Between(0, 16)] | None = option(
        "How many frequencies embed y by their sine and cosine.", unset=FREQUENCIES
    )


class TrainICL(LearnerOptions, SetOptions, NewRunOptions, FileOptions):
    """Train a model to learn functions from examples."""

    usual_precision = "float32"
    defaults = vars(RECIPE) | {
        "layout": "one looped block",
        "batch_size": "1,600 / examples, from 4 to 64",
    }

    task: TaskName | None = option(
        "The function class: linear, noisy-linear, sparse-linear, decision-tree, "
        "relu-network, or FILE.py:FUNCTION.",
        in_python="Or the function itself.",
        unset="linear",
    )
    examples: int | None = option(
        "The most examples in a prompt.", unset="2 × dims; 5 × for trees and networks"
    )
    data: Files = option("Tables with two classes, in place of a task.", ())
    window: int | None = option("The paper's T: passes with gradients.", unset=6)
    width: Count | None = option(
        "The width of a point's state. A cell's is half that.", unset=WIDTH
    )
    heads: Count | None = option("Attention heads.", unset=HEADS)
    inject: Injection | None = option("How the prompt enters each pass.", unset="add")

    def check(self) -> None:
        super().check()
        require(
            self.layout is None or (self.blocks, self.loops) == (None, None),
            "--layout gives the blocks and the loops, so leave out --blocks and --loops",
        )
        for name in ("hold_out", "encoding"):
            require(
                self.data or not getattr(self, name), f"{flag(name)} needs the tables, in --data"
            )


class _OnPrompts(Scoring, kw_only=False):
    task: TaskName | None = option("A model's task.", unset="that of its training")
    prompts: Annotated[int, Between(2, 100_000)] | None = option(
        "The prompts that a learner is scored on.", unset=PROMPTS
    )
    baselines: MaybeMany[str] = option(
        "The learners to compare with: their names, all or none.", unset="the paper's"
    )
    shifts: bool = option("Also score prompts that are unlike those of training.", False)


class LearnerScoring(Plots, _OnPrompts):
    pass
