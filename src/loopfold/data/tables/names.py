"""The names of columns: the usual ones, how to find one, and which row of a table holds them.

Each tuple of usual names is in order of preference.
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import pairwise, product
from statistics import median

from loopfold.data.tables.cells import ALL_GAPS, GAPS, UNKNOWN, looks_numeric
from loopfold.errors import LoopfoldError, require

TEXTS = (
    "text", "sentence", "review", "reviewtext", "content", "body", "comment", "commenttext",
    "tweet", "message", "document", "feedback", "utterance", "phrase", "input", "description",
    "texts", "sentences", "reviews", "comments", "tweets", "messages",
)  # fmt: skip
PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "sent")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    ("text", "textpair"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
LABELS = (
    "label", "labels", "goldlabel", "target", "class", "y", "sentiment", "category", "intent",
    "topic", "quality", "isduplicate", "score", "similarity", "rating", "stars",
)  # fmt: skip
WORDS = ("tokens", "words")
SINGLE_WORDS = ("token", "word")
SENTENCE_KEY = re.compile(r"sent(ence)?(id|idx|index|no|nr|num|number)?")
TAGS = ("tags", "nertags", "labels", "label", "ner", "upos", "postags", "tag", "nertag")
CONTEXTS = ("context", "passage", "paragraph", "article")
PROMPTS = ("question", "query", "goal", "prompt", "premise", "sentence", "text", "ctx")
ANSWERS = ("answers", "answer", "answertext")
CHOICES = ("choices", "options", "endings")
CHOSEN = ("label", "answerkey", "answer", "gold", "correct", "target")
PROBLEMS = (
    "prompt", "question", "problem", "input", "puzzle", "puzzles", "quiz", "quizzes", "maze",
    "source", "text", "prompts", "questions", "problems", "inputs", "src",
)  # fmt: skip
SOLUTIONS = (
    "completion", "answer", "solution", "output", "target", "label", "completions", "answers",
    "solutions", "outputs", "targets", "labels", "tgt",
)  # fmt: skip
NUMBERED_CHOICE = re.compile(r"(choice|option|ending|sol|answer)([0-9]{1,2}|[a-j])")
IDENTIFIER = re.compile(r"(^|[\W_])(id|idx|index|uid|guid|url|filename|unnamed)([\W_0-9]|$)", re.I)

KNOWN = frozenset(
    [*TEXTS, *sum(PAIRS, ()), *LABELS, *WORDS, *TAGS, *CONTEXTS, *ANSWERS, *CHOICES, "id"]
)

MAX_TITLE_ROWS, MAX_FURTHER_HEADERS = 20, 3

_TEXT_NAMES = frozenset([*TEXTS, *PROMPTS, *WORDS, *CONTEXTS, "problem", "source"])
_CODE_NAME = re.compile(r"[^\W_]+(_[^\W_]+)+|[A-Za-z][a-z]+[A-Z][a-z]+")  # as in reviewBody
_DATE_OR_TIME = re.compile(r"\d+[-/.:]\d[-\d/.:+ TZ]*([AP]M)?")
_SURVEY_HEADING = re.compile(r'\{"ImportId":.*|Open-Ended Response')  # Qualtrics and SurveyMonkey

Rows = list[list[str]]


def plain(name: str) -> str:
    """Returns a name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_known_name(cell: str) -> bool:
    """Returns whether the cell is one of the usual names of a column."""
    return len(cell) < 30 and plain(cell) in KNOWN and cell[-1] not in ".!?"


def find_column(names: Sequence[str], wanted: Sequence[str], where: object) -> int | None:
    """Returns the index in `names` of the first of the `wanted` that is there, or None.

    An exact spelling beats one in another case or punctuation. `where` is the file, for messages.
    """
    for name, key in product(wanted, (str, str.casefold, plain)):
        if (target := key(name)) and target in (keys := list(map(key, names))):
            require(
                keys.count(target) == 1,
                f"{where} has several columns {name!r}; rename one, or give its number",
            )
            return keys.index(target)
    return None


