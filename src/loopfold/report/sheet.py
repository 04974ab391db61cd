"""CSV output that a spreadsheet opens correctly, with no cell that it would run as a formula."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from loopfold.errors import require
from loopfold.files import atomic

STANDARD_OUTPUT = Path("-")

_NUMBER = re.compile(r"[-+]?([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?|-")


class Sheet:
    def __init__(self, file: TextIO) -> None:
        self._file, self.is_terminal = file, file.isatty()

    def write_header(self, given: Sequence[str], added: Sequence[str]) -> None:
        self.write([*(f"input_{name}" if name in added else name for name in given), *added])

    def write(self, cells: Sequence[object]) -> None:
        # csv quotes a carriage return only if its lines end in one, so the ending is changed after.
        line = io.StringIO()
        csv.writer(line).writerow(map(_cell, cells))
        self._file.write(line.getvalue().removesuffix("\r\n") + "\n")


def require_writable(out: Path | None, *inputs: Path | None) -> None:
    if out is None:
        return
    require(
        out.suffix.lower() not in (".xlsx", ".parquet", ".json", ".jsonl", ".tsv"),
        f"the output is CSV, so {out} would mislead; name a .csv file",
    )
    require(
        not any(path and out.exists() and path.exists() and out.samefile(path) for path in inputs),
        f"{out} is the input file, which would be overwritten; use another --out",
    )
    require(not out.is_dir(), f"{out} is a folder; name a CSV file in --out")


@contextmanager
def opened_sheet(out: Path) -> Iterator[Sheet]:
    """As UTF-8, whatever the console's encoding."""
    if out != STANDARD_OUTPUT:
        with atomic(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            yield Sheet(file)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    yield Sheet(sys.stdout)
    sys.stdout.flush()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if formula else text
