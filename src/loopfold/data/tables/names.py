"""The usual names of columns, in order of preference, and how to find a column by name."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product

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
NUMBERED_CHOICE = re.compile(r"(choice|option|ending|sol|answer)([0-9]{1,2}|[a-j])")
IDENTIFIER = re.compile(r"(^|[\W_])(id|idx|index|uid|guid|url|filename|unnamed)([\W_0-9]|$)", re.I)

KNOWN = frozenset(
    [*TEXTS, *sum(PAIRS, ()), *LABELS, *WORDS, *TAGS, *CONTEXTS, *ANSWERS, *CHOICES, "id"]
)


def plain(name: str) -> str:
    """Without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_known_name(cell: str) -> bool:
    return len(cell) < 30 and plain(cell) in KNOWN and cell[-1] not in ".!?"


def find_column(names: Sequence[str], wanted: Sequence[str], where: object) -> int | None:
    """The first of `wanted` among `names`: as spelled, or else in any case and punctuation."""
    for name, key in product(wanted, (str, str.casefold, plain)):
        if (target := key(name)) and target in (keys := list(map(key, names))):
            require(
                keys.count(target) == 1,
                f"{where} has several columns {name!r}; rename one, or give its number",
            )
            return keys.index(target)
    return None


def given_column(names: Sequence[str], name: str, where: object) -> int:
    """The column that a user means, by its name or by its number from 1."""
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
    """The error, which suggests a similar name in place of `remedy` if there is one."""
    spellings = {plain(known): known for known in names}
    if close := get_close_matches(plain(name), spellings, n=1):
        remedy = f"did you mean {spellings[close[0]]!r}?"
    return LoopfoldError(f"{where} has no column {name!r}; {remedy:.400}")
