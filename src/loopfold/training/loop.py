"""The training loop: steps until the budget is spent, and logs, validates and saves on the way."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from loopfold.config.recipe import Budget
from loopfold.data.windows import mix
from loopfold.errors import Diverged, Interrupted, LoopfoldError
from loopfold.models.folder import write_model
from loopfold.progress import Report, clock
from loopfold.training.board import Listener
from loopfold.training.meter import metered
from loopfold.training.run_folder import RunFolder
from loopfold.training.shards import local, whole
from loopfold.training.signals import deferred_signals
from loopfold.training.team import team
from loopfold.training.update import StepResult, Updater

log = logging.getLogger(__name__)

SAVES = 10  # in a budget, at the least
MAX_SECONDS_UNSAVED = 30 * 60
VALIDATION_SHARE = 0.04  # of a budget of minutes


@dataclass
class Position:
    """How far a run has come. With the updater's state, it is all that a resume needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    macs: int = 0
    log_size: int = 0
    valid: dict[str, Any] = field(default_factory=dict)  # the latest validation, with its step
    best: dict[str, Any] = field(default_factory=dict)


class TrainingLoop:
    """Starts from the run's newest checkpoint, if it has one."""

    def __init__(
        self,
        updater: Updater,
        run: RunFolder,
        budget: Budget,
        seed: int,
        save_every: int | None,
        log_every: int,
    ) -> None:
        self.updater, self.run, self.budget, self.seed = updater, run, budget, seed
        self.save_every, self.log_every = save_every, log_every
        self.at = Position()
        if state := run.resume(updater.parallel.placed):
            try:
                updater.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError):
                raise LoopfoldError(
                    f"the newest checkpoint in {run.checkpoints.folder} is another run's; remove it"
                ) from None
            self.at = Position(**state["position"])
            self._save_model(run.path)  # a kill may have come between the two
            log.info("Resuming from step %d.", self.at.step)
        run.rewind_log(self.at.log_size)
        self.saved_step, self.saved_seconds = self.at.step, self.at.seconds
        self.began = time.monotonic() - self.at.seconds
        self.validating = 0.0  # seconds spent on it
        self.pace = 0.0  # seconds a step, smoothed

    def train(self, report: Report, listener: Listener | None = None) -> Position:
        """`listener` is given each entry of the log."""
        at, unlogged, self.listener = self.at, [], listener
        self.updater.objective.train()
        signal = 0
        with deferred_signals() as received:
            while self._progress() < 1 and not signal:
                unlogged.append(self._step())
                signal = self._agree(received)
                report(self._progress(), self._status(unlogged[-1]))
                due = self._is_save_due()
                if due or signal or at.step % self.log_every == 0:
                    self._log(unlogged)
                    unlogged = []
                if due and not signal and self._progress() < 1:
                    if self._can_afford_validation():
                        self._validate()
                    self._save()
            if not signal and at.valid.get("step") != at.step:
                self._validate()
            self._save()
            signal = int(team().most(max(received, default=0))[0])
        if signal:
            raise Interrupted(
                signal, f"Stopped and saved at step {at.step}. The same command resumes."
            )
        return at

    def _agree(self, signals: list[int]) -> int:
        """Every choice of the loop follows from these, so that a team makes them as one."""
        own = time.monotonic() - self.began, self.validating, max(signals, default=0)
        self.at.seconds, self.validating, signal = team().most(*own)
        return int(signal)

    def _progress(self) -> float:
        return self.budget.progress(self.at.step, self.at.seconds)

    def _is_save_due(self) -> bool:
        now, then = self._progress(), self.budget.progress(self.saved_step, self.saved_seconds)
        if self.save_every:
            return now >= 1 or self.at.step % self.save_every == 0
        overdue = self.at.seconds - self.saved_seconds > MAX_SECONDS_UNSAVED
        return overdue or int(now * SAVES + 1e-9) > int(then * SAVES + 1e-9)

    def _can_afford_validation(self) -> bool:
        """A short budget of minutes would otherwise go mostly on validating."""
        counts_steps = bool(self.save_every or self.budget.steps)
        return counts_steps or self.validating <= VALIDATION_SHARE * self.at.seconds

    def _step(self) -> StepResult:
        at, began = self.at, time.monotonic()
        torch.manual_seed(mix(self.seed, at.step) + team().rank)  # so no random state is saved
        self.updater.objective.prepare(at.step, self._progress())
        rate, macs = self.updater.recipe.rate_at(at.step, self._progress()), list[int]()
        with metered(self.updater.objective.model.trunk, macs.append):
            result = self.updater.step(at.step, rate)
        if not result.finite:
            raise self._diverged()
        at.step, at.tokens = at.step + 1, at.tokens + result.count
        at.macs += round(team().sums(sum(macs))[0])
        took = time.monotonic() - began
        self.pace = 0.9 * self.pace + 0.1 * took if self.pace else took
        return result

    def _status(self, result: StepResult) -> str:
        at, steps, minutes = self.at, self.budget.steps or 0, self.budget.minutes
        left = 60 * minutes - at.seconds if minutes else (steps - at.step) * self.pace
        own = "".join(f"{name} {n}  " for name, n in self.updater.objective.status().items())
        return (
            f"step {at.step}  loss {result.loss:.3f}  {own}"
            f"{result.count / self.pace:,.0f} {self.updater.objective.unit}/s  {clock(left)} left"
        )

    def _log(self, results: list[StepResult]) -> None:
        self._write(
            loss=sum(result.loss for result in results) / len(results),
            grad_norm=results[-1].grad_norm,
            learning_rate=results[-1].learning_rate,
            tokens_per_second=round(results[-1].count / self.pace),
            **self.updater.objective.status(),
        )

    def _write(self, **values: float) -> None:
        at = self.at
        where = {"step": at.step, "tokens": at.tokens, "seconds": round(at.seconds, 2)}
        entry = where | {"macs": at.macs} | values
        self.run.log(entry)
        if self.listener:
            self.listener(entry)

    def _validate(self) -> None:
        at, objective, began = self.at, self.updater.objective, time.monotonic()
        with self.updater.hardware.autocast():
            metrics = objective.consult(lambda: objective.validate(self.updater.micro_batch))
        self.validating += time.monotonic() - began
        value = metrics[objective.metric]
        if not math.isfinite(value):
            raise self._diverged()
        at.valid = {"step": at.step, **metrics}
        self._write(**{f"valid_{name}": value for name, value in metrics.items()})
        log.info("step %d: held-out %s %.4g", at.step, objective.metric.replace("_", " "), value)
        if value < at.best.get(objective.metric, math.inf):
            at.best = at.valid
            self._save_model(self.run.best)

    def _save(self) -> None:
        at = self.at
        finite = all(local(weight.detach()).isfinite().all() for weight in self.updater.weights)
        if team().most(not finite)[0]:
            raise self._diverged()
        at.log_size = team().by_lead(self.run.log_size)
        # The checkpoint goes first: a model with none behind it could not be resumed.
        self.run.checkpoints.save(at.step, {"position": asdict(at), **self.updater.state_dict()})
        self._save_model(self.run.path)
        self.saved_step, self.saved_seconds = at.step, at.seconds

    def _save_model(self, folder: Path) -> None:
        """Shards are gathered one tensor at a time, and only the lead's host keeps them."""
        model, weights = self.updater.objective.model, {}
        for name, weight in model.state_dict().items():
            gathered = whole(weight)
            if team().leads:
                weights[name] = gathered.cpu()
        team().by_lead(lambda: write_model(model, weights, folder))

    def _diverged(self) -> Diverged:
        kept = f"; the checkpoint of step {self.saved_step} is kept" * bool(self.saved_step)
        return Diverged(
            f"the loss stopped being finite after step {self.at.step}{kept}. Train with a lower "
            "--learning-rate and a new --out"
        )
