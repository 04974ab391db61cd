"""One self-contained HTML file. It is built as a tree, so that no text can become markup."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from loopfold.data.tables.writing import opened_sheet
from loopfold.files import atomic, make_folder
from loopfold.report.charts import Chart

Node = Element | str | None

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1f23; background: #fff;
  max-width: 76rem; margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .3rem }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .5rem; border-bottom: 1px solid #d8dce1 }
h3 { font-size: 1rem; margin: 1.4rem 0 .4rem }
pre, blockquote { background: #f4f6f8; border-radius: 6px; padding: .7rem .9rem; margin: .6rem 0 }
pre { font: .85rem/1.35 "DejaVu Sans Mono", Menlo, Consolas, monospace; overflow-x: auto }
blockquote, .command { white-space: pre-wrap }
.note, figcaption, dt { color: #555d66; font-size: .9rem }
.charts { display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)) }
figure, dd { margin: 0 }
img { width: 100%; height: auto }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2rem }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3rem .6rem; text-align: right; border-bottom: 1px solid #e4e7eb }
th { font-size: .85rem; color: #555d66; white-space: normal; overflow-wrap: normal }
tr > :first-child { text-align: left }
.flags { display: flex; flex-wrap: wrap; gap: 0 .6rem; font-size: .8rem }
.swatch { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em }
"""


def tag(name: str, *children: Node, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def note(text: str) -> Element:
    return tag("p", text, class_="note")


class Captioned(Element):
    """A chart in a page. It is drawn when the page is written."""

    def __init__(self, caption: str, chart: Chart) -> None:
        super().__init__("figure")
        self.caption, self.chart = caption, chart


def table(head: Sequence[str], rows: Iterable[Sequence[Node]]) -> Element:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    whole = tag("table", tag("tr", *(tag("th", name) for name in head)), *body)
    return tag("div", whole, class_="scrolls", tabindex="0")


def document(title: str, *body: Node) -> Element:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _STYLE),
    )
    return tag("html", head, tag("body", tag("h1", title), *body), lang="en")


def charts_in(page: Element) -> list[Captioned]:
    return [node for node in page.iter("figure") if isinstance(node, Captioned)]


def as_html(page: Element) -> str:
    for node in charts_in(page):
        source = f"data:image/svg+xml;base64,{base64.b64encode(node.chart.image()).decode()}"
        node[:] = tag("figcaption", node.caption), tag("img", src=source, alt=node.caption)
    return _UNSHOWABLE.sub("\ufffd", f"<!doctype html>\n{tostring(page, 'unicode', 'html')}\n")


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
