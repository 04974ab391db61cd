"""`loopfold shrink`"""

import logging
import math
import statistics
import time
from dataclasses import asdict
from functools import cached_property
from typing import Any

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.recipe import Budget
from loopfold.config.records import to_plain
from loopfold.config.relayout import DROPPED, own_plan, plans_for
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.sources import fingerprint
from loopfold.data.tables.rows import Row
from loopfold.encoders.finetune import tuning_recipe
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import pair_tokenizer_of
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.distillation import Distillation, unfreeze_changed, whole_loss
from loopfold.encoders.shrink.judge import PLOT, Judge, NeighbourJudge, gains, plot, summary
from loopfold.encoders.shrink.runtime import Runtime, Stopwatch
from loopfold.encoders.shrink.search import Candidate, Search, all_plans
from loopfold.encoders.shrink.texts import split_texts
from loopfold.encoders.tasks.inference import check_rows, served
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Task
from loopfold.errors import require, require_extra
from loopfold.interop.export.onnx import MODULES
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest, write_model
from loopfold.models.relayout import can_pool_by_attention, relaid, with_attention_pools
from loopfold.models.stored import WEIGHTS
from loopfold.progress import progress
from loopfold.training.distributed.group import world
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.run_folder import RECORD, RunFolder

log = logging.getLogger(__name__)

SEARCH_SHARE, MAX_SEARCH_SECONDS = 0.15, 480
LAST_SHARE = 0.03  # of the minutes, for the last validation and save
TOKENS_A_STEP, VALID_TOKENS = 768, 4096
# Over a BERT's rate in fine-tuning, since a teacher's outputs are less noisy than labels.
RATE_FACTOR = 2
# The search accepts this many times --max-drop, since recovery wins most of it back. With labels it
# accepts more, because a changed answer is right as often as it is wrong.
RECOVERABLE, RECOVERABLE_WITH_LABELS = 2, 5


@takes(Shrink)
def shrink(options: Shrink) -> Result:
    """Writes a faster model to `out`, or resumes the run there. `met` says if it met the goal."""
    return fit_job(_ShrinkJob(options))


