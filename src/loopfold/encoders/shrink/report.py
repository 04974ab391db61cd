"""What `shrink` says of its result: where the speed came from, and whether the goal is met."""

from collections import defaultdict
from pathlib import Path

from loopfold.config.options import Result
from loopfold.encoders.options import Shrink
from loopfold.encoders.refit import relaid
from loopfold.encoders.relayout import Strides, own_plan
from loopfold.encoders.shrink.peer import Peer
from loopfold.encoders.shrink.timing import Stopwatch, run_of
from loopfold.models.encoder import Encoder
from loopfold.report.plots import save_frontier

PLOT = "shrink.png"
MAX_SECONDS = 90  # for the final timing


def gains(
    student: Encoder,
    teacher: Encoder,
    plan: Strides,
    peer: Peer | None,
    stopwatch: Stopwatch,
    seconds: float,
) -> Result:
    """Splits the speed-up into three factors: our exact runtime, dropped blocks, and folds."""
    own = own_plan(teacher.config)
    unfolded = tuple(old if new else new for old, new in zip(own, plan, strict=True))
    runs = {step: run_of(relaid(teacher, step)) for step in (own, unfolded)}
    runs[plan] = run_of(student)
    times = stopwatch.race(runs | ({(): peer.run} if peer else {}), min(seconds, MAX_SECONDS))
    baseline = times.get((), times[own])
    return {
        "baseline": peer.name if peer else "the original in loopfold",
        "speedup": baseline / times[plan],
        "exact_gain": baseline / times[own],
        "drop_gain": times[own] / times[unfolded],
        "fold_gain": times[unfolded] / times[plan],
    }


def summary(result: Result, options: Shrink) -> Result:
    speedup, drop = result["speedup"], result["drop"]
    met, goal = True, None
    if options.goal_speedup is not None:
        met, goal = speedup >= options.goal_speedup, f"{options.goal_speedup:g}× as fast"
    elif options.max_drop is not None:
        met, goal = (
            drop <= options.max_drop + 1e-3,
            f"a drop of at most {options.max_drop:g} points",
        )
    lines = [
        f"{result['layout']} is {speedup:.2f}× as fast as {result['baseline']}:",
        f"  {result['exact_gain']:.2f}× exact, {result['fold_gain']:.2f}× from folds and "
        f"{result['drop_gain']:.2f}× from dropped blocks.",
        f"On {result['rows']:,} rows that neither search nor recovery saw, with 95% intervals:",
        f"  agreement ({result['agreement_is']}) {_percent(result, 'agreement')}",
    ]
    for name in (key.removeprefix("original_") for key in result if key.startswith("original_")):
        low, high = result["drop_interval"]
        lines += [
            f"  {name} {_percent(result, name)}; the original has {result[f'original_{name}']:.1%}",
            f"  a drop of {drop:.1f} points ({low:.1f} to {high:.1f})",
        ]
    if goal and met:
        lines.append(f"The goal of {goal} is met.")
    elif goal:
        lines.append(f"The goal of {goal} is MISSED. The best model found is saved all the same.")
    lines.append(
        f"The model is in {options.out}, and the candidates are drawn in {result['plot']}."
    )
    return {"summary": "\n".join(lines), "met": met}


def _percent(result: Result, name: str) -> str:
    low, high = result[f"{name}_interval"]
    return f"{result[name]:.1%} ({low:.1%} to {high:.1%})"


def plot(path: Path, result: Result) -> None:
    series: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    ranked = sorted(result["candidates"], key=lambda one: -one["rows"])
    for place, one in enumerate(ranked):
        kind = "with dropped blocks" if one["dropped"] else "with every block"
        label = one["layout"] if place < 3 or one["chosen"] else ""
        series[f"untrained, {kind}"].append((one["speedup"], one["agreement"], label))
    final = result["speedup"], result["agreement"], result["layout"]
    series["the result, on unseen rows"].append(final)
    x_label, y_label = (
        f"speed against {result['baseline']}",
        f"agreement ({result['agreement_is']})",
    )
    save_frontier(path, series, "The layouts that were tried", x_label, y_label, joined=False)
