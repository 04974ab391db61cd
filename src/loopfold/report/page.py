"""Gathers what the template `page.html` shows of a run, a study or a ladder of studies."""

import base64
import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple, Self

import jinja2
import numpy as np

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.data.tables.writing import opened_sheet
from loopfold.errors import require
from loopfold.files import atomic, make_folder, read_record
from loopfold.folders import METRICS, PROBE
from loopfold.models.migrate import migrate_probe
from loopfold.report import charts, text
from loopfold.report.charts import Chart, Curve, lines

MAX_POINTS = 60  # of a training curve; more are averaged
MAX_EXPERT_CHARTS = 12
MAX_FILE_NAME = 100

_AXES = {"seconds": "time", "step": "steps", "tokens": "tokens", "macs": "MACs"}  # by the log's key
MATCHED_AXES = {"time": "seconds", "steps": "step", "parameters": "tokens", "macs": "macs"}
_ROUTERS = {"feed_forward": "Feed-forward", "value": "Value", "output": "Output"}
_FURTHER_SCORES = {"symbol_accuracy": "Held-out accuracy by symbol", "loss": "Held-out loss"}
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")

Points = Iterable[Sequence[float]]  # each an x and a y, and perhaps the two edges of a band


class Measured(NamedTuple):
    """What a run has measured."""

    log: Sequence[Mapping[str, float]]
    probe: Result  # empty until the run has finished, and for a sharded run

    @classmethod
    def read(cls, folder: Path, is_finished: bool = True) -> Self:
        """Reads a run's folder. The paths in the log's keys become base names."""
        log = list(_read_log(folder / METRICS))
        names = text.shareable_keys(key for entry in log for key in entry)
        has_probe = is_finished and (folder / PROBE).exists()
        probe = migrate_probe(read_record(folder / PROBE)) if has_probe else {}
        return cls([{names[key]: value for key, value in entry.items()} for entry in log], probe)


def _read_log(path: Path) -> Iterator[dict[str, float]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError):
            # A run that is alive, or was killed, may have half a last line.
            require(not line.endswith(b"\n"), f"{path}, line {number} is damaged; remove the line")


Seeds = Mapping[str, Sequence[Measured]]  # each layout's runs, in the order of the ranking


class Page(NamedTuple):
    """A rendered page, and the charts on it in their order."""

    html: str
    charts: list[Chart]

    def write_figures(self, folder: Path, file_format: str) -> list[Path]:
        """Writes each chart to a file named after its title, and its numbers to a CSV file."""
        make_folder(folder)
        paths, uses = [], Counter[str]()
        for chart in self.charts:
            words = re.findall("[a-z0-9]+", chart.title.lower().replace("'", ""))
            name = "-".join(words)[:MAX_FILE_NAME]
            uses[name] += 1
            name += f"-{uses[name]}" if uses[name] > 1 else ""
            paths.append(folder / f"{name}.{file_format}")
            with atomic(paths[-1]) as partial:
                partial.write_bytes(chart.image(file_format))
            with opened_sheet(folder / f"{name}.csv") as sheet:
                for row in chart.rows:
                    sheet.write(row)
        return paths


def render(**content: object) -> Page:
    """Fills the template, which escapes all text and leaves out whatever is not given."""
    shown: list[Chart] = []

    def embed(chart: Chart) -> str:
        shown.append(chart)
        return f"data:image/svg+xml;base64,{base64.b64encode(chart.image()).decode()}"

    html = _template().render(content, embed=embed, colour=charts.colour, runs=_runs)
    return Page(_UNSHOWABLE.sub("\ufffd", html.strip()) + "\n", shown)


def _runs(board: Sequence[Sequence[Sequence[Any]]]) -> Iterator[list[tuple[str, int, bool]]]:
    """Yields each row of (symbol, id, whether it is right), with like cells joined into one."""
    width = max((len(cell[0]) for row in board for cell in row), default=1)
    for row in board:
        runs = groupby(row, lambda cell: (cell[1], cell[2]))
        yield [("".join(f"{c[0]:>{width + (width > 1)}}" for c in run), *key) for key, run in runs]


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("loopfold.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html")


def run_page(config: ModelConfig, run: Measured, result: Result, command: str) -> Page:
    """Returns the report of one run. `result` is empty until the run has finished."""
    counted, alone = cost(config), {"": [run]}
    sizes = {"width": config.width, "parameters": counted.parameters}
    return render(
        title=f"A run of {config.layout}",
        is_unfinished=not result,
        is_probed=bool(run.probe),
        figures=text.main_figures({**sizes, "MACs a token": counted.macs_per_token, **result}),
        summary=_shareable_summary(result),
        run=_model_details(config, run.probe),
        training=training_charts(alone, "seconds", every_axis=not config.problems),
        command=text.shareable_command(command),
        **_probe_charts(alone),
    )


