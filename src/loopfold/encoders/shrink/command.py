"""`loopfold shrink`"""

import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

import torch

from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.config.recipe import Budget
from loopfold.config.records import to_plain
from loopfold.config.relayout import DROPPED, Strides, own_plan, plans_for
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.sources import fingerprint
from loopfold.data.tables.rows import Row
from loopfold.encoders.finetune import tuning_recipe
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import PairTokenizer, pair_tokenizer_of
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.distillation import Distillation, unfreeze_changed, whole_loss
from loopfold.encoders.shrink.judge import PLOT, Judge, NeighbourJudge, gains, plot, summary
from loopfold.encoders.shrink.runtime import Runtime, Stopwatch
from loopfold.encoders.shrink.search import Candidate, Search, all_plans
from loopfold.encoders.shrink.texts import Texts, split_texts
from loopfold.encoders.tasks.inference import check_rows, served
from loopfold.encoders.tasks.task import ROWS_AT_ONCE, Example, Task
from loopfold.errors import require, require_extra
from loopfold.interop.export.onnx import MODULES
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest, write_model
from loopfold.models.relayout import can_pool_by_attention, relaid, with_attention_pools
from loopfold.models.stored import WEIGHTS
from loopfold.progress import progress
from loopfold.report.result import RunResult
from loopfold.training.distributed.group import world
from loopfold.training.fit import OpenRun, open_run
from loopfold.training.run_folder import RunFolder
from loopfold.training.setup import Setup, command_line, hardware_for, recipe_for, reject_pass_loss

log = logging.getLogger(__name__)

SEARCH_SHARE, MAX_SEARCH_SECONDS = 0.15, 480
LAST_SHARE = 0.03  # of the minutes, for the last validation and save
TOKENS_A_STEP, VALID_TOKENS = 768, 4096
# Over a BERT's rate in fine-tuning, since a teacher's outputs are less noisy than labels.
RATE_FACTOR = 2
# The search accepts this many times --max-drop, since recovery wins most of it back. With labels it
# accepts more, because a changed answer is right as often as it is wrong.
RECOVERABLE, RECOVERABLE_WITH_LABELS = 2, 5


class Original(NamedTuple):
    """The model that is to be shrunk, with what is needed to run and compare it."""

    model: Encoder
    tokenizer: PairTokenizer
    texts: Texts
    probe: list[Example]  # the examples on which candidates are compared
    runtime: Runtime

    @property
    def row_tokens(self) -> float:
        return statistics.fmean(example.tokens for example in self.probe)

    def relaid(self, plan: Strides) -> Encoder:
        return relaid(self.model, plan, self.tokenizer.limit)


@takes(Shrink)
def shrink(options: Shrink) -> RunResult:
    """Writes a faster encoder to the folder `out`, or resumes the run that is there.

    It searches for a layout, trains that to answer as the original does, and judges it on rows
    that it has not seen. The result has the `speedup`, the `drop`, and whether the goal is `met`.
    """
    if options.int8:
        require_extra("onnx", "--int8", *MODULES)
    teacher = open_model(options.model, Encoder)
    if options.layout is None:
        plans = all_plans(teacher.config, options.folds, options.drops)
    else:
        plans = plans_for(teacher.config, options.layout)
    original, setup = _original_and_setup(teacher, options)
    texts, minutes = original.texts, options.minutes or DEFAULT_MINUTES

    with open_run(setup, options.budget(), has_tokenizer=True) as run:
        if run.result:
            return run.result
        require(
            run.record or not any(run.path.glob("[!.]*")),
            f"{run.path} holds other files; use an empty or a new --out",
        )
        parts = (texts.task, texts.probe + texts.recovery), (texts.judged_task, texts.judged)
        micro_batch = replace(setup, length=check_rows(parts, to_train=False)).micro_batch()
        spread = _spread(original)

        found = run.record.get("search") or world().on_rank_zero(
            lambda: _search(original, plans, spread, options)
        )
        run.update(settings=setup.identity, command=command_line(options), search=found)

        scores: Result
        if tuple(found["plan"]) == own_plan(teacher.config):
            student, scores, steps, seconds = original.relaid(tuple(found["plan"])), {}, 0, 0.0
        else:
            student, scores, steps, seconds = _recover(run, setup, original, spread, micro_batch)
        if not scores:
            run.forget_probe()
        world().on_rank_zero(lambda: write_model(student, student.state_dict(), run.path))

        verdict = world().on_rank_zero(
            lambda: _judge(student, scores, found, original, spread, options)
        )
        given = {"steps": options.steps or 0, "seconds": 60 * minutes}
        spent = {"steps": steps, "seconds": found["seconds"] + seconds, "budget": given}
        result = run.finish(verdict | spent)
        run.remove_checkpoints()
        return result


