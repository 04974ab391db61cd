"""The options of the commands for in-context learners."""

from typing import Annotated

from loopfold.config.options import FileOptions, Files, Options, Plots, Scoring, TaskName, option
from loopfold.config.overrides import SetOptions
from loopfold.config.presets import PAPER_DIMS
from loopfold.config.records import Between, Count, MaybeMany
from loopfold.config.stage import Injection
from loopfold.errors import flag, require
from loopfold.icl.config import DAMPING, HEADS, RECIPE, CurriculumConfig, Pacing, Scored
from loopfold.training.options import NewRunOptions

PROMPTS = 1280
_USUAL = CurriculumConfig()


class LearnerOptions(Options):
    """`train icl` takes these, and so does `compare`."""

    group = "learner"

    dims: int | None = option("Dimensions of x.", unset=PAPER_DIMS)
    hold_out: str | None = option("The table in --data to leave for eval.")
    blocks: Count | None = option("Blocks in each pass.", unset=1)
    loops: Count | None = option("Passes in training: the paper's b.", unset="chosen in training")
    damping: float | None = option("The share of the old state that a pass keeps.", unset=DAMPING)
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
    symmetric: bool | None = option("Tie weights across coordinates.", unset="for built-in tasks")


class TrainICL(LearnerOptions, SetOptions, NewRunOptions, FileOptions):
    """Train a model to learn functions from examples."""

    usual_precision = "float32"
    defaults = vars(RECIPE) | {
        "layout": "one looped block",
        "learning_rate": "0.02; 0.004 for trees, or if not symmetric",
        "batch_size": "16 to 64, by the prompts' length; 32 or more for trees",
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
    window: int | None = option("The paper's T: passes with gradients.", unset="chosen in training")
    width: Count | None = option(
        "The width of the residual stream.", unset="6 × dims + 8, and at least 64"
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
