"""Every chart that loopfold draws, for the report page, for notebooks and as files.

Each function returns a `Chart`, which is drawn only when its image is asked for. Nothing here uses
pyplot, so no window opens and the user's own figures and style are left alone.
"""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from loopfold.files import atomic, make_folder
from loopfold.report.text import rounded

COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31"),
    *("#7b52ab", "#999999", "#b2182b", "#a6c83c", "#17406b", "#f4a582", "#00cfc1", "#e7298a"),
)
WIDTH, HEIGHT = 4.2, 2.9  # inches, so that the text is legible on a phone
LEGEND_ROW, LEGEND_CHARACTERS = 0.165, 56  # the height of a row of names, and what fits in one
FEW_POINTS = 25  # a curve with fewer gets a marker at each

_STYLE = {
    "svg.hashsalt": "loopfold",  # the same records give the same bytes
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "image.aspect": "auto",
    "image.interpolation": "none",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

Rows = Sequence[Sequence[object]]
XScale = Literal["amount", "count", "log"]  # a count has ticks at whole numbers only
YRange = Literal["all", "late", "share", "first", "first-log"]


class Curve(NamedTuple):
    """The points of one line, and optionally the lower and upper edges of a band around it."""

    x: Sequence[float] = ()
    y: Sequence[float] = ()
    low: Sequence[float] = ()
    high: Sequence[float] = ()


class Chart(NamedTuple):
    """One pair of axes that has not been drawn yet, with the numbers that it shows."""

    title: str
    x_label: str
    y_label: str
    draw: Callable[[Axes], None]
    rows: Rows = ()  # a header and the numbers, for `report --figures`
    legend: Sequence[tuple[int, str]] = ()  # each series' number and name

    @property
    def has_numbers(self) -> bool:
        return len(self.rows) > 1

    def image(self, file_format: str = "svg") -> bytes:
        """Returns the chart in the page's size, with its legend below it and without its title."""
        longest = max((len(name) for _, name in self.legend), default=0)
        columns = max(1, min(3, LEGEND_CHARACTERS // (8 + longest)))
        below = LEGEND_ROW * math.ceil(len(self.legend) / columns)
        height, file = HEIGHT + below, io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]):
            figure = Figure((WIDTH, height))
            self.draw(figure.add_subplot(xlabel=self.x_label, ylabel=self.y_label))
            # The margins are fixed, since fitting them is slow.
            figure.subplots_adjust(0.18, (0.5 + below) / height, 0.96, 1 - 0.09 / height)
            if self.legend:
                figure.legend(
                    [Line2D([], [], color=colour(series)) for series, _ in self.legend],
                    [_shortened(name) for _, name in self.legend],
                    loc="lower center",
                    ncols=columns,
                    handlelength=1.2,
                    borderaxespad=0,
                )
            figure.savefig(file, format=file_format, dpi=300, metadata=_UNDATED.get(file_format))
        return file.getvalue()


def save_png(path: Path, *charts: Chart) -> None:
    """Writes charts that have the same axis labels as one titled grid. The first has the legend."""
    columns = min(len(charts), 5)
    rows = math.ceil(len(charts) / columns)
    size = (2 + 4.5 * columns, 4.5) if rows == 1 else (3 * columns, 2.4 * rows)
    make_folder(path.parent)
    with matplotlib.style.context(["default", _STYLE]), atomic(path) as partial:
        figure = Figure(size, layout="constrained")
        for number, chart in enumerate(charts, 1):
            chart.draw(figure.add_subplot(rows, columns, number, title=chart.title))
        figure.axes[0].legend()
        figure.supxlabel(charts[0].x_label, fontsize="medium")
        figure.supylabel(charts[0].y_label, fontsize="medium")
        figure.savefig(partial, format="png", dpi=110)


def colour(series: int) -> str:
    """Returns the colour of a series, which is the same in every chart and table."""
    return COLOURS[series % len(COLOURS)]


def lines(
    title: str,
    curves: Mapping[str, Curve],
    x_label: str,
    y_label: str,
    x_scale: XScale = "amount",
    y_range: YRange = "all",
    mark: tuple[str, float] | None = None,
) -> Chart:
    """Returns a line chart. `mark` is the label and the x of a vertical line.

    The y axis covers "all" values, or the "late" ones so that a loss may start above the top, or
    the "share" from 0 to 1. With "first" and "first-log" it follows the first curve, which is drawn
    boldest, since the error of a baseline may be zero or huge.
    """
    drawn = [(series, name, one) for series, (name, one) in enumerate(curves.items()) if one.x]

    def draw(axes: Axes) -> None:
        for series, name, (x, y, low, high) in drawn:
            width, layer = (2.2, 3) if series == 0 and y_range.startswith("first") else (1.3, 2)
            marker, ink = "o" if len(x) < FEW_POINTS else None, colour(series)
            axes.plot(x, y, label=name, color=ink, lw=width, zorder=layer, marker=marker, ms=3)
            if low:
                axes.fill_between(x, low, high, color=ink, alpha=0.2, linewidth=0)
        if mark:
            axes.axvline(mark[1], label=mark[0], color="grey", linestyle=":")
        _set_y_range(axes, y_range, [curve for _, _, curve in drawn])
        _set_x_scale(axes, x_scale, sorted({x for _, _, curve in drawn for x in curve.x}))
        axes.grid()

    legend = [(series, name) for series, name, _ in drawn if name]
    rows: list[Sequence[object]] = [["layout", x_label, y_label, "lowest seed", "highest seed"]]
    for _, name, (x, y, low, high) in drawn:
        rows += ([name, *point] for point in zip(x, y, low or y, high or y, strict=True))
    has_band = any(curve.low for curve in curves.values())
    columns = slice(0 if legend else 1, 5 if has_band else 3)
    return Chart(title, x_label, y_label, draw, [row[columns] for row in rows], legend)


def _set_y_range(axes: Axes, y_range: YRange, curves: Sequence[Curve]) -> None:
    first = curves[0].y
    match y_range:
        case "first":
            axes.set_ylim(0, 1.3 * max(*first, 1))
        case "first-log":
            axes.set_yscale("log")
            axes.set_ylim(max(min(first), 1e-9) / 4, 2 * max(*first, 1))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        case "share":
            axes.set_ylim(-0.05, 1.05)
        case "late":
            low = min(y for curve in curves for y in (*curve.y, *curve.low))
            high = max(y for curve in curves for y in curve.y[len(curve.y) // 12 :])
            if high > low:
                axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def _set_x_scale(axes: Axes, x_scale: XScale, xs: Sequence[float]) -> None:
    if x_scale == "log":
        axes.set_xscale("log")
        axes.minorticks_off()
        if len(xs) < FEW_POINTS:  # they may not span a power of ten
            axes.set_xticks(xs[:: len(xs) // 6 + 1])
        axes.xaxis.set_major_formatter(lambda x, _: rounded(x))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_scale == "count", min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def frontier(
    title: str,
    points: Mapping[str, Sequence[tuple[float, float, str]]],
    x_label: str,
    y_label: str,
    least: float | None = None,
) -> Chart:
    """Returns a chart of quality against speed-up, from each series' points (x, y, label).

    A line marks the `least` quality that is allowed.
    """

    def draw(axes: Axes) -> None:
        for series, (name, own) in enumerate(points.items()):
            xs, ys, _ = zip(*own, strict=True)
            style = "osD^"[series % 4] + "-"
            axes.plot(xs, ys, style, label=name, color=colour(series), ms=4, lw=1.2)
            offset, side = ((5, -9), "left") if series % 2 else ((-4, 4), "right")
            look: dict[str, Any] = {"color": colour(series), "fontsize": "x-small", "ha": side}
            for x, y, label in own:
                axes.annotate(label, (x, y), offset, textcoords="offset points", **look)
        if least is not None:
            axes.axhline(least, color="grey", ls="--", lw=1, label="the limit")
        axes.margins(0.1)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid()

    return Chart(title, x_label, y_label, draw)


def seed_scores(title: str, by_layout: Mapping[str, Sequence[float]], metric: str) -> Chart:
    """Returns a chart with a row of scores for each layout, the first on top."""

    def draw(axes: Axes) -> None:
        for rank, values in enumerate(by_layout.values()):
            axes.plot(values, [rank + 1] * len(values), "o-", color=colour(rank), ms=5, lw=1)
        axes.set_ylim(len(by_layout) + 0.6, 0.4)
        axes.yaxis.set_major_locator(_whole_ticks(12))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.grid()

    rows = ([name, value] for name, values in by_layout.items() for value in values)
    legend = list(enumerate(by_layout))
    return Chart(title, metric, "rank", draw, [["layout", metric], *rows], legend)


def expert_loads(title: str, by_visit: Mapping[str, Sequence[float]]) -> Chart:
    """Returns a heat map of each expert's share of the tokens, as a multiple of an even share."""

    def draw(axes: Axes) -> None:
        most = max(2, *map(max, by_visit.values()))
        image = axes.imshow(list(by_visit.values()), "Blues", vmin=0, vmax=most)
        every = len(by_visit) // 13 + 1
        axes.set_yticks(range(0, len(by_visit), every), list(by_visit)[::every])
        axes.xaxis.set_major_locator(_whole_ticks(6))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), format="{x:g}×", pad=0.03)

    experts = range(max(map(len, by_visit.values())))
    rows = _cells(["block · visit", "expert", "load"], by_visit, experts)
    return Chart(title, "expert", "block · visit", draw, rows)


def accuracies(
    title: str, by_length: Mapping[int, Sequence[float]], passes: Sequence[int]
) -> Chart:
    """Returns a heat map of a reasoner's accuracy by problem length and number of passes."""

    def draw(axes: Axes) -> None:
        image = axes.imshow(list(by_length.values()), "Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(passes)), map(str, passes))
        axes.set_yticks(range(len(by_length)), map(str, by_length))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)

    rows = _cells(["length", "passes", "accuracy"], by_length, passes)
    return Chart(title, "passes", "length", draw, rows)


def distances(title: str, by_pass: Sequence[Sequence[float]]) -> Chart:
    """Returns a heat map of how far each position's state is from its last value, by pass."""

    def draw(axes: Axes) -> None:
        edges = 0.5, len(by_pass[0]) + 0.5, len(by_pass) + 0.5, 0.5
        image = axes.imshow(by_pass, "Oranges", vmin=0, extent=edges)
        axes.xaxis.set_major_locator(_whole_ticks(6))
        axes.yaxis.set_major_locator(_whole_ticks(6))
        axes.figure.colorbar(image, ticks=MaxNLocator(4), pad=0.03)

    positions = range(1, len(by_pass[0]) + 1)
    rows = _cells(["pass", "position", "distance"], dict(enumerate(by_pass, 1)), positions)
    return Chart(title, "position", "pass", draw, rows)


def _cells(header: list[str], by_y: Mapping[Any, Sequence[float]], xs: Sequence[int]) -> Rows:
    """Returns a heat map's numbers as rows of (y, x, value)."""
    cells = ([y, x, cell] for y, row in by_y.items() for x, cell in zip(xs, row, strict=False))
    return [header, *cells]


def _whole_ticks(most: int) -> MaxNLocator:
    return MaxNLocator(most, integer=True, min_n_ticks=1)


def _shortened(name: str) -> str:
    """Cuts the middle out of a long name, since such names tend to differ at their ends."""
    name = "".join(letter if letter.isprintable() else "\ufffd" for letter in name)
    if len(name) <= LEGEND_CHARACTERS:
        return name
    return f"{name[:16]}…{name[17 - LEGEND_CHARACTERS :]}"
