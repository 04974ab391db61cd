"""The texts of a `shrink`, in three parts that share none."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from loopfold.config.encoder import Head
from loopfold.data.files.rows import Row, RowFile
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks.roles import ColumnOverrides, Columns, find_columns, has_labels
from loopfold.encoders.tasks.running import any_task, labelled_task
from loopfold.encoders.tasks.task import Task
from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

MIN_TEXTS, MIN_JUDGED = 100, 40
JUDGED_SHARE, MAX_JUDGED, MAX_JUDGED_CHARACTERS = 0.2, 1000, 400_000
PROBE_SHARE, MAX_PROBE = 0.15, 600


class Texts(NamedTuple):
    task: Task
    recovery: list[Row]
    probe: list[Row]  # for the search, and to validate recovery
    judged_task: Task
    judged: list[Row]


def split_texts(options: Shrink, head: Head | None, tokenizer: PairTokenizer) -> Texts:
    """By a hash of the text alone, so that another seed or order of rows judges the same ones."""
    columns = _columns(options.data, options, head, tokenizer, labels=options.test is None)
    distinct = _by_text(columns)
    if options.test is not None:
        others = _columns(options.test, options, head, tokenizer, labels=True)
        _require_enough(options.test, len(apart := _by_text(others)), MIN_JUDGED)
        distinct = {key: row for key, row in distinct.items() if key not in apart}
    _require_enough(options.data, len(distinct), MIN_TEXTS)
    rows = [distinct[key] for key in sorted(distinct)]
    if options.test is None:
        count = _judged_count(columns, rows)
        others, judged, rows = columns, rows[:count], rows[count:]
    else:
        judged = list(others.file)
    count = min(max(20, int(PROBE_SHARE * len(rows))), MAX_PROBE)
    task, judged_task = (any_task(own, head, tokenizer) for own in (columns, others))
    return Texts(task, rows[count:], rows[:count], judged_task, judged)


def _require_enough(path: Path, found: int, least: int) -> None:
    require(
        found >= least,
        f"{path} has {found} different texts of its own, too few to judge by; give at least "
        f"{least}, and better some thousands",
    )


def _columns(
    path: Path, options: Shrink, head: Head | None, tokenizer: PairTokenizer, labels: bool
) -> Columns:
    """With the labels, if they are wanted, and the file has some that are all the model's."""
    file = RowFile(path, options.header, options.encoding)
    overrides = ColumnOverrides(text=options.text, choices=options.choices)
    columns = find_columns(file, overrides, head, labelled=False)
    require(head or not options.target, f"{options.model} has no task, so it takes no --target")
    overrides = overrides._replace(label=options.target)
    if labels and head and has_labels(file, overrides, head):
        try:
            task = labelled_task(
                find_columns(file, overrides, head, labelled=True), head, tokenizer
            )
            for row in task.columns.file:
                task.gold(row)
            columns = task.columns
        except LoopfoldError as error:
            if options.target:
                raise
            log.warning("The labels are left out: %s.", error)
    log.info("%s.", columns)
    return columns


def _text(columns: Columns, row: Row) -> str:
    return " ".join(str([row.cells[at] for at in columns.texts + columns.choices]).split())


def _by_text(columns: Columns) -> dict[bytes, Row]:
    return {hashlib.sha256(_text(columns, row).encode()).digest(): row for row in columns.file}


def _judged_count(columns: Columns, rows: list[Row]) -> int:
    count = min(int(JUDGED_SHARE * len(rows)), MAX_JUDGED)
    characters = sum(len(_text(columns, row)) for row in rows[:count])
    return max(MIN_JUDGED, min(count, count * MAX_JUDGED_CHARACTERS // characters))
