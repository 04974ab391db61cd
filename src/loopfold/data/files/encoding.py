"""How a file's bytes are text: UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from loopfold.errors import LoopfoldError, require

SNIFF_BYTES = 4096

_MARKS = (  # UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NEVER_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_INVALID = re.compile("[\udc80-\udcff]")  # how surrogateescape writes a byte that is not UTF-8
_TELLTALE = re.compile("[\xa0-\xff\u2010-\u2026]")  # UTF-8 that no accident spells
_INVALID_RUN = re.compile("[\udc80-\udcff]{4,}")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero bytes of its spaces, which fall on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 64):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        if not _NEVER_IN_TEXT.search(head.decode(encoding, "replace")):
            return encoding
    return None


def is_binary(head: bytes) -> bool:
    if _wide_encoding(head):
        return False
    controls = len(_NEVER_IN_TEXT.findall(head.decode("latin-1")))
    return head.startswith(b"%PDF-") or controls > max(1, len(head) // 100)


@contextmanager
def decoded(opener: Callable[[], AbstractContextManager[BinaryIO]], path: Path) -> Iterator[TextIO]:
    """The text, without a byte-order mark and with every line ending in a bare line feed."""
    with opener() as file:
        encoding = _detect(file, path)
    with opener() as file, io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeError:
            raise LoopfoldError(
                f"{path} looks like {encoding} but is not, or is cut off; save it as UTF-8"
            ) from None


def _detect(file: BinaryIO, path: Path) -> str:
    """Reads the whole file, because its first accent may come at the very end."""
    block = file.read(SNIFF_BYTES)
    require(not is_binary(block), f"{path} is not a text file; give text, JSON Lines or Parquet")
    if wide := _wide_encoding(block):
        return wide
    marked = block.startswith(codecs.BOM_UTF8)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, first_bad_line = 1, 0
    valid = telltale = invalid = in_words = 0
    while True:
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            good = text.encode("utf-8", "ignore").decode()
            valid += len(good) - len(good.encode("ascii", "ignore"))
            telltale += len(_TELLTALE.findall(good))
            if len(good) < len(text) and (first := _INVALID.search(text)):
                invalid += len(text) - len(good)
                in_words += sum(len(run) for run in _INVALID_RUN.findall(text) if len(set(run)) > 3)
                first_bad_line = first_bad_line or line + text.count("\n", 0, first.start())
        line += text.count("\n")
        if not block:
            break
        block = file.read(1 << 20)
    if not invalid:
        return "utf-8-sig"
    # Windows-1252 passes for UTF-8 only by accident (ß before a quotation mark), and Western text
    # has no whole words of accented letters, as text in another alphabet's code page does.
    mixed = marked or valid > invalid or telltale * 100 > invalid
    if mixed or in_words * 4 > max(invalid, 40):
        raise LoopfoldError(
            f"{path}, line {first_bad_line}: this is neither UTF-8 nor Windows-1252 throughout; "
            "save the file as UTF-8"
        )
    return "cp1252"