def _original_and_setup(teacher: Encoder, options: Shrink) -> tuple[Original, Setup]:
    """Reads the texts, and derives the recipe of the recovery from their length."""
    config, head = teacher.config, teacher.settings.head
    reject_pass_loss(config)
    head = None if head is None or head.pretrains else head
    task = head.task if head else "embed"
    tokenizer = pair_tokenizer_of(teacher, options.model, options.max_length, task)
    # A run that compares pairs one by one keeps doing so when it resumes, on the same rows.
    may_retrieve = bool(RunFolder(options.out).identity.get("retrieves", True))
    texts = split_texts(options, head, tokenizer, may_retrieve)
    source = digest(teacher)
    runtime = Runtime(teacher.to(hardware_for(options).device), options.model, options.int8)
    original = Original(teacher, tokenizer, texts, texts.task.examples(texts.probe), runtime)

    rows = min(max(4, round(TOKENS_A_STEP / original.row_tokens)), 64)
    rows += -rows % world().size
    recipe = recipe_for(options, tuning_recipe(config, options, rows, RATE_FACTOR))
    identity = {
        "source": source,
        "data": fingerprint([options.data]),
        "encoding": options.encoding,
        "test": options.test and fingerprint([options.test]),
        "columns": texts.columns,
        "retrieves": texts.retrieves or None,
        "int8": options.int8 or None,
        "max_length": tokenizer.limit,
        "max_drop": options.max_drop,
        "layout": options.layout,
        "folds": options.folds,
        "drops": options.drops,
        "speedup": options.goal_speedup,
        "seed": options.seed,
        "recipe": to_plain(recipe),
    }
    return original, Setup(options, config, recipe, identity)


def _spread(original: Original) -> float:
    """Returns the deviation of a regressor's outputs, by which a difference in them is measured."""
    task, rows = original.texts.task, original.texts.probe
    if task.columns.task != "regress":
        return 1.0
    outputs = served(original.model, task, rows[: math.ceil(100 / len(original.probe[0].pieces))])
    return statistics.pstdev(float(one[0]) for _, logits in outputs for one in logits) or 1.0


def _search(original: Original, plans: list[Strides], spread: float, options: Shrink) -> Result:
    """Chooses a plan, and returns the record of the search, which a resumed run reads."""
    texts, runtime, began = original.texts, original.runtime, time.monotonic()
    seconds = min(60 * (options.minutes or DEFAULT_MINUTES) * SEARCH_SHARE, MAX_SEARCH_SECONDS)
    watch = _stopwatch(runtime, texts.task, [*texts.probe, *texts.recovery])
    with progress("searching", options.quiet) as report:
        agreement = Agreement(texts.task, spread)
        search = Search(runtime, agreement, original.probe, watch, plans, seconds, report)
        chosen = _choose(search, plans, lambda: _judge_of(texts, spread), options)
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
    pool = "attention" if can_pool_by_attention(original.model.config) else "mean"
    return found | {"pool": pool, "seconds": time.monotonic() - began}


def _choose(
    search: Search, plans: list[Strides], judge: Callable[[], Judge], options: Shrink
) -> Candidate:
    """Returns the candidate for the speed, or, if that is out of reach, for the allowed drop."""
    speedup, max_drop = options.goal_speedup, options.max_drop
    if speedup is not None and speedup <= search.top_speed:
        return search.for_speed(speedup)
    if max_drop is not None:
        has_score = judge().score_name is not None
        allowed = max_drop * (RECOVERABLE_WITH_LABELS if has_score else RECOVERABLE)
        return search.for_agreement(1 - allowed / 100)
    require(
        speedup is None,
        f"no layout of this model is {speedup or 0:g}× as fast here; the smallest reaches "
        f"about {search.top_speed:.1f}×, so ask for less",
    )
    return search.best_of(plans, 0.2 * search.seconds)


