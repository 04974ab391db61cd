"""What `shrink` says of its result: where the speed came from, and whether the goal is met."""

from collections import defaultdict
from pathlib import Path

from loopfold.config.options import Result
from loopfold.encoders.options import Shrink
from loopfold.encoders.refit import relaid
from loopfold.encoders.relayout import Strides, own_plan
from loopfold.encoders.shrink.agreement import CUTOFF
from loopfold.encoders.shrink.runtime import Runtime, Served, Stopwatch, run_of
from loopfold.report.plots import save_frontier

PLOT = "shrink.png"
MAX_SECONDS = 90  # for the final timing
LARGE_DROP = 3  # points
_SCORES = {"ndcg": f"NDCG at {CUTOFF}", "recall": f"recall at {CUTOFF}"}


def gains(
    result: Served, plan: Strides, runtime: Runtime, stopwatch: Stopwatch, seconds: float
) -> tuple[Result, float | None]:
    """Splits the speed-up among the runtime, dropped blocks and folds. Also the int8 rival's."""
    teacher, own = runtime.teacher, own_plan(runtime.teacher.config)
    unfolded = tuple(old if new else new for old, new in zip(own, plan, strict=True))
    names = {unfolded: "unfolded", plan: "result", own: "original"}  # equal plans are timed once
    models = {"original": runtime.original, names[plan]: result}
    if names[unfolded] not in models:
        models["unfolded"] = runtime.shipped(relaid(teacher, unfolded))
    if runtime.rival and not runtime.int8:
        models["rival"] = runtime.rival
    runs = {name: run_of(model) for name, model in models.items()}
    times = runtime.race(stopwatch, runs, min(seconds, MAX_SECONDS))
    speeds = {name: times["baseline"] / time for name, time in times.items()}
    return {
        "baseline": runtime.peer.name if runtime.peer else "the original in loopfold",
        "speedup": speeds[names[plan]],
        "exact_gain": 1.0 if runtime.int8 else speeds["original"],
        "int8_gain": speeds["original"] if runtime.int8 else 1.0,
        "drop_gain": speeds[names[unfolded]] / speeds["original"],
        "fold_gain": speeds[names[plan]] / speeds[names[unfolded]],
    }, speeds.get("original" if runtime.int8 else "rival")


def summary(result: Result, options: Shrink) -> Result:
    speedup, drop = result["speedup"], result["drop"]
    gain, source = ("int8_gain", "from int8") if options.int8 else ("exact_gain", "exact")
    lines = [
        f"{result['layout']}{' in int8' * options.int8} is {speedup:.2f}× as fast as "
        f"{result['baseline']}:",
        f"  {result[gain]:.2f}× {source}, {result['fold_gain']:.2f}× from folds and "
        f"{result['drop_gain']:.2f}× from dropped blocks.",
        f"On {result['rows']:,} rows that neither search nor recovery saw, with 95% intervals:",
        f"  agreement ({result['agreement_is']}) {_percent(result, 'agreement')}",
    ]
    for name in (key.removeprefix("original_") for key in result if key.startswith("original_")):
        low, high = result["drop_interval"]
        lines += [
            f"  {_SCORES.get(name, name)} {_percent(result, name)}; the original has "
            f"{result[f'original_{name}']:.1%}",
            f"  a drop of {drop:.1f} points ({low:.1f} to {high:.1f})",
        ]
    lines += _against_int8(result, options)
    if result["search_ran_out"]:
        lines.append(
            "The search ran out of time. More --minutes and a new --out may find more speed."
        )
    if options.max_drop is None and drop > LARGE_DROP:
        lines.append(f"WARNING: it loses {drop:.1f} points. Set a limit with --max-drop.")
    goals = _goals(options, speedup, drop)
    lines += [f"The goal of {goal} is {'met' if met else 'MISSED'}." for goal, met in goals.items()]
    if not all(goals.values()):
        lines.append("The nearest model that was found is saved all the same.")
    lines.append(
        f"The model is in {options.out}, and the candidates are drawn in {result['plot']}."
    )
    return {"summary": "\n".join(lines), "met": all(goals.values())}


def _goals(options: Shrink, speedup: float, drop: float) -> dict[str, bool]:
    goals = {}
    if options.goal_speedup is not None:
        goals[f"{options.goal_speedup:g}× as fast"] = speedup >= options.goal_speedup
    if options.max_drop is not None:
        goals[f"a drop of at most {options.max_drop:g} points"] = drop <= options.max_drop + 1e-3
    return goals


def _against_int8(result: Result, options: Shrink) -> list[str]:
    if not (rival := result["int8_alone"]):
        return [
            "It was not compared with the original in int8, which needs a CPU and the onnx extra."
        ]
    ratio = result["speedup"] / rival["speedup"]
    lines = [
        f"The original in int8 is {rival['speedup']:.2f}× as fast, with a drop of "
        f"{rival['drop']:.1f} points. This result has {ratio:.2f}× its speed."
    ]
    is_rival = options.int8 and result["fold_gain"] == result["drop_gain"] == 1
    if not is_rival and ratio <= 1 and rival["drop"] <= max(result["drop"], options.max_drop or 0):
        lines.append(
            "The original in int8 is the better choice. For it, give --int8 --speedup 1 and a "
            "new --out."
        )
    return lines


def _percent(result: Result, name: str) -> str:
    low, high = result[f"{name}_interval"]
    return f"{result[name]:.1%} ({low:.1%} to {high:.1%})"


def plot(path: Path, result: Result, measure: str, validated: float | None) -> None:
    """`validated` stands in for a verdict that is not by the candidates' `measure`."""
    series: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    ranked = sorted(result["candidates"], key=lambda one: -one["rows"])
    for place, one in enumerate(ranked):
        kind = "with dropped blocks" if one["dropped"] else "with every block"
        label = one["layout"] if place < 3 or one["chosen"] else ""
        series[f"untrained, {kind}"].append((one["speedup"], one["agreement"], label))
    speedup, layout, rival = result["speedup"], result["layout"], result["int8_alone"]
    if validated is not None:
        series["the result, on its validation rows"].append((speedup, validated, layout))
    else:
        series["the result, on unseen rows"].append((speedup, result["agreement"], layout))
        if rival:
            series["the original in int8, on those"].append(
                (rival["speedup"], rival["agreement"], "")
            )
    labels = f"speed against {result['baseline']}", f"agreement ({measure})"
    save_frontier(path, series, "The layouts that were tried", *labels, joined=False)
