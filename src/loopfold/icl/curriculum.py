"""How hard a learner's prompts are at each step, and how long it loops on them."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass

from torch import Tensor

from loopfold.config.model import Prompt
from loopfold.config.presets import TREES, paper_task
from loopfold.icl.config import CurriculumConfig

PROBE_EVERY = 25  # steps
GOOD_ERROR = 0.3  # at the last examples; below it, a dimension is added
DIMS_BY, LOOPS_BY = 0.3, 0.6  # shares of the budget by which each is at its end, whatever the error
FIRST_LOOPS, USUAL_LOOPS, MOST_LOOPS = 6, 8, 16
GOOD_GAIN = 0.03  # of the last quarter of the passes; above it, a loop is added
PATIENCE = 0.05  # of the budget, between two added loops
LONG_SHARE, LONG_FACTOR = 0.2, 5  # of the steps after LOOPS_BY, and of the loop count in them


@dataclass
class Level:
    """The curriculum's whole state."""

    dims: int
    examples: int
    loops: int
    window: int
    progress: float = 0.0
    raised_at: float = 0.0  # the progress at which a loop was last added
    gain: float = 0.0  # smoothed


class Curriculum:
    def __init__(self, settings: CurriculumConfig, prompt: Prompt) -> None:
        self.settings, self.prompt = settings, prompt
        self.paper = paper_task(prompt.task)
        usual = self.paper.loops if settings.curriculum == "paper" else USUAL_LOOPS
        self.most_loops = settings.loops or (MOST_LOOPS if self._chooses_loops else usual)
        # Tied weights learn all coordinates at once, so they can start with half of them. Trees
        # start with a quarter, since they are learnt only from many examples for each dimension.
        first_tied = math.ceil(prompt.dims / (4 if prompt.task == TREES else 2))
        self.first_dims = first_tied if settings.symmetric else min(3, prompt.dims)
        self.level = Level(0, 0, 0, 0)
        if settings.curriculum == "paper":
            self._follow_paper(0)
        else:
            self._set_dims(self.first_dims if settings.curriculum == "measured" else prompt.dims)
            first = max(FIRST_LOOPS, settings.window or 0)
            self._set_loops(first if self._chooses_loops else self.most_loops)

    def advance(self, step: int, progress: float, probe: Callable[[], Tensor]) -> None:
        """`probe` measures the normalised error at the present level, as [passes, points]."""
        level, settings = self.level, self.settings
        level.progress = progress
        if settings.curriculum == "paper":
            self._follow_paper(step)
        elif settings.curriculum == "measured":
            if step % PROBE_EVERY == 0 and progress < LOOPS_BY:
                self._follow_errors(probe().clamp(1e-6, 1e6))
            self._keep_up(progress)

    def shortfall(self) -> list[str]:
        """What training has yet to reach, such as "5 of 20 dims"."""
        ends = {"dims": self.prompt.dims, "examples": self.prompt.examples}
        ends["loops"] = self.settings.loops or 0
        reached = asdict(self.level)
        return [
            f"{reached[name]} of {end} {name}" for name, end in ends.items() if reached[name] < end
        ]

    def deepest(self) -> tuple[int, int]:
        """The most loops that it may come to, and their window."""
        return self.most_loops, self._window(self.most_loops)

    def draw_loops(self, seed: int) -> int:
        """From half the count to all of it, and late in training sometimes far more."""
        loops, draw = self.level.loops, random.Random(seed)
        if not self.settings.draw_loops:
            return loops
        if self.level.progress > LOOPS_BY and self.settings.settle and draw.random() < LONG_SHARE:
            return draw.randint(loops, LONG_FACTOR * loops)
        return draw.randint(math.ceil(loops / 2), loops)

    @property
    def _chooses_loops(self) -> bool:
        return self.settings.curriculum == "measured" and self.settings.loop_curriculum

    def _follow_errors(self, errors: Tensor) -> None:
        level, dims = self.level, self.prompt.dims
        if level.dims < dims:
            if errors[-1, -3:].mean() < GOOD_ERROR:
                self._set_dims(level.dims + math.ceil(dims / 20))
        elif self._chooses_loops:
            earlier = errors[max(0, len(errors) - 1 - math.ceil(len(errors) / 4))]
            level.gain += 0.3 * (float((earlier / errors[-1]).log().mean()) - level.gain)
            if level.gain > GOOD_GAIN and level.progress > level.raised_at + PATIENCE:
                level.raised_at = level.progress
                self._set_loops(level.loops + 1)

    def _keep_up(self, progress: float) -> None:
        """Raises the dimensions and a requested loop count on a schedule, whatever the error."""
        dims = self.first_dims + (self.prompt.dims - self.first_dims) * progress / DIMS_BY
        self._set_dims(max(self.level.dims, int(dims)))
        loops = (self.settings.loops or 0) * progress / LOOPS_BY
        self._set_loops(max(self.level.loops, math.ceil(loops)))

    def _follow_paper(self, step: int) -> None:
        level, prompt, interval = self.level, self.prompt, self.settings.curriculum_steps
        dims = prompt.dims if prompt.binary else 5 + step // interval
        level.dims = prompt.dims if prompt.task == TREES else min(dims, prompt.dims)
        examples = prompt.examples if prompt.binary else self.paper.examples_per_dim * dims
        level.examples = min(examples, prompt.examples)
        risen = self._window(self.most_loops) + 2 * (10 * step // interval)
        self._set_loops(risen if self.settings.loop_curriculum else self.most_loops)

    def _set_dims(self, dims: int) -> None:
        prompt = self.prompt
        self.level.dims = prompt.dims if prompt.binary else min(dims, prompt.dims)
        reach = prompt.dims if prompt.task == TREES else self.level.dims
        self.level.examples = math.ceil(prompt.examples * reach / prompt.dims)

    def _set_loops(self, loops: int) -> None:
        self.level.loops = min(loops, self.most_loops)
        self.level.window = self._window(self.level.loops)

    def _window(self, loops: int) -> int:
        usual = self.paper.window if self.settings.curriculum == "paper" else max(4, loops // 2)
        return min(loops, self.settings.window or usual)
