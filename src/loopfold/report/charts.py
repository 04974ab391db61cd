"""The charts of the report, each with the numbers that it shows.

From runs' logs to the points of a chart.

A page's charts as files, each with its numbers as CSV.
"""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, islice, pairwise
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = (
    "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #222222 #8c6d31 "
    "#7b52ab #999999 #b2182b #a6c83c #17406b #f4a582 #00cfc1 #e7298a"
)
WIDTH, HEIGHT = 4.2, 2.9  # inches, so that the text is legible on a phone
KEY_ROW, KEY_CHARACTERS = 0.165, 56  # the height of a row of names, and what fits in one
_STYLE = {
    "svg.hashsalt": "loopfold",  # the same records give the same bytes
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_KEY: dict[str, Any] = {"frameon": False, "fontsize": 8, "handlelength": 1.2, "borderaxespad": 0}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_CELLS: dict[str, Any] = {"aspect": "auto", "interpolation": "none"}


class Line(NamedTuple):
    series: int  # picks the colour
    points: Sequence[Sequence[float]]  # each an x and a y, and perhaps the two edges of a band
    name: str = ""


class Chart(NamedTuple):
    x_label: str
    y_label: str
    draw: Callable[[Axes], None]
    rows: Sequence[Sequence[Any]]  # a header, and the numbers that it shows
    key: Sequence[tuple[int, str]] = ()  # the series and their names, which go below the axes

    def image(self, file_format: str = "svg") -> bytes:
        """Margins are fixed, since fitting them is slow."""
        columns = max(
            1, min(3, KEY_CHARACTERS // (8 + max((len(n) for _, n in self.key), default=0)))
        )
        below = KEY_ROW * math.ceil(len(self.key) / columns)
        height, file = HEIGHT + below, io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]):
            figure = Figure((WIDTH, height))
            self.draw(figure.add_subplot(xlabel=self.x_label, ylabel=self.y_label))
            figure.subplots_adjust(0.18, (0.5 + below) / height, 0.96, 1 - 0.09 / height)
            if self.key:
                marks = [Line2D([], [], color=colour(series)) for series, _ in self.key]
                names = [_shortened(name) for _, name in self.key]
                figure.legend(marks, names, loc="lower center", ncols=columns, **_KEY)
            figure.savefig(file, format=file_format, dpi=300, metadata=_UNDATED.get(file_format))
        return file.getvalue()


def _shortened(name: str) -> str:
    """Names that are long tend to differ at their ends."""
    name = "".join(letter if letter.isprintable() else "\ufffd" for letter in name)
    return name if len(name) <= KEY_CHARACTERS else f"{name[:16]}…{name[17 - KEY_CHARACTERS :]}"


def colour(series: int) -> str:
    colours = COLOURS.split()
    return colours[series % len(colours)]


def lines(
    drawn: Sequence[Line],
    x_label: str,
    y_label: str,
    x_kind: Literal["amount", "count", "log"] = "amount",
    y_range: Literal["all", "late", "share"] = "all",
) -> Chart:
    """If the range is `late`, the first values may run off the top."""

    def draw(axes: Axes) -> None:
        for series, points, _ in drawn:
            x, y, *band = zip(*points, strict=True)
            axes.plot(x, y, color=colour(series), lw=1.3, marker="o" if len(x) < 25 else None, ms=3)
            if band:
                axes.fill_between(x, band[0], band[1], color=colour(series), alpha=0.2, linewidth=0)
        low = min(value for line in drawn for _, *values in line.points for value in values)
        high = max(point[1] for line in drawn for point in line.points[len(line.points) // 12 :])
        low, high = (0, 1) if y_range == "share" else (low, high)
        if y_range != "all" and high > low:
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
        if x_kind == "log":
            ticks = sorted({point[0] for line in drawn for point in line.points})
            axes.set_xscale("log")
            axes.minorticks_off()
            axes.set_xticks(ticks[:: len(ticks) // 6 + 1])
            axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 10 else f"{x:.2g}")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_kind == "count", min_n_ticks=1))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)

    has_band = any(len(line.points[0]) > 2 for line in drawn)
    key = [(line.series, line.name) for line in drawn if line.name]
    head = [x_label, y_label, *(["lowest seed", "highest seed"] if has_band else [])]
    rows: list[list[Any]] = [["layout", *head] if key else head]
    for _, points, name in drawn:
        full = ([*point, *[point[1]] * (len(head) - len(point))] for point in points)
        rows += ([name, *point] if key else point for point in full)
    return Chart(x_label, y_label, draw, rows, key)


