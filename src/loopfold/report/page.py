"""What report.html says of a run, and of a study."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.report import charts
from loopfold.report.charts import Line
from loopfold.report.diagram import diagram
from loopfold.report.html import Node, chart, document, note, table, tag
from loopfold.report.standings import remarks, standings, title_of
from loopfold.report.text import format_number

MAX_POINTS = 60  # of a curve; more are averaged
MAX_EXPERT_CHARTS = 12
_AXES = {"seconds": "time", "tokens": "tokens", "macs": "MACs"}
_ROUTERS = {"feed_forward": "Feed-forward", "value": "Value", "output": "Output"}
_NO_PROBE = "Depth, experts and samples are shown of a finished, unsharded run's last step."


class Run(NamedTuple):
    config: ModelConfig
    log: Sequence[Mapping[str, float]]
    result: Mapping[str, Any]  # empty until it has finished
    probe: Mapping[str, Any]  # empty until it has finished, and for a sharded run
    command: str


def run_page(run: Run) -> str:
    counted = cost(run.config)
    facts = {"width": run.config.width, "parameters": counted.parameters}
    facts |= {"MACs a token": counted.macs_per_token, **run.result}
    listed = (
        tag("div", tag("dt", name.replace("_", " ")), tag("dd", format_number(value)))
        for name, value in facts.items()
        if type(value) in (int, float)
    )
    return document(
        f"A run of {run.config.layout}",
        None if run.result else note("This run has not finished."),
        tag("dl", *listed),
        tag("pre", run.result["summary"]) if "summary" in run.result else None,
        tag("pre", diagram(run.config)),
        *_section("Training", _training([[run]])),
        *_section("Longer problems", *_lengths([[run]]), _passes(run)),
        *_section("Depth", _depth([[run]])),
        *_section("Experts", *_experts(run)),
        *_section("Samples", *_samples(run)),
        None if run.probe else note(_NO_PROBE),
        *_command(run.command),
    )


def study_page(result: Mapping[str, Any], runs: Mapping[str, Sequence[Run]], command: str) -> str:
    """`runs` has each layout's seeds, in the order of the ranking."""
    ranking, metric = result["ranking"], result["metric"].replace("_", " ")
    groups, (head, *rows) = list(runs.values()), standings(result)
    key = [tag("span", _swatch(series), name) for series, name in enumerate(runs)]
    scores = [[score for score in row["scores"] if score is not None] for row in ranking]
    trials = [Line(series, _finite(sorted(row["trials"]))) for series, row in enumerate(ranking)]
    each: list[Node] = []
    for series, (name, seeds) in enumerate(runs.items()):
        if seeds:
            each += [tag("h3", _swatch(series), name), tag("pre", diagram(seeds[0].config))]
            each += [_passes(seeds[0]), *_experts(seeds[0]), *_samples(seeds[0])]
    return document(
        title_of(result),
        table(head, ([_label(n, row[0]), *row[1:]] for n, row in enumerate(rows))),
        *(tag("p", remark) for remark in remarks(result)),
        _grid(
            chart("Each seed's score", charts.scores(scores, metric)) if any(scores) else None,
            _lines("The shorter tuning runs", trials, "learning rate", metric, "rate"),
        ),
        *_section("Training", _training(groups), key=key),
        *_section("Longer problems", *_lengths(groups), key=key),
        *_section("Depth", _depth(groups), key=key),
        *_section("Each layout's first seed", *each),
        *_command(command),
    )


def _training(groups: Sequence[Sequence[Run]]) -> Node:
    def against(x: str, y: str) -> list[Line]:
        return [Line(n, _curve(run.log, x, y)) for n, runs in enumerate(groups) for run in runs]

    figures = []
    for x, name in _AXES.items():
        caption, label = f"Loss against {name}", x if x == "seconds" else name
        figures.append(_lines(caption, against(x, "loss"), label, "training loss", zoom=True))
    names = {name for runs in groups for run in runs for entry in run.log for name in entry}
    for metric in ("bits_per_byte", "error", "loss"):
        if f"valid_{metric}" in names:
            found, label = against("seconds", f"valid_{metric}"), metric.replace("_", " ")
            figures.append(_lines("Held-out score", found, "seconds", label, zoom=True))
            break
    return _grid(*figures)