def _shareable_summary(result: Result) -> str:
    """Cuts the run's folder, which is where its plot is, to its base name."""
    summary, plot = result.get("summary", ""), result.get("plot", "")
    folder = plot.removesuffix(text.base_name(plot))[:-1]
    return summary.replace(folder, text.base_name(folder)) if folder else summary


def study_page(
    result: Result, seeds: Seeds, configs: Mapping[str, ModelConfig], axis: str, command: str
) -> Page:
    """Returns the report of a study, whose training curves have the log's key `axis` as x."""
    ranking, metric = result["ranking"], text.metric_of(result)
    scores = {row["layout"]: _sound_scores(row) for row in ranking}
    trials = {row["layout"]: _curve(sorted(row["trials"])) for row in ranking}
    return render(
        title=text.study_title(result),
        standings=text.standings(result),
        remarks=text.remarks(result),
        overview=[
            charts.seed_scores("Each seed's score", scores, metric),
            lines("The shorter tuning runs", trials, "learning rate", metric, "log"),
        ],
        has_bands=any(len(runs) > 1 for runs in seeds.values()),
        training=training_charts(seeds, axis, not any(one.problems for one in configs.values())),
        first_seeds=[
            (series, name, _model_details(configs[name], runs[0].probe, f"{name}: "))
            for series, (name, runs) in enumerate(seeds.items())
            if runs
        ],
        command=text.shareable_command(command),
        **_probe_charts(seeds),
    )


def ladder_page(result: Result, command: str) -> Page:
    """Returns the report of a ladder, which is one study at each of several budgets."""
    return render(
        title=text.ladder_title(result),
        standings=text.ladder_standings(result),
        remarks=text.ladder_remarks(result),
        overview=[ladder_chart(result)],
        budgets=[
            (text.budget_of(rung, result["unit"]), rung["folder"], text.standings(rung))
            for rung in result["budgets"]
        ],
        command=text.shareable_command(command),
    )


def ladder_chart(result: Result) -> Chart:
    """Returns the chart of each layout's score against the budget."""
    rungs = result["budgets"]
    points: dict[str, list[list[float]]] = {row["layout"]: [] for row in rungs[-1]["ranking"]}
    for rung in rungs:
        for row in rung["ranking"]:
            if own := _sound_scores(row):
                points[row["layout"]].append([rung["budget"], row["score"], min(own), max(own)])
    curves = {name: _curve(own) for name, own in points.items()}
    return lines("Score against budget", curves, result["unit"], text.metric_of(rungs[-1]), "log")


def training_charts(seeds: Seeds, axis: str, every_axis: bool = True) -> list[Chart]:
    """Returns the held-out scores and the loss against `axis`, then the loss against the others."""

    def against(title: str, x: str, y: str, y_label: str) -> Chart:
        curves = _means(seeds, lambda run: _logged(run.log, x, y))
        return lines(title, curves, x if x == "seconds" else _AXES[x], y_label, y_range="late")

    runs = [run for own in seeds.values() for run in own]
    keys = {key for run in runs for entry in run.log for key in entry}
    metrics = [run.probe["metric"] for run in runs if run.probe]
    metrics += ["bits_per_byte", "error", "loss"]  # for a run without a probe
    found = []
    if metric := next((name for name in metrics if f"valid_{name}" in keys), None):
        label = metric.replace("_", " ")
        found.append(against("Held-out score", axis, f"valid_{metric}", label))
        for key in sorted(key for key in keys if key.startswith(f"valid_{metric}/")):
            found.append(against(f"Held-out score on {key.partition('/')[2]}", axis, key, label))
        for name, title in _FURTHER_SCORES.items() if "valid_symbol_accuracy" in keys else ():
            found.append(against(title, axis, f"valid_{name}", name.replace("_", " ")))
    for x in dict.fromkeys([axis, "seconds", "tokens", "macs"] if every_axis else [axis]):
        found.append(against(f"Loss against {_AXES[x]}", x, "loss", "training loss"))
    return found