def scores(by_layout: Mapping[str, Sequence[float]], x_label: str) -> Chart:
    """A row for each layout with its seeds' scores, and the best layout on top."""

    def draw(axes: Axes) -> None:
        for rank, values in enumerate(by_layout.values()):
            axes.plot(values, [rank + 1] * len(values), "o-", color=colour(rank), ms=5, lw=1)
        axes.set_ylim(len(by_layout) + 0.6, 0.4)
        axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.grid(alpha=0.25)

    rows = ([name, value] for name, values in by_layout.items() for value in values)
    return Chart(x_label, "rank", draw, [["layout", x_label], *rows], list(enumerate(by_layout)))


def loads(rows: Mapping[str, Sequence[float]]) -> Chart:
    """Each row has every expert's share of the routes, as a multiple of an even share."""

    def draw(axes: Axes) -> None:
        most = max(2, *map(max, rows.values()))
        image = axes.imshow(list(rows.values()), "Blues", vmin=0, vmax=most, **_CELLS)
        every = len(rows) // 13 + 1
        axes.set_yticks(range(0, len(rows), every), list(rows)[::every])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), format="{x:g}×", pad=0.03)

    return _cells("expert", "block · visit", "load", draw, rows, count())


def accuracies(by_length: Mapping[int, Sequence[float]], passes: Sequence[int]) -> Chart:
    def draw(axes: Axes) -> None:
        image = axes.imshow(list(by_length.values()), "Blues", vmin=0, vmax=1, **_CELLS)
        axes.set_xticks(range(len(passes)), map(str, passes))
        axes.set_yticks(range(len(by_length)), map(str, by_length))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)

    return _cells("passes", "length", "accuracy", draw, by_length, passes)


def spread(by_pass: Sequence[Sequence[float]]) -> Chart:
    def draw(axes: Axes) -> None:
        edges = 0.5, len(by_pass[0]) + 0.5, len(by_pass) + 0.5, 0.5
        image = axes.imshow(by_pass, "Oranges", vmin=0, extent=edges, **_CELLS)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)

    return _cells("position", "pass", "distance", draw, dict(enumerate(by_pass, 1)), count(1))


def _cells(
    x_label: str,
    y_label: str,
    value: str,
    draw: Callable[[Axes], None],
    by_y: Mapping[Any, Sequence[float]],
    xs: Iterable[int],
) -> Chart:
    xs = list(islice(xs, max(map(len, by_y.values()))))
    rows = ([y, x, cell] for y, cells in by_y.items() for x, cell in zip(xs, cells, strict=False))
    return Chart(x_label, y_label, draw, [[y_label, x_label, value], *rows])


MAX_POINTS = 60  # of a curve; more are averaged

Points = Sequence[Sequence[float]]


def curve(log: Sequence[Mapping[str, float]], x: str, y: str) -> Points:
    """The log's finite points of y against x, averaged down to at most MAX_POINTS."""
    entries = [entry for entry in log if y in entry]
    if y == "loss" and entries:
        # A loss that was logged early, at a save, is the mean of few steps and too noisy to show.
        gaps = [b - a for a, b in pairwise([0, *(entry["step"] for entry in entries)])]
        usual = median(gaps)
        entries = [entry for entry, gap in zip(entries, gaps, strict=True) if gap >= usual / 2]
    points = finite([(entry[x], entry[y]) for entry in entries if x in entry])
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [[fmean(values) for values in zip(*part, strict=True)] for part in parts]


def finite(points: Points) -> Points:
    return [point for point in points if point[1] is not None and math.isfinite(point[1])]


def over_seeds(curves: Sequence[Points]) -> Points:
    """Each point has x, and the seeds' mean, lowest and highest y, where all of them reach."""
    arrays = [np.array(points, float).T for points in curves if points]
    if len(arrays) < 2:
        return next(filter(None, curves), [])
    first, last = max(xs[0] for xs, _ in arrays), min(xs[-1] for xs, _ in arrays)
    # Runs that never overlap, as with one point each at nearly one time, meet at their mean.
    grid = (
        np.unique(arrays[0][0].clip(first, last))
        if first <= last
        else np.array([(first + last) / 2])
    )
    ys = np.stack([np.interp(grid, *points) for points in arrays])
    return np.stack([grid, ys.mean(0), ys.min(0), ys.max(0)], 1).tolist()
