"""Line plots, as PNG files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loopfold.files import atomic, make_folder


class Curve(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()  # of a band around y
    high: Sequence[float] = ()


class Panel(NamedTuple):
    title: str
    curves: Mapping[str, Curve]  # the first is the subject, and is drawn boldest
    log_x: bool = False
    log_y: bool = False
    mark: tuple[str, float] | None = None  # a labelled vertical line


def save_plot(path: Path, panels: Sequence[Panel], x_label: str, y_label: str) -> None:
    columns = min(len(panels), 5)
    rows = math.ceil(len(panels) / columns)
    size = (5.5 * columns, 4) if rows == 1 else (3 * columns, 2.4 * rows)
    figure = Figure(size, dpi=110, layout="constrained")  # no pyplot, so no window and no state
    for number, panel in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, number), panel, legend=number == 1)
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    _save(figure, path)


def save_frontier(
    path: Path,
    series: Mapping[str, Sequence[tuple[float, float, str]]],
    title: str,
    x_label: str,
    y_label: str,
    joined: bool = True,
) -> None:
    """Plots quality against speed. Each point is (x, y, label); `joined` draws lines between."""
    figure = Figure((7.5, 5), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    for number, (name, points) in enumerate(series.items()):
        xs, ys, _ = zip(*points, strict=True)
        style = "osD^"[number % 4] + ("-" if joined else "")
        (line,) = axes.plot(xs, ys, style, label=name, ms=4, lw=1.2)
        offset, side = ((5, -9), "left") if number % 2 else ((-4, 4), "right")
        look: Any = {"color": line.get_color(), "fontsize": "x-small", "ha": side}
        for x, y, label in points:
            axes.annotate(label, (x, y), offset, textcoords="offset points", **look)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.margins(0.1)
    axes.xaxis.set_major_formatter("{x:g}×")
    _finish(axes, title, legend=True)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    make_folder(path.parent)
    with atomic(path) as partial:
        figure.savefig(partial, format="png")


def _draw(axes: Axes, panel: Panel, legend: bool) -> None:
    for number, (name, curve) in enumerate(panel.curves.items()):
        width, layer = (1.2, 2) if number else (2.2, 3)
        marker = "o" if len(curve.x) < 10 else None
        x, y, low, high = curve
        (line,) = axes.plot(x, y, label=name, marker=marker, ms=3, lw=width, zorder=layer)
        if low:
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if panel.mark:
        axes.axvline(panel.mark[1], label=panel.mark[0], color="grey", linestyle=":")

    # A baseline's error may be zero or huge, so the y range follows the first curve alone.
    subject = next(iter(panel.curves.values())).y
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.locator_params("x", integer=True)
    if panel.log_y:
        axes.set_yscale("log")
        axes.set_ylim(max(min(subject), 1e-9) / 4, 2 * max(*subject, 1))
    else:
        axes.set_ylim(0, 1.3 * max(*subject, 1))
    _finish(axes, panel.title, legend)


def _finish(axes: Axes, title: str, legend: bool) -> None:
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        axes.legend(frameon=False, fontsize="small")
