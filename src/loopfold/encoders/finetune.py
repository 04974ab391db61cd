"""`loopfold finetune`"""

import logging
import math
import random
from dataclasses import replace
from typing import Any

from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result, takes
from loopfold.config.recipe import Budget, Recipe
from loopfold.config.records import override
from loopfold.config.relayout import plans_for, relayout
from loopfold.data.sources import fingerprint
from loopfold.encoders.config import with_decoder, without_decoder
from loopfold.encoders.options import DEFAULT_EPOCHS, TUNING, Finetune
from loopfold.encoders.pair_tokenizer import PairTokenizer, pair_tokenizer_of
from loopfold.encoders.tasks import labelled_task
from loopfold.encoders.tasks.columns import Columns, open_columns, unseen
from loopfold.encoders.tasks.inference import check_rows
from loopfold.encoders.tasks.labelling import Labels, label_key
from loopfold.encoders.tasks.objective import FineTuning, LabelledRows, held_out_count, hold_out
from loopfold.errors import require
from loopfold.interop.load import open_model
from loopfold.models.encoder import Encoder
from loopfold.models.folder import digest
from loopfold.models.relayout import refitted, relaid
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.loop import Position
from loopfold.training.options import RecipeOptions
from loopfold.training.run_folder import RunFolder

log = logging.getLogger(__name__)

READING = 2  # of labels and copies. A run without one took every label and row as written
SMALL_DATA = 10_000  # rows
# Times the width. BERT's matrices start at one small scale, and ours at a larger one.
BERT_RATE, OWN_RATE = 3e-5 * 768, 2e-3 * 128


@takes(Finetune)
def finetune(options: Finetune) -> Result:
    """Trains an encoder on a labelled file in the folder `out`, or resumes the run there."""
    return fit_job(_FineTuningJob(options))


class _FineTuningJob(Job):
    options: Finetune
    saves_tokenizer = True

    def __init__(self, options: Finetune) -> None:
        super().__init__(options)
        # A run that is under way keeps its classes and its training rows.
        stored = RunFolder(options.out).record.get("settings", {"reading": READING})
        self.reading = stored.get("reading")
        literal = self.reading is None
        self.columns = columns = open_columns(
            options.data, options, None, options.task, literal=literal
        )
        self.source = source = open_model(options.model, Encoder)
        tokenizer = pair_tokenizer_of(source, options.model, options.max_length, columns.task)
        head, self.keeps_head = _head(source, columns, tokenizer, options)
        self.config = self.unfolded = _config(
            source, head, self.keeps_head, tokenizer.limit, options
        )
        self.strides = None
        if options.layout is not None:
            self.strides = plans_for(self.unfolded, options.layout)[0]
            self.config = relayout(self.unfolded, self.strides).config
        self.train, self.valid = _splits(columns, head, tokenizer, options, literal)
        rows = len(self.train.rows)
        batch_size = 16 if rows < SMALL_DATA else 32
        self.recipe = self.with_flags(tuning_recipe(self.config, options, batch_size))
        steps = math.ceil((options.epochs or DEFAULT_EPOCHS) * rows / self.recipe.batch_size)
        self.budget = options.budget(Budget(steps=steps))

    def settings(self) -> Result:
        options, columns = self.options, self.columns
        return {
            "source": digest(self.source, without="summary_layers."),  # which no task keeps
            "data": fingerprint([options.data]),
            "encoding": options.encoding,
            "valid": options.valid and fingerprint([options.valid]),
            "columns": [columns.texts, columns.choices, columns.label, columns.file.count],
            "layer_decay": options.layer_decay,
            "reading": self.reading,
        } | super().settings()

    def check(self) -> None:
        self.length = check_rows([self.train, self.valid])

    def largest(self) -> tuple[ModelConfig, int]:
        return self.config, self.length

    def objective(self) -> FineTuning:
        model = refitted(self.source, self.unfolded, self.keeps_head)
        if self.strides is not None:
            model = relaid(model, self.strides)
            for weight in model.parameters():  # blocks that were shared may be so no longer
                weight.data = weight.data.clone()
        model.requires_grad_(True)
        batch_size, options = self.recipe.batch_size, self.options
        return FineTuning(
            model, self.train, self.valid, batch_size, options.seed, options.layer_decay
        )

    def describe(self) -> str:
        rows, held_out = len(self.train.rows), len(self.valid.rows)
        return f"Fine-tuning {self.model_name} on {rows:,} rows, with {held_out:,} held out"

    def result(self, run: RunFolder, objective: Any, at: Position) -> Result:
        self.metrics = tuple(name for name in at.valid if name != "step")
        return {"task": self.columns.task} | super().result(run, objective, at)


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
    bare = source.settings.without_task()
    bare = replace(bare, summary=source.settings.summary) if is_own else bare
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
    """The rows to train on, and those to score, none of which has a copy among the first."""
    rows, others = list(columns.file), columns
    if options.valid:
        others = open_columns(options.valid, options, head, literal=literal)
        held = list(others.file)
    else:
        random.Random(0).shuffle(rows)  # whatever the seed, so that runs can be compared
        count = held_out_count(len(rows))
        rows, held = (rows[count:], rows[:count]) if literal else hold_out(columns, rows)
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


def tuning_recipe(
    config: ModelConfig, options: RecipeOptions, batch_size: int, bert_factor: float = 1
) -> Recipe:
    """For an encoder that has been trained before."""
    rate = bert_factor * BERT_RATE if config.init == "bert" else OWN_RATE
    recipe = replace(TUNING, learning_rate=rate / config.width, batch_size=batch_size)
    return recipe if options.warmup_steps is None else replace(recipe, warmup_share=0)
