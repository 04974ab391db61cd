"""`loopfold shrink`: searches for a faster layout, fits it to the original, and judges it."""

import logging
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import to_plain
from loopfold.config.relayout import plans_for, unchanged_visits
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.sources import fingerprint
from loopfold.encoders.finetune import tuning_recipe
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.distillation import Distillation, unfreeze_changed, whole_loss
from loopfold.encoders.shrink.judge import Judge, judge_for
from loopfold.encoders.shrink.runtime import Runtime, Shipped
from loopfold.encoders.shrink.search import search
from loopfold.encoders.shrink.texts import Texts, first_rows, split_texts
from loopfold.encoders.shrink.verdict import save_within_limit
from loopfold.encoders.shrink.work import Shape, whole_shape
from loopfold.encoders.tasks.columns import task_name
from loopfold.encoders.tasks.inference import infer_rows
from loopfold.encoders.tasks.task import check_rows
from loopfold.errors import require, require_extra
from loopfold.interop.export.onnx import MODULES
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest, write_model
from loopfold.models.relayout import cut_at, with_attention_pools
from loopfold.models.stored import WEIGHTS
from loopfold.report.result import RunResult
from loopfold.training.distributed.group import world
from loopfold.training.fit import OpenRun, open_run
from loopfold.training.loop import Position
from loopfold.training.run_folder import CHECKPOINTS, RunFolder, require_seen
from loopfold.training.setup import Setup, command_line, hardware_for, recipe_for, reject_pass_loss

log = logging.getLogger(__name__)

LAST_SHARE = 0.03  # of the minutes, for the last validation and save
TOKENS_A_STEP, MAX_ROWS_A_STEP, VALID_TOKENS = 768, 64, 4096
# Over a BERT's rate in fine-tuning, since a teacher's outputs are less noisy than labels.
RATE_FACTOR = 2
ROW_POINTS = 500  # On so many rows, a drop of one point has a standard error of about one point.


@takes(Shrink)
def shrink(options: Shrink) -> RunResult:
    """Writes a faster encoder to the folder `out`, or resumes the run that is there.

    It searches for a faster shape, trains that to answer as the original does, and judges it on
    rows that it has not seen. The result has the `speedup`, the `drop`, and whether they are `met`.
    """
    if options.int8:
        require_extra("onnx", "--int8", *MODULES)
    teacher = open_model(options.model, Encoder, to_rebuild=True)
    config, head = teacher.config, teacher.encoder_config.task_head()
    if options.layout:
        plans_for(config, options.layout)  # refuses one that the blocks cannot fill
    reject_pass_loss(config)
    tokenizer = tokenizer_for(
        config, teacher.tokenizer_json, options.model, options.max_length, task_name(head)
    )
    # A run that compares pairs one by one keeps doing so when it resumes, on the same rows.
    may_retrieve = bool(RunFolder(options.out).identity.get("retrieves", True))
    texts = split_texts(options, head, tokenizer, may_retrieve) if options.data else None
    setup = _setup(teacher, texts, tokenizer.limit, options)
    teacher = cut_at(teacher, tokenizer.limit)

    with open_run(setup, options.budget(), has_tokenizer=True) as run:
        if run.result:
            return run.result
        require(
            run.record or not any(run.path.glob("[!.]*")),
            f"{run.path} holds other files; use an empty or a new --out",
        )
        if texts:
            result = _shrink(run, setup, teacher.to(hardware_for(options).device), texts, options)
        else:
            result = _quantise(run, setup, teacher)
        given = {"steps": options.steps or 0, "seconds": 60 * (options.minutes or DEFAULT_MINUTES)}
        finished = run.finish(result | {"budget": given})
        if run.record.get("rest") or not result["steps"]:
            run.remove_checkpoints()
        return finished