def _recover(
    run: OpenRun, setup: Setup, original: Original, spread: float, micro_batch: int
) -> tuple[Encoder, Result, int, float]:
    """Distils the original into the chosen layout.

    Returns the model to keep, its held-out scores, and the steps and seconds spent. The scores
    are empty if the untrained model is kept.
    """
    options, texts, found = setup.options, original.texts, run.record["search"]
    plan, budget = tuple(found["plan"]), options.budget()
    torch.manual_seed(options.seed)
    student, began = original.relaid(plan), time.monotonic()
    if found["pool"] == "attention":  # it starts behind the mean, and ends ahead
        student = with_attention_pools(student)
    unfreeze_changed(student, original.model, plan)
    valid = texts.probe[: max(16, round(VALID_TOKENS / original.row_tokens))]
    agreement, batch_size = Agreement(texts.task, spread), setup.recipe.batch_size
    objective = Distillation(
        student, original.model, agreement, texts.recovery, valid, batch_size, options.seed
    )
    untrained_loss = world().broadcast(whole_loss(objective.score(original.relaid(plan))))
    if "rest" in run.record:  # a finished run has no checkpoints, so it goes on from its model
        require((run.path / WEIGHTS).exists(), f"{run.path} has no {WEIGHTS}; use a new --out")
        # If recovery brought no gain, the saved model has mean pools, which have no weights.
        student.load_state_dict(student.state_dict() | open_model(run.path, Encoder).state_dict())
    seconds = world().broadcast(time.monotonic() - began)
    if budget.minutes:
        left = budget.minutes * (1 - LAST_SHARE) - (found["seconds"] + seconds) / 60
        budget = Budget(minutes=max(left, 1e-6))

    at = run.fit(
        objective, setup, budget, micro_batch, f"Recovering on {len(texts.recovery):,} rows"
    )
    run.update(rest={"position": asdict(replace(at, valid=at.best))})
    if whole_loss(at.best) < untrained_loss:
        best = open_model(run.path, Encoder).to(original.model.device)
        return best, at.best, at.step, seconds + at.seconds
    log.warning("Recovery brought no gain, so the untrained layout is kept.")
    return original.relaid(plan), {}, at.step, seconds + at.seconds


def _judge(
    student: Encoder,
    scores: Result,
    found: Result,
    original: Original,
    spread: float,
    options: Shrink,
) -> Result:
    """Scores and times the result on the judged rows, draws the plot, and returns the verdict."""
    texts, runtime, judge = original.texts, original.runtime, _judge_of(original.texts, spread)
    shipped = runtime.shipped(student, options.out)
    models = [shipped, runtime.rival] if runtime.rival else [shipped]
    with progress("judging", options.quiet) as report:
        verdict, *of_rival = judge.verdicts(models, original.model, report)
    log.info("Timing the result.")
    stopwatch = _stopwatch(runtime, texts.judged_task, texts.judged)
    seconds = 6 * (options.minutes or DEFAULT_MINUTES)
    speeds, rival_speedup = gains(shipped, tuple(found["plan"]), runtime, stopwatch, seconds)
    result = {
        "layout": student.config.layout,
        **speeds,
        **verdict,
        "int8_alone": {"speedup": rival_speedup, **of_rival[0]} if of_rival else None,
        "search_ran_out": found["ran_out"],
        "candidates": found["candidates"],
        "plot": str(options.out / PLOT),
    }
    chosen = next(one for one in found["candidates"] if one["chosen"])
    is_comparable = judge.agreement.kind not in ("embed", "rank")
    validated = None if is_comparable else (scores or chosen)["agreement"]
    plot(options.out / PLOT, result, judge.agreement.name, validated)
    return summary(result, options) | result


def _stopwatch(runtime: Runtime, task: Task, rows: list[Row]) -> Stopwatch:
    rows = rows[: math.ceil(ROWS_AT_ONCE / len(task.examples(rows[:1])[0].pieces))]
    return Stopwatch(task.examples(rows), runtime.device)


def _judge_of(texts: Texts, spread: float) -> Judge:
    agreement = Agreement(texts.judged_task, spread)
    return (NeighbourJudge if agreement.kind == "embed" else Judge)(agreement, texts.judged)
