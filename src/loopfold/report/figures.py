"""A page's charts as files, each with its numbers as CSV."""

import re
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

from loopfold.files import atomic, make_folder
from loopfold.report.html import charts_in
from loopfold.report.sheet import opened_sheet

MAX_NAME = 100


def write_figures(page: Element, folder: Path, file_format: str) -> list[Path]:
    make_folder(folder)
    paths, uses = [], Counter[str]()
    for node in charts_in(page):
        name = "-".join(re.findall("[a-z0-9]+", node.caption.lower().replace("'", "")))[:MAX_NAME]
        uses[name] += 1
        name += f"-{uses[name]}" if uses[name] > 1 else ""
        paths.append(folder / f"{name}.{file_format}")
        with atomic(paths[-1]) as partial:
            partial.write_bytes(node.chart.image(file_format))
        head, *rows = node.chart.rows
        with opened_sheet(folder / f"{name}.csv") as sheet:
            for row in (head, *rows):
                sheet.write(row)
    return paths
