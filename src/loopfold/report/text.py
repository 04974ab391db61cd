"""Numbers and tables for a terminal.

A layout as text: a line for each stage and fold, and a bar as long as the stage's sequence.

Paths as a report or a logging service gets them: without the folders above the file.

A study's result in words and figures, for the terminal and the page alike.
"""

import io
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Inject, Loops, Pool, Unpool, Visit, schedule

BETWEEN_TEXTS = "\n\n---\n\n"


def show(text: str, end: str = "\n") -> None:
    """Prints at once. A console that lacks a character gets a stand-in, not a traceback."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)


def format_number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < value < 0.001 else f"{value:,.{4 if value < 10 else 1}f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    from rich.console import Console  # slow to import, and `--help` does not need it
    from rich.table import Column, Table

    numbers = (Column(justify="right") for _ in rows[0][1:])
    grid = Table.grid(Column(), *numbers, padding=(0, 2))
    for row in rows:
        grid.add_row(*map(format_number, row))
    text = io.StringIO()
    plain = Console(
        file=text, width=1 << 16, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    plain.print(grid)
    return text.getvalue().removesuffix("\n")


BAR = 24


def diagram(config: ModelConfig, loops: Loops = None) -> str:
    lines, strides_seen = [], {1}
    for stage, own in groupby(schedule(config, loops), key=lambda step: step.stage):
        steps, shape = list(own), config.shapes[stage]
        match steps[0]:
            case Pool(ratio=ratio):
                lines.append(f"▼ pool by {ratio}".center(BAR).rstrip())
            case Unpool(ratio=ratio, stride=stride):
                skip = " + skip" if stride in strides_seen else ""
                lines.append(f"▲ unpool by {ratio}{skip}".center(BAR).rstrip())
        strides_seen.add(shape.stride)

        passes = sum(isinstance(step, Visit) for step in steps) // shape.blocks
        kind = "expert" if shape.experts else "dense"
        size = _counted(shape.blocks, f"{kind} block")
        notes = {
            f"{size} × {_counted(passes, 'loop')}" if shape.looped else size: True,
            (label := config.stages[stage].parts[0].label): label,
            "copy gate": config.stages[stage].copy_gate,
            "halting gate": config.stages[stage].loop.gate,
            "each repeated in turn": config.stages[stage].loop.order == "aabbcc",
            "input injected": any(isinstance(step, Inject) for step in steps),
            f"shared with stage {config.owner(stage)}": config.owner(stage) != stage,
            f"1/{shape.stride} of the tokens": shape.stride > 1,
        }
        bar = ("▒" if shape.experts else "█") * max(1, BAR // shape.stride)
        lines.append(f"{bar.center(BAR)}  {', '.join(note for note in notes if notes[note])}")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


# A path that leads out of the working folder, to the end of the text. It may follow "name=".
_PATH = re.compile(r"(?:^|(?<==))(?:~\w*|\.\.|[A-Za-z]:)?[/\\].*", re.DOTALL)


def base_name(path: str) -> str:
    """Returns the last part of a path of any system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or path


def without_folders(value: Any) -> Any:
    """Returns plain data with each path that leads out of the working folder as its base name."""
    if isinstance(value, dict):
        return {key: without_folders(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(one) for one in value]
    return _PATH.sub(lambda path: base_name(path[0]), value) if isinstance(value, str) else value


def shareable_command(command: str) -> str:
    """Returns a command line with base names. Its words may be quoted for sh or for Windows."""
    word = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"]|['"])+""")

    def shorten(found: re.Match[str]) -> str:
        text = re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda part: part[1] or part[2] or "", found[0])
        short = without_folders(text)
        return found[0] if short == text else shlex.quote(short)

    return word.sub(shorten, command)


def shareable_keys(keys: Iterable[str]) -> dict[str, str]:
    """Maps a log's keys to new ones, in which the path of each `metric/source` is a base name.

    Sources that share a base name are numbered, so that their scores stay apart.
    """
    names, seen = {}, Counter[str]()
    for key in dict.fromkeys(keys):
        metric, slash, source = key.partition("/")
        name = metric + slash + without_folders(source)
        seen[name] += 1
        names[key] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return names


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