def given_column(names: Sequence[str], name: str, where: object) -> int:
    """Returns the index of the column that a user means, by its name or its number from 1."""
    if (found := find_column(names, [name], where)) is not None:
        return found
    if name.isdecimal() and len(name) < 9:
        if f"column {name}" in names:  # without a header, empty columns keep their numbers
            return names.index(f"column {name}")
        if 1 <= int(name) <= len(names):
            return int(name) - 1
    has_header = not all(re.fullmatch(r"column \d+", known) for known in names)
    remedy = "" if has_header else "no header was found, so give --header, or "
    raise no_column(names, name, where, f"{remedy}choose from {', '.join(names)}")


def no_column(names: Sequence[str], name: str, where: object, remedy: str) -> LoopfoldError:
    """Returns the error for a missing column. A similar name, if any, replaces `remedy`."""
    spellings = {plain(known): known for known in names}
    if close := get_close_matches(plain(name), spellings, n=1):
        remedy = f"did you mean {spellings[close[0]]!r}?"
    return LoopfoldError(f"{where} has no column {name!r}; {remedy:.400}")


def count_titles(rows: Rows, width: int) -> int:
    """Returns how many rows stand above a table of `width` columns."""
    for index, (cells, below) in enumerate(pairwise(rows[: MAX_TITLE_ROWS + 1])):
        if _groups_columns(cells, below, rows[index + 2 :]):
            return index + 1
        if any(map(is_known_name, cells)) and (len(cells) > 1 or width == 1):
            return index
        if index == 0 and sum(map(is_known_name, set(below))) > 1:
            return 1  # the upper of two header rows
        short = len(cells) == 1 and width > 2
        if not (short or (len(cells) < width and _has_header(rows[index + 1 :], width))):
            return _above_texts(rows) if width == 1 and index == 0 else index
    return min(len(rows) - 1, MAX_TITLE_ROWS)


def _groups_columns(upper: list[str], lower: list[str], rows: Rows) -> bool:
    """Returns whether `upper` names groups of the columns in `lower`, as merged cells do."""
    shared = any(name == other for name, other in zip(upper, lower, strict=False))
    return shared and "" in upper[1:] and all(lower) and names_numbers(lower, rows)


def _above_texts(rows: Rows) -> int:
    """Counts the title or the comments above a single column, if that has a usual name."""
    comments = next((index for index, cells in enumerate(rows) if cells[0][:1] != "#"), 0)
    return max(1, comments) if plain(rows[max(1, comments)][0]) in TEXTS else 0


def names_texts(cell: str) -> bool:
    """Returns whether the first line of a list of texts is its name, and not a one-word text."""
    if plain(cell) in _TEXT_NAMES and cell[-1] not in ".!?":
        return True
    parts = re.findall("[A-Z]?[a-z]+", cell) if _CODE_NAME.fullmatch(cell) else []
    return bool(parts) and ("_" in cell or any(part.lower() in _TEXT_NAMES for part in parts))


def find_named(rows: Rows, first: int, width: int, expected: Sequence[str]) -> int | None:
    """Returns the row at or near `first` that has one of the `expected` names, if any has."""
    wanted = {plain(name) for name in expected if not name.isdecimal()} - {""}
    near = range(min(len(rows), first + 1 + MAX_FURTHER_HEADERS))
    for index in [first, *(index for index in near if len(rows[index]) >= width)]:
        if not wanted.isdisjoint(map(plain, rows[index])):
            return index
    return None


def count_further_headers(names: list[str], rows: Rows) -> int:
    """Counts the first `rows` that describe the columns again, as a survey's questions do."""
    if len(names) < 2 or any(map(looks_numeric, names)):
        return 0
    for count in range(min(MAX_FURTHER_HEADERS, len(rows) - 1), 0, -1):
        further, below = rows[:count], rows[count : count + 30]
        if any(map(_SURVEY_HEADING.fullmatch, further[-1])) or all(
            _describes(cells, names, below) for cells in further
        ):
            return count
    return 0


