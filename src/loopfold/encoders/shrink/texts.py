"""Splits the texts of `shrink` into three separate parts: to train on, to probe and to judge."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

from loopfold.config.encoder import Head
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.shrink.agreement import Ranking
from loopfold.encoders.tasks import any_task, labelled_task
from loopfold.encoders.tasks.columns import (
    ColumnOverrides,
    Columns,
    find_columns,
    has_labels,
    open_rows,
    unseen,
)
from loopfold.encoders.tasks.task import LabelledTask, Task
from loopfold.encoders.tasks.texts import EmbedEach
from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

MIN_TEXTS, MIN_JUDGED = 100, 40
JUDGED_SHARE, MAX_JUDGED, MAX_JUDGED_CHARACTERS = 0.2, 1000, 400_000
PROBE_SHARE, MAX_PROBE = 0.15, 600
QUERY, PASSAGE = 0, 1  # a pair's texts
MIN_DIFFERENT = 20  # queries or passages, below which pairs are only compared one by one
PASSAGES_TO_LEARN, PASSAGES_TO_JUDGE, MAX_JUDGED_QUERIES = 4, 20, 200
MAX_POOL = 20_000  # passages among which rivals are sought

Group = list[Row]  # rows that stay together


class Texts(NamedTuple):
    """Holds the three parts. The judged rows have their own task, as their file may differ."""

    task: Task
    recovery: list[Row]  # to train on
    probe: list[Row]  # for the search, and to validate recovery
    judged_task: Task
    judged: list[Row]
    columns: list[list[int] | int | None]  # of the texts, and of the label
    retrieves: bool  # whether the rows are queries with their passages

    def row_tokens(self) -> float:
        """Returns the mean number of tokens in a row."""
        return fmean(example.tokens for example in self.task.examples(self.probe))


def split_texts(
    options: Shrink, head: Head | None, tokenizer: PairTokenizer, may_retrieve: bool
) -> Texts:
    """Splits by a hash of the text alone, so that every seed and order judges the same rows.

    If it `may_retrieve`, pairs that look like queries and passages are judged by retrieval.
    """
    assert options.data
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


def first_rows(task: Task, rows: list[Row], pieces: int) -> list[Row]:
    """Returns as many of the first rows as make about this many input sequences."""
    return rows[: math.ceil(pieces / len(task.examples(rows[:1])[0].pieces))]


def _shared_text(
    columns: Columns, judged: Columns, head: Head | None, rows: list[Row]
) -> int | None:
    """For an embedder or a reranker, returns which text of a pair no two parts may share."""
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
    """Returns about this many rows from the first groups, and the groups that are left."""
    count = sum(total <= rows for total in accumulate(map(len, groups)))
    count = min(max(2, count), len(groups) // 2)
    return list(chain(*groups[:count])), groups[count:]


def _to_rank(texts: Texts, is_held_out: bool) -> Texts:
    """Regroups each part's pairs into queries with their passages, for a reranker."""

    def ranking(task: Task, rows: list[Row], size: int | None) -> tuple[Ranking, list[Row]]:
        columns, is_grouped = task.columns, _repeats_queries(task.columns, rows)
        size = size or (len(rows) if is_grouped else PASSAGES_TO_JUDGE)
        label = None if is_grouped and columns.label is None else 2  # a place in a group's row
        own = Ranking(Columns(columns.file, "regress", [0], [1], label), task.head, task.tokenizer)
        return own, _queries(task, rows, size, is_grouped)

    task, recovery = ranking(texts.task, texts.recovery, PASSAGES_TO_LEARN)
    _, probe = ranking(texts.task, texts.probe, PASSAGES_TO_LEARN)
    judged_task, judged = ranking(texts.judged_task, texts.judged, None)
    judged = judged[:: -(-len(judged) // MAX_JUDGED_QUERIES)] if is_held_out else judged
    return Texts(task, recovery, probe, judged_task, judged, texts.columns, True)


def _queries(task: Task, rows: Sequence[Row], size: int, is_grouped: bool) -> list[Row]:
    """Returns rows of a query and about `size` passages: its own, or its one with rivals."""
    pairs = [tuple(task.text(row, column) for column in task.columns.texts) for row in rows]
    if not is_grouped:
        return [
            Row(row.place, [query, [passage, *rivals], [1] + [0] * len(rivals)])
            for row, (query, passage), rivals in zip(
                rows, pairs, _rivals(task, pairs, size - 1), strict=True
            )
        ]
    by_query = defaultdict(list)
    labelled = task if isinstance(task, LabelledTask) and task.columns.label is not None else None
    for row, (query, passage) in zip(rows, pairs, strict=True):
        relevance = labelled.gold(row) if labelled else None
        by_query[query].append((row.place, passage, relevance))
    found = []
    for query, own in by_query.items():
        parts = max(1, len(own) // size)
        for at in range(parts):
            places, passages, relevances = zip(*own[at::parts], strict=True)
            found.append(Row(places[0], [query, list(passages), list(relevances)]))
    return found


def _rivals(task: Task, pairs: Sequence[tuple[str, ...]], count: int) -> list[list[str]]:
    """Finds the other passages that share most words with each query, as a search engine would."""
    pool = list(dict.fromkeys(passage for _, passage in pairs))[:MAX_POOL]
    require(len(pool) > 1, f"{task.columns.file.path} has too few different passages to rank")
    words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|\S")
    index = NearestNeighbors(metric="cosine").fit(words.fit_transform(pool))
    queries = words.transform([query for query, _ in pairs])
    nearest = index.kneighbors(queries, min(count + 1, len(pool)), return_distance=False)
    return [
        [pool[at] for at in row if pool[at] != own][:count]
        for row, (_, own) in zip(nearest, pairs, strict=True)
    ]


def _require_enough(path: Path, found: int, least: int) -> None:
    require(
        found >= least,
        f"{path} has {found} different texts of its own, too few to judge by; give at least "
        f"{least}, and better some thousands",
    )


def _columns(
    path: Path, options: Shrink, head: Head | None, tokenizer: PairTokenizer, labels: bool
) -> tuple[Columns, list[Row]]:
    """Finds a file's columns, with its `labels` if they are wanted and are all the model's.

    The rows that the file marks as unlabelled are returned apart: they serve only for recovery.
    """
    file, overrides = open_rows(path, options, labelled=True), ColumnOverrides.of(options)
    columns = every = find_columns(file, overrides, head, labelled=False)
    require(head or not options.target, f"{options.model} has no task, so it takes no --target")
    if labels and head and has_labels(file, overrides, head):
        try:
            labelled = find_columns(file, overrides, head, labelled=True)
            labelled_task(labelled, head, tokenizer).check_labels()
            columns = labelled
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
