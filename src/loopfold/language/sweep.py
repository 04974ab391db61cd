"""`loopfold eval --sweep` sets quality against decoding speed, over loop counts and thresholds."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from loopfold.config.options import Result
from loopfold.config.schedule import Auto, Depth, depth_of, loop_counts
from loopfold.data.text.windows import Windows, inputs_of
from loopfold.decoding.generation import decoder_for
from loopfold.decoding.interface import BatchRow, CausalModel
from loopfold.decoding.sampling import likeliest
from loopfold.errors import require
from loopfold.files import make_folder
from loopfold.language.options import THRESHOLDS, LanguageScoring
from loopfold.models.language import LanguageModel
from loopfold.nn.module_tools import evaluating
from loopfold.progress import ReportProgress, progress
from loopfold.report.charts import frontier, save_png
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
    """Scores and times the model at each depth, and plots the one against the other."""
    config = model.config
    written = loop_counts(config, None)
    require(written, f"--sweep needs a stage with x, and the layout {config.layout!r} has none")
    out = options.plots_folder(options.model.path)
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
        speeds = _decoding_speeds(model, texts, depths, report)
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
    """Returns every loop count up to `most`, or a geometric series if they are too many."""
    if most <= MAX_COUNTS:
        return list(range(1, most + 1))
    return sorted({round(most ** (step / (MAX_COUNTS - 1))) for step in range(MAX_COUNTS)})


def _decoding_speeds(
    model: CausalModel,
    texts: Sequence[Sequence[int]],
    depths: Sequence[Depth],
    report: ReportProgress,
) -> list[float]:
    """Measures the new tokens per second at each depth.

    Half of a text is the prompt. Its other half is fed token by token in place of the model's
    own choices, so that every depth decodes the same real text. The depths take turns on each
    token, in a changing order. Their shares of the time are medians over the texts, so that a
    pause of the machine does not distort them.
    """
    seconds, tokens = torch.zeros(len(texts), len(depths)), 0
    order, shuffle = list(range(len(depths))), random.Random(0).shuffle
    with evaluating(model):
        for number, text in enumerate(texts):
            row, spent = BatchRow(0, list(text[: max(1, len(text) // 2)])), [0.0] * len(depths)
            decoders = [decoder_for(model, depth, [row], len(text)) for depth in depths]
            for following in text[len(row.tokens) :] or [0]:
                shuffle(order)
                for at in order:
                    began = time.perf_counter()
                    likeliest(decoders[at].logits([row]))
                    spent[at] += time.perf_counter() - began
                row.cached, tokens = len(row.tokens), tokens + 1
                row.tokens.append(following)
            seconds[number] = torch.tensor(spent)
            report((number + 1) / len(texts), "")
    shares = (seconds / seconds.sum(1, keepdim=True)).median(0).values
    return (tokens / (shares * seconds.sum())).tolist()


def _plot(path: Path, points: list[Result], layout: str) -> None:
    series: dict[str, list[tuple[float, float, str]]] = {}
    for point in points:
        auto = point["loops"] == "auto"
        series.setdefault("auto, by threshold" if auto else "fixed, by loops", []).append(
            (point["speedup"], point["bits_per_byte"], str(point["threshold" if auto else "loops"]))
        )
    labels = "decoding speed, against the written count", "bits per byte"
    save_png(path, frontier(layout, series, *labels))
