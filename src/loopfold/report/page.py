"""What report.html says of a run, a study and a ladder of studies."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.report import charts
from loopfold.report.charts import Line, Points, curve, finite, over_seeds
from loopfold.report.html import Captioned, Node, document, note, table, tag
from loopfold.report.text import (
    budget_of,
    diagram,
    format_number,
    ladder_remarks,
    ladder_standings,
    ladder_title,
    remarks,
    shareable_command,
    standings,
    title_of,
)

MAX_EXPERT_CHARTS = 12
_AXES = {"seconds": "time", "step": "steps", "tokens": "tokens", "macs": "MACs"}
_MATCHED_AXES = {"time": "seconds", "steps": "step", "parameters": "tokens", "macs": "macs"}
_ROUTERS = {"feed_forward": "Feed-forward", "value": "Value", "output": "Output"}
_NO_PROBE = "Depth, experts and samples are shown of a finished, unsharded run's model."
_BANDS = "A line is the mean of the seeds, and its band reaches from the lowest to the highest."


class Run(NamedTuple):
    config: ModelConfig
    log: Sequence[Mapping[str, float]]
    result: Mapping[str, Any]  # empty until it has finished
    probe: Mapping[str, Any]  # empty until it has finished, and for a sharded run
    command: str


Groups = Mapping[str, Sequence[Run]]  # each layout's seeds


def run_page(run: Run) -> Element:
    alone = {"": [run]}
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
        *_section("Training", _training(alone, "seconds")),
        *_section("Longer problems", *_lengths(alone), _passes(run)),
        *_section("Depth", _depth(alone)),
        *_section("Experts", *_experts(run)),
        *_section("Samples", *_samples(run)),
        None if run.probe else note(_NO_PROBE),
        *_command(run.command),
    )


def study_page(result: Mapping[str, Any], runs: Groups, command: str, is_timed: bool) -> Element:
    """`runs` has each layout's seeds, in the order of the ranking."""
    ranking, metric = result["ranking"], result["metric"].replace("_", " ")
    scores = {row["layout"]: _sound(row["scores"]) for row in ranking}
    trials = [Line(n, finite(sorted(r["trials"])), r["layout"]) for n, r in enumerate(ranking)]
    each: list[Node] = []
    for series, (name, seeds) in enumerate(runs.items()):
        if seeds:
            each += [tag("h3", _swatch(series), name), tag("pre", diagram(seeds[0].config))]
            each += [_passes(seeds[0], f"{name}: "), *_experts(seeds[0], f"{name}: ")]
            each += _samples(seeds[0])
    has_bands = any(len(seeds) > 1 for seeds in runs.values())
    axis = "seconds" if is_timed else _MATCHED_AXES[result["match"]]
    return document(
        title_of(result),
        *_standings(standings(result), remarks(result)),
        _grid(
            Captioned("Each seed's score", charts.scores(scores, metric))
            if any(scores.values())
            else None,
            _lines("The shorter tuning runs", trials, "learning rate", metric, "log"),
        ),
        *_section("Training", note(_BANDS) if has_bands else None, _training(runs, axis)),
        *_section("Longer problems", *_lengths(runs)),
        *_section("Depth", _depth(runs)),
        *_section("Each layout's first seed", *each),
        *_command(command),
    )


def ladder_page(result: Mapping[str, Any], command: str) -> Element:
    rungs, unit = result["budgets"], result["unit"]
    points: dict[str, list[list[float]]] = {row["layout"]: [] for row in rungs[-1]["ranking"]}
    for rung in rungs:
        for row in rung["ranking"]:
            if scores := _sound(row["scores"]):
                points[row["layout"]].append(
                    [rung["budget"], row["score"], min(scores), max(scores)]
                )
    lines = [Line(series, own, name) for series, (name, own) in enumerate(points.items())]
    metric = rungs[-1]["metric"].replace("_", " ")
    each: list[Node] = []
    for rung in rungs:
        link = tag("a", budget_of(rung, unit), href=f"{quote(rung['folder'])}/report.html")
        head, *rows = standings(rung)
        each += [tag("h3", link), table(head, rows)]
    return document(
        ladder_title(result),
        *_standings(ladder_standings(result), ladder_remarks(result)),
        note(_BANDS),
        _grid(_lines("Score against budget", lines, unit, metric, "log")),
        *_section("Each budget", *each),
        *_command(command),
    )


def _standings(cells: Sequence[Sequence[str]], said: Sequence[str]) -> list[Node]:
    rows = ([_label(series, row[0]), *row[1:]] for series, row in enumerate(cells[1:]))
    return [table(cells[0], rows), *(tag("p", remark) for remark in said)]


