"""Opens an encoder's tokenizer and its labelled files."""

import logging
from pathlib import Path

from loopfold.config.encoder import Head, TaskKind
from loopfold.data.files.rows import RowFile
from loopfold.encoders.options import ColumnOptions
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks.answering import WINDOW
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, find_columns
from loopfold.errors import require_range
from loopfold.interop.opening import require_vocabulary, tokenizer_json_of
from loopfold.models.encoder import Encoder
from loopfold.models.folder import TOKENIZER

log = logging.getLogger(__name__)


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
    prefix = model.settings.text_prefix if task == "embed" else None
    text = tokenizer_json_of(model, folder)
    tokenizer = PairTokenizer(text, folder / TOKENIZER, limit, prefix or "")
    require_vocabulary(model, tokenizer.size, folder / TOKENIZER)
    return tokenizer


def open_columns(
    path: Path,
    options: ColumnOptions,
    head: Head | None,
    task: TaskKind | None = None,
    labelled: bool = True,
) -> Columns:
    overrides = ColumnOverrides(task, options.text, options.target, options.choices)
    columns = find_columns(
        RowFile(path, options.header, options.encoding), overrides, head, labelled
    )
    log.info("%s.", columns)
    return columns
