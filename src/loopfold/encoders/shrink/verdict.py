"""Chooses the model that `shrink` saves, times it, and tells the user what was gained and lost."""

import logging
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from loopfold.config.options import Result
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.judge import Judge
from loopfold.encoders.shrink.runtime import Runtime, Shipped, Stopwatch
from loopfold.encoders.shrink.work import Shape, Work
from loopfold.models.encoder import Encoder
from loopfold.progress import progress
from loopfold.report.charts import frontier, save_png

log = logging.getLogger(__name__)

PLOT = "shrink.png"
MAX_SECONDS = 90  # for the final timing
ROUNDING = 1e-3  # of a drop, in points


def save_within_limit(
    models: Iterable[tuple[Shape, Encoder]],
    found: Result,
    runtime: Runtime,
    judge: Judge,
    options: Shrink,
) -> Result:
    """Saves the first of `models` that is within the limit, or else the original.

    An explicit layout is saved whatever it loses. `found` is the record of the search. It returns
    the result of `shrink`.
    """
    stopwatch = Stopwatch(judge.task, list(judge.rows), runtime.device)
    work = Work(runtime.teacher.config, stopwatch.lengths, runtime.int8)
    limit, rejected = options.drop_limit(bool(judge.score_name)), list[Result]()
    with progress("judging", options.quiet) as judge.report:
        of_rival = judge.verdict(judge.outputs(runtime.rival.run)) if runtime.rival else None
        for shape, model in chain(models, [(work.whole, runtime.teacher)]):
            shipped = runtime.shipped(model)
            is_rival = shipped is runtime.rival
            verdict = (
                of_rival if of_rival and is_rival else judge.verdict(judge.outputs(shipped.run))
            )
            if options.layout or verdict["drop"] <= limit + ROUNDING:
                break
            rejected.append(shape.as_record() | {"drop": verdict["drop"]})
        else:  # int8 alone loses too much
            shipped, verdict = Shipped(runtime.teacher), judge.verdict(judge.wanted)
    log.info("Timing the result.")
    timed = [shipped, runtime.shipped(runtime.teacher), *filter(None, [runtime.rival])]
    seconds = min(6 * (options.minutes or DEFAULT_MINUTES), MAX_SECONDS)
    speedup, of_original, *rivals = runtime.speedups(stopwatch, timed, seconds)
    of_original = speedup if shape == work.whole else of_original
    result = {
        "layout": shipped.model.config.layout,
        **shape.as_record(),
        "baseline": runtime.peer.name if runtime.peer else "the original in loopfold",
        "speedup": speedup,
        "exact_gain": 1.0 if shipped.graph else of_original,
        "int8_gain": of_original if shipped.graph else 1.0,
        **work.gains(shape, speedup / of_original),
        **verdict,
        "score_is": judge.score_in_words,
        "max_drop": limit,
        "rejected": rejected,
        "int8_alone": of_rival and {"speedup": rivals[0], **of_rival},
        "search_ran_out": found["ran_out"],
        "candidates": found["candidates"],
        "plot": str(options.out / PLOT),
    }
    _plot(options.out / PLOT, result, judge)
    shipped.save(options.out)
    return _summary(result, work, shipped, options) | result


def _summary(result: Result, work: Work, shipped: Shipped, options: Shrink) -> Result:
    """Returns the text to print, and whether every goal is met."""
    shape, limit, speedup = Shape.of(result), result["max_drop"], result["speedup"]
    lines = [
        f"Not saved, as it lost {one['drop']:.1f} points: {work.in_words(Shape.of(one))}"
        f"{', in int8' * options.int8}."
        for one in result["rejected"]
    ]
    lines += [
        f"Saved: {work.in_words(shape)}{', in int8' if shipped.graph else ''}.",
        f"It is {speedup:.2f}× as fast as {result['baseline']}.",
        *_against_int8(result, shape == work.whole and bool(shipped.graph)),
        f"On {result['rows']:,} rows that neither search nor recovery saw, with 95% intervals:",
        f"  agreement ({result['agreement_is']}) {_percent(result, 'agreement')}",
    ]
    for name in (key.removeprefix("original_") for key in result if key.startswith("original_")):
        lines.append(
            f"  {result['score_is']} {_percent(result, name)}; the original has "
            f"{result[f'original_{name}']:.1%}"
        )
    lines.append(
        "  points lost {:.1f} ({:.1f} to {:.1f})".format(result["drop"], *result["drop_interval"])
    )
    goals = {f"{options.speedup:g}× as fast": speedup >= options.speedup} if options.speedup else {}
    goals[f"a drop of at most {limit:g} point{'s' * (limit != 1)}"] = (
        result["drop"] <= limit + ROUNDING
    )
    if options.int8 and not shipped.graph:
        goals["int8"] = False
    lines += [f"The goal of {goal} is {'met' if met else 'MISSED'}." for goal, met in goals.items()]
    if any(Shape.of(one) != work.whole for one in result["rejected"]):
        lines.append("The same command with more --minutes trains the fastest model further.")
    if result["search_ran_out"]:
        lines.append("The search ran out of time. More --minutes and a new --out may do better.")
    lines.append(f"The model is in {options.out}, and the trade is drawn in {result['plot']}.")
    return {"summary": "\n".join(lines), "met": all(goals.values())}


def _against_int8(result: Result, is_rival: bool) -> list[str]:
    if not (rival := result["int8_alone"]):
        return ["It was not compared with the original in int8, which needs the onnx extra."]
    if is_rival:
        return []
    ratio = result["speedup"] / rival["speedup"]
    change = f"{'gains' if rival['drop'] < 0 else 'loses'} {abs(rival['drop']):.1f} points"
    lines = [f"It is {ratio:.2f}× as fast as the original in int8, which {change}."]
    if ratio <= 1 and rival["drop"] <= max(result["drop"], result["max_drop"]):
        lines.append("That is the better choice. For it, give --int8 --speedup 1 and a new --out.")
    return lines


def _percent(result: Result, name: str) -> str:
    low, high = result[f"{name}_interval"]
    return f"{result[name]:.1%} ({low:.1%} to {high:.1%})"


def _plot(path: Path, result: Result, judge: Judge) -> None:
    """Draws the candidates' expected scores against their speeds, beside the judged ones."""
    name = judge.score_name
    best = 100 * result[f"original_{name}"] if name else 100
    named = {
        "repaired without training, as estimated": result["candidates"],
        "the saved model": [result],
        "the original in int8": [result["int8_alone"]] if result["int8_alone"] else [],
    }
    series = {
        title: sorted((one["speedup"], best - one["drop"], "") for one in own)
        for title, own in named.items()
        if own
    }
    score = judge.score_in_words or f"agreement ({judge.name})"
    labels = f"speed against {result['baseline']}", f"{score}, %"
    save_png(path, frontier("Speed against score", series, *labels, best - result["max_drop"]))
