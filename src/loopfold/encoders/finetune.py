"""`loopfold finetune`"""

import logging
import math
import random
from dataclasses import replace

import torch

from loopfold.config.cost import cost
from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.options import RecipeOptions, Result, takes
from loopfold.config.overrides import override
from loopfold.config.presets.funnel import with_decoder, without_decoder
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import to_plain
from loopfold.data.files.sources import fingerprint
from loopfold.encoders.options import Finetune
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.refit import refitted, relaid
from loopfold.encoders.relayout import plans_for, relayout
from loopfold.encoders.tasks.cells import Labels, label_key
from loopfold.encoders.tasks.objective import FineTuning, Part
from loopfold.encoders.tasks.roles import Columns
from loopfold.encoders.tasks.running import check_rows, labelled_task
from loopfold.errors import require
from loopfold.interop.opening import as_encoder, open_columns, open_model, pair_tokenizer_of
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER, digest
from loopfold.training import fit
from loopfold.training.run_folder import RunFolder
from loopfold.training.update import Updater

log = logging.getLogger(__name__)

DEFAULT_EPOCHS = 3
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 1000
SMALL_DATA = 10_000  # rows
# Times the width. BERT's matrices start at one small scale, and ours at a larger one.
BERT_RATE, OWN_RATE = 3e-5 * 768, 2e-3 * 128


@takes(Finetune)
def finetune(options: Finetune) -> Result:
    """Trains an encoder on a labelled file in the folder `out`, or resumes the run there."""
    hardware = fit.hardware_of(options)
    columns = open_columns(options.data, options, None, options.task)
    source = as_encoder(open_model(options.model, "cpu", None), options.model)
    tokenizer = pair_tokenizer_of(source, options.model, options.max_length, columns.task)
    head, keeps_head = _head(source, columns, tokenizer, options)
    unfolded = _config(source, head, tokenizer.limit, options)
    plan = None if options.layout is None else plans_for(unfolded, options.layout)[0]
    config = unfolded if plan is None else relayout(unfolded, plan).config
    train, valid = _parts(columns, head, tokenizer, options)
    recipe, budget = _recipe_and_budget(config, len(train.rows), options)
    settings = {
        "source": digest(source),
        "data": fingerprint([options.data]),
        "valid": options.valid and fingerprint([options.valid]),
        "columns": [columns.texts, columns.choices, columns.label, columns.file.count],
        "seed": options.seed,
        "layer_decay": options.layer_decay,
        "recipe": to_plain(recipe),
        "model": to_plain(config),
    }
    if result := fit.earlier_result(RunFolder.open(options.out, settings), budget, TOKENIZER):
        return result
    rows = fit.micro_batch(config, check_rows([train, valid]), options, hardware)

    with RunFolder.claim(options.out, settings) as run:
        torch.manual_seed(options.seed)
        model = refitted(source, unfolded, keeps_head)
        if plan is not None:
            model = relaid(model, plan)
            for weight in model.parameters():  # blocks that were shared may be so no longer
                weight.data = weight.data.clone()
        model.requires_grad_(True)
        model.trunk.recompute = options.recompute
        log.info(
            "Fine-tuning %s (%s parameters) on %s rows, with %s held out: %s.",
            *(config.layout, f"{cost(config).parameters:,}", f"{len(train.rows):,}"),
            *(f"{len(valid.rows):,}", fit.describe(hardware)),
        )
        objective = FineTuning(
            model, train, valid, recipe.batch_size, options.seed, options.layer_decay
        )
        run.update(settings=settings)
        at = fit.train(Updater(objective, recipe, hardware, rows, budget), run, budget, options)
        metrics = [name for name in at.valid if name != "step"]
        return fit.record_result(run, config, at, *metrics, task=head.task)


def _head(
    source: Encoder, columns: Columns, tokenizer: PairTokenizer, options: Finetune
) -> tuple[Head, bool]:
    """A new head, or the model's own if it is for the same task and knows every label by name."""
    learned = labelled_task(columns, None, tokenizer).learn_head()
    head, old = Head(task=columns.task, dropout=0.1, **learned), source.settings.head  # type: ignore[arg-type]
    head = head if head.per_token else replace(head, activation="tanh")
    known = Labels(old.labels if old else ()).by_name
    if (
        old
        and old.task == head.task != "regress"
        and all(label_key(n) in known for n in head.labels)
    ):
        log.info("The model's own head is trained further.")
        kept = replace(old, texts=head.texts, abstains=head.abstains)
        return override(kept, dropout=options.dropout), True
    if head.labels:
        log.info("Labels: %.300s", ", ".join(head.labels))
    return override(head, dropout=options.dropout), False


def _config(source: Encoder, head: Head, max_length: int, options: Finetune) -> ModelConfig:
    bare = replace(source.settings, head=None, summary="first", unit_summary=False)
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


def _parts(
    columns: Columns, head: Head, tokenizer: PairTokenizer, options: Finetune
) -> tuple[Part, Part]:
    task, rows = labelled_task(columns, head, tokenizer), list(columns.file)
    if options.valid:
        others = open_columns(options.valid, options, head)
        return Part(task, rows), Part(labelled_task(others, head, tokenizer), list(others.file))
    require(len(rows) > 1, f"{options.data} has one row, so none can be held out; give more")
    random.Random(0).shuffle(rows)  # whatever the seed, so that runs can be compared
    held = max(1, min(int(len(rows) * HELD_OUT_SHARE), MAX_HELD_OUT))
    return Part(task, rows[held:]), Part(task, rows[:held])


def default_recipe(
    config: ModelConfig, options: RecipeOptions, batch_size: int, bert_factor: float = 1
) -> Recipe:
    """For an encoder that has been trained before."""
    rate = bert_factor * BERT_RATE if config.init == "bert" else OWN_RATE
    return Recipe(
        optimizer="adamw",
        learning_rate=rate / config.width,
        weight_decay=0.01,
        epsilon=1e-6,
        batch_size=batch_size,
        warmup_steps=0,
        warmup_share=0.1 * (options.warmup_steps is None),
        decay_share=0.9,
        final_share=0.0,
    )


def _recipe_and_budget(config: ModelConfig, rows: int, options: Finetune) -> tuple[Recipe, Budget]:
    default = default_recipe(config, options, 16 if rows < SMALL_DATA else 32)
    recipe = fit.with_flags(default, options)
    steps = math.ceil((options.epochs or DEFAULT_EPOCHS) * rows / recipe.batch_size)
    return recipe, fit.budget_of(options, Budget(steps=steps))