def _describes(cells: list[str], names: list[str], rows: Rows) -> bool:
    """Returns whether no cell could be a value of its column, and two look like headings."""
    signs = set()
    for index, (cell, name) in enumerate(zip(cells, names, strict=False)):
        below = [row[index] for row in rows if index < len(row) and row[index].lower() not in GAPS]
        if cell.lower() in ALL_GAPS | UNKNOWN or not below:
            continue
        if cell in below or _is_amount(cell):
            return False
        is_worded = not any(map(str.isdigit, cell[:2]))
        above_amounts = is_worded and 2 * sum(map(_is_amount, below)) > len(below)
        above_classes = cell.endswith("?") and 2 * len(set(below)) <= len(below)
        if above_amounts or above_classes or plain(cell) == plain(name) or is_known_name(cell):
            signs.add(cell)
    return len(signs) > 1


def _is_amount(cell: str) -> bool:
    return looks_numeric(cell) or bool(_DATE_OR_TIME.fullmatch(cell))


def _has_header(rows: Rows, width: int) -> bool:
    """Returns whether the first row of full width is a header."""
    at = next((index for index, cells in enumerate(rows) if len(cells) >= width), 0)
    return is_header(rows[at], rows[at + 1 :])


def is_header(first: list[str], rows: Rows) -> bool:
    """Returns whether `first` names the columns of the `rows` below it."""
    if (shown := _shows_header(first, rows)) is not None:
        return shown
    # Judge by length: a name has up to three words, or one word above a single column.
    columns, most = _columns(first, rows), 3 if len(first) > 1 else 1
    short = all(len(name.split()) <= most and name[-1] not in ".!" for name, _ in columns)
    return short and (len(first) > 1 or any(_words(below) > 1 for _, below in columns))


def _shows_header(first: list[str], rows: Rows) -> bool | None:
    """Returns whether numbers, repeats or usual names show a header. None if none tells."""
    numbers = first if first[0] else first[1:]  # pandas writes 0, 1, ... after its unnamed index
    if len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]:
        return len(numbers) > 2 or not all(looks_numeric(cell) for row in rows for cell in row)
    if names_numbers(first, rows):
        return True
    columns = _columns(first, rows)
    if any(name in below or looks_numeric(name) for name, below in columns):
        repeated = sum(name in below for name, below in columns)
        return sum(map(is_known_name, first)) > repeated
    return any(map(is_known_name, first)) or None


def is_in_doubt(first: list[str], rows: Rows) -> bool:
    """Returns whether `first`, which has several cells, could as well be a header as a row."""
    columns = _columns(first, rows)
    are_short = [_words(below) >= 3 * len(name.split()) for name, below in columns]
    if all(are_short) or (any(are_short) and all(map(str.islower, first))):
        return False
    has_classes = any(4 * len(set(below)) <= len(below) for _, below in columns)
    return _shows_header(first, rows) is None and is_header(first, rows) and not has_classes


def names_numbers(first: list[str], rows: Rows) -> bool:
    """Returns whether `first` has a word above a column of numbers."""
    columns = _columns(first, rows)
    return any(_is_numeric(below) and not looks_numeric(name) for name, below in columns)


def _columns(first: list[str], rows: Rows) -> list[tuple[str, list[str]]]:
    """Pairs each cell of `first` with the cells below it, and leaves out the gaps."""
    rows = [cells for cells in rows if cells != first]
    return [
        (name, [row[i] for row in rows if i < len(row) and row[i].lower() not in GAPS])
        for i, name in enumerate(first)
        if name.lower() not in GAPS
    ]


def _words(cells: list[str]) -> float:
    return median(len(cell.split()) for cell in cells) if cells else 0


def _is_numeric(cells: list[str]) -> bool:
    return bool(cells) and sum(map(looks_numeric, cells)) >= 0.9 * len(cells)
