"""`loopfold shrink`: searches for a faster layout, fits it to the original, and judges it."""

import logging
import statistics
import time
from dataclasses import asdict, replace
from functools import partial

import torch

from loopfold.command import takes
from loopfold.config.options import Result
from loopfold.config.recipe import Budget
from loopfold.config.records import to_plain
from loopfold.config.relayout import own_plan, plans_for
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.sources import fingerprint
from loopfold.encoders.finetune import tuning_recipe
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.distillation import Distillation, unfreeze_changed, whole_loss
from loopfold.encoders.shrink.judge import judge
from loopfold.encoders.shrink.runtime import Runtime
from loopfold.encoders.shrink.search import all_plans, search
from loopfold.encoders.shrink.texts import Texts, first_rows, split_texts
from loopfold.encoders.tasks.columns import task_name
from loopfold.encoders.tasks.inference import infer_rows
from loopfold.encoders.tasks.task import check_rows
from loopfold.errors import require, require_extra
from loopfold.interop.export.onnx import MODULES
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest, write_model
from loopfold.models.relayout import relaid, with_attention_pools
from loopfold.models.stored import WEIGHTS
from loopfold.report.result import RunResult
from loopfold.training.distributed.group import world
from loopfold.training.fit import OpenRun, open_run
from loopfold.training.run_folder import RunFolder
from loopfold.training.setup import Setup, command_line, hardware_for, recipe_for, reject_pass_loss

log = logging.getLogger(__name__)

LAST_SHARE = 0.03  # of the minutes, for the last validation and save
TOKENS_A_STEP, VALID_TOKENS = 768, 4096
# Over a BERT's rate in fine-tuning, since a teacher's outputs are less noisy than labels.
RATE_FACTOR = 2


@takes(Shrink)
def shrink(options: Shrink) -> RunResult:
    """Writes a faster encoder to the folder `out`, or resumes the run that is there.

    It searches for a layout, trains that to answer as the original does, and judges it on rows
    that it has not seen. The result has the `speedup`, the `drop`, and whether the goal is `met`.
    """
    if options.int8:
        require_extra("onnx", "--int8", *MODULES)
    teacher = open_model(options.model, Encoder, to_rebuild=True)
    config = teacher.config
    if options.layout is None:
        plans = all_plans(config, options.folds, options.drops)
    else:
        plans = plans_for(config, options.layout)
    reject_pass_loss(config)
    head = teacher.encoder_config.task_head()
    tokenizer = tokenizer_for(
        config, teacher.tokenizer_json, options.model, options.max_length, task_name(head)
    )
    # A run that compares pairs one by one keeps doing so when it resumes, on the same rows.
    may_retrieve = bool(RunFolder(options.out).identity.get("retrieves", True))
    texts = split_texts(options, head, tokenizer, may_retrieve)
    setup = _setup(teacher, texts, options)
    runtime = Runtime(teacher.to(hardware_for(options).device), options.model.path, options.int8)

    with open_run(setup, options.budget(), has_tokenizer=True) as run:
        if run.result:
            return run.result
        require(
            run.record or not any(run.path.glob("[!.]*")),
            f"{run.path} holds other files; use an empty or a new --out",
        )
        parts = (texts.task, texts.probe + texts.recovery), (texts.judged_task, texts.judged)
        micro_batch = replace(setup, length=check_rows(parts, to_train=False)).micro_batch()
        spread = _spread(teacher, texts)

        found = run.record.get("search") or world().on_rank_zero(
            lambda: search(runtime, texts, plans, spread, options)
        )
        run.update(settings=setup.identity, command=command_line(options), search=found)

        plan, scores = tuple(found["plan"]), dict[str, float]()
        if plan == own_plan(config):
            student, steps, seconds = relaid(teacher, plan, tokenizer.limit), 0, 0.0
        else:
            student, scores, steps, seconds = _recover(
                run, setup, teacher, texts, spread, micro_batch
            )
        if not scores:
            run.forget_probe()
        world().on_rank_zero(lambda: write_model(student, student.state_dict(), run.path))

        verdict = world().on_rank_zero(
            lambda: judge(student, scores, found, runtime, texts, spread, options)
        )
        given = {"steps": options.steps or 0, "seconds": 60 * (options.minutes or DEFAULT_MINUTES)}
        spent = {"steps": steps, "seconds": found["seconds"] + seconds, "budget": given}
        result = run.finish(verdict | spent)
        run.remove_checkpoints()
        return result


def _setup(teacher: Encoder, texts: Texts, options: Shrink) -> Setup:
    """Returns the run's identity, and a recipe whose batch size suits the texts' length."""
    config, rows = teacher.config, min(max(4, round(TOKENS_A_STEP / texts.row_tokens())), 64)
    rows += -rows % world().size
    recipe = recipe_for(options, tuning_recipe(config, options, rows, RATE_FACTOR))
    identity = {
        "source": digest(teacher),
        "data": fingerprint([options.data]),
        "encoding": options.encoding,
        "test": options.test and fingerprint([options.test]),
        "columns": texts.columns,
        "retrieves": texts.retrieves or None,
        "int8": options.int8 or None,
        "max_length": texts.task.tokenizer.limit,
        "max_drop": options.max_drop,
        "layout": options.layout,
        "folds": options.folds,
        "drops": options.drops,
        "speedup": options.goal_speedup,
        "seed": options.seed,
        "recipe": to_plain(recipe),
    }
    return Setup(options, config, recipe, identity)


def _spread(teacher: Encoder, texts: Texts) -> float:
    """Returns the deviation of a regressor's outputs, by which a difference in them is measured."""
    if texts.task.columns.task != "regress":
        return 1.0
    outputs = infer_rows(teacher, texts.task, first_rows(texts.task, texts.probe, pieces=100))
    return statistics.pstdev(float(one[0]) for _, logits in outputs for one in logits) or 1.0


def _recover(
    run: OpenRun, setup: Setup, teacher: Encoder, texts: Texts, spread: float, micro_batch: int
) -> tuple[Encoder, Result, int, float]:
    """Distils the original into the chosen layout.

    Returns the model to keep, its held-out scores, and the steps and seconds spent. The scores
    are empty if the untrained model is kept.
    """
    options, found = setup.options, run.record["search"]
    plan, budget = tuple(found["plan"]), options.budget()
    untrained = partial(relaid, teacher, plan, texts.task.tokenizer.limit)
    torch.manual_seed(options.seed)
    student, began = untrained(), time.monotonic()
    if found["pool"] == "attention":  # it starts behind the mean, and ends ahead
        student = with_attention_pools(student)
    unfreeze_changed(student, teacher, plan)
    valid = texts.probe[: max(16, round(VALID_TOKENS / texts.row_tokens()))]
    agreement, batch_size = Agreement(texts.task, spread), setup.recipe.batch_size
    objective = Distillation(
        student, teacher, agreement, texts.recovery, valid, batch_size, options.seed
    )
    untrained_loss = world().broadcast(whole_loss(objective.score(untrained())))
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
        best = open_model(run.path, Encoder).to(teacher.device)
        return best, at.best, at.step, seconds + at.seconds
    log.warning("Recovery brought no gain, so the untrained layout is kept.")
    return untrained(), {}, at.step, seconds + at.seconds
