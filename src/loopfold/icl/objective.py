"""The in-context learner's objective, and the curriculum of its prompts and loop counts."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.config.model import Prompt
from loopfold.config.presets import TREES, paper_task
from loopfold.data.text.windows import mix
from loopfold.icl.config import CurriculumConfig
from loopfold.icl.functions import FunctionTask
from loopfold.icl.learner import Learner
from loopfold.icl.openml import Tables
from loopfold.icl.symmetry import Symmetry
from loopfold.nn.halting import Watching
from loopfold.training.objective import Loss, Objective

PROBED, VALIDATED = 48, 256  # prompts
RESTORE_EVERY = 10  # steps between two restorations of the tied weights
PROBE_EVERY = 25  # steps
GOOD_ERROR = 0.3  # at the last examples; below it, a dimension is added
DIMS_BY, LOOPS_BY = 0.3, 0.6  # shares of the budget by which each is at its end, whatever the error
FIRST_LOOPS, USUAL_LOOPS, MAX_LOOPS = 6, 8, 16
GOOD_GAIN = 0.03  # of the last quarter of the passes; above it, a loop is added
PATIENCE = 0.05  # of the budget, between two added loops
LONG_SHARE, LONG_FACTOR = 0.2, 5  # of the steps after LOOPS_BY, and of the loop count in them


@dataclass
class Level:
    """A level is the curriculum's whole state, which checkpoints store."""

    dims: int
    examples: int
    loops: int
    window: int
    progress: float = 0.0
    raised_at: float = 0.0  # the progress at which a loop was last added
    gain: float = 0.0  # by how much the last passes lower the log of the error, smoothed


