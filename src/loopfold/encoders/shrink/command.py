"""`loopfold shrink`"""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from loopfold.config.options import Result, takes
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import to_plain
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.files.sources import fingerprint
from loopfold.encoders.finetune import default_recipe
from loopfold.encoders.options import Shrink
from loopfold.encoders.refit import relaid, unfreeze_changed
from loopfold.encoders.relayout import DROPPED, Strides, all_plans, own_plan, plans_for
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.distillation import Distillation
from loopfold.encoders.shrink.peer import Peer, transformers_peer
from loopfold.encoders.shrink.report import PLOT, gains, plot, summary
from loopfold.encoders.shrink.search import Search
from loopfold.encoders.shrink.texts import split_texts
from loopfold.encoders.shrink.timing import Stopwatch
from loopfold.encoders.shrink.verdict import judge
from loopfold.encoders.tasks.running import ROWS_AT_ONCE, check_rows, served
from loopfold.errors import LoopfoldError, require
from loopfold.hardware import keep_freed_memory
from loopfold.interop.opening import as_encoder, open_model, pair_tokenizer_of
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER, digest, read_model, save
from loopfold.progress import progress
from loopfold.training import fit
from loopfold.training.command_line import command_line
from loopfold.training.distributed.group import world
from loopfold.training.run_folder import LOCK, RECORD, RunFolder
from loopfold.training.update import Updater

log = logging.getLogger(__name__)

SEARCH_SHARE, MAX_SEARCH_SECONDS = 0.15, 300
LAST_SHARE = 0.03  # of the minutes, for the last validation and save
TOKENS_A_STEP, VALID_TOKENS = 768, 4096
# Over a BERT's rate in fine-tuning, since a teacher's outputs are less noisy than labels.
RATE_FACTOR = 2
# A drop before recovery that is worth trying, as a multiple of the one allowed after it. A changed
# answer is as often a gain as a loss, so with labels more may change.
RECOVERABLE, RECOVERABLE_WITH_LABELS = 2, 5


@takes(Shrink)
def shrink(options: Shrink) -> Result:
    """Writes a faster model to `out`, or resumes the run there. `met` says if it met the goal."""
    return _Shrinking(options).run()


@contextmanager
def _unless_refused(folder: Path) -> Iterator[None]:
    """A refusal leaves no new folder behind that holds only its lock."""
    is_new = not folder.exists()
    try:
        yield
    except LoopfoldError:
        if is_new and not (folder / RECORD).exists():
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                folder.rmdir()
        raise


