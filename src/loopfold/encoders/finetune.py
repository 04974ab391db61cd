"""`loopfold finetune`: trains an encoder for the task of a labelled file."""

import logging
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from loopfold.command import takes
from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import override
from loopfold.config.relayout import plans_for, relayout, with_decoder, without_decoder
from loopfold.data.sources import fingerprint
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import DEFAULT_EPOCHS, TUNING, Finetune
from loopfold.encoders.pair_tokenizer import PairTokenizer, tokenizer_for
from loopfold.encoders.tasks import labelled_task
from loopfold.encoders.tasks.columns import Columns, input_key, open_columns, unseen
from loopfold.encoders.tasks.labelling import Labels, label_key
from loopfold.encoders.tasks.objective import FineTuning, LabelledRows
from loopfold.encoders.tasks.task import check_rows
from loopfold.errors import require
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest
from loopfold.models.relayout import refitted, relaid
from loopfold.report.result import RunResult
from loopfold.training.fit import open_run, outcome
from loopfold.training.options import RecipeOptions
from loopfold.training.run_folder import RunFolder
from loopfold.training.setup import Setup, identity_of, recipe_for, reject_pass_loss

log = logging.getLogger(__name__)

SMALL_DATA = 10_000  # rows
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 1000
FEW_TEXTS = 10  # a file that is mostly copies holds out this many texts, up to a fifth
# Learning rates times the width. BERT's matrices start at a small scale, and ours at a larger one.
BERT_RATE, OWN_RATE = 3e-5 * 768, 2e-3 * 128


@takes(Finetune)
def finetune(options: Finetune) -> RunResult:
    """Trains an encoder on a labelled file in the folder `out`, or resumes the run there.

    The result has the `task`, the run's sizes, and the best model's held-out scores.
    """
    # A run that takes its labels and rows as they are written keeps doing so when it resumes.
    literal = RunFolder(options.out).identity.get("literal", False)
    columns = open_columns(options.data, options, None, options.task, literal=literal)
    source = open_model(options.model, Encoder, to_rebuild=True)
    tokenizer = tokenizer_for(
        source.config, source.tokenizer_json, options.model, options.max_length, columns.task
    )
    head, keeps_head = _head(source, columns, tokenizer, options)
    config = unfolded = _config(source, head, keeps_head, tokenizer.limit, options)
    strides = None if options.layout is None else plans_for(unfolded, options.layout)[0]
    if strides is not None:
        config = relayout(unfolded, strides).config
    reject_pass_loss(config)

    train, valid = _splits(columns, head, tokenizer, options, literal)
    rows = len(train.rows)
    recipe = recipe_for(options, tuning_recipe(config, options, 16 if rows < SMALL_DATA else 32))
    steps = math.ceil((options.epochs or DEFAULT_EPOCHS) * rows / recipe.batch_size)
    budget = options.budget(Budget(steps=steps))
    identity = {
        "source": digest(source, without="summary_layers."),  # which no task keeps
        "data": fingerprint([options.data]),
        "encoding": options.encoding,
        "valid": options.valid and fingerprint([options.valid]),
        "columns": [columns.texts, columns.choices, columns.label, columns.file.count],
        "layer_decay": options.layer_decay,
        "literal": literal,
    }
    setup = Setup(options, config, recipe, identity | identity_of(options, config, recipe))

    with open_run(setup, budget, has_tokenizer=True) as run:
        if run.result:
            return run.result
        micro_batch = replace(setup, length=check_rows([train, valid])).micro_batch()

        torch.manual_seed(options.seed)
        model = refitted(source, unfolded, keeps_head)
        if strides is not None:
            model = relaid(model, strides)
            for weight in model.parameters():  # blocks that were shared may be so no longer
                weight.data = weight.data.clone()
        model.requires_grad_(True)
        objective = FineTuning(
            model, train, valid, recipe.batch_size, options.seed, options.layer_decay
        )

        title = (
            f"Fine-tuning {setup.model_name} on {rows:,} rows, with {len(valid.rows):,} held out"
        )
        at = run.fit(objective, setup, budget, micro_batch, title)
        return run.finish({"task": columns.task} | outcome(objective, at))