def _quantise(run: OpenRun, setup: Setup, teacher: Encoder) -> Result:
    """Saves the original with its int8 graph. Without texts it can be neither timed nor judged."""
    run.update(settings=setup.identity, command=command_line(setup.options))
    world().on_rank_zero(lambda: Shipped(teacher, int8=True).save(run.path))
    summary = f"The original is in {run.path}, in int8. To have it timed and judged, give --data."
    return {
        "summary": summary,
        "met": True,
        "layout": teacher.config.layout,
        "steps": 0,
        "seconds": 0.0,
    }


def _shrink(run: OpenRun, setup: Setup, teacher: Encoder, texts: Texts, options: Shrink) -> Result:
    """Searches, recovers and judges, and saves the fastest model that is within the limit."""
    parts = (texts.task, texts.probe + texts.recovery), (texts.judged_task, texts.judged)
    micro_batch = replace(setup, length=check_rows(parts, to_train=False)).micro_batch()
    runtime, spread = Runtime(teacher, options.model.path, options.int8), _spread(teacher, texts)
    judge = judge_for(Agreement(texts.judged_task, spread), texts.judged, teacher)
    if not any((folder / WEIGHTS).exists() for folder in (_candidate(run, 0), run.path)):
        _note_few_rows(judge, options)
        kept: list[Encoder] = []
        found = world().on_rank_zero(lambda: search(runtime, texts, judge, options, kept.append))
        run.update(settings=setup.identity, command=command_line(options), search=found)
        world().on_rank_zero(lambda: _store(kept, run))
    found = {"widths": whole_shape(teacher.config).widths} | run.record["search"]
    shape, earlier = Shape.of(found), run.record.get("saved", found)
    winner, at, seconds = None, Position(), 0.0
    if shape != whole_shape(teacher.config):
        winner, at, seconds = _recover(run, setup, teacher, shape, texts, spread, micro_batch)

    def in_turn() -> Iterator[tuple[Shape, Encoder]]:
        """Yields the winner, the model of a shorter run, and then the search's slower ones."""
        stored = [(earlier, run.path)]
        stored += [(one, _candidate(run, n)) for n, one in enumerate(found["fallbacks"], 1)]
        yield from [(shape, winner)] if winner else ()
        for one, folder in stored:
            if Shape.of(one) != whole_shape(teacher.config) and (folder / WEIGHTS).exists():
                yield Shape.of(one), _frozen(folder, teacher)

    result = world().on_rank_zero(
        lambda: save_within_limit(in_turn(), found, runtime, judge, options)
    )
    # A winner that is not saved keeps its checkpoints, from which a longer run trains it further.
    is_saved = bool(winner) and Shape.of(result) == shape
    rest = {"position": asdict(replace(at, valid=at.best))} if is_saved else None
    run.update(saved=Shape.of(result).as_record(), rest=rest)
    if result["rejected"]:
        run.forget_probe()
    return result | {"steps": at.step, "seconds": found["seconds"] + seconds + at.seconds}


def _note_few_rows(judge: Judge, options: Shrink) -> None:
    limit = options.drop_limit(bool(judge.score_name))
    if limit and len(judge.rows) < (needed := math.ceil(ROW_POINTS / limit)):
        log.warning(
            f"{len(judge.rows):,} rows are too few to tell whether the drop stays within {limit:g} "
            f"point{'s' * (limit != 1)}. That takes {needed:,} in --test, or five times as many in "
            "--data."
        )


def _candidate(run: OpenRun, number: int) -> Path:
    """Returns the folder of the repaired winner, whose number is 0, or of a slower model."""
    return run.path / CHECKPOINTS / f"candidate-{number}"


def _store(models: list[Encoder], run: OpenRun) -> None:
    for number, model in reversed(list(enumerate(models))):  # the winner marks them as complete
        write_model(model, model.state_dict(), _candidate(run, number))


def _frozen(folder: Path, like: Encoder) -> Encoder:
    return open_model(folder, Encoder).to(like.device).eval().requires_grad_(False)