class _Shrinking:
    def __init__(self, options: Shrink) -> None:
        self.options = options
        self.hardware = fit.hardware_of(options)
        self.teacher = as_encoder(open_model(options.model, "cpu", None), options.model)
        config, head = self.teacher.config, self.teacher.settings.head
        if options.layout is None:
            self.plans = all_plans(config, options.folds, options.drops)
        else:
            self.plans = plans_for(config, options.layout)
        head = None if head is None or head.pretrains else head
        kind = head.task if head else "embed"
        self.tokenizer = pair_tokenizer_of(self.teacher, options.model, options.max_length, kind)
        self.texts = texts = split_texts(options, head, self.tokenizer)
        self.probe = texts.task.examples(texts.probe)
        self.row_tokens = statistics.fmean(example.tokens for example in self.probe)
        self.minutes = options.minutes or DEFAULT_MINUTES
        self.recipe = self._recipe()
        self.settings = {
            "source": digest(self.teacher),
            "data": fingerprint([options.data]),
            "test": options.test and fingerprint([options.test]),
            "columns": [texts.task.columns.texts, texts.judged_task.columns.label],
            "max_length": self.tokenizer.limit,
            **{name: getattr(options, name) for name in ("max_drop", "layout", "folds", "drops")},
            "speedup": options.goal_speedup,
            "seed": options.seed,
            "recipe": to_plain(self.recipe),
        }
        self.teacher.to(self.hardware.device)

    def run(self) -> Result:
        options = self.options
        run = RunFolder.open(options.out, self.settings)
        require(
            run.record or not any(options.out.glob("[!.]*")),
            f"{options.out} holds other files; use an empty or a new --out",
        )
        budget = Budget(steps=options.steps) if options.steps else Budget(minutes=self.minutes)
        if result := fit.earlier_result(run, budget, TOKENIZER):
            return result
        keep_freed_memory()
        texts = self.texts
        parts = (texts.task, texts.probe + texts.recovery), (texts.judged_task, texts.judged)
        length = check_rows(parts, to_train=False)
        micro_batch = fit.micro_batch(self.teacher.config, length, options, self.hardware)
        with _unless_refused(options.out), RunFolder.claim(options.out, self.settings) as run:
            found = run.record.get("search") or world().on_rank_zero(self._search)
            run.update(settings=self.settings, search=found, command=command_line(options))
            plan = tuple(found["plan"])
            student, spent = self._recover(run, plan, found["seconds"], micro_batch)
            result = world().on_rank_zero(lambda: self._judge(student, plan, found)) | spent
            return fit.finish(run, result)

    @cached_property
    def peer(self) -> Peer | None:
        return transformers_peer(self.options.model, self.teacher.config, self.hardware.device)

    @cached_property
    def spread(self) -> float:
        if self.texts.task.columns.task != "regress":
            return 1.0
        outputs = served(self.teacher, self.texts.task, self.texts.probe[:100])
        return statistics.pstdev(float(logits[0][0]) for _, logits in outputs) or 1.0

    def _recipe(self) -> Recipe:
        rows = min(max(4, round(TOKENS_A_STEP / self.row_tokens)), 64)
        rows += -rows % world().size
        recipe = default_recipe(self.teacher.config, self.options, rows, RATE_FACTOR)
        return fit.with_flags(recipe, self.options)

    def _search(self) -> Result:
        options, texts, baseline = self.options, self.texts, self.peer and self.peer.run
        began, seconds = time.monotonic(), min(60 * self.minutes * SEARCH_SHARE, MAX_SEARCH_SECONDS)
        timed = texts.task.examples([*texts.probe, *texts.recovery][:ROWS_AT_ONCE])
        with progress("searching", options.quiet) as report:
            agreement = Agreement(texts.task, self.spread)
            watch = Stopwatch(timed, self.hardware.device)
            search = Search(
                self.teacher, agreement, self.probe, watch, baseline, self.plans, seconds, report
            )
            if options.goal_speedup is not None:
                chosen = search.for_speed(options.goal_speedup)
            elif options.max_drop is not None:
                labelled = texts.judged_task.columns.label is not None
                allowed = options.max_drop * (RECOVERABLE_WITH_LABELS if labelled else RECOVERABLE)
                chosen = search.for_agreement(1 - allowed / 100)
            else:
                chosen = search.best_of(self.plans, 0.2 * seconds)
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
        return {"plan": chosen.plan, "candidates": candidates, "seconds": time.monotonic() - began}

    def _recover(
        self, run: RunFolder, plan: Strides, searched: float, rows: int
    ) -> tuple[Encoder, Result]:
        """The best of the models that were validated, the untrained one among them."""
        options, texts, began = self.options, self.texts, time.monotonic()
        student = relaid(self.teacher, plan, self.tokenizer.limit)
        steps, seconds = 0, searched
        if plan != own_plan(self.teacher.config):
            unfreeze_changed(student, self.teacher, plan)
            student.trunk.recompute = options.recompute
            valid = texts.probe[: max(16, round(VALID_TOKENS / self.row_tokens))]
            objective = Distillation(
                *(student, self.teacher, Agreement(texts.task, self.spread), texts.recovery, valid),
                *(self.recipe.batch_size, options.seed),
            )
            untrained = objective.validate(len(valid))["loss"]
            untrained, seconds = world().broadcast((untrained, seconds + time.monotonic() - began))
            left = max(self.minutes * (1 - LAST_SHARE) - seconds / 60, 1e-6)
            budget = Budget(steps=options.steps) if options.steps else Budget(minutes=left)
            log.info(
                "Recovering on %s rows: %s.",
                f"{len(texts.recovery):,}",
                fit.describe(self.hardware),
            )
            at = fit.train(
                Updater(objective, self.recipe, self.hardware, rows), run, budget, options
            )
            steps, seconds = at.step, seconds + at.seconds
            if untrained <= at.best["loss"] or at.best["step"] != at.step:
                fit.forget_probe(run)
            if untrained <= at.best["loss"]:
                student = relaid(self.teacher, plan, self.tokenizer.limit)
            else:
                student = as_encoder(read_model(run.best), run.best).to(self.hardware.device)
        world().on_rank_zero(lambda: save(student, run.path))
        budget_given = {"steps": options.steps or 0, "seconds": 60 * self.minutes}
        return student, {"steps": steps, "seconds": seconds, "budget": budget_given}

    def _judge(self, student: Encoder, plan: Strides, found: Result) -> Result:
        options, texts = self.options, self.texts
        with progress("judging", options.quiet) as report:
            agreement = Agreement(texts.judged_task, self.spread)
            verdict = judge(student, self.teacher, agreement, texts.judged, report)
        log.info("Timing the result.")
        timed = texts.judged_task.examples(texts.judged[:ROWS_AT_ONCE])
        stopwatch = Stopwatch(timed, self.hardware.device)
        speeds = gains(student, self.teacher, plan, self.peer, stopwatch, 6 * self.minutes)
        result = {"layout": student.config.layout, **speeds, **verdict}
        result |= {"candidates": found["candidates"], "plot": str(options.out / PLOT)}
        plot(options.out / PLOT, result)
        return summary(result, options) | result
