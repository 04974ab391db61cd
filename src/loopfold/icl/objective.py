"""The objective of an in-context learner."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopfold.data.text.windows import mix
from loopfold.icl.config import CurriculumConfig
from loopfold.icl.curriculum import Curriculum, Level
from loopfold.icl.functions import FunctionTask
from loopfold.icl.learner import Learner
from loopfold.icl.openml import Tables
from loopfold.icl.symmetry import Symmetry
from loopfold.nn.halting import Watching
from loopfold.training.objective import Loss, Objective

PROBED, VALIDATED = 48, 256  # prompts
RESTORE_EVERY = 10  # steps


class PromptBatch(NamedTuple):
    xs: Tensor
    ys: Tensor
    loops: tuple[int, ...]


class InContext(Objective):
    model: Learner
    metric = "error"
    shapes = "few"  # one for each level of the curriculum

    def __init__(
        self,
        model: Learner,
        source: FunctionTask | Tables,
        settings: CurriculumConfig,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(model, batch_size, seed)
        self.source, self.settings = source, settings
        self.variance = source.variance() if isinstance(source, FunctionTask) else 1.0
        self.curriculum = Curriculum(settings, model.prompt)
        self.symmetry = Symmetry(model) if settings.symmetric else None
        self._set_loop()

    def get_extra_state(self) -> dict[str, Any]:
        return asdict(self.curriculum.level)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.curriculum.level = Level(**state)
        self._set_loop()

    def prepare(self, step: int, progress: float) -> None:
        if self.symmetry and step % RESTORE_EVERY == 0:
            self.symmetry.restore()
        self.curriculum.advance(
            step, progress, lambda: self.with_full_params(lambda: self._probe(step))
        )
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
        model, settings, (xs, ys, loops) = self.model, self.settings, batch
        states: list[Tensor] = []
        scores_window = model.ends_in_loop and settings.loss == "window"
        scored = (self._window or loops[-1]) if scores_window else 1  # passes

        def keep(state: Tensor) -> None:
            states.append(state)
            del states[: -max(2, scored)]  # so that memory does not grow with the loops

        predictions, aux_loss = model.unchecked(xs, ys, loops, Watching(keep))
        passes = [model.readout(state) for state in states[-scored:-1]]
        losses = self._losses(torch.stack([*passes, predictions]), ys).mean(0)  # [batch, points]

        penalty = aux_loss * ys.numel()
        if settings.settle and len(states) > 1:
            penalty = penalty + settings.settle * F.mse_loss(states[-1], states[-2]) * ys.numel()
        return Loss(losses.sum(), ys.numel(), penalty)

    def validate(self, micro_batch: int) -> dict[str, float]:
        """At the last point of full-sized prompts: the normalised error, or the share wrong."""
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
        is_paper = self.settings.curriculum == "paper"
        easier = self.source.truncated if is_paper else self.source.reduced
        return easier(rows, level.examples + 1, level.dims, seed)

    def _losses(self, predictions: Tensor, ys: Tensor) -> Tensor:
        predictions = predictions.to(ys.dtype)
        if self.model.prompt.binary:  # the same as cross-entropy on the two logits
            return F.softplus(predictions * (1 - 2 * ys))
        return ((predictions - ys) / self.model.prompt.scale).square()

    def _probe(self, step: int) -> Tensor:
        """On fresh prompts, so that the micro-batch size cannot steer the curriculum."""
        xs, ys = self._prompts(PROBED, mix(self.seed, step, -1))
        predictions = self.model.by_pass(xs, ys)
        unit = 1 if self.model.prompt.binary else self.model.prompt.scale**2 / self.variance
        return self._losses(predictions, ys).mean(1) * unit
