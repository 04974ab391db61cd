"""The schemes in which tags mark entities: IO, IOB, IOE, BIOES, BILOU and BMES."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from loopfold.errors import require


class Mark(NamedTuple):
    begins: bool
    ends: bool


# The letter before the entity's kind, as in B-PER.
MARKS = {
    "B": Mark(begins=True, ends=False),
    **dict.fromkeys("IM", Mark(begins=False, ends=False)),
    **dict.fromkeys("EL", Mark(begins=False, ends=True)),
    **dict.fromkeys("SU", Mark(begins=True, ends=True)),
}
OUTSIDE = ("O", "o")

_TAG = re.compile(rf"([{''.join(MARKS)}])(?:[-_](.+))?", re.IGNORECASE)
_OF_ANY_SCHEME = re.compile(r"[A-Z][-_.:/].+|.+[-_.:/][A-Z]", re.IGNORECASE)


def is_entity_tag(tag: str) -> bool:
    return tag in OUTSIDE or bool(_TAG.fullmatch(tag))


def marks_entities(tags: Collection[str]) -> bool:
    """Whether some are like B-PER, or all are bare, like B and I. Parts of speech are neither."""
    if any(len(tag) > 1 and is_entity_tag(tag) for tag in tags):
        return True
    return all(map(is_entity_tag, tags)) and any(tag.upper() in "BI" for tag in tags)


def require_known_scheme(tags: Collection[str], where: object) -> None:
    """Refuses tags that seem to mark entities, but not all in a way that is known."""
    marked = sum(bool(_OF_ANY_SCHEME.fullmatch(tag)) for tag in tags)
    is_scheme = 2 * marked >= len(tags) or (marked and any(tag in OUTSIDE for tag in tags))
    unknown = ", ".join(repr(tag) for tag in tags if not is_entity_tag(tag))
    require(
        not (is_scheme and unknown),
        f"{where}: no known scheme has the tags {unknown:.200}; write O outside an entity, and "
        f"within one a tag such as B-PER, which begins with one of {', '.join(MARKS)}",
    )


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's start, stop and kind. As in conlleval, a stray I- tag begins an entity."""
    found: list[tuple[int, int, str]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        if not (match := _TAG.fullmatch(tag)):
            open_kind = None
            continue
        mark, kind = MARKS[match[1].upper()], match[2] or ""
        start = index if mark.begins or kind != open_kind else found.pop()[0]
        found.append((start, index + 1, kind))
        open_kind = None if mark.ends else kind
    return found