class _ShrinkJob(Job):
    """`prepare` searches for a layout, training recovers it, and `result` judges it."""

    options: Shrink
    saves_tokenizer = True

    def __init__(self, options: Shrink) -> None:
        super().__init__(options)
        if options.int8:
            require_extra("onnx", "--int8", *MODULES)
        self.teacher = open_model(options.model, Encoder)
        self.config = self.teacher.config
        config, head = self.config, self.teacher.settings.head
        if options.layout is None:
            self.plans = all_plans(config, options.folds, options.drops)
        else:
            self.plans = plans_for(config, options.layout)
        head = None if head is None or head.pretrains else head
        kind = head.task if head else "embed"
        self.tokenizer = pair_tokenizer_of(self.teacher, options.model, options.max_length, kind)
        # A run that began by comparing pairs one by one must go on with the same rows.
        stored = RunFolder(options.out).record.get("settings", {"retrieves": True})
        may_retrieve = bool(stored.get("retrieves"))
        self.texts = texts = split_texts(options, head, self.tokenizer, may_retrieve)
        self.probe = texts.task.examples(texts.probe)
        self.row_tokens = statistics.fmean(example.tokens for example in self.probe)
        self.minutes = options.minutes or DEFAULT_MINUTES
        rows = min(max(4, round(TOKENS_A_STEP / self.row_tokens)), 64)
        rows += -rows % world().size
        self.recipe = self.with_flags(tuning_recipe(config, options, rows, RATE_FACTOR))
        self.source = digest(self.teacher)
        self.runtime = Runtime(self.teacher.to(self.hardware.device), options.model, options.int8)

    def settings(self) -> Result:
        options, texts = self.options, self.texts
        return {
            "source": self.source,
            "data": fingerprint([options.data]),
            "encoding": options.encoding,
            "test": options.test and fingerprint([options.test]),
            "columns": texts.columns,
            "retrieves": texts.retrieves or None,
            "int8": options.int8 or None,
            "max_length": self.tokenizer.limit,
            **{name: getattr(options, name) for name in ("max_drop", "layout", "folds", "drops")},
            "speedup": options.goal_speedup,
            "seed": options.seed,
            "recipe": to_plain(self.recipe),
        }

    def check(self) -> None:
        out, texts = self.options.out, self.texts
        require(
            (out / RECORD).exists() or not any(out.glob("[!.]*")),
            f"{out} holds other files; use an empty or a new --out",
        )
        parts = (texts.task, texts.probe + texts.recovery), (texts.judged_task, texts.judged)
        self.length = check_rows(parts, to_train=False)

    def largest(self) -> tuple[ModelConfig, int]:
        return self.config, self.length

    def prepare(self, run: RunFolder) -> Result:
        self.found = run.record.get("search") or world().on_rank_zero(self._search)
        self.plan, self.seconds = tuple(self.found["plan"]), self.found["seconds"]
        run.update(settings=self.settings(), search=self.found)  # so that no resume searches again
        self.run = run
        return {}

    def objective(self) -> Distillation | None:
        if self.plan == own_plan(self.config):
            return None
        texts, student, began = self.texts, self._untrained(), time.monotonic()
        if self.found.get("pool") == "attention":  # it starts behind the mean, and ends ahead
            student = with_attention_pools(student)
        unfreeze_changed(student, self.teacher, self.plan)
        valid = texts.probe[: max(16, round(VALID_TOKENS / self.row_tokens))]
        agreement, batch_size = Agreement(texts.task, self.spread), self.recipe.batch_size
        objective = Distillation(
            student, self.teacher, agreement, texts.recovery, valid, batch_size, self.options.seed
        )
        self.untrained_loss = world().broadcast(whole_loss(objective.score(self._untrained())))
        self._restore(student)
        self.seconds += world().broadcast(time.monotonic() - began)
        if self.budget.minutes:
            left = self.minutes * (1 - LAST_SHARE) - self.seconds / 60
            self.budget = Budget(minutes=max(left, 1e-6))
        return objective

    def describe(self) -> str:
        return f"Recovering on {len(self.texts.recovery):,} rows"

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        student, kept = (self._untrained(), {}) if objective is None else self._recovered(run, at)
        if kept is not at.valid:
            run.forget_probe()
        world().on_rank_zero(lambda: write_model(student, student.state_dict(), run.path))
        given = {"steps": self.options.steps or 0, "seconds": 60 * self.minutes}
        spent = {"steps": at.step, "seconds": self.seconds + at.seconds, "budget": given}
        if objective is not None:
            run.update(rest={"position": asdict(at)})
        return world().on_rank_zero(lambda: self._judge(student, kept)) | spent

    def tidy(self, run: RunFolder) -> None:
        run.remove_checkpoints()

    def _recovered(self, run: RunFolder, at: Position) -> tuple[Encoder, Result]:
        """The best model and its scores, unless the untrained one is better still."""
        if whole_loss(at.valid) < self.untrained_loss:
            best = open_model(run.path, Encoder)
            return best.to(self.hardware.device), at.valid
        log.warning("Recovery brought no gain, so the untrained layout is kept.")
        return self._untrained(), {}

    def _restore(self, student: Encoder) -> None:
        """A finished run has no checkpoints, so a longer budget goes on from its model."""
        run = self.run
        if "rest" in run.record:
            require((run.path / WEIGHTS).exists(), f"{run.path} has no {WEIGHTS}; use a new --out")
            # If recovery brought no gain, the saved model has mean pools, which have no weights.
            student.load_state_dict(
                student.state_dict() | open_model(run.path, Encoder).state_dict()
            )

    def _untrained(self) -> Encoder:
        return relaid(self.teacher, self.plan, self.tokenizer.limit)

    @cached_property
    def spread(self) -> float:
        if self.texts.task.columns.task != "regress":
            return 1.0
        rows = math.ceil(100 / len(self.probe[0].pieces))
        outputs = served(self.teacher, self.texts.task, self.texts.probe[:rows])
        return statistics.pstdev(float(one[0]) for _, logits in outputs for one in logits) or 1.0

    def _search(self) -> Result:
        options, texts = self.options, self.texts
        began, seconds = time.monotonic(), min(60 * self.minutes * SEARCH_SHARE, MAX_SEARCH_SECONDS)
        watch = self._stopwatch(texts.task, [*texts.probe, *texts.recovery])
        with progress("searching", options.quiet) as report:
            agreement = Agreement(texts.task, self.spread)
            search = Search(self.runtime, agreement, self.probe, watch, self.plans, seconds, report)
            chosen = self._choose(search)
        candidates = [
            {
                "layout": one.model.config.layout,
                "dropped": [at + 1 for at, stride in enumerate(one.plan) if stride == DROPPED],
                "speedup": search.speedup_of(one),
                "agreement": one.agreement,
                "rows": one.rows,
                "chosen": one is chosen,
            }
            for one in search.candidates.values()
            if one.rows or one is search.original
        ]
        log.info("Of %d layouts, %s is chosen.", len(candidates), chosen.model.config.layout)
        found = {"plan": chosen.plan, "candidates": candidates, "ran_out": search.ran_out}
        pool = "attention" if can_pool_by_attention(self.config) else "mean"
        return found | {"pool": pool, "seconds": time.monotonic() - began}

    def _choose(self, search: Search) -> Candidate:
        """Where a speed is out of reach, a limit on the drop still leaves a nearest model."""
        speedup, max_drop = self.options.goal_speedup, self.options.max_drop
        if speedup is not None and speedup <= search.top_speed:
            return search.for_speed(speedup)
        if max_drop is not None:
            has_score = self._judge_of().score_name is not None
            allowed = max_drop * (RECOVERABLE_WITH_LABELS if has_score else RECOVERABLE)
            return search.for_agreement(1 - allowed / 100)
        require(
            speedup is None,
            f"no layout of this model is {speedup or 0:g}× as fast here; the smallest reaches "
            f"about {search.top_speed:.1f}×, so ask for less",
        )
        return search.best_of(self.plans, 0.2 * search.seconds)

    def _stopwatch(self, task: Task, rows: list[Row]) -> Stopwatch:
        rows = rows[: math.ceil(ROWS_AT_ONCE / len(task.examples(rows[:1])[0].pieces))]
        return Stopwatch(task.examples(rows), self.runtime.device)

    def _judge_of(self) -> Judge:
        agreement = Agreement(self.texts.judged_task, self.spread)
        kind = NeighbourJudge if agreement.kind == "embed" else Judge
        return kind(agreement, self.texts.judged)

    def _judge(self, student: Encoder, validation: Result) -> Result:
        options, runtime, judge = self.options, self.runtime, self._judge_of()
        shipped = runtime.shipped(student, options.out)
        models = [shipped, runtime.rival] if runtime.rival else [shipped]
        with progress("judging", options.quiet) as report:
            verdict, *of_rival = judge.verdicts(models, self.teacher, report)
        log.info("Timing the result.")
        stopwatch = self._stopwatch(self.texts.judged_task, self.texts.judged)
        speeds, rival_speedup = gains(shipped, self.plan, runtime, stopwatch, 6 * self.minutes)
        result = {
            "layout": student.config.layout,
            **speeds,
            **verdict,
            "int8_alone": {"speedup": rival_speedup, **of_rival[0]} if of_rival else None,
            "search_ran_out": self.found.get("ran_out", False),
            "candidates": self.found["candidates"],
            "plot": str(options.out / PLOT),
        }
        chosen = next(one for one in self.found["candidates"] if one["chosen"])
        is_comparable = judge.agreement.kind not in ("embed", "rank")
        validated = None if is_comparable else (validation or chosen)["agreement"]
        plot(options.out / PLOT, result, judge.agreement.name, validated)
        return summary(result, options) | result
