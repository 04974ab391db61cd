"""The training loop: steps until the budget is spent, and logs, validates and saves on the way."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from loopfold.config.recipe import Budget
from loopfold.data.windows import mix
from loopfold.errors import Interrupted, LoopfoldError
from loopfold.models.folder import save
from loopfold.progress import Report, clock
from loopfold.training.run_folder import RunFolder
from loopfold.training.signals import deferred_signals
from loopfold.training.update import StepResult, Updater

log = logging.getLogger(__name__)

SAVES = 10  # in a budget, at the least
MAX_SECONDS_UNSAVED = 30 * 60


@dataclass
class Position:
    """How far a run has come. With the updater's state, it is all that a resume needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    log_size: int = 0
    valid: dict[str, Any] = field(default_factory=dict)  # the latest validation, with its step
    best: dict[str, Any] = field(default_factory=dict)


@dataclass
class Loop:
    updater: Updater
    run: RunFolder
    budget: Budget
    seed: int
    save_every: int | None = None  # steps; each save also validates
    log_every: int = 10

    def train(self, report: Report) -> Position:
        self._resume()
        at, recent = self.at, []
        with deferred_signals() as signals:
            while self._progress() < 1 and not signals:
                recent.append(self._step())
                report(self._progress(), self._status(recent[-1]))
                due = self._is_due()
                if due or signals or at.step % self.log_every == 0:
                    self._log(recent)
                    recent = []
                if due and not signals:
                    self._validate()
                    self._save()
            if not signals and at.valid.get("step") != at.step:
                self._validate()  # the budget ran out between two saves
            if signals or self.saved_step != at.step:
                self._save()
        if signals:
            raise Interrupted(
                signals[0], f"Stopped and saved at step {at.step}. The same command resumes."
            )
        return at

    def _resume(self) -> None:
        self.at = Position()
        if state := self.run.resume():
            self.updater.load_state_dict(state)
            self.at = Position(**state["position"])
            save(self.updater.objective.model, self.run.path)  # a kill may have come before this
            log.info("Resuming from step %d.", self.at.step)
        self.run.rewind_log(self.at.log_size)
        self.saved_step, self.saved_seconds = self.at.step, self.at.seconds
        self.began = time.monotonic() - self.at.seconds
        self.pace = 0.0  # seconds a step, smoothed
        self.updater.objective.train()

    def _progress(self) -> float:
        return self.budget.progress(self.at.step, self.at.seconds)

    def _is_due(self) -> bool:
        now = self._progress()
        if self.save_every:
            return now >= 1 or self.at.step % self.save_every == 0
        overdue = self.at.seconds - self.saved_seconds > MAX_SECONDS_UNSAVED
        return overdue or int(now * SAVES + 1e-9) > int(self._saved_progress() * SAVES + 1e-9)

    def _saved_progress(self) -> float:
        return self.budget.progress(self.saved_step, self.saved_seconds)

    def _step(self) -> StepResult:
        at, recipe, began = self.at, self.updater.recipe, time.monotonic()
        torch.manual_seed(mix(self.seed, at.step))  # so no random state needs saving
        self.rate = recipe.learning_rate * recipe.rate_at(at.step, self._progress())
        result = self.updater.step(at.step, self.rate)
        if not result.finite:
            raise self._diverged()
        at.step, at.tokens = at.step + 1, at.tokens + result.count
        at.seconds = time.monotonic() - self.began
        took = time.monotonic() - began
        self.pace = 0.9 * self.pace + 0.1 * took if self.pace else took
        return result

    def _status(self, result: StepResult) -> str:
        at, (steps, minutes) = self.at, (self.budget.steps or 0, self.budget.minutes)
        left = 60 * minutes - at.seconds if minutes else (steps - at.step) * self.pace
        return (
            f"step {at.step}  loss {result.loss:.3f}  {result.count / self.pace:,.0f} tokens/s  "
            f"{clock(left)} left"
        )

    def _log(self, recent: list[StepResult]) -> None:
        self._write(
            loss=sum(result.loss for result in recent) / len(recent),
            grad_norm=recent[-1].grad_norm,
            learning_rate=self.rate,
            tokens_per_second=round(recent[-1].count / self.pace),
        )

    def _write(self, **values: float) -> None:
        at = self.at
        self.run.log(
            {"step": at.step, "tokens": at.tokens, "seconds": round(at.seconds, 2), **values}
        )

    def _validate(self) -> None:
        at, objective = self.at, self.updater.objective
        with self.updater.hardware.autocast():
            metrics = objective.validate(self.updater.micro_batch)
        value = metrics[objective.metric]
        if not math.isfinite(value):
            raise self._diverged()
        at.valid = {"step": at.step, **metrics}
        self._write(**{f"valid_{name}": value for name, value in metrics.items()})
        log.info("step %d: held-out %s %.3f", at.step, objective.metric.replace("_", " "), value)
        if value < at.best.get(objective.metric, math.inf):
            at.best = at.valid
            save(objective.model, self.run.best)

    def _save(self) -> None:
        at = self.at
        if not all(weight.isfinite().all() for weight in self.updater.weights):
            raise self._diverged()
        at.log_size = self.run.log_size()
        # The checkpoint goes first: a model with none behind it could not be resumed.
        self.run.checkpoints.save(at.step, {"position": asdict(at), **self.updater.state_dict()})
        save(self.updater.objective.model, self.run.path)
        self.saved_step, self.saved_seconds = at.step, at.seconds

    def _diverged(self) -> LoopfoldError:
        kept = (
            f"the checkpoint of step {self.saved_step} is kept"
            if self.saved_step
            else "nothing was saved"
        )
        return LoopfoldError(
            f"the loss stopped being finite after step {self.at.step}, and {kept}; train with a "
            "lower --learning-rate and a new --out"
        )