def _head(
    source: Encoder, columns: Columns, tokenizer: PairTokenizer, options: Finetune
) -> tuple[Head, bool]:
    """Returns the head, and whether it is the model's own, which is kept if it suits the file."""
    learned = labelled_task(columns, None, tokenizer).learn_head()
    head, old = Head(task=columns.task, dropout=0.1, **learned), source.encoder_config.head  # type: ignore[arg-type]
    head = head if head.per_token else replace(head, activation="tanh")
    known = Labels(old.labels if old else ()).by_name
    if (
        old
        and old.task == head.task != "regress"
        and old.multi_label >= head.multi_label
        and all(label_key(n) in known for n in head.labels)
    ):
        log.info("The model's own head is trained further.")
        kept = replace(old, texts=head.texts, abstains=head.abstains)
        return override(kept, dropout=options.dropout), True
    if head.labels:
        log.info("Labels: %.300s", ", ".join(head.labels))
    return override(head, dropout=options.dropout), False


def _config(
    source: Encoder, head: Head, is_own: bool, max_length: int, options: Finetune
) -> ModelConfig:
    """Returns the source's config with the head, and with a decoder only if that needs one."""
    bare = source.encoder_config.without_task()
    bare = replace(bare, summary=source.encoder_config.summary) if is_own else bare
    config = replace(source.config, encoder=bare)
    if head.per_token or options.decoder:
        config = with_decoder(config)
        if config.layout != source.config.layout:
            log.warning("%s has no decoder, so it gets a new, untrained one.", options.model)
    else:
        config = without_decoder(config)
    return replace(
        config,
        encoder=replace(bare, head=head, max_length=max_length),
        stages=tuple(override(stage, dropout=options.dropout) for stage in config.stages),
    )


def _splits(
    columns: Columns, head: Head, tokenizer: PairTokenizer, options: Finetune, literal: bool
) -> tuple[LabelledRows, LabelledRows]:
    """Returns the rows to train on, and the rows to score, which have no copy among those."""
    rows, others = list(columns.file), columns
    if options.valid:
        others = open_columns(options.valid, options, head, literal=literal)
        held = list(others.file)
    else:
        random.Random(0).shuffle(rows)  # whatever the seed, so that runs can be compared
        count = _held_out_count(len(rows))
        rows, held = (rows[count:], rows[:count]) if literal else _hold_out(columns, rows)
        require(rows, f"{options.data} has one text, so none can be held out; give more")
    new = unseen(others, held, columns, rows) if options.valid or literal else held
    if not new:
        problem = f"every held-out row of {others.file.path} has a copy in the training data"
        require(literal, f"{problem}; give other rows, or leave out --valid")
        log.warning("This run's scores are too high: %s. Train in another --out.", problem)
    elif copies := len(held) - len(new):
        log.info("%s held-out rows repeat the training data, and are not scored.", f"{copies:,}")
    return (
        LabelledRows(labelled_task(columns, head, tokenizer), rows),
        LabelledRows(labelled_task(others, head, tokenizer), new or held),
    )


def _held_out_count(size: int) -> int:
    """Returns how many of this many rows are held out for validation."""
    return max(1, min(int(size * HELD_OUT_SHARE), MAX_HELD_OUT))


def _hold_out(columns: Columns, rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Returns the rows to train on, and the held-out ones: the first texts, with their copies.

    A text with so many copies that it would decide the score is trained on.
    """
    keys = [input_key(columns, row) for row in rows]
    sizes, most = Counter(keys), _held_out_count(len(rows))
    fitting = [key for key, size in sizes.items() if size <= most]
    count = max(_held_out_count(len(sizes)), min(most // 2, len(sizes) // 5, FEW_TEXTS))
    first = fitting[:count] or [min(sizes, key=sizes.__getitem__)]
    totals = accumulate(sizes[key] for key in first)
    held = set(first[: max(1, sum(total <= MAX_HELD_OUT for total in totals))])
    return (
        [row for row, key in zip(rows, keys, strict=True) if key not in held],
        [row for row, key in zip(rows, keys, strict=True) if key in held],
    )


def tuning_recipe(
    config: ModelConfig, options: RecipeOptions, batch_size: int, bert_factor: float = 1
) -> Recipe:
    """Returns the default recipe for an encoder that has been trained before."""
    rate = bert_factor * BERT_RATE if config.init == "bert" else OWN_RATE
    recipe = replace(TUNING, learning_rate=rate / config.width, batch_size=batch_size)
    return recipe if options.warmup_steps is None else replace(recipe, warmup_share=0)
