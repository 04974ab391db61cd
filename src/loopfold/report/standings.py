"""A study's result in words and figures, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from loopfold.report.text import format_number, table

_EQUAL = {"time": "time", "steps": "steps", "macs": "MACs a token", "parameters": "parameters"}


def title_of(result: Mapping[str, Any]) -> str:
    return f"{len(result['ranking'])} layouts at equal {_EQUAL[result['match']]}"


def standings(result: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each layout. A column that would be empty is left out."""
    ranks = {row["layout"]: rank for rank, row in enumerate(result["ranking"], 1)}
    rows = [
        {
            "layout": f"#{rank} {row['layout']}",
            result["metric"].replace("_", " "): row["score"],
            "spread": row["spread"],
            "within noise of": " ".join(f"#{ranks[n]}" for n in row["within_noise_of"]) or None,
            "diverged": f"{row['diverged']} of {len(row['scores'])}" if row["diverged"] else None,
            "width": row["width"],
            "experts": row["experts"],
            "parameters": row["parameters"],
            "MACs a token": row["macs_per_token"],
            "rate": f"{row['learning_rate']:.2g}",
            "tokens": row["tokens"],
            "seconds": row["seconds"],
        }
        for rank, row in enumerate(result["ranking"], 1)
    ]
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return [names, *([format_number(row[name]) for name in names] for row in rows)]


def remarks(result: Mapping[str, Any]) -> list[str]:
    if not result["finished"]:
        return ["The study has not finished. Its command resumes it."]
    ranking, seeds = result["ranking"], len(result["ranking"][0]["scores"])
    said = [_verdict(ranking, result["metric"].replace("_", " "))]
    if seeds > 1:
        said += [
            f"A score is the mean of {seeds} seeds, and its spread their standard deviation. Two "
            "are within noise if Student's t-test at 5% cannot tell them apart."
        ]
    if unequal := ", ".join(name.replace("_", " ") for name in result["unequal"]):
        said += [f"The layouts also differ in these, which may count for more: {unequal}."]
    if result["objective"] == "electra":
        said += ["Each layout has a generator of its own, so a weaker one faces easier fakes."]
    if edges := [r["layout"] for r in ranking if r["trials"] and not r.get("bracketed", True)]:
        said += [f"The best rate was the lowest or highest tried for {' and '.join(edges)}."]
    if any(row["trials"] for row in ranking) and not result["tested"]:
        said += ["The rates were tuned on the held-out data of these scores, which flatters all."]
    return said


def _verdict(ranking: Sequence[Mapping[str, Any]], metric: str) -> str:
    sound = [row["layout"] for row in ranking if not row["diverged"]]
    if not sound:
        return "Every layout diverged. Give a lower --learning-rate, or --tune, and a new --out."
    best = ranking[0]
    among = " of those that never diverged" if len(sound) < len(ranking) else ""
    said = f"{best['layout']} has the lowest {metric}{among}."
    if len(best["scores"]) == 1:
        return f"{said} One seed cannot tell a difference from noise; give --seeds 3."
    if close := [name for name in best["within_noise_of"] if name in sound]:
        return f"{said} Its lead over {' and '.join(close)} is within noise."
    return f"{said} Its lead is larger than the noise." if len(sound) > 1 else said


def summary(result: Mapping[str, Any]) -> str:
    parts = title_of(result), table(standings(result)), "\n".join(remarks(result))
    return "\n\n".join([*parts, f"The report is {result['report']}"])


def budget_of(rung: Mapping[str, Any], unit: str) -> str:
    return f"{rung['budget']:,} {unit.removesuffix('s') if rung['budget'] == 1 else unit}"


def ladder_title(result: Mapping[str, Any]) -> str:
    rungs = result["budgets"]
    budgets = " to ".join(dict.fromkeys(f"{rungs[at]['budget']:,}" for at in (0, -1)))
    return f"{title_of(rungs[-1])}, for {budgets} {result['unit']}"


def ladder_standings(result: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each layout, in the order of the greatest budget."""
    rungs = result["budgets"]
    head = ["layout", *(budget_of(rung, result["unit"]) for rung in rungs)]
    by_name = [{row["layout"]: row for row in rung["ranking"]} for rung in rungs]
    rows = [
        [name, *(_with_spread(rows[name]) for rows in by_name), _time(result, name)]
        for name in by_name[-1]
    ]
    return [[*head, "time to the baseline"], *rows]


def _with_spread(row: Mapping[str, Any]) -> str:
    if row["score"] is None:
        return "diverged"
    return format_number(row["score"]) + (
        "" if row["spread"] is None else f" ± {row['spread']:.2g}"
    )


def _time(result: Mapping[str, Any], name: str) -> str:
    if not (found := result["time_to_baseline"].get(name)):
        return "not reached"
    return (
        f"{'at most ' if found['at_most'] else ''}{found['seconds']:,.1f} s, {found['share']:.2f}×"
    )


def ladder_remarks(result: Mapping[str, Any]) -> list[str]:
    """Of the crossings, those of the baseline and of any layout that leads at some budget."""
    rungs, unit, baseline = result["budgets"], result["unit"], result["baseline"]
    notable = {baseline, *(rung["ranking"][0]["layout"] for rung in rungs)}
    said = [] if result["finished"] else ["The ladder has not finished. Its command resumes it."]
    said += [
        f"{one['layout']} overtakes {one['overtakes']} at about {_rounded(one['budget'])} {unit}"
        + ("." if one["beyond_noise"] else ", which may be noise.")
        for one in result["crossings"]
        if notable & {one["layout"], one["overtakes"]}
    ]
    if len(rungs) > 1 and not result["crossings"]:
        said.append("The ranking is the same at every budget.")
    verdict, *others = remarks(rungs[-1])
    metric, top = rungs[-1]["metric"].replace("_", " "), budget_of(rungs[-1], unit)
    return [
        *said,
        f"At {top}, {verdict}",
        f"The last column is when a layout has the {metric} that {baseline} has at {top}, "
        "interpolated between budgets.",
        *others,
    ]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def ladder_summary(result: Mapping[str, Any]) -> str:
    parts = ladder_title(result), table(ladder_standings(result)), "\n".join(ladder_remarks(result))
    return "\n\n".join([*parts, f"The report is {result['report']}"])