class Curriculum:
    """Decides how hard the prompts are at each step, and how long the learner loops on them."""

    def __init__(self, config: CurriculumConfig, prompt: Prompt) -> None:
        self.config, self.prompt = config, prompt
        self.paper = paper_task(prompt.task)
        usual = self.paper.loops if config.curriculum == "paper" else USUAL_LOOPS
        self.most_loops = config.loops or (MAX_LOOPS if self._chooses_loops else usual)
        # Tied weights learn all coordinates at once, so they can start with half of them. Trees
        # start with a quarter, since they are learnt only from many examples for each dimension.
        first_tied = math.ceil(prompt.dims / (4 if prompt.task == TREES else 2))
        self.first_dims = first_tied if config.symmetric else min(3, prompt.dims)
        self.level = Level(0, 0, 0, 0)
        if config.curriculum == "paper":
            self._follow_paper(0)
        else:
            self._set_dims(self.first_dims if config.curriculum == "measured" else prompt.dims)
            first = max(FIRST_LOOPS, config.window or 0)
            self._set_loops(first if self._chooses_loops else self.most_loops)

    def advance(self, step: int, progress: float, probe: Callable[[], Tensor]) -> None:
        """Raises the level if it is due. `probe` returns the normalised error [passes, points]."""
        level, config = self.level, self.config
        level.progress = progress
        if config.curriculum == "paper":
            self._follow_paper(step)
        elif config.curriculum == "measured":
            if step % PROBE_EVERY == 0 and progress < LOOPS_BY:
                self._follow_errors(probe().clamp(1e-6, 1e6))
            self._keep_up(progress)

    def shortfall(self) -> list[str]:
        """Lists what training has yet to reach, such as "5 of 20 dims"."""
        ends = {"dims": self.prompt.dims, "examples": self.prompt.examples}
        ends["loops"] = self.config.loops or 0
        reached = asdict(self.level)
        return [
            f"{reached[name]} of {end} {name}" for name, end in ends.items() if reached[name] < end
        ]

    def deepest(self) -> tuple[int, int]:
        """Returns the highest loop count that training may reach, and its window."""
        return self.most_loops, self._window(self.most_loops)

    def draw_loops(self, seed: int) -> int:
        """Draws from half the loop count to all of it, and late in training sometimes far more."""
        loops, draw = self.level.loops, random.Random(seed)
        if not self.config.draw_loops:
            return loops
        if self.level.progress > LOOPS_BY and self.config.settle and draw.random() < LONG_SHARE:
            return draw.randint(loops, LONG_FACTOR * loops)
        return draw.randint(math.ceil(loops / 2), loops)

    @property
    def _chooses_loops(self) -> bool:
        return self.config.curriculum == "measured" and self.config.loop_curriculum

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
        loops = (self.config.loops or 0) * progress / LOOPS_BY
        self._set_loops(max(self.level.loops, math.ceil(loops)))

    def _follow_paper(self, step: int) -> None:
        level, prompt, interval = self.level, self.prompt, self.config.curriculum_steps
        dims = prompt.dims if prompt.binary else 5 + step // interval
        level.dims = prompt.dims if prompt.task == TREES else min(dims, prompt.dims)
        examples = prompt.examples if prompt.binary else self.paper.examples_per_dim * dims
        level.examples = min(examples, prompt.examples)
        risen = self._window(self.most_loops) + 2 * (10 * step // interval)
        self._set_loops(risen if self.config.loop_curriculum else self.most_loops)

    def _set_dims(self, dims: int) -> None:
        prompt = self.prompt
        self.level.dims = prompt.dims if prompt.binary else min(dims, prompt.dims)
        reach = prompt.dims if prompt.task == TREES else self.level.dims
        self.level.examples = math.ceil(prompt.examples * reach / prompt.dims)

    def _set_loops(self, loops: int) -> None:
        self.level.loops = min(loops, self.most_loops)
        self.level.window = self._window(self.level.loops)

    def _window(self, loops: int) -> int:
        usual = self.paper.window if self.config.curriculum == "paper" else max(4, loops // 2)
        return min(loops, self.config.window or usual)


class PromptBatch(NamedTuple):
    xs: Tensor
    ys: Tensor
    loops: tuple[int, ...]


class InContext(Objective):
    """Trains a learner to predict each y of a prompt from the examples before it."""

    model: Learner
    metric = "error"
    shapes = "few"  # one for each level of the curriculum

    def __init__(
        self,
        model: Learner,
        source: FunctionTask | Tables,
        config: CurriculumConfig,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.source = source
        self.variance = source.variance() if isinstance(source, FunctionTask) else 1.0
        self.curriculum = Curriculum(config, model.prompt)
        self.symmetry = Symmetry(model) if config.symmetric else None
        self._set_loop()

    def get_extra_state(self) -> dict[str, Any]:
        return asdict(self.curriculum.level)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.curriculum.level = Level(**state)
        self._set_loop()

    def prepare(self, step: int, progress: float) -> None:
        if self.symmetry and step % RESTORE_EVERY == 0:
            self.symmetry.restore()
        probe = partial(self.with_full_params, partial(self._probe, step))
        self.curriculum.advance(step, progress, probe)
        self._set_loop()

    def adjust_gradients(self) -> None:
        if self.symmetry:
            self.symmetry.tie_gradients()

    def status(self) -> dict[str, int]:
        level = self.curriculum.level
        status = {"dims": level.dims, "examples": level.examples}
        if self.model.ends_in_loop:
            status |= {"loops": level.loops, "window": self._window or level.loops}
        return status

    def batch(self, step: int, indices: range) -> PromptBatch:
        xs, ys = self._prompts(self.batch_size, mix(self.seed, step))
        loops = self.loops_at(step)
        if self.model.ends_in_loop:
            loops = (*loops[:-1], self.curriculum.draw_loops(mix(self.seed, step)))
        weight, part = self.model.head.weight, slice(indices.start, indices.stop)
        xs, ys = (values[part].to(weight.dtype) for values in (xs, ys))
        return PromptBatch(xs, ys, loops)

    def forward(self, batch: PromptBatch) -> Loss:
        model, config, (xs, ys, loops) = self.model, self.curriculum.config, batch
        states: list[Tensor] = []
        scores_window = model.ends_in_loop and config.loss == "window"
        scored = (self._window or loops[-1]) if scores_window else 1  # passes

        def keep(state: Tensor) -> None:
            states.append(state)
            del states[: -max(2, scored)]  # so that memory does not grow with the loops

        predictions, aux_loss = model.unchecked(xs, ys, loops, Watching(keep))
        passes = [model.readout(state) for state in states[-scored:-1]]
        losses = self._losses(torch.stack([*passes, predictions]), ys).mean(0)  # [batch, points]

        penalty = aux_loss * ys.numel()
        if config.settle and len(states) > 1:
            penalty = penalty + config.settle * F.mse_loss(states[-1], states[-2]) * ys.numel()
        return Loss(losses.sum(), ys.numel(), penalty)

    def validate(self, micro_batch: int) -> dict[str, float]:
        """Scores the last point of full-sized prompts: its normalised error, or the share wrong."""
        examples = self.model.prompt.examples
        if isinstance(self.source, Tables):
            xs, ys = self.source.validation(examples)
            wrong = (self.model.answer(xs, ys)[0] > 0) != ys
            return {"error": float(wrong[:, -1].float().mean())}
        xs, ys = self.source.prompts(VALIDATED, examples + 1, mix(self.seed, -1))
        errors = (self.model.answer(xs, ys)[0] - ys)[:, -1].square() / self.variance
        return {"error": float(errors.mean())}

    @property
    def _window(self) -> int | None:
        return self.model.config.stages[-1].loop.window

    def _set_loop(self) -> None:
        self.model.set_loop(self.curriculum.level.loops, self.curriculum.level.window)

    def _prompts(self, rows: int, seed: int) -> tuple[Tensor, Tensor]:
        level = self.curriculum.level
        if isinstance(self.source, Tables):
            return self.source.prompts(rows, level.examples + 1, seed)
        is_paper = self.curriculum.config.curriculum == "paper"
        easier = self.source.truncated if is_paper else self.source.reduced
        return easier(rows, level.examples + 1, level.dims, seed)

    def _losses(self, predictions: Tensor, ys: Tensor) -> Tensor:
        predictions = predictions.to(ys.dtype)
        if self.model.prompt.binary:  # the same as cross-entropy on the two logits
            return F.softplus(predictions * (1 - 2 * ys))
        return ((predictions - ys) / self.model.prompt.scale).square()

    def _probe(self, step: int) -> Tensor:
        """Measures errors on fresh prompts, so that no micro-batch size steers the curriculum."""
        xs, ys = self._prompts(PROBED, mix(self.seed, step, -1))
        predictions = self.model.by_pass(xs, ys)
        unit = 1 if self.model.prompt.binary else self.model.prompt.scale**2 / self.variance
        return self._losses(predictions, ys).mean(1) * unit
