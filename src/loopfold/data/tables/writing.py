"""Writes rows as CSV, TSV, xlsx or Parquet, and embeddings as .npy, all as they come.

Text stays text: no spreadsheet program runs a written cell as a formula.
"""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from loopfold.errors import LoopfoldError, require
from loopfold.files import atomic

ROWS_IN_GROUP = 4096

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1 << 20, 1 << 14, (1 << 15) - 1

# A workbook spells what XML forbids as _x001B_, and so must spell out the _ of such a text too.
_UNWRITABLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
)

Cell = str | int | float | date

STANDARD_OUTPUT = Path("-")
FORMATS = {"": "csv", ".csv": "csv", ".txt": "csv", ".tsv": "tsv", ".xlsx": "xlsx"}
FORMATS |= {".parquet": "parquet", ".npy": "npy"}

_VOCABULARIES = ("vocab.txt", "merges.txt")  # a model's only files with a suffix that we write
_AMOUNT = re.compile(
    r"[-+]([$€£¥]\s?)?[.,]?[0-9]([0-9.,]|\s[0-9]{3})*([eE][-+]?[0-9]+)?\s?[%$€£¥]?|-"
)


class Numeral(str):
    """A number that a text file gets as it is spelled, and a workbook as a number."""


@dataclass
class Sheet:
    """An open output for rows, in whichever format."""

    append: Callable[[list[Any]], None]
    is_terminal: bool = False
    keeps_vectors: bool = False  # a list of numbers stays one

    def write_header(self, given: Sequence[str], added: Sequence[str]) -> None:
        """Writes the input's names and then the `added` ones. A clashing input name is changed."""
        taken, written, names = {*given, *added}, set(added), []
        for name in given:
            if name in written:
                stem = f"input_{name}" if name in added else name
                choices = chain([stem], (f"{stem}_{number}" for number in count(2)))
                name = next(one for one in choices if one not in taken)
            taken.add(name)
            written.add(name)
            names.append(name)
        self.write([*names, *added])

    def write(self, cells: Iterable[object]) -> None:
        """Writes one row. Lists and dicts become JSON, unless the format keeps vectors."""
        self.append([c if self.keeps_vectors and _is_vector(c) else _flat(c) for c in cells])


@contextmanager
def opened_sheet(out: Path) -> Iterator[Sheet]:
    """Opens `out` in the format of its suffix, or standard output for "-". Text is UTF-8."""
    kind = _format(out)
    if out == STANDARD_OUTPUT:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield Sheet(partial(_write_line, sys.stdout, ","), sys.stdout.isatty())
        sys.stdout.flush()
    elif kind == "parquet":
        with atomic(out) as path, closing(_ParquetWriter(path)) as rows:
            yield Sheet(rows.append, keeps_vectors=True)
    elif kind == "xlsx":
        with atomic(out) as path, closing(_WorkbookWriter(out)) as book:
            yield Sheet(book.append)
            book.save(path)
    else:
        with atomic(out) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield Sheet(partial(_write_line, file, "\t" if kind == "tsv" else ","), file.isatty())


def write_array(out: Path, vectors: Iterable[Any], count: int) -> None:
    """Writes `count` vectors to a .npy file, as one matrix of float32."""
    from numpy.lib.format import write_array_header_1_0

    with atomic(out) as path, path.open("wb") as file:
        for number, vector in enumerate(vectors):
            if number == 0:
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, len(vector))}
                write_array_header_1_0(file, header)
            file.write(vector.astype("<f4").tobytes())


def require_writable(
    out: Path | None, *inputs: Path | None, model: Path | None, takes_arrays: bool = False
) -> None:
    """Refuses an `out` that names no format, or that would replace something that is read."""
    if out is None or out == STANDARD_OUTPUT:
        return
    require(not out.is_dir(), f"{out} is a folder; name a file in --out")
    require(out.parent.is_dir(), f"cannot write {out}: there is no folder {out.parent}; make it")
    if out.is_file():
        for what, paths in ("the input file", inputs), ("a file of the model", _files_of(model)):
            require(
                not any(path and path.exists() and out.samefile(path) for path in paths),
                f"{out} is {what}, which would be overwritten; use another --out",
            )
    require(
        _format(out) and (takes_arrays or _format(out) != "npy"),
        f"cannot write rows as {out.suffix}; end --out in .csv, .tsv, .xlsx or .parquet",
    )


def require_room(out: Path | None, rows: Iterable[Sequence[object]], size: int) -> None:
    """Refuses, before the work begins, `size` input rows that a workbook could not hold."""
    if out is not None and _format(out) == "xlsx":
        _require_size(out, rows=size + 1)
        for number, cells in enumerate(rows, 2):
            _escaped(out, number, list(map(_flat, cells)))


def _format(out: Path) -> str | None:
    is_stream = out == STANDARD_OUTPUT or (out.exists() and not out.is_file())
    return "csv" if is_stream else FORMATS.get(out.suffix.lower())


