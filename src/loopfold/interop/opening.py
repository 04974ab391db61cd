"""Opens a model, its tokenizer and its labelled files for the jobs that run it."""

import logging
import os
from pathlib import Path

from loopfold.config.encoder import Head, TaskKind
from loopfold.config.options import ColumnOptions
from loopfold.config.schedule import LoopsOrAuto, loop_counts
from loopfold.data.files.rows import RowFile
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks.answering import WINDOW
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, find_columns
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.hardware import Hardware
from loopfold.icl.learner import Learner
from loopfold.interop.loading import load
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER, Model
from loopfold.models.language import LanguageModel
from loopfold.tabular.learner import TableLearner

log = logging.getLogger(__name__)

SHIPPED_LEARNER = Path(__file__).parents[1] / "tabular" / "weights"
_KINDS = {
    LanguageModel: "a language model",
    Encoder: "an encoder",
    Learner: "an in-context learner",
    TableLearner: "a table learner",
}


def open_model(folder: Path, device: str, loops: LoopsOrAuto) -> Model:
    model = load(folder).to(Hardware.choose(device).device)
    require(
        loops is None or loop_counts(model.config, None if loops == "auto" else loops),
        f"--loops needs a stage with x, and the layout {model.config.layout!r} has none",
    )
    return model


def open_table_learner(folder: str | os.PathLike[str] | None, loops: int | None) -> TableLearner:
    model = open_model(Path(folder or SHIPPED_LEARNER), "cpu", loops and int(loops))
    if not isinstance(model, TableLearner):
        raise LoopfoldError(f"{folder} is {_KINDS[type(model)]}; give a folder from train table")
    return model


def as_language_model(model: Model, folder: Path) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        raise LoopfoldError(f"{folder} is {_KINDS[type(model)]}; give a language model")
    return model


def with_tokenizer(opened: Model, folder: Path) -> tuple[LanguageModel, Tokenizer]:
    model = as_language_model(opened, folder)
    text, end = _tokenizer_json(model, folder), model.config.end_token
    tokenizer = Tokenizer.from_json(text, folder / TOKENIZER, end)
    require_fit(tokenizer, model, folder / TOKENIZER)
    return model, tokenizer


def as_encoder(model: Model, folder: Path) -> Encoder:
    if not isinstance(model, Encoder):
        kind = _KINDS[type(model)]
        raise LoopfoldError(f"{folder} is {kind}; give an encoder, as from train mlm or the hub")
    return model


def pair_tokenizer_of(
    model: Encoder, folder: Path, max_length: int | None, task: str
) -> PairTokenizer:
    config = model.config
    if config.learned_positions:
        require_range(f"for {folder}, max_length", max_length, 1, config.context)
    head, stored = model.settings.head, model.settings.max_length
    usual = stored or config.context
    if task == "answer" and not (stored and head and head.task == task):
        usual = min(WINDOW, config.context)
    limit = max_length or usual
    tokenizer = PairTokenizer(_tokenizer_json(model, folder), folder / TOKENIZER, limit)
    require_fit(tokenizer, model, folder / TOKENIZER)
    return tokenizer


def _tokenizer_json(model: LanguageModel | Encoder, folder: Path) -> str:
    if model.tokenizer_json is None:
        raise LoopfoldError(
            f"{folder} has no {TOKENIZER}, so it takes only ids; put its tokenizer there"
        )
    return model.tokenizer_json


def require_fit(
    tokenizer: Tokenizer | PairTokenizer, model: LanguageModel | Encoder, source: object
) -> None:
    require(
        tokenizer.size <= model.config.vocab_size,
        f"{source} has {tokenizer.size:,} tokens with its end token, and the model only "
        f"{model.config.vocab_size:,}; use the tokenizer that it was trained with",
    )


def open_columns(
    path: Path,
    options: ColumnOptions,
    head: Head | None,
    task: TaskKind | None = None,
    labelled: bool = True,
) -> Columns:
    overrides = ColumnOverrides(task, options.text, options.target, options.choices)
    columns = find_columns(RowFile(path, options.header), overrides, head, labelled)
    log.info("%s.", columns)
    return columns
