"""What people call the columns of labelled text. Of two that a file has, the earlier wins."""

import re

TEXTS = (
    *("text", "sentence", "review", "reviewtext", "content", "body", "comment", "commenttext"),
    *("tweet", "message", "document", "feedback", "utterance", "phrase", "input", "description"),
    *("texts", "sentences", "reviews", "comments", "tweets", "messages"),
)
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
    *("label", "labels", "goldlabel", "target", "class", "y", "sentiment", "category", "intent"),
    *("topic", "quality", "isduplicate", "score", "similarity", "rating", "stars"),
)
WORDS = ("tokens", "words")
TAGS = ("tags", "nertags", "labels", "label", "ner", "upos", "postags")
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
