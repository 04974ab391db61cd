"""How a problem's text stands for symbols: as words or characters, in a sequence or in a grid."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple, Self

from loopfold.config.model import Problems, Unit
from loopfold.errors import LoopfoldError, require
from loopfold.reasoning.files import Text, Written

log = logging.getLogger(__name__)

MAX_WORDS = 100  # with more, such as whole numbers, the symbols are characters
JUDGED = 2000  # problems, from which the notation is inferred
VISIBLE_SPACE = "␣"  # stands for a space within a word that a list gives
# With so many aligned answers, one that is not aligned is taken for a mistake.
MOST_OF_GRIDS, MOST_OF_SEQUENCES = 0.5, 0.9  # the second with spaces as cells, or with one size
MANY = 0.25  # With so many, the user is told which row keeps the answers from being aligned.

Shape = tuple[int, int]  # rows and columns


class Problem(NamedTuple):
    """A problem in its plain form: one space between two words, and a line end between rows."""

    prompt: str
    answer: str  # empty if it is unknown
    place: str  # where it came from, for messages


class Notation(NamedTuple):
    """Reads problems as they are written. The fields are those of `Problems`."""

    unit: Unit
    aligned: bool = False
    spaces: bool = False
    is_grid: bool = False
    grid: tuple[int, ...] = ()

    @classmethod
    def of(cls, problems: Problems) -> Self:
        return cls._make(getattr(problems, name) for name in cls._fields)

    @property
    def between(self) -> str:
        """What stands between two symbols of a row."""
        return " " if self.unit == "words" else ""

    def split(self, text: str) -> list[str]:
        """Returns the symbols of a plain text, row after row."""
        return text.split() if self.unit == "words" else list(text.replace("\n", ""))

    def rows(self, text: str) -> list[list[str]]:
        """Returns the symbols of a plain text by rows. A sequence has one."""
        return [self.split(line) for line in text.split("\n")]

    def shape(self, text: str) -> Shape:
        """Returns the rows and the columns of a plain text."""
        return text.count("\n") + 1, len(self.split(text.partition("\n")[0]))

    def length(self, text: str) -> int:
        """Returns the number of a sequence's symbols, or the longer side of a grid."""
        return max(self.shape(text))

    def joined(self, symbols: Sequence[str], columns: int | None = None) -> str:
        """Returns the plain text of symbols, in rows of so many columns if that is given."""
        starts = range(0, len(symbols), columns or max(1, len(symbols)))
        return "\n".join(self.between.join(symbols[n : n + starts.step]) for n in starts)

    def like(self, answer: str, prompt: Text) -> str:
        """Returns a plain answer on one line, if its prompt was written on one."""
        return answer if _has_rows(prompt) else answer.replace("\n", self.between)

    def read(self, written: Written) -> Problem:
        """Returns a problem's plain form, and refuses one of the wrong shape."""
        place = written.place
        prompt, answer = self._rows(written.prompt), self._rows(written.answer)
        require(any(prompt), f"{place}: the prompt is empty")
        columns = self._columns(prompt, place) if self.is_grid else None
        asked, given = ([symbol for row in rows for symbol in row] for rows in (prompt, answer))
        if self.aligned and given:
            fits = len(answer) == 1 or {len(row) for row in answer} == {columns}
            wanted = f"{len(asked) // columns}x{columns} cells" if columns else f"{len(asked)}"
            require(
                fits and len(given) == len(asked),
                f"{place}: the answer has {_size(answer)}, and its prompt {wanted}; the other "
                "answers have a symbol for each of their prompt's",
            )
        return Problem(self.joined(asked, columns), self.joined(given, columns), place)

    def _rows(self, text: Text) -> list[list[str]]:
        if not isinstance(text, str):
            rows = [row if isinstance(row, list) else [row] for row in text]
            rows = rows if self.is_grid and _has_rows(text) else [list(chain(*rows))]
            if self.unit == "words" and self.spaces:
                return [[_as_word(symbol) for symbol in row] for row in rows]
            text = "\n".join(("" if self.aligned else " ").join(row) for row in rows)
            text = "\n".join(map(" ".join, rows)) if self.unit == "words" else text
        text = unicodedata.normalize("NFC", text)
        lines = text.strip("\r\n").splitlines() if self.is_grid else [text.strip("\r\n")]
        if self.spaces and self.unit == "characters":
            return [list(re.sub(r"\s", " ", line)) for line in lines]
        rows = [self.split(" ".join(line.split())) for line in lines]
        return [row for row in rows if row]

    def _columns(self, rows: list[list[str]], place: str) -> int:
        """Returns the columns of a grid, which `grid` gives if it is written on one line."""
        if len(rows) == 1 and self.grid:
            (height, width), cells = self.grid, len(rows[0])
            require(
                cells == height * width,
                f"{place}: the prompt has {cells:,} cells, and a grid of {height}x{width} has "
                f"{height * width:,}; mend it, or give its shape in --grid",
            )
            return width
        lengths = [len(row) for row in rows]
        usual = max(set(lengths), key=lambda length: (lengths.count(length), length))
        for number, length in enumerate(lengths, 1):
            require(
                length == usual,
                f"{place}: the grid is ragged, with {length} cells in its row {number} and "
                f"{usual} in others",
            )
        return usual


