"""The in-context learner's objective, and the curriculum of its prompts and loop counts."""

import math
import random
import time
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
VALIDATED_QUERIES = 16  # in each of them, with cells
PLOTTED_AT_ONCE = 32  # prompts between two looks at the clock
PLOTTED_BEYOND = 6  # passes after the trained count, at most
QUERY_SHARE = 0.4  # A training prompt with cells has this many queries for each example.
RESTORE_EVERY = 10  # steps between two restorations of the tied weights
FEWER_DIMS_SHARE = 0.1  # of the steps
FEWEST_EXAMPLES = 0.18  # as a share of the most, in a step with all dimensions
# A uniform draw to this power is a step's share of the examples.
FEW_EXAMPLES_BIAS = 2
PROBE_EVERY = 25  # steps
GOOD_ERROR = 0.3  # at the last examples; below it, a dimension is added
DIMS_BY, LOOPS_BY = 0.3, 0.6  # shares of the budget by which each is at its end, whatever the error
FIRST_LOOPS, USUAL_LOOPS, MAX_LOOPS = 6, 8, 16
GOOD_GAIN = 0.03  # of the last quarter of the passes; above it, a loop is added
PATIENCE = 0.05  # of the budget, between two added loops
# The timed curriculum starts with few loops and this share of the dims.
FEWEST_LOOPS, TIMED_LOOPS, TIMED_WINDOW, TIMED_DIMS = 4, 24, 6, 0.3
TIMED_BY = 0.4  # the share of the budget by which it has all dims, and then draws its loop counts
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
        usual = {"paper": self.paper.loops, "timed": TIMED_LOOPS}.get(
            config.curriculum, USUAL_LOOPS
        )
        self.most_loops = config.loops or (MAX_LOOPS if self._chooses_loops else usual)
        # Tied weights learn all coordinates at once, so they can start with half of them. Trees
        # start with a quarter, since they are learnt only from many examples for each dimension.
        first_tied = math.ceil(prompt.dims / (4 if prompt.task == TREES else 2))
        self.first_dims = first_tied if config.symmetric else min(3, prompt.dims)
        self.level = Level(0, 0, 0, 0)
        if config.curriculum == "paper":
            self._follow_paper(0)
        elif config.curriculum == "timed":
            self._follow_budget(0)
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
        elif config.curriculum == "timed":
            self._follow_budget(progress)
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

    def draw_size(self, seed: int) -> tuple[int, int]:
        """Draws the dimensions and the examples of a step with cells.

        The examples are mostly few, which leaves more to learn. Once the curriculum has all the
        dimensions, some steps have fewer, so that the learner does not forget those.
        """
        level, draw = self.level, random.Random(seed)
        has_fewer = level.dims == self.prompt.dims and draw.random() < FEWER_DIMS_SHARE
        dims = draw.randint(1, level.dims) if has_fewer else level.dims
        fewest = FEWEST_EXAMPLES * dims / self.prompt.dims
        share = fewest + (1 - fewest) * draw.random() ** FEW_EXAMPLES_BIAS
        return dims, math.ceil(share * level.examples)

    def draw_loops(self, seed: int) -> int:
        """Draws a count up to the level's, and late in training sometimes far more.

        Without those long loops, a state can drift away after the passes that training has had.
        """
        loops, draw, config = self.level.loops, random.Random(seed), self.config
        if not config.draw_loops:
            return loops
        is_timed = config.curriculum == "timed"
        may_be_long = self.level.progress > LOOPS_BY and (is_timed or config.settle)
        if may_be_long and draw.random() < LONG_SHARE:
            return draw.randint(loops, LONG_FACTOR * loops)
        return draw.randint(min(loops, FEWEST_LOOPS) if is_timed else math.ceil(loops / 2), loops)

    @property
    def _chooses_loops(self) -> bool:
        return self.config.curriculum == "measured" and self.config.loop_curriculum

    def _follow_budget(self, progress: float) -> None:
        """Raises the dimensions with few loops, and then allows all the loops."""
        prompt, share = self.prompt, min(1, TIMED_DIMS + (1 - TIMED_DIMS) * progress / TIMED_BY)
        dims = prompt.dims if prompt.binary else math.ceil(share * prompt.dims)
        # A longer budget sets the progress back, but not the level.
        self.level.dims, self.level.examples = max(dims, self.level.dims), prompt.examples
        is_early = progress < TIMED_BY and self.config.loop_curriculum
        self._set_loops(max(self.level.loops, FEWEST_LOOPS if is_early else self.most_loops))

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
        by_pacing = {"paper": self.paper.window, "timed": TIMED_WINDOW}
        usual = by_pacing.get(self.config.curriculum, max(4, loops // 2))
        return min(loops, self.config.window or usual)


class PromptBatch(NamedTuple):
    xs: Tensor
    ys: Tensor
    loops: tuple[int, ...]
    queries: int  # With cells, so many last points are predicted from the others.


class InContext(Objective):
    """Trains a learner to predict each y of a prompt from the examples before it."""

    model: Learner
    metric = "error"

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
        self.shapes = "many" if model.config.has_cells else "few"
        self.levels_compare = config.curriculum == "timed"
        self.sweeps_loops = isinstance(source, Tables)  # `figures` does that for a function class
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
        dims, examples, queries = self.curriculum.level.dims, self.curriculum.level.examples, 1
        if self.model.config.has_cells:
            dims, examples = self.curriculum.draw_size(mix(self.seed, step, 1))
            queries = math.ceil(examples * QUERY_SHARE)
        xs, ys = self._prompts(self.batch_size, examples + queries, dims, mix(self.seed, step))
        loops = self.loops_at(step)
        if self.model.ends_in_loop:
            loops = (*loops[:-1], self.curriculum.draw_loops(mix(self.seed, step)))
        weight, part = self.model.head.weight, slice(indices.start, indices.stop)
        xs, ys = (values[part].to(weight.dtype) for values in (xs, ys))
        return PromptBatch(xs, ys, loops, queries)

    def forward(self, batch: PromptBatch) -> Loss:
        model, config, (xs, ys, loops, queries) = self.model, self.curriculum.config, batch
        states: list[Tensor] = []
        scores_window = model.ends_in_loop and config.loss == "window"
        scored = (self._window or loops[-1]) if scores_window else 1  # passes

        def keep(state: Tensor) -> None:
            states.append(state)
            del states[: -max(2, scored)]  # so that memory does not grow with the loops

        predictions, aux_loss = model.unchecked(xs, ys, loops, Watching(keep), queries)
        unit, ys = model.y_unit(ys, queries), ys[:, -predictions.shape[1] :]
        passes = [model.readout(state, queries) * unit for state in states[-scored:-1]]
        losses = self._losses(torch.stack([*passes, predictions]), ys).mean(0)  # [batch, points]

        penalty = aux_loss * ys.numel()
        if config.settle and len(states) > 1:
            penalty = penalty + config.settle * F.mse_loss(states[-1], states[-2]) * ys.numel()
        return Loss(losses.sum(), ys.numel(), penalty)

    def validate(self, micro_batch: int) -> dict[str, float]:
        """Scores the last point of full-sized prompts: its normalised error, or the share wrong."""
        if isinstance(self.source, Tables):
            xs, ys = self.source.validation(self.model.prompt.examples)
            wrong = (self.model.answer(xs, ys)[0] > 0) != ys
            return {"error": float(wrong[:, -1].float().mean())}
        xs, ys, queries = self._held_out(self.source)
        predictions = self.model.answer(xs, ys, None, queries)[0][:, -queries:]
        return {"error": float(((predictions - ys[:, -queries:]).square() / self.variance).mean())}

    def figures(self, end: float) -> dict[str, Any]:
        """Returns the error after each pass, on as many of `validate`'s prompts as time allows."""
        if isinstance(self.source, Tables) or not self.model.ends_in_loop:
            return {}
        xs, ys, queries = self._held_out(self.source)
        trained, squares = self.model.config.shapes[-1].loops, []
        for x, y in zip(xs.split(PLOTTED_AT_ONCE), ys.split(PLOTTED_AT_ONCE), strict=True):
            found = self.model.by_pass(x, y, trained + min(trained, PLOTTED_BEYOND), queries)
            squares.append((found[..., -queries:] - y[:, -queries:]).square() / self.variance)
            if time.monotonic() > end:
                break
        errors = torch.cat(squares, 1).mean((1, 2)).tolist()
        return {"by_loops": [[n, e] for n, e in enumerate(errors, 1) if math.isfinite(e)]}

    def _held_out(self, task: FunctionTask) -> tuple[Tensor, Tensor, int]:
        """Returns the validation prompts, and how many of their last points are scored."""
        queries = VALIDATED_QUERIES if self.model.config.has_cells else 1
        points = self.model.prompt.examples + queries
        return *task.prompts(VALIDATED, points, mix(self.seed, -1)), queries

    @property
    def _window(self) -> int | None:
        return self.model.config.stages[-1].loop.window

    def _set_loop(self) -> None:
        self.model.set_loop(self.curriculum.level.loops, self.curriculum.level.window)

    def _prompts(self, rows: int, points: int, dims: int, seed: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.source, Tables):
            return self.source.prompts(rows, points, seed)
        is_paper = self.curriculum.config.curriculum == "paper"
        easier = self.source.truncated if is_paper else self.source.reduced
        xs, ys = easier(rows, points, dims, seed)
        return xs[..., :dims] if self.model.config.has_cells else xs, ys

    def _losses(self, predictions: Tensor, ys: Tensor) -> Tensor:
        predictions = predictions.to(ys.dtype)
        if self.model.prompt.binary:  # the same as cross-entropy on the two logits
            return F.softplus(predictions * (1 - 2 * ys))
        return ((predictions - ys) / self.model.prompt.scale).square()

    def _probe(self, step: int) -> Tensor:
        """Measures errors on fresh prompts, so that no micro-batch size steers the curriculum."""
        level = self.curriculum.level
        xs, ys = self._prompts(PROBED, level.examples + 1, level.dims, mix(self.seed, step, -1))
        predictions = self.model.by_pass(xs, ys)
        ys = ys[:, -predictions.shape[2] :]
        unit = 1 if self.model.prompt.binary else self.model.prompt.scale**2 / self.variance
        return self._losses(predictions, ys).mean(1) * unit
