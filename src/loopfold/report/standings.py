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
