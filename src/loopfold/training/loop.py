"""The training loop: steps until the budget is spent, and logs, validates and saves on the way."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from loopfold.config.recipe import Budget
from loopfold.data.text.windows import mix
from loopfold.errors import Diverged, Interrupted, LoopfoldError
from loopfold.progress import ReportProgress, clock
from loopfold.training.best import BestModel
from loopfold.training.distributed.group import world
from loopfold.training.distributed.shards import local
from loopfold.training.loggers import Logger, Speedometer, loggers
from loopfold.training.options import RunOptions
from loopfold.training.run_folder import RunFolder
from loopfold.training.signals import deferred_signals
from loopfold.training.step import PendingStep, Updater, read_results

log = logging.getLogger(__name__)

SAVES = 10  # A run saves at each tenth of its budget.
MAX_SECONDS_UNSAVED = 30 * 60
# A second of training earns the saving of so many weights, which takes under a tenth of that.
SAVED_WEIGHTS_A_SECOND = 5e6
VALIDATION_SHARE = 0.04  # Validating may take this share of a budget of minutes.


@dataclass
class Position:
    """How far a run has come. With the updater's state, it is all that resuming needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    macs: int = 0
    log_size: int = 0
    valid: dict[str, Any] = field(default_factory=dict)  # the latest validation, with its step
    best: dict[str, Any] = field(default_factory=dict)  # that of the model which the run keeps
    best_level: dict[str, int] | None = None  # the objective's status at that validation