def _files_of(model: Path | None) -> Iterator[Path]:
    """Yields the files of a model's folder or of its cached copy, less our earlier outputs."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    if model is None:
        return
    if not model.exists():
        with suppress(ValueError):  # no hub name either, which loading it will say
            config = try_to_load_from_cache(model.as_posix(), "config.json")
            model = Path(config).parent if isinstance(config, str) else model
    for path in model.rglob("*"):
        if path.suffix.lower() not in FORMATS or path.name in _VOCABULARIES:
            yield path


def _is_vector(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is float


def _flat(value: object) -> Cell:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return value if isinstance(value, Cell) else str(value)


def _write_line(file: TextIO, delimiter: str, cells: list[Cell]) -> None:
    # csv quotes a carriage return only if its lines end in one, so the ending is changed after.
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(_text, cells))
    file.write(line.getvalue().removesuffix("\r\n") + "\n")


def _text(value: Cell) -> str:
    if not isinstance(value, str):
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    formula = value.lstrip().startswith(("=", "+", "-", "@")) and not _AMOUNT.fullmatch(value)
    return f"'{value}" if formula else value


class _ParquetWriter:
    """Writes Parquet. The first row names the columns, and the first group gives their types."""

    def __init__(self, path: Path) -> None:
        self._path, self._names = path, list[str]()
        self._rows: list[list[Any]] = []
        self._writer: Any = None

    def append(self, cells: list[Any]) -> None:
        if not self._names:
            self._names = cells
            return
        self._rows.append(cells)
        if len(self._rows) == ROWS_IN_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _flush(self) -> None:
        import pyarrow.parquet  # slow to import

        columns, self._rows = list(zip(*self._rows, strict=True)), []
        if not columns:
            return
        if self._writer is None:
            schema = pyarrow.schema(zip(self._names, map(_type_of, columns), strict=True))
            self._writer = pyarrow.parquet.ParquetWriter(self._path, schema)
        arrays = [
            list(map(str, cells))
            if kind == pyarrow.string()
            else [None if isinstance(c, str) else c for c in cells]
            for cells, kind in zip(columns, self._writer.schema.types, strict=True)
        ]
        self._writer.write_table(pyarrow.table(arrays, schema=self._writer.schema))


def _type_of(cells: Iterable[Any]) -> Any:
    import pyarrow

    kinds = set(map(type, cells))
    if kinds == {list}:
        return pyarrow.list_(pyarrow.float32())
    if kinds <= {int, float}:
        return pyarrow.int64() if kinds == {int} else pyarrow.float64()
    return pyarrow.string()


class _WorkbookWriter:
    """Writes xlsx. Rows wait in a temporary file until `save`, and messages use `name`."""

    def __init__(self, name: Path) -> None:
        from openpyxl import Workbook  # slow to import

        self.name, self.rows = name, 0
        self.book = Workbook(write_only=True)
        self.sheet = self.book.create_sheet("predictions")
        self.sheet.freeze_panes = "A2"

    def append(self, cells: list[Cell]) -> None:
        self.rows += 1
        _require_size(self.name, self.rows, len(cells))
        self.sheet.append(list(map(self._stored, _escaped(self.name, self.rows, cells))))

    def _stored(self, value: Cell) -> object:
        from openpyxl.cell import WriteOnlyCell

        number = float(value) if isinstance(value, Numeral) else value
        if isinstance(number, date) or (not isinstance(number, str) and math.isfinite(number)):
            return number
        cell = WriteOnlyCell(self.sheet, str(value))
        cell.data_type = "s"  # or openpyxl takes =A1 for a formula, and #N/A for an error
        return None if value == "" else cell

    def save(self, path: Path) -> None:
        packed = io.BytesIO()  # a zip file that meets a full disk complains again when collected
        self.book.save(packed)
        path.write_bytes(packed.getbuffer())

    def close(self) -> None:
        with suppress(Exception):  # it is saved already, or the first error is the one to report
            self.sheet.close()


def _require_size(name: Path, rows: int, columns: int = 1) -> None:
    for what, size, most in ("rows", rows, MAX_ROWS), ("columns", columns, MAX_COLUMNS):
        require(
            size <= most,
            f"{name} would have {size:,} {what}, and a workbook holds {most:,}; write a .csv file",
        )


def _escaped(name: Path, row: int, cells: list[Cell]) -> list[Cell]:
    """Spells out what XML forbids, and refuses a long text, which openpyxl would silently cut."""
    cells = list(cells)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and not isinstance(cell, Numeral):
            cells[index] = text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell)
            if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
                raise LoopfoldError(
                    f"{name}, row {row}, column {index + 1} would have {length:,} characters, and "
                    f"a workbook's cell holds {MAX_CHARACTERS:,}; write a .csv file"
                )
    return cells
