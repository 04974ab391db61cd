"""CSV output that a spreadsheet opens as it is, and never runs."""

import csv
import json
import re
from collections.abc import Sequence
from typing import TextIO

_NUMBER = re.compile(r"[-+]?([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?|-")


class Sheet:
    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(_UnixLines(file))

    def write(self, cells: Sequence[object]) -> None:
        self._writer.writerow(map(_cell, cells))


class _UnixLines:
    """csv quotes a carriage return only if its lines end in one, so that is removed here."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, line: str) -> None:
        self.file.write(line.removesuffix("\r\n") + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if formula else text