class TrainingLoop:
    """Trains an updater's objective, and logs, validates and saves on the way."""

    def __init__(
        self, updater: Updater, run: RunFolder, budget: Budget, options: RunOptions
    ) -> None:
        self.updater, self.run, self.budget, self.options = updater, run, budget, options
        self.at, self.best = Position(), BestModel(run, updater.objective)
        self.saved_step, self.saved_seconds = 0, 0.0
        self.last_due = 0.0  # the share of the budget at which a save was last due
        self.began = time.monotonic()
        self.validation_seconds = 0.0
        self.loggers: list[Logger] = []
        self.speedometer = Speedometer(updater.hardware, updater.objective.unit)
        self.loss: float | None = None  # of the latest log line

    def resume(self) -> None:
        """Loads the run's newest checkpoint, if it has one."""
        run, updater = self.run, self.updater
        if state := run.resume(updater.parallel.local_copy):
            try:
                if "objective" in state:  # not after `remove_checkpoints`
                    updater.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError):
                raise LoopfoldError(
                    f"the newest checkpoint in {run.checkpoints.folder} is another run's; remove it"
                ) from None
            self.at = Position(**state["position"])
            self.at.best, self.at.best_level = self.best.resume(self.at.best, self.at.best_level)
            if "objective" not in state and updater.objective.publishes_best:
                self.best.restore()
            self._keep_if_best()
            self.best.publish(self.at.best)  # a kill may have come after the checkpoint
            log.info("Resuming from step %d.", self.at.step)
        self.saved_step, self.saved_seconds = self.at.step, self.at.seconds
        self.last_due, self.began = self._progress(), time.monotonic() - self.at.seconds

    def train(self, report: ReportProgress) -> Position:
        """Steps until the budget is spent, and leaves the objective with its best weights."""
        at, unlogged = self.at, []
        self.run.rewind_log(at.log_size)
        self.updater.objective.train()
        signal = 0
        with (
            deferred_signals() as received,
            loggers(self.options, self.run, at.step) as opened,
        ):
            self.loggers = opened
            self.speedometer.start(self._seconds())
            while self._progress() < 1 and not signal:
                unlogged.append(self._step())
                signal = self._agree(received)
                due = self._is_save_due()
                if due or signal or at.step % self.options.log_every == 0:
                    self._log(unlogged)
                    unlogged = []
                report(self._progress(), self._status())
                if due and not signal and self._progress() < 1:
                    if self._can_afford_validation():
                        self._validate()
                    if self._can_afford_save():
                        self._save()
                    self.last_due = self._progress()
                    self.speedometer.start(self._seconds())
            if not signal and at.valid.get("step") != at.step:
                self._validate()
            self._save()
            signal = int(world().all_reduce_max(max(received, default=0))[0])
        if signal:
            raise Interrupted(
                signal, f"Stopped and saved at step {at.step}. The same command resumes."
            )
        if at.best != at.valid:
            log.info("The model of step %d scored best, and is kept.", at.best["step"])
            self.best.restore()
        return at

    def _agree(self, signals: list[int]) -> int:
        """Makes all ranks agree on the time and on any signal, from which each decision follows."""
        own = self._seconds(), self.validation_seconds, max(signals, default=0)
        self.at.seconds, self.validation_seconds, signal = world().all_reduce_max(*own)
        return int(signal)

    def _seconds(self) -> float:
        """Returns the time spent, less compiling, so that a cold cache does not shorten a run."""
        return time.monotonic() - self.began - self.updater.fast_path.seconds

    def _progress(self) -> float:
        return self.budget.progress(self.at.step, self.at.seconds)

    def _is_save_due(self) -> bool:
        now, then = self._progress(), self.last_due
        if now >= 1:
            return True
        if self.options.save_every:
            return self.at.step % self.options.save_every == 0
        overdue = self.at.seconds - self.saved_seconds > MAX_SECONDS_UNSAVED
        return overdue or int(now * SAVES + 1e-9) > int(then * SAVES + 1e-9)

    def _can_afford_validation(self) -> bool:
        """Returns whether validating would leave most of a short budget for training."""
        counts_steps = bool(self.options.save_every or self.budget.steps)
        return counts_steps or self.validation_seconds <= VALIDATION_SHARE * self.at.seconds

    def _can_afford_save(self) -> bool:
        """Returns whether enough training has passed to justify writing a large model."""
        wait = sum(weight.numel() for weight in self.updater.weights) / SAVED_WEIGHTS_A_SECOND
        has_waited = self.at.seconds - self.saved_seconds >= min(wait, MAX_SECONDS_UNSAVED)
        return bool(self.options.save_every) or wait < 1 or has_waited

    def _step(self) -> PendingStep:
        at, updater = self.at, self.updater
        # Each step is seeded by its number, so a checkpoint needs no random state.
        updater.hardware.seed(mix(self.options.seed, at.step) + world().rank)
        updater.objective.prepare(at.step, self._progress())
        pending = updater.step(at.step, updater.recipe.rate_at(at.step, self._progress()))
        at.step += 1
        return pending

    def _status(self) -> str:
        at, steps, minutes = self.at, self.budget.steps or 0, self.budget.minutes
        parts = [f"step {at.step}"]
        if self.loss is not None:
            parts.append(f"loss {self.loss:.3f}")
        parts += [f"{name} {n}" for name, n in self.updater.objective.status().items()]
        parts += self.speedometer.shown
        if minutes:
            parts.append(f"{clock(60 * minutes - at.seconds)} left")
        elif self.speedometer.pace:
            parts.append(f"{clock((steps - at.step) * self.speedometer.pace)} left")
        return "  ".join(parts)

    def _log(self, pending: list[PendingStep]) -> None:
        at, results = self.at, read_results(pending)
        for step, result in enumerate(results, at.step - len(results)):
            if not result.finite:
                raise self._diverged(step)
        at.tokens += sum(result.count for result in results)
        at.macs += sum(result.macs for result in results)
        self.loss = sum(result.loss for result in results) / len(results)
        self._write(
            loss=self.loss,
            grad_norm=results[-1].grad_norm,
            learning_rate=results[-1].learning_rate,
            **results[-1].figures,
            **self.speedometer.lap(results, self._seconds()),
            **self.updater.objective.status(),
        )

    def _write(self, **values: float) -> None:
        at = self.at
        where = {"step": at.step, "tokens": at.tokens, "seconds": round(at.seconds, 2)}
        entry = where | {"macs": at.macs} | values
        self.run.log(entry)
        for logger in self.loggers:
            logger(dict(entry))

    def _validate(self) -> None:
        at, objective, began = self.at, self.updater.objective, time.monotonic()
        with self.updater.hardware.autocast():
            metrics = objective.with_full_params(
                lambda: objective.held_out_scores(self.updater.micro_batch)
            )
        self.validation_seconds += time.monotonic() - began
        value = metrics[objective.metric]
        if not math.isfinite(value):
            raise self._diverged(at.step)
        at.valid = {"step": at.step, **metrics}
        self._write(**{f"valid_{name}": value for name, value in metrics.items()})
        names = objective.metric, *objective.shown_scores
        scores = ", ".join(f"{name.replace('_', ' ')} {metrics[name]:.4g}" for name in names)
        level = ", ".join(f"{name} {n}" for name, n in objective.status().items())
        log.info("step %d%s: held-out %s", at.step, f" ({level})" if level else "", scores)
        self._keep_if_best()

    def _keep_if_best(self) -> None:
        """Keeps the model if it has just scored best. Of equal scores, the later one wins."""
        at, objective = self.at, self.updater.objective
        if at.valid.get("step") != at.step or at.valid == at.best:
            return
        level, score = objective.status(), objective.ranking_score
        has_rival = at.best and (objective.levels_compare or (at.best_level or {}) == level)
        if not has_rival or score(at.valid) <= score(at.best):
            at.best, at.best_level = at.valid, level
            self.best.keep(at.best, level)

    def _save(self) -> None:
        at = self.at
        weights = (local(weight.detach()) for weight in self.updater.weights)
        finite = torch.stack([weight.isfinite().all() for weight in weights]).all()
        if world().all_reduce_max(not finite)[0]:
            raise self._diverged(at.step)
        at.log_size = world().on_rank_zero(self.run.log_size)
        # The checkpoint goes first: a model with none behind it could not be resumed.
        self.run.checkpoints.save(at.step, {"position": asdict(at), **self.updater.state_dict()})
        self.best.publish(at.best)
        self.saved_step, self.saved_seconds = at.step, at.seconds

    def _diverged(self, step: int) -> Diverged:
        kept = f"; the checkpoint of step {self.saved_step} is kept" if self.saved_step else ""
        return Diverged(
            f"the loss stopped being finite after step {step}{kept}. Train with a lower "
            "--learning-rate and a new --out"
        )
