"""The texts of a `shrink`, in three parts that share none."""

import hashlib
import logging
from collections import defaultdict
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

from loopfold.config.encoder import Head
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.shrink.agreement import Ranking, groups
from loopfold.encoders.tasks import any_task, labelled_task
from loopfold.encoders.tasks.columns import (
    Columns,
    find_columns,
    has_labels,
    open_rows,
    overrides_of,
    unseen,
)
from loopfold.encoders.tasks.task import Task
from loopfold.encoders.tasks.texts import EmbedEach
from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

MIN_TEXTS, MIN_JUDGED = 100, 40
JUDGED_SHARE, MAX_JUDGED, MAX_JUDGED_CHARACTERS = 0.2, 1000, 400_000
PROBE_SHARE, MAX_PROBE = 0.15, 600
QUERY, PASSAGE = 0, 1  # a pair's texts
MIN_DIFFERENT = 20  # queries or passages, below which pairs are only compared one by one
PASSAGES_TO_LEARN, PASSAGES_TO_JUDGE, MAX_JUDGED_QUERIES = 4, 20, 200

Group = list[Row]  # rows that stay together


class Texts(NamedTuple):
    task: Task
    recovery: list[Row]
    probe: list[Row]  # for the search, and to validate recovery
    judged_task: Task
    judged: list[Row]
    columns: list[list[int] | int | None]  # of the texts, and of the label
    retrieves: bool  # whether the rows are queries with their passages


def split_texts(
    options: Shrink, head: Head | None, tokenizer: PairTokenizer, may_retrieve: bool
) -> Texts:
    """By a hash of the text alone, so that another seed or order of rows judges the same ones."""
    columns, unlabelled = _columns(options.data, options, head, tokenizer, options.test is None)
    others = columns
    distinct = _by_text(columns)
    if options.test is not None:
        others, _ = _columns(options.test, options, head, tokenizer, labels=True)
        _require_enough(options.test, len(apart := _by_text(others)), MIN_JUDGED)
        distinct = {key: row for key, row in distinct.items() if key not in apart}
    _require_enough(options.data, len(distinct), MIN_TEXTS)
    rows = [distinct[key] for key in sorted(distinct)]
    shared = _shared_text(columns, others, head, rows) if may_retrieve else None
    rest = [[row] for row in rows] if shared is None else _grouped(rows, columns.texts[shared])
    if options.test is None:
        judged, rest = _taken(rest, _judged_count(columns, rows))
    else:
        judged = list(others.file)
    probe, rest = _taken(rest, min(max(20, int(PROBE_SHARE * sum(map(len, rest)))), MAX_PROBE))
    task, judged_task = (any_task(own, head, tokenizer) for own in (columns, others))
    named: list[list[int] | int | None] = [columns.texts, others.label]
    # A text in another case or spacing has another hash, and is a copy all the same.
    probe = unseen(columns, probe, others, judged)
    recovery = unseen(columns, [*chain(*rest), *unlabelled], others, judged)
    recovery = unseen(columns, recovery, columns, probe)
    require(probe and recovery, f"{options.data} has too few different texts; give more")
    texts = Texts(task, recovery, probe, judged_task, judged, named, shared is not None)
    if shared is None:
        return texts
    log.info("The pairs are taken for queries and their passages.")
    if head is None:
        task, judged_task = (EmbedEach(own, None, tokenizer) for own in (columns, others))
        return texts._replace(task=task, judged_task=judged_task)
    return _to_rank(texts, is_held_out=options.test is None)


def _shared_text(
    columns: Columns, judged: Columns, head: Head | None, rows: list[Row]
) -> int | None:
    """For an embedder or a reranker, the text of a pair that no two parts may share."""
    if len(columns.texts) != 2 or len(judged.texts) != 2 or (head and head.task != "regress"):
        return None
    shared = PASSAGE
    if head and _repeats_queries(columns, rows):
        shared = QUERY
    elif head and (judged.label is not None or (head.mean, head.deviation) != (0, 1)):
        return None  # it predicts an amount, such as a similarity
    return shared if len(_grouped(rows, columns.texts[shared])) >= MIN_DIFFERENT else None


def _repeats_queries(columns: Columns, rows: list[Row]) -> bool:
    return len(rows) >= 2 * len(_grouped(rows, columns.texts[QUERY]))


def _grouped(rows: list[Row], column: int) -> list[Group]:
    found = defaultdict(list)
    for row in rows:
        found[_hash(str(row.cells[column]))].append(row)
    return [found[key] for key in sorted(found)]


def _taken(groups: list[Group], rows: int) -> tuple[list[Row], list[Group]]:
    """About so many rows from the first groups, and the groups that are left."""
    count = sum(total <= rows for total in accumulate(map(len, groups)))
    count = min(max(2, count), len(groups) // 2)
    return list(chain(*groups[:count])), groups[count:]


def _to_rank(texts: Texts, is_held_out: bool) -> Texts:
    def ranking(task: Task, rows: list[Row], size: int | None) -> tuple[Ranking, list[Row]]:
        columns, is_grouped = task.columns, _repeats_queries(task.columns, rows)
        size = size or (len(rows) if is_grouped else PASSAGES_TO_JUDGE)
        label = None if is_grouped and columns.label is None else 2  # a place in a group's row
        own = Ranking(Columns(columns.file, "regress", [0], [1], label), task.head, task.tokenizer)
        return own, groups(task, rows, size, is_grouped)

    task, recovery = ranking(texts.task, texts.recovery, PASSAGES_TO_LEARN)
    _, probe = ranking(texts.task, texts.probe, PASSAGES_TO_LEARN)
    judged_task, judged = ranking(texts.judged_task, texts.judged, None)
    judged = judged[:: -(-len(judged) // MAX_JUDGED_QUERIES)] if is_held_out else judged
    return Texts(task, recovery, probe, judged_task, judged, texts.columns, True)


def _require_enough(path: Path, found: int, least: int) -> None:
    require(
        found >= least,
        f"{path} has {found} different texts of its own, too few to judge by; give at least "
        f"{least}, and better some thousands",
    )


def _columns(
    path: Path, options: Shrink, head: Head | None, tokenizer: PairTokenizer, labels: bool
) -> tuple[Columns, list[Row]]:
    """With the labels, if they are wanted, and the file has some that are all the model's.

    The rows that the file marks as unlabelled come apart, since they serve only for recovery.
    """
    file, overrides = open_rows(path, options, labelled=True), overrides_of(options)
    columns = every = find_columns(file, overrides, head, labelled=False)
    require(head or not options.target, f"{options.model} has no task, so it takes no --target")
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
    if columns.file.count == every.file.count:
        return columns, []
    return columns, unseen(every, list(every.file), columns, list(columns.file))


def _text(columns: Columns, row: Row) -> str:
    return " ".join(str([row.cells[at] for at in columns.texts + columns.choices]).split())


def _hash(text: str) -> bytes:
    return hashlib.sha256(" ".join(text.split()).encode()).digest()


def _by_text(columns: Columns) -> dict[bytes, Row]:
    return {_hash(_text(columns, row)): row for row in columns.file}


def _judged_count(columns: Columns, rows: list[Row]) -> int:
    count = min(int(JUDGED_SHARE * len(rows)), MAX_JUDGED)
    characters = sum(len(_text(columns, row)) for row in rows[:count])
    return max(MIN_JUDGED, min(count, count * MAX_JUDGED_CHARACTERS // characters))
