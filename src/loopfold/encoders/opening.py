"""Opens an encoder's tokenizer and its labelled files."""

import logging
from pathlib import Path

from loopfold.config.encoder import Head, TaskKind
from loopfold.data.tables.grid import Hints
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.options import ColumnOptions
from loopfold.encoders.pair_tokenizer import PairTokenizer, tokenizer_for
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, find_columns
from loopfold.interop.load import tokenizer_json_of
from loopfold.models.encoder import Encoder

log = logging.getLogger(__name__)


def pair_tokenizer_of(
    model: Encoder, folder: Path, max_length: int | None, task: str
) -> PairTokenizer:
    return tokenizer_for(model.config, tokenizer_json_of(model, folder), folder, max_length, task)


def overrides_of(options: ColumnOptions) -> ColumnOverrides:
    """The columns that the options name."""
    first, *more = options.target or [""]
    return ColumnOverrides(None, options.text, first or None, options.choices, tuple(more))


def open_rows(path: Path, options: ColumnOptions, labelled: bool) -> RowFile:
    """A file's rows. Those that need no labels are all kept, since each is to get an answer."""
    named = [*options.text, *options.choices, *(options.target or ())]
    return RowFile(path, options.header, options.encoding, hints=Hints(named, asked=not labelled))


def open_columns(
    path: Path,
    options: ColumnOptions,
    head: Head | None,
    task: TaskKind | None = None,
    labelled: bool = True,
    literal: bool = False,
) -> Columns:
    overrides = overrides_of(options)._replace(task=task, literal=literal)
    columns = find_columns(open_rows(path, options, labelled), overrides, head, labelled)
    log.info("%s.", columns)
    return columns
