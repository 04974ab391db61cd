"""Reads prompts and answers as they are written, from files and from Python's values.

Nothing here splits a text into symbols or changes its spaces, since a space may be a maze's cell.
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.data.in_memory import plain_value
from loopfold.data.sources import find_files
from loopfold.data.tables.cells import StoredNumber, as_text
from loopfold.data.tables.grid import SNIFFED_ROWS, Hints
from loopfold.data.tables.names import IDENTIFIER, PROBLEMS, SOLUTIONS, find_column, given_column
from loopfold.data.tables.rows import Row, RowFile
from loopfold.errors import LoopfoldError, require
from loopfold.reasoning.options import Reading

log = logging.getLogger(__name__)

MAX_ROWS = 10_000_000

Text = str | list[str] | list[list[str]]  # a list holds symbols, and a list of lists a grid's rows

_FORMS = "give a text, a list of symbols, or a grid as a list of such lists"
_ROUNDED = re.compile(r"\d(\.\d+)?e\+\d\d+", re.IGNORECASE)  # a spreadsheet's long number


class Written(NamedTuple):
    """A problem as its file or its generator gives it."""

    prompt: Text
    answer: Text  # "" if it is not asked for
    place: str  # such as "train.csv, line 12", for messages


def as_written(prompt: object, answer: object | None, place: str) -> Written:
    """Converts Python's values or a row's cells. An answer of None is not asked for."""
    return Written(
        _text(prompt, "prompt", place),
        "" if answer is None else _text(answer, "completion", place),
        place,
    )


def read_written(paths: Sequence[Path], reading: Reading) -> list[Written]:
    """Reads the problems of files or folders in their order, with any repeats."""
    problems: list[Written] = []
    for path in find_files(paths):
        file = _open(path, reading, answered=True)
        require(len(problems) + file.count <= MAX_ROWS, f"{path}: there are over {MAX_ROWS:,} rows")
        problems += (problem for _, problem in rows_of(file, reading, answered=True))
    return problems


def open_prompts(path: Path, reading: Reading) -> RowFile:
    """Opens a file in which each row is to get an answer, so none is left out on a guess."""
    return _open(path, reading, answered=False)


def rows_of(file: RowFile, reading: Reading, answered: bool) -> Iterator[tuple[Row, Written]]:
    """Yields each row with its problem, which has its answer if `answered`."""
    prompt, answer = _find_columns(file, reading, answered)
    file.require_calculated([prompt, answer])
    name = str(file.path)
    for row in file:
        wanted = None if answer is None else row.cells[answer]
        yield row, as_written(row.cells[prompt], wanted, f"{name}, {row.place}")


def _open(path: Path, reading: Reading, answered: bool) -> RowFile:
    """Opens a file, and says which columns are read unless their names leave no choice."""
    named = [name for name in (reading.text, reading.target) if name is not None]
    hints = Hints(named, asked=not answered, symbols=True)
    file = RowFile(path, reading.header, reading.encoding, hints=hints)
    columns = [at for at in _find_columns(file, reading, answered) if at is not None]
    names = [file.names[at] for at in columns]
    if len(file.names) > len(names) or not {*names} <= {*PROBLEMS, *SOLUTIONS}:
        roles = map("the {} are in {!r}".format, ("prompts", "completions"), names)
        log.info("%s: %s.", file.path, ", and ".join(roles))
    cells = ((row, at) for row in islice(file, SNIFFED_ROWS) for at in columns)
    for row, at in cells:
        if type(cell := row.cells[at]) is str and _ROUNDED.fullmatch(cell):
            log.warning("%s: a spreadsheet may have rounded %s.", file.place(row, at), cell)
            break
    return file


def _find_columns(file: RowFile, reading: Reading, answered: bool) -> tuple[int, int | None]:
    """Returns the prompt's column, and the answer's if `answered`.

    The user's names come first, and then the usual ones. Any other columns fill the remaining roles
    in their order, if there is no choice among them.
    """
    names, where = file.names, file.path
    prompt = None if reading.text is None else given_column(names, reading.text, where)
    answer = None
    if reading.target is not None and answered:
        answer = given_column(names, reading.target, where)
        require(prompt != answer, f"{where}: --text and --target name the same column")
    elif reading.target is not None:
        answer = find_column(names, [reading.target], where)
    if prompt is None:
        prompt = _usual_column(file, PROBLEMS, taken=answer)
    if not answered and (prompt is not None or len(names) == 1):
        return prompt or 0, None
    require(
        len(names) > 1,
        f"{where} has only one column; give each prompt its completion in a second, after a comma "
        f"or a tab{file.sheet_hint}",
    )
    if answer is None:
        answer = _usual_column(file, SOLUTIONS, taken=prompt)
    others = [at for at in range(len(names)) if at not in (prompt, answer)]
    missing = [prompt, answer].count(None)
    if len(others) > missing or not answered:
        others = [at for at in others if not _is_identifier(file, at)]
    elif others == [0] and reading.text is reading.target is None and _is_identifier(file, 0):
        others = []
    if len(others) == missing or (not answered and len(others) == 1):
        prompt = others.pop(0) if prompt is None else prompt
        answer = others.pop() if answer is None and answered else answer
    if prompt is None or (answered and answer is None):
        raise _no_columns(file, "prompt" if prompt is None else "completion", answered)
    return prompt, answer if answered else None


def _usual_column(file: RowFile, usual: Sequence[str], taken: int | None) -> int | None:
    names = ["" if at == taken else name for at, name in enumerate(file.names)]
    return find_column(names, usual, file.path)


def _is_identifier(file: RowFile, column: int) -> bool:
    """Returns whether a column is named as ids are, or is the first and numbers the rows."""
    if IDENTIFIER.search(file.names[column]) or not file.names[column]:
        return True
    if column > 0:
        return False
    if file.names[0] == "column 1" and file.names[1] != "column 2":  # pandas names no index
        return True
    cells = [str(row.cells[0]).strip() for row in islice(file, SNIFFED_ROWS)]
    counts = ([str(start + n) for n in range(len(cells))] for start in (0, 1))
    return len(file.names) > 2 and len(cells) > 1 and cells in counts


def _no_columns(file: RowFile, missing: str, answered: bool) -> LoopfoldError:
    flags = "the prompts' in --text" + " and the completions' in --target" * answered
    return LoopfoldError(
        f"{file.path} has no column {missing!r}; of its columns {', '.join(file.names):.200}, "
        f"name {flags}{file.sheet_hint}"
    )


def _text(value: object, role: str, place: str) -> Text:
    """Converts a prompt or a completion, and refuses one that has nothing but spaces."""
    text = _nested(value, role, place)
    if isinstance(text, str):
        is_filled = bool(text.strip())
    else:
        if len(kinds := set(map(type, text))) > 1:
            raise LoopfoldError(f"{place}: the {role} mixes symbols with lists; {_FORMS}")
        is_filled = any(map(str.strip, chain(*text) if list in kinds else text))
    if not is_filled:
        raise LoopfoldError(f"{place}: the {role} is empty")
    return text


def _nested(value: Any, role: str, place: str, depth: int = 0) -> Any:
    """Spells a value as text, or a sequence as a list of texts or of such lists."""
    if isinstance(value, str | bytes):
        if isinstance(value, StoredNumber) and "e+" in value:
            raise LoopfoldError(
                f"{place}: the {role} is stored as the number {value}, which has lost its last "
                "digits; store it as text"
            )
        return str(as_text(value)).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, list | tuple | Sequence):  # the first two are quicker to tell
        if depth == 2:
            raise LoopfoldError(f"{place}: the {role} has lists more than two deep; {_FORMS}")
        if set(map(type, value)) <= {int, str}:
            return list(map(str, value))
        return [_nested(part, role, place, depth + 1) for part in value]
    if hasattr(value, "tolist"):  # an array or a tensor
        return _nested(plain_value(value), role, place, depth)
    if isinstance(value, Mapping | Set | Iterator):
        raise LoopfoldError(f"{place}: the {role} holds a {type(value).__name__}; {_FORMS}")
    return "" if value is None and not depth else str(value)
