"""`loopfold eval --sweep`: quality against measured speed, over loop counts and thresholds."""

from collections.abc import Callable
from pathlib import Path

from loopfold.config.options import Result
from loopfold.config.schedule import Auto, Depth, depth_of, loop_counts
from loopfold.data.text.language_windows import inputs_of
from loopfold.data.text.windows import Windows
from loopfold.errors import require
from loopfold.files import make_folder
from loopfold.language.options import THRESHOLDS, LanguageScoring
from loopfold.language.speed import decoding_speeds
from loopfold.models.language import LanguageModel
from loopfold.progress import progress
from loopfold.report.plots import save_frontier
from loopfold.report.text import table

MAX_COUNTS = 12
TIMED_TEXTS, TIMED_TOKENS = 21, 256
PLOT = "loops.png"


def sweep(
    model: LanguageModel,
    windows: Windows,
    options: LanguageScoring,
    score: Callable[[Depth], Result],
) -> Result:
    config = model.config
    written = loop_counts(config, None)
    require(written, f"--sweep needs a stage with x, and the layout {config.layout!r} has none")
    out = options.plots_folder(options.model)
    make_folder(out)
    depths: list[Depth] = [*_counts(options.max_loops or max(written))]
    if options.thresholds or any(map(config.has_passes, range(len(config.shapes)))):
        depths += [depth_of(config, "auto", value) for value in options.thresholds or THRESHOLDS]
    full = written[0] if len(set(written)) == 1 else written
    depths += [] if full in depths else [full]
    scores = [score(depth) for depth in depths]

    texts = [
        inputs_of(batch[0])[:TIMED_TOKENS].tolist() for batch in windows.in_order(1, TIMED_TEXTS)
    ]
    with progress("timing", options.quiet) as report:
        speeds = decoding_speeds(model, texts, depths, lambda share: report(share, ""))
    at_full = depths.index(full)
    points = [
        {
            "loops": "auto" if isinstance(depth, Auto) else depth,
            "threshold": depth.threshold if isinstance(depth, Auto) else None,
            "mean_passes": found.get("mean_passes"),
            "bits_per_byte": found["bits_per_byte"],
            "tokens_per_second": speed,
            "speedup": speed / speeds[at_full],
        }
        for depth, found, speed in zip(depths, scores, speeds, strict=True)
    ]
    _plot(out / PLOT, points, config.layout)
    rows = [[name.replace("_", " ") for name in points[0]], *(list(p.values()) for p in points)]
    return {"table": table(rows), **scores[at_full], "sweep": points, "plot": str(out / PLOT)}


def _counts(most: int) -> list[int]:
    """All of them, or a geometric series."""
    if most <= MAX_COUNTS:
        return list(range(1, most + 1))
    return sorted({round(most ** (step / (MAX_COUNTS - 1))) for step in range(MAX_COUNTS)})


def _plot(path: Path, points: list[Result], layout: str) -> None:
    series: dict[str, list[tuple[float, float, str]]] = {}
    for point in points:
        auto = point["loops"] == "auto"
        series.setdefault("auto, by threshold" if auto else "fixed, by loops", []).append(
            (point["speedup"], point["bits_per_byte"], str(point["threshold" if auto else "loops"]))
        )
    save_frontier(
        path, series, layout, "decoding speed, against the written count", "bits per byte"
    )
