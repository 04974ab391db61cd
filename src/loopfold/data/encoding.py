"""Bytes as text, in a given encoding, in a form of Unicode, or in Windows-1252.

The forms of Unicode show in their bytes. For any other file chardet names the code page. Only
Windows-1252 is read on its word, since it confuses the others with their near relatives.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO

from loopfold.errors import LoopfoldError, require

SNIFF_BYTES = 4096
BOM = "\ufeff"
SAMPLED_WORDS, SAMPLED_BYTES = 1000, 8192
NEARLY_AS_LIKELY, NO_OPINION = 0.85, 0.1  # a share of chardet's best confidence, and a confidence

_REMEDY = "save the file as UTF-8, or name its encoding in --encoding"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # those that text does not have
_INVALID = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, under surrogateescape
_WORD = re.compile(rb"[\x40-\xff]+")  # the second byte of an East Asian character may be ASCII
_HIGH_PAIR = re.compile(rb"[\x80-\xff]{2}")
_WESTERN = re.compile("[\xa0-\xff\u2010-\u2026]")  # accents, dashes and quotation marks


def _wide_encoding(head: bytes) -> str | None:
    # UTF-32's byte-order mark begins with UTF-16's, so it is tried first.
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        if head.startswith(BOM.encode(encoding)):
            return encoding
    # Without a mark, UTF-16 shows in its zero bytes: nearly all are at even offsets, or at odd.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 64):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        if not _CONTROL.search(head.decode(encoding, "replace")):
            return encoding
    return None


def is_binary(head: bytes, encoding: str | None = None) -> bool:
    text = head.decode(encoding or _wide_encoding(head) or "latin-1", "replace")
    return head.startswith(b"%PDF-") or len(_CONTROL.findall(text)) > max(1, len(head) // 100)


@contextmanager
def decoded(
    opener: Callable[[], AbstractContextManager[BinaryIO]], path: Path, encoding: str | None = None
) -> Iterator[TextIO]:
    """The text, without a byte-order mark and with every line ending in a bare line feed."""
    try:
        b" ".decode(encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        raise LoopfoldError(
            f"--encoding {encoding!r:.40} is unknown; give a name such as utf-8, cp1251 or gbk"
        ) from None
    with opener() as file:
        head = file.read(SNIFF_BYTES)
    remedy = "check --encoding" if encoding else "give text, JSON Lines or Parquet"
    require(not is_binary(head, encoding), f"{path} is not a text file; {remedy}")
    encoding = encoding or _wide_encoding(head)
    if encoding is None:
        with opener() as file, io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
            encoding = _narrow_encoding(text, path, has_bom=head.startswith(BOM.encode()))
    with opener() as file, io.TextIOWrapper(file, encoding) as text:
        try:
            if head.decode(encoding, "replace").startswith(BOM):
                text.read(1)
            yield text
        except UnicodeError:
            raise LoopfoldError(f"{path} is not {encoding}, or is cut off; {_REMEDY}") from None


def _narrow_encoding(text: TextIO, path: Path, has_bom: bool) -> str:
    """UTF-8 or Windows-1252. Reads the whole file, since its first accent may be at the end."""
    line, first_bad_line = 1, 0
    valid = western = invalid = 0
    words: dict[bytes, None] = {}  # only those beyond ASCII, which the rest would outvote
    while block := text.read(1 << 20):
        if not block.isascii():
            good = block.encode("utf-8", "ignore").decode()
            valid += len(good) - len(good.encode("ascii", "ignore"))
            western += len(_WESTERN.findall(good))
            if len(good) < len(block) and (bad := _INVALID.search(block)):
                invalid += len(block) - len(good)
                first_bad_line = first_bad_line or line + block.count("\n", 0, bad.start())
                if len(words) < SAMPLED_WORDS:
                    words |= _telling_words(block.encode("utf-8", "surrogateescape"))
        line += block.count("\n")
    if not invalid:
        return "utf-8"
    # A code page is valid UTF-8 only by accident, as ß is before a quotation mark.
    where = f"{path}, line {first_bad_line}"
    is_mixed = has_bom or valid > invalid
    guess = None if is_mixed else _code_page(b" ".join(words)[:SAMPLED_BYTES])
    require(
        guess in (None, "cp1252"),
        f"{where} is not UTF-8, and its encoding is in doubt; {_REMEDY}"
        + (f": try --encoding {guess}, or cp1252 for a Western language" if guess else ""),
    )
    require(
        guess and western * 100 <= invalid,
        f"{where}: neither UTF-8 nor another encoding throughout; {_REMEDY}",
    )
    return "cp1252"


def _telling_words(data: bytes) -> dict[bytes, None]:
    """The different words beyond ASCII. A lone sign, such as £ or a dash, tells no language."""
    lines = b" ".join(line for line in data.splitlines() if not line.isascii())
    words = dict.fromkeys(_WORD.findall(lines))
    return {word: None for word in words if not word.isascii() and len(set(word)) > 1}


@lru_cache(maxsize=16)  # a file is opened several times
def _code_page(words: bytes) -> str:
    """The likeliest one, which is cp1252 if that is nearly as likely, or "" if there is none."""
    import chardet  # slow to import, and not needed for Unicode

    western, rival, likeliest = 0.0, "", 0.0
    for found in chardet.detect_all(words + b" ", ignore_threshold=True):
        name, confidence = (found["encoding"] or "utf-8").lower(), found["confidence"]
        if words.decode(name, "replace") == words.decode("cp1252", "ignore"):
            western = max(western, confidence)
        elif confidence > likeliest and name != "utf-8":
            rival, likeliest = name, confidence
    if max(western, likeliest) < NO_OPINION:  # units such as m² are no words, but stand in ASCII
        return rival if _HIGH_PAIR.search(words) else "cp1252"
    return "cp1252" if western >= NEARLY_AS_LIKELY * likeliest else rival