def _setup(teacher: Encoder, texts: Texts | None, max_length: int, options: Shrink) -> Setup:
    """Returns the run's identity and its recipe."""
    recipe = _recipe(teacher, texts.row_tokens() if texts else max_length, options)
    identity = {
        "source": digest(teacher),
        "data": options.data and fingerprint([options.data]),
        "encoding": options.encoding,
        "test": options.test and fingerprint([options.test]),
        "columns": texts and texts.columns,
        "retrieves": (texts and texts.retrieves) or None,
        "int8": options.int8 or None,
        "max_length": max_length,
        "max_drop": options.max_drop,
        "layout": options.layout,
        "folds": options.folds,
        "drops": options.drops,
        "narrow": options.narrow,
        "speedup": options.speedup,
        "seed": options.seed,
        "recipe": to_plain(recipe),
    }
    return Setup(options, teacher.config, recipe, identity)


def _recipe(teacher: Encoder, row_tokens: float, options: Shrink) -> Recipe:
    """Returns a recipe that suits the texts' length. A resumed run keeps its learning rate."""
    rows = min(max(4, round(TOKENS_A_STEP / row_tokens)), MAX_ROWS_A_STEP)
    rows += -rows % world().size
    head, factor = teacher.encoder_config.task_head(), float(RATE_FACTOR)
    if head and head.task == "classify":  # With one answer a row, a few long rows are noisy.
        factor *= math.sqrt(min(1, (options.batch_size or rows) / MAX_ROWS_A_STEP))
    default = tuning_recipe(teacher.config, options, rows, factor)
    if stored := RunFolder(options.out).identity.get("recipe"):
        default = replace(default, learning_rate=stored["learning_rate"])
    return recipe_for(options, default)


def _spread(teacher: Encoder, texts: Texts) -> float:
    """Returns the deviation of a regressor's outputs, by which a difference in them is measured."""
    if texts.task.columns.task != "regress":
        return 1.0
    outputs = infer_rows(teacher, texts.task, first_rows(texts.task, texts.probe, pieces=100))
    return statistics.pstdev(float(one[0]) for _, logits in outputs for one in logits) or 1.0


def _recover(
    run: OpenRun,
    setup: Setup,
    teacher: Encoder,
    shape: Shape,
    texts: Texts,
    spread: float,
    micro_batch: int,
) -> tuple[Encoder, Position, float]:
    """Distils the original into the search's winner, or into the model that a shorter run saved.

    Returns the model that validates best, the position of training, and the seconds before it.
    """
    options, found, began = setup.options, run.record["search"], time.monotonic()
    folders = _candidate(run, 0), run.path if run.record.get("rest") else run.best, run.path
    start = world().on_rank_zero(lambda: next(one for one in folders if (one / WEIGHTS).exists()))
    budget = options.budget()
    require_seen(start / WEIGHTS)
    student = _frozen(start, teacher)
    torch.manual_seed(options.seed)
    has_pools = any(stage.pool == "attention" for stage in student.config.stages)
    if found["pool"] == "attention" and not has_pools:  # it starts behind the mean, and ends ahead
        student = with_attention_pools(student)
    unfreeze_changed(student, unchanged_visits(teacher.config, *shape))
    valid = texts.probe[: max(16, round(VALID_TOKENS / texts.row_tokens()))]
    agreement, batch_size = Agreement(texts.task, spread), setup.recipe.batch_size
    objective = Distillation(
        student, teacher, agreement, texts.recovery, valid, batch_size, options.seed
    )
    first_loss = world().broadcast(whole_loss(objective.score(_frozen(start, teacher))))
    seconds = world().broadcast(time.monotonic() - began)
    if budget.minutes:
        left = budget.minutes * (1 - LAST_SHARE) - (found["seconds"] + seconds) / 60
        budget = Budget(minutes=max(left, 1e-6))

    at = run.fit(
        objective, setup, budget, micro_batch, f"Recovering on {len(texts.recovery):,} rows"
    )
    if whole_loss(at.best) >= first_loss:
        log.warning("Recovery brought no gain, so the model from before it is kept.")
        run.forget_probe()
        return _frozen(start, teacher), at, seconds
    return _frozen(run.best, teacher), at, seconds
