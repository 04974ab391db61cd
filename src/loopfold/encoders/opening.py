"""Opens an encoder's tokenizer and its labelled files."""

import logging
from pathlib import Path

from loopfold.config.encoder import Head, TaskKind
from loopfold.data.files.rows import RowFile
from loopfold.encoders.options import ColumnOptions
from loopfold.encoders.pair_tokenizer import PairTokenizer, tokenizer_for
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, find_columns
from loopfold.interop.opening import tokenizer_json_of
from loopfold.models.encoder import Encoder

log = logging.getLogger(__name__)


def pair_tokenizer_of(
    model: Encoder, folder: Path, max_length: int | None, task: str
) -> PairTokenizer:
    return tokenizer_for(model.config, tokenizer_json_of(model, folder), folder, max_length, task)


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