def infer_notation(
    written: Sequence[Written], unit: Unit | None, grid: tuple[int, ...], aligned: bool | None
) -> Notation:
    """Returns the notation of the problems. The other arguments are the user's, if given."""
    some = written[:: max(1, len(written) // JUDGED)]
    are_lists = not any(isinstance(one.prompt, str) for one in some)
    short = Notation(unit or ("words" if are_lists else _unit_of(written)), spaces=are_lists)
    short = short._replace(spaces=are_lists and short.unit == "words")
    if aligned is False:
        return short
    is_grid = bool(grid) or fmean(_has_rows(one.prompt) for one in some) > MOST_OF_GRIDS
    plain = short._replace(aligned=True, is_grid=is_grid, grid=grid)
    if is_grid and not (unit or are_lists):
        plain = plain._replace(unit=_unit_of(some, by_line=True))
    readings = [plain]  # of two that fit as well, the first is taken
    if unit != "words" and not are_lists and any(" " in one.prompt for one in some):
        spaced = plain._replace(unit="characters", spaces=True)
        readings = [plain, spaced] if plain.unit == "words" else [spaced, plain]
    shares = {reading: _share_read(reading, some) for reading in readings}
    best = max(readings, key=shares.__getitem__)
    if grid and not shares[best]:  # the error is then about the answers, if any prompt fits
        prompts = [one._replace(answer="") for one in some]
        return max(readings, key=lambda reading: _share_read(reading, prompts))
    needs_spaces = shares[best] > MOST_OF_SEQUENCES and shares[plain] < MOST_OF_GRIDS
    if aligned or grid or needs_spaces or (is_grid and shares[best] > MOST_OF_GRIDS):
        return best
    if shares[best] < MANY:
        return short
    if not (misfit := next(filter(None, (_misfit(best, one) for one in written)), None)):
        return best
    sizes = Counter(len(best.split(_as_text(one.prompt))) for one in some)
    is_mistake = min(shares[best], max(sizes.values()) / len(some)) > MOST_OF_SEQUENCES
    require(not is_mistake, f"{misfit}. Mend it, or give --no-aligned")
    log.info("The answers are read after their prompts, because of %s.", misfit.partition(";")[0])
    return short


def parse_grid(text: str | None) -> tuple[int, ...]:
    """Returns the rows and columns of a shape such as 9x9, or nothing for None."""
    if text is None:
        return ()
    match = re.fullmatch(r"\s*([1-9][0-9]{0,5})\s*[xX×*,]\s*([1-9][0-9]{0,5})\s*", text)
    require(match, f"--grid takes rows and columns, as in 9x9, not {text!r:.40}")
    return tuple(map(int, match.groups() if match else ()))


def _share_read(notation: Notation, written: Sequence[Written]) -> float:
    return fmean(not _misfit(notation, one) for one in written)


def _misfit(notation: Notation, written: Written) -> str | None:
    """Returns why a problem cannot be read in this notation, if it cannot."""
    try:
        notation.read(written)
    except LoopfoldError as error:
        return str(error)
    return None


def _unit_of(written: Sequence[Written], by_line: bool = False) -> Unit:
    """Infers whether the symbols are words or characters. `by_line` judges each line alone."""
    texts = [_as_text(one.prompt) for one in written]
    texts = [line for text in texts for line in text.splitlines()] if by_line else texts
    split = [text.split() for text in texts]
    words = {word for own in split for word in own}
    numbers = {len(word) for word in words if re.fullmatch("[0-9]+", word)}
    are_spaced = any(len(own) > 1 for own in split)
    return "words" if are_spaced and len(words) <= MAX_WORDS and numbers <= {1, 2} else "characters"


def _as_text(text: Text) -> str:
    return text if isinstance(text, str) else " ".join(map(_as_text, text))


def _as_word(symbol: str) -> str:
    return VISIBLE_SPACE.join(unicodedata.normalize("NFC", symbol).split()) or VISIBLE_SPACE


def _has_rows(text: Text) -> bool:
    if isinstance(text, str):
        return len(text.strip("\r\n").splitlines()) > 1
    return bool(text) and isinstance(text[0], list)


def _size(rows: list[list[str]]) -> str:
    lengths = sorted({len(row) for row in rows})
    if len(rows) == 1:
        return f"{lengths[0]} symbols"
    return f"{len(rows)} rows of {' or '.join(map(str, lengths[:4]))} cells"