def _sound(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def _means(groups: Groups, points_of: Callable[[Run], Points]) -> list[Line]:
    return [
        Line(series, over_seeds([points_of(run) for run in runs]), name)
        for series, (name, runs) in enumerate(groups.items())
    ]


def _training(groups: Groups, axis: str) -> Node:
    """The held-out score and the loss against `axis`, and then the loss against the others."""

    def against(caption: str, x: str, y: str, label: str) -> Node:
        lines = _means(groups, lambda run: curve(run.log, x, y))
        return _lines(caption, lines, x if x == "seconds" else _AXES[x], label, "amount", "late")

    runs = [run for seeds in groups.values() for run in seeds]
    names = {name for run in runs for entry in run.log for name in entry}
    metrics = [
        *(run.probe["metric"] for run in runs if run.probe),
        "bits_per_byte",
        "error",
        "loss",
    ]
    figures = []
    if metric := next((name for name in metrics if f"valid_{name}" in names), None):
        key, label = f"valid_{metric}", metric.replace("_", " ")
        figures.append(against("Held-out score", axis, key, label))
        for name in sorted(name for name in names if name.startswith(f"{key}/")):
            figures.append(
                against(f"Held-out score on {name.partition('/')[2]}", axis, name, label)
            )
    for x in dict.fromkeys([axis, "seconds", "tokens", "macs"]):
        figures.append(against(f"Loss against {_AXES[x]}", x, "loss", "training loss"))
    return _grid(*figures)


def _depth(groups: Groups) -> Node:
    probes = [run.probe for runs in groups.values() for run in runs if run.probe]
    if not probes:
        return None
    metric = probes[0]["metric"].replace("_", " ")
    by_loops = _means(groups, lambda run: run.probe.get("by_loops", []))
    norms = _means(groups, lambda run: finite(list(enumerate(run.probe.get("state_norms", []), 1))))
    return _grid(
        _lines("Quality against loops", by_loops, "loops", f"held-out {metric}", "count"),
        _lines("State norm by visit", norms, "block visit", "root mean square", "count"),
    )


def _lengths(groups: Groups) -> Iterator[Node]:
    probes = [run.probe for runs in groups.values() for run in runs if "lengths" in run.probe]

    def against_length(name: str) -> list[Line]:
        return _means(
            groups, lambda run: [[r["length"], r[name]] for r in run.probe.get("lengths", [])]
        )

    if probes:
        yield note(
            f"Training went up to length {probes[0]['trained_length']}. Each point is a small "
            "sample of held-out problems, so take exact figures from loopfold eval."
        )
        yield _grid(
            _lines(
                "Exact match", against_length("accuracy"), "length", "accuracy", "count", "share"
            ),
            _lines("Passes taken", against_length("passes"), "length", "passes", "count"),
        )


def _passes(run: Run, prefix: str = "") -> Node:
    counts, spread = run.probe.get("pass_counts"), run.probe.get("spread")
    figures = []
    if counts:
        rows = {row["length"]: row["by_passes"] for row in run.probe["lengths"]}
        caption = f"{prefix}Exact match with fixed passes"
        figures.append(Captioned(caption, charts.accuracies(rows, counts)))
    if spread:
        caption = f"{prefix}One problem: each state's distance from its last value"
        figures.append(Captioned(caption, charts.spread(spread)))
    return _grid(*figures)


def _experts(run: Run, prefix: str = "") -> Iterator[Node]:
    maps: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(dict)
    for use in sorted(run.probe.get("expert_use", ()), key=lambda use: use["block"]):
        maps[use["stage"], use["router"]][f"{use['block'] + 1} · {use['visit'] + 1}"] = use["load"]
    if maps:
        yield note("Expert use by block and visit, on held-out rows. An even share is 1×.")
        figures = [
            Captioned(
                f"{prefix}{_ROUTERS.get(router, router)} experts, stage {stage + 1}",
                charts.loads(rows),
            )
            for (stage, router), rows in sorted(maps.items())[:MAX_EXPERT_CHARTS]
        ]
        yield _grid(*figures)


def _samples(run: Run) -> Iterator[Node]:
    # A probe without this mark quotes the held-out text.
    if (samples := run.probe.get("samples")) and run.probe.get("neutral_samples"):
        yield note("A made-up prompt in bold, and how the model goes on.")
        for prompt, continuation in samples:
            yield tag("blockquote", tag("b", prompt), continuation)


def _command(command: str) -> Iterator[Node]:
    if command:
        again = note(
            "Absolute paths are cut to their base names. With the same --out it resumes; with "
            "another it starts afresh."
        )
        shown = tag("pre", shareable_command(command), class_="command")
        yield from _section("To reproduce", shown, again)


def _section(title: str, *content: Node) -> list[Node]:
    return [tag("h2", title), *content] if any(node is not None for node in content) else []


def _grid(*figures: Node) -> Node:
    return tag("div", *figures, class_="charts") if any(f is not None for f in figures) else None


def _lines(caption: str, lines: Sequence[Line], x: str, y: str, *axes: Any) -> Node:
    drawn = [line for line in lines if line.points]
    return Captioned(caption, charts.lines(drawn, x, y, *axes)) if drawn else None


def _label(series: int, name: str) -> Node:
    """A layout's own flags go below it, where they may wrap."""
    layout, *flags = name.split(",")
    below = tag("div", *(tag("span", flag) for flag in flags), class_="flags note")
    return tag("div", _swatch(series), layout, below)


def _swatch(series: int) -> Node:
    return tag("span", class_="swatch", style=f"background: {charts.colour(series)}")
