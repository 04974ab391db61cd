"""Bytes as text, in a given encoding or a detected one: UTF-8, UTF-16, UTF-32 or Windows-1252.

chardet can be held to these only from version 7, which cannot be installed beside lm-eval. It also
misses short UTF-16, and an accent that comes after the first 200 kB.
"""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, TextIO

from loopfold.errors import LoopfoldError, require

log = logging.getLogger(__name__)

SNIFF_BYTES = 4096
BOM = "\ufeff"

_REMEDY = "save the file as UTF-8, or name its encoding in --encoding"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # those that text does not have
_INVALID_RUN = re.compile("[\udc80-\udcff]+")  # bytes that are not UTF-8, under surrogateescape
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
    valid = western = invalid = in_words = 0
    while block := text.read(1 << 20):
        if not block.isascii():
            good = block.encode("utf-8", "ignore").decode()
            valid += len(good) - len(good.encode("ascii", "ignore"))
            western += len(_WESTERN.findall(good))
            if len(good) < len(block):
                runs = _INVALID_RUN.findall(block)
                invalid += len(block) - len(good)
                in_words += sum(len(run) for run in runs if len(set(run)) > 3)
                first_bad_line = first_bad_line or line + block.count("\n", 0, block.find(runs[0]))
        line += block.count("\n")
    if not invalid:
        return "utf-8"
    # Windows-1252 is valid UTF-8 only by rare accident (ß before a quotation mark). And it has no
    # whole words of non-ASCII letters, as another alphabet's code page does.
    mixed = has_bom or valid > invalid or western * 100 > invalid
    require(
        not mixed and in_words * 4 <= max(invalid, 40),
        f"{path}, line {first_bad_line}: neither UTF-8 nor Windows-1252 throughout; {_REMEDY}",
    )
    _warn_of_guess(path)
    return "cp1252"


@cache  # a file is opened several times
def _warn_of_guess(path: Path) -> None:
    log.warning("%s is read as Windows-1252. If that is wrong, name another in --encoding.", path)
