"""The charts of the HTML report, each as the bytes of an SVG file."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = (
    "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #222222 #8c6d31 "
    "#7b52ab #999999 #b2182b #a6c83c #17406b #f4a582 #00cfc1 #e7298a"
)
WIDTH, HEIGHT = 4.2, 2.9  # inches, so that the text is legible on a phone
_STYLE = {
    "svg.hashsalt": "loopfold",  # the same records give the same bytes
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_CELLS: dict[str, Any] = {"aspect": "auto", "interpolation": "none"}


class Line(NamedTuple):
    series: int  # picks the colour
    points: Sequence[Sequence[float]]  # each an x and a y


def colour(series: int) -> str:
    colours = COLOURS.split()
    return colours[series % len(colours)]


def lines(
    drawn: Sequence[Line], x_label: str, y_label: str, x_kind: str = "amount", zoom: bool = False
) -> bytes:
    """x is an `amount`, a `count` or a `rate`. With `zoom` the first values may run off the top."""
    with _chart(x_label, y_label) as (axes, file):
        for series, points in drawn:
            marker = "o" if len(points) < 25 else None
            axes.plot(*zip(*points, strict=True), color=colour(series), lw=1.3, marker=marker, ms=3)
        if zoom:
            late = [y for _, points in drawn for _, y in points[len(points) // 12 :]]
            low, high = min(y for _, points in drawn for _, y in points), max(late)
            if high > low:
                axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
        if x_kind == "rate":
            rates = sorted({x for _, points in drawn for x, _ in points})
            axes.set_xscale("log")
            axes.minorticks_off()
            axes.set_xticks(rates[:: len(rates) // 6 + 1])
            axes.xaxis.set_major_formatter("{x:.2g}")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_kind == "count", min_n_ticks=1))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    return file.getvalue()


def scores(by_rank: Sequence[Sequence[float]], x_label: str) -> bytes:
    """A row for each layout with its seeds' scores, and the best layout on top."""
    with _chart(x_label, "rank") as (axes, file):
        for rank, values in enumerate(by_rank):
            axes.plot(values, [rank + 1] * len(values), "o-", color=colour(rank), ms=5, lw=1)
        axes.set_ylim(len(by_rank) + 0.6, 0.4)
        axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.grid(alpha=0.25)
    return file.getvalue()


def loads(rows: Mapping[str, Sequence[float]]) -> bytes:
    """Each row has every expert's share of the routes, as a multiple of an even share."""
    with _chart("expert", "block · visit") as (axes, file):
        most = max(2, *map(max, rows.values()))
        image = axes.imshow(list(rows.values()), "Blues", vmin=0, vmax=most, **_CELLS)
        every = len(rows) // 13 + 1
        axes.set_yticks(range(0, len(rows), every), list(rows)[::every])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), format="{x:g}×", pad=0.03)
    return file.getvalue()


def accuracies(by_length: Mapping[int, Sequence[float]], passes: Sequence[int]) -> bytes:
    with _chart("passes", "length") as (axes, file):
        image = axes.imshow(list(by_length.values()), "Blues", vmin=0, vmax=1, **_CELLS)
        axes.set_xticks(range(len(passes)), map(str, passes))
        axes.set_yticks(range(len(by_length)), map(str, by_length))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)
    return file.getvalue()


def spread(by_pass: Sequence[Sequence[float]]) -> bytes:
    with _chart("position", "pass") as (axes, file):
        edges = 0.5, len(by_pass[0]) + 0.5, len(by_pass) + 0.5, 0.5
        image = axes.imshow(by_pass, "Oranges", vmin=0, extent=edges, **_CELLS)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)
    return file.getvalue()


@contextmanager
def _chart(x_label: str, y_label: str) -> Iterator[tuple[Axes, io.BytesIO]]:
    """The file is filled as the block ends. Margins are fixed, since fitting them is slow."""
    with matplotlib.style.context(["default", _STYLE]):
        figure, file = Figure((WIDTH, HEIGHT)), io.BytesIO()
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        figure.subplots_adjust(left=0.18, right=0.96, bottom=0.17, top=0.97)
        yield axes, file
        figure.savefig(file, format="svg", metadata={"Date": None})