def _probe_charts(seeds: Seeds) -> dict[str, object]:
    """Returns the template's variables for its sections on depth and on longer problems."""
    probes = [run.probe for runs in seeds.values() for run in runs if run.probe]
    if not probes:
        return {}

    trained = next((one["trained_length"] for one in probes if "lengths" in one), None)

    def by_length(title: str, key: str, y_label: str, y_range: charts.YRange) -> Chart:
        curves = _means(
            seeds,
            lambda run: sorted(
                [row["length"], row.get(key)] for row in run.probe.get("lengths", [])
            ),
        )
        mark = ("trained", trained) if trained else None
        return lines(title, curves, "length", y_label, "count", y_range, mark)

    score = f"held-out {text.metric_of(probes[0])}"
    by_loops = _means(seeds, lambda run: run.probe.get("by_loops", []))
    reach = [x for curve in by_loops.values() for x in curve.x]
    for name, runs in seeds.items():  # a model without a loop is a level line beside the others
        scores = [run.probe["score"] for run in runs if "score" in run.probe]
        if reach and scores and not by_loops[name].x:
            by_loops[name] = Curve([min(reach), max(reach)], [fmean(scores)] * 2)
    norms = _means(seeds, lambda run: enumerate(run.probe.get("state_norms", []), 1))
    return {
        "depth": [
            lines("Quality against loops", by_loops, "loops", score, "count"),
            lines("State norm by visit", norms, "block visit", "root mean square", "count"),
        ],
        "lengths": [
            by_length("Exact match", "accuracy", "accuracy", "share"),
            by_length("Accuracy by symbol", "symbol_accuracy", "accuracy", "share"),
            by_length("Passes taken", "passes", "passes", "all"),
        ],
        "trained_length": trained,
    }


def _model_details(config: ModelConfig, probe: Result, prefix: str = "") -> dict[str, object]:
    """Returns what is shown of one trained model, and is not averaged over seeds."""
    passes = []
    if counts := probe.get("pass_counts"):
        rows = {row["length"]: row["by_passes"] for row in probe["lengths"]}
        passes.append(charts.accuracies(f"{prefix}Exact match with fixed passes", rows, counts))
    if by_pass := probe.get("spread"):
        title = f"{prefix}One problem: each state's distance from its last value"
        passes.append(charts.distances(title, by_pass))

    loads: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(dict)
    for use in sorted(probe.get("expert_use", ()), key=lambda use: use["block"]):
        loads[use["stage"], use["router"]][f"{use['block'] + 1} · {use['visit'] + 1}"] = use["load"]
    experts = []
    for (stage, router), by_visit in sorted(loads.items())[:MAX_EXPERT_CHARTS]:
        title = f"{prefix}{_ROUTERS.get(router, router)} experts, stage {stage + 1}"
        experts.append(charts.expert_loads(title, by_visit))

    shown = {name: probe.get(name) for name in ("samples", "answers", "frames")}
    return {"diagram": text.diagram(config), "passes": passes, "experts": experts} | shown


def _sound_scores(row: Result) -> list[float]:
    """Returns the scores of a layout's seeds that did not diverge."""
    return [score for score in row["scores"] if score is not None]


def _finite(points: Points) -> list[Sequence[float]]:
    return [point for point in points if point[1] is not None and math.isfinite(point[1])]


def _curve(points: Points) -> Curve:
    return Curve(*zip(*_finite(points), strict=True))


def _logged(log: Sequence[Mapping[str, float]], x: str, y: str) -> Points:
    """Returns a log's finite points of `y` against `x`, averaged down to at most `MAX_POINTS`."""
    entries = [entry for entry in log if y in entry]
    if y == "loss" and entries:
        # A loss that was logged early, at a save, is the mean of few steps and too noisy to show.
        gaps = [b - a for a, b in pairwise([0, *(entry["step"] for entry in entries)])]
        usual = median(gaps)
        entries = [entry for entry, gap in zip(entries, gaps, strict=True) if gap >= usual / 2]
    points = _finite((entry[x], entry[y]) for entry in entries if x in entry)
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [[fmean(values) for values in zip(*part, strict=True)] for part in parts]


def _means(seeds: Seeds, points_of: Callable[[Measured], Points]) -> dict[str, Curve]:
    return {name: _mean([_curve(points_of(run)) for run in runs]) for name, runs in seeds.items()}


def _mean(curves: Sequence[Curve]) -> Curve:
    """Returns the seeds' mean where all of them reach, in a band from the lowest to the highest."""
    curves = [curve for curve in curves if curve.x]
    if len(curves) < 2:
        return curves[0] if curves else Curve()
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if first <= last:
        xs = np.unique(np.array(curves[0].x, float).clip(first, last))
    else:  # runs that never overlap, as with one point each at nearly one time, meet in the middle
        xs = np.array([(first + last) / 2])
    ys = np.stack([np.interp(xs, curve.x, curve.y) for curve in curves])
    return Curve(xs.tolist(), ys.mean(0).tolist(), ys.min(0).tolist(), ys.max(0).tolist())
