"""The options of `train icl`."""

from dataclasses import dataclass
from pathlib import Path

from loopfold.config.options import NewRunOptions, TaskName
from loopfold.config.parts import Injection
from loopfold.config.presets.looped import Pacing, Scored
from loopfold.errors import require, require_range


@dataclass(frozen=True, kw_only=True)
class TrainICL(NewRunOptions):
    """Train a model to learn functions from examples. The same command again resumes it."""

    out: Path
    """The folder to write."""
    task: TaskName | None = None
    """linear (the default), noisy-linear, sparse-linear, decision-tree, relu-network, or your own
    function class as FILE.py:FUNCTION."""
    dims: int | None = None
    """Of x. Default: 20."""
    examples: int | None = None
    """The most in a prompt. Default: twice the dims; five times for trees and networks."""
    data: tuple[Path, ...] = ()
    """Tables with two classes, or folders of them, to draw the prompts from in place of a task."""
    hold_out: str | None = None
    """The name of one of those tables, to leave out and to score in eval."""
    layout: str | None = None
    """Such as 1x20, or 12 for a standard transformer. Default: one looped block."""
    preset: str | None = None
    """The paper's model and recipe, such as looped-linear or standard-decision-tree."""
    blocks: int | None = None
    """In each pass. Default: 1."""
    loops: int | None = None
    """The paper's b. Default: chosen in training."""
    window: int | None = None
    """The paper's T: the last passes, which keep gradients. Default: chosen in training."""
    width: int | None = None
    """Default: six times the dims, plus 8, and at least 64."""
    heads: int | None = None
    """Each a little wider than x. Default: 4."""
    inject: Injection | None = None
    """How the prompt enters each pass. Default: add, and none in a layout without a loop."""
    damping: float | None = None
    """The share of the old state that a pass keeps. Default: 0.3."""
    curriculum: Pacing | None = None
    """Raise the dims, examples and loops by measured error (the default), by steps, or not."""
    curriculum_steps: int | None = None
    """Between the rises of the paper's curriculum. Default: 5000."""
    loop_curriculum: bool | None = None
    """Start with few loops and add more. Default: on."""
    draw_loops: bool | None = None
    """Vary the loop count from step to step. Default: on."""
    loss: Scored | None = None
    """Score every pass of the window, or only the last (the default)."""
    settle: float | None = None
    """The weight of a penalty on how far the last pass moves the state. Default: 2."""
    symmetric: bool | None = None
    """Tie weights to treat all coordinates alike. Default: on for the built-in tasks."""
    learning_rate: float | None = None
    """The peak. Default: 0.02, 0.01 for trees, and 0.004 if not symmetric."""
    weight_decay: float | None = None
    """Default: 0.05."""
    batch_size: int | None = None
    """Prompts in a step. Default: 16 to 64, by their length."""
    warmup_steps: int | None = None
    """Default: 30."""

    def check(self) -> None:
        super().check()
        require(
            self.layout is None or (self.blocks, self.loops) == (None, None),
            "--layout gives the blocks and the loops, so leave out --blocks and --loops",
        )
        for name in ("blocks", "loops", "width", "heads"):
            require_range(name, getattr(self, name), 1)
        require(self.data or self.hold_out is None, "--hold-out needs the tables, in --data")
