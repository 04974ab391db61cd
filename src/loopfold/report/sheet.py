"""The one writer of rows: CSV, TSV, xlsx or Parquet. No spreadsheet runs a cell as a formula."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from loopfold.errors import require
from loopfold.files import atomic
from loopfold.report import xlsx
from loopfold.report.arrays import ParquetRows

STANDARD_OUTPUT = Path("-")
FORMATS = {"": "csv", ".csv": "csv", ".txt": "csv", ".tsv": "tsv", ".xlsx": "xlsx"}
FORMATS |= {".parquet": "parquet", ".npy": "npy"}

_VOCABULARIES = ("vocab.txt", "merges.txt")  # a model's only files with a suffix that we write
_AMOUNT = re.compile(
    r"[-+]([$€£¥]\s?)?[.,]?[0-9]([0-9.,]|\s[0-9]{3})*([eE][-+]?[0-9]+)?\s?[%$€£¥]?|-"
)


@dataclass
class Sheet:
    append: Callable[[list[Any]], None]
    is_terminal: bool = False
    keeps_vectors: bool = False  # a list of numbers stays one

    def write_header(self, given: Sequence[str], added: Sequence[str]) -> None:
        """A given column is renamed only if an added or an earlier one has its name."""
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
        self.append([c if self.keeps_vectors and _is_vector(c) else _flat(c) for c in cells])


def require_writable(
    out: Path | None, *inputs: Path | None, model: Path, takes_arrays: bool = False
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
    """Finds, before the work, whether a workbook can hold `size` input rows below a header."""
    if out is not None and _format(out) == "xlsx":
        xlsx.require_shape(out, rows=size + 1)
        for number, cells in enumerate(rows, 2):
            xlsx.escaped(out, number, list(map(_flat, cells)))


@contextmanager
def opened_sheet(out: Path) -> Iterator[Sheet]:
    """Text is UTF-8, whatever the console's encoding."""
    kind = _format(out)
    if out == STANDARD_OUTPUT:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield Sheet(partial(_write_line, sys.stdout, ","), sys.stdout.isatty())
        sys.stdout.flush()
    elif kind == "parquet":
        with atomic(out) as path, closing(ParquetRows(path)) as rows:
            yield Sheet(rows.append, keeps_vectors=True)
    elif kind == "xlsx":
        with atomic(out) as path, closing(xlsx.WorkbookWriter(out)) as book:
            yield Sheet(book.append)
            book.save(path)
    else:
        with atomic(out) as path, path.open("w", encoding="utf-8", newline="") as file:
            yield Sheet(partial(_write_line, file, "\t" if kind == "tsv" else ","), file.isatty())


def _format(out: Path) -> str | None:
    is_stream = out == STANDARD_OUTPUT or (out.exists() and not out.is_file())
    return "csv" if is_stream else FORMATS.get(out.suffix.lower())


def _files_of(model: Path) -> Iterator[Path]:
    """Those of its folder, or of its copy in the hub's cache, less any earlier output of ours."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    if not model.exists():
        with suppress(ValueError):  # no hub name either, which loading it will say
            config = try_to_load_from_cache(model.as_posix(), "config.json")
            model = Path(config).parent if isinstance(config, str) else model
    for path in model.rglob("*"):
        if path.suffix.lower() not in FORMATS or path.name in _VOCABULARIES:
            yield path


def _is_vector(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is float


def _flat(value: object) -> xlsx.Cell:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return value if isinstance(value, xlsx.Cell) else str(value)


def _write_line(file: TextIO, delimiter: str, cells: list[xlsx.Cell]) -> None:
    # csv quotes a carriage return only if its lines end in one, so the ending is changed after.
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(_text, cells))
    file.write(line.getvalue().removesuffix("\r\n") + "\n")


def _text(value: xlsx.Cell) -> str:
    if not isinstance(value, str):
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    formula = value.lstrip().startswith(("=", "+", "-", "@")) and not _AMOUNT.fullmatch(value)
    return f"'{value}" if formula else value