def _depth(groups: Sequence[Sequence[Run]]) -> Node:
    probes = [(n, run.probe) for n, runs in enumerate(groups) for run in runs if run.probe]
    if not probes:
        return None
    metric = probes[0][1]["metric"].replace("_", " ")
    by_loops = [Line(n, probe["by_loops"]) for n, probe in probes]
    norms = [Line(n, _finite(list(enumerate(probe["state_norms"], 1)))) for n, probe in probes]
    return _grid(
        _lines("Quality against loops", by_loops, "loops", f"held-out {metric}", "count"),
        _lines("State norm by visit", norms, "block visit", "root mean square", "count"),
    )


def _lengths(groups: Sequence[Sequence[Run]]) -> Iterator[Node]:
    probes = [(n, run.probe) for n, runs in enumerate(groups) for run in runs]
    probes = [(n, probe) for n, probe in probes if "lengths" in probe]

    def against_length(name: str) -> list[Line]:
        return [Line(n, [[row["length"], row[name]] for row in p["lengths"]]) for n, p in probes]

    if probes:
        yield note(
            f"Held-out problems. Training went up to length {probes[0][1]['trained_length']}."
        )
        yield _grid(
            _lines("Exact match", against_length("accuracy"), "length", "accuracy", "count"),
            _lines("Passes taken", against_length("passes"), "length", "passes", "count"),
        )


def _passes(run: Run) -> Node:
    counts, spread = run.probe.get("pass_counts"), run.probe.get("spread")
    figures = []
    if counts:
        rows = {row["length"]: row["by_passes"] for row in run.probe["lengths"]}
        figures.append(chart("Exact match with fixed passes", charts.accuracies(rows, counts)))
    if spread:
        caption = "One problem: each state's distance from its last value"
        figures.append(chart(caption, charts.spread(spread)))
    return _grid(*figures)


def _experts(run: Run) -> Iterator[Node]:
    maps: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(dict)
    for use in sorted(run.probe.get("expert_use", ()), key=lambda use: use["block"]):
        maps[use["stage"], use["router"]][f"{use['block'] + 1} · {use['visit'] + 1}"] = use["load"]
    if maps:
        yield note("Expert use by block and visit, on held-out rows. An even share is 1×.")
        figures = [
            chart(f"{_ROUTERS[router]} experts, stage {stage + 1}", charts.loads(rows))
            for (stage, router), rows in sorted(maps.items())[:MAX_EXPERT_CHARTS]
        ]
        yield _grid(*figures)


def _samples(run: Run) -> Iterator[Node]:
    if samples := run.probe.get("samples"):
        yield note("Held-out text in bold, and how the model goes on.")
        for prompt, continuation in samples:
            yield tag("blockquote", tag("b", prompt), continuation)


def _command(command: str) -> Iterator[Node]:
    if command:
        again = note("With the same --out it resumes; with another it starts afresh.")
        yield from _section("To reproduce", tag("pre", command, class_="command"), again)


def _section(title: str, *content: Node, key: Sequence[Node] = ()) -> list[Node]:
    legend = tag("p", *key, class_="key") if key else None
    return [tag("h2", title), legend, *content] if any(n is not None for n in content) else []


def _grid(*figures: Node) -> Node:
    return tag("div", *figures, class_="charts") if any(f is not None for f in figures) else None


def _lines(
    caption: str, lines: Sequence[Line], x: str, y: str, x_kind: str = "amount", zoom: bool = False
) -> Node:
    drawn = [line for line in lines if line.points]
    return chart(caption, charts.lines(drawn, x, y, x_kind, zoom)) if drawn else None


def _label(series: int, name: str) -> Node:
    """A layout's own flags go below it, where they may wrap."""
    layout, *flags = name.split(",")
    below = tag("div", *(tag("span", flag) for flag in flags), class_="flags note")
    return tag("div", _swatch(series), layout, below)


def _swatch(series: int) -> Node:
    return tag("span", class_="swatch", style=f"background: {charts.colour(series)}")


def _curve(log: Sequence[Mapping[str, float]], x: str, y: str) -> list[Sequence[float]]:
    """The log's finite points of y against x, averaged down to at most MAX_POINTS."""
    entries = [entry for entry in log if y in entry]
    if y == "loss" and entries:
        # A loss that was logged early, at a save, is the mean of few steps and too noisy to show.
        gaps = [b - a for a, b in pairwise([0, *(entry["step"] for entry in entries)])]
        usual = median(gaps)
        entries = [entry for entry, gap in zip(entries, gaps, strict=True) if gap >= usual / 2]
    points = _finite([(entry[x], entry[y]) for entry in entries if x in entry])
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [[fmean(values) for values in zip(*part, strict=True)] for part in parts]


def _finite(points: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    return [point for point in points if point[1] is not None and math.isfinite(point[1])]
