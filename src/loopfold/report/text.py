"""Results as text, for the terminal and the report page alike.

It has numbers and tables, paths that are safe to share, a layout's diagram, and a study's
standings.
"""

import io
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.schedule import Loops, Pool, Unpool, Visit, schedule
from loopfold.config.stage import HaltingGate

BETWEEN_TEXTS = "\n\n---\n\n"
BAR = 24  # characters in the diagram's bar for a stage at full length

_EQUAL = {"time": "time", "steps": "steps", "macs": "MACs a token", "parameters": "parameters"}
# A path that leads out of the working folder, to the end of the text. It may follow "name=".
_PATH = re.compile(r"(?:^|(?<==))(?:~\w*|\.\.|[A-Za-z]:)?[/\\].*", re.DOTALL)
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"]|['"])+""")


def show(text: str, end: str = "\n") -> None:
    """Prints and flushes. A console that lacks a character gets a stand-in, not a traceback."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)


def format_number(value: object) -> str:
    """Returns a number with as many digits as a reader needs, and None as a dash."""
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < value < 0.001 else f"{value:,.{4 if value < 10 else 1}f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)


def main_figures(result: Result) -> dict[str, str]:
    """Returns the entries of a result that are single numbers, formatted."""
    return {name: format_number(one) for name, one in result.items() if type(one) in (int, float)}


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns rows as plain text, with the first column aligned left and the others right."""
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


def base_name(path: str) -> str:
    """Returns the last part of a POSIX or Windows path."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or path


def without_folders(value: Any) -> Any:
    """Returns plain data with each path that leads out of the working folder as its base name.

    A report or a logging service is seen by others, who should not learn the user's folders.
    """
    if isinstance(value, dict):
        return {key: without_folders(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(one) for one in value]
    return _PATH.sub(lambda path: base_name(path[0]), value) if isinstance(value, str) else value


def shareable_command(command: str) -> str:
    """Returns a command line with base names. Its words may be quoted for sh or for Windows."""

    def shorten(found: re.Match[str]) -> str:
        text = re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda part: part[1] or part[2] or "", found[0])
        short = without_folders(text)
        return found[0] if short == text else shlex.quote(short)

    return _SHELL_WORD.sub(shorten, command)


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


def diagram(config: ModelConfig, loops: Loops = None) -> str:
    """Draws a layout: a line for each stage and fold, with a bar as long as its sequence."""
    lines, strides_seen = [], {1}
    for index, own in groupby(schedule(config, loops), key=lambda step: step.stage):
        steps, shape, stage = list(own), config.shapes[index], config.stages[index]
        match steps[0]:
            case Pool(ratio=ratio):
                lines.append(f"▼ pool by {ratio}".center(BAR).rstrip())
            case Unpool(ratio=ratio, stride=stride):
                skip = " + skip" if stride in strides_seen else ""
                lines.append(f"▲ unpool by {ratio}{skip}".center(BAR).rstrip())
        strides_seen.add(shape.stride)

        passes = sum(isinstance(step, Visit) for step in steps) // shape.blocks
        size = _counted(shape.blocks, "expert block" if shape.experts else "dense block")
        gate, part = stage.loop.gate, stage.loop.part
        notes = {
            f"{size} × {_counted(passes, 'loop')}" if shape.looped else size: True,
            (label := stage.parts[0].label): label,
            "copy gate": stage.copy_gate,
            "halting gate"
            if isinstance(gate, HaltingGate)
            else f"halting by {gate and gate.kind}": gate,
            f"{part and part.kind} loop": part,
            f"adapters of rank {stage.adapter_rank}": stage.adapter_rank,
            "each repeated in turn": stage.loop.order == "aabbcc",
            "input injected": stage.loop.inject != "none",
            f"shared with stage {config.owner(index)}": config.owner(index) != index,
            f"1/{shape.stride} of the tokens": shape.stride > 1,
        }
        bar = ("▒" if shape.experts else "█") * max(1, BAR // shape.stride)
        lines.append(f"{bar.center(BAR)}  {', '.join(note for note in notes if notes[note])}")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def metric_of(result: Result) -> str:
    """Returns the name of a study's metric in words."""
    return result["metric"].replace("_", " ")


def summary(result: Result) -> str:
    """Returns what the terminal shows of a study."""
    return _summary(study_title(result), standings(result), remarks(result), result["report"])


def ladder_summary(result: Result) -> str:
    """Returns what the terminal shows of a ladder, which is one study at several budgets."""
    cells, said = ladder_standings(result), ladder_remarks(result)
    return _summary(ladder_title(result), cells, said, result["report"])


def _summary(title: str, cells: list[list[str]], said: list[str], report: str) -> str:
    return "\n\n".join([title, table(cells), "\n".join(said), f"The report is {report}"])


def study_title(result: Result) -> str:
    return f"{len(result['ranking'])} layouts at equal {_EQUAL[result['match']]}"


def standings(result: Result) -> list[list[str]]:
    """Returns a study's table: a header and a row for each layout, without empty columns."""
    ranks = {row["layout"]: rank for rank, row in enumerate(result["ranking"], 1)}
    rows = [
        {
            "layout": f"#{rank} {row['layout']}",
            metric_of(result): row["score"],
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


def remarks(result: Result) -> list[str]:
    """Returns a study's verdict, and then the reasons to doubt it."""
    if not result["finished"]:
        return ["The study has not finished. Its command resumes it."]
    ranking, seeds = result["ranking"], len(result["ranking"][0]["scores"])
    said = [_verdict(ranking, metric_of(result))]
    if seeds > 1:
        said += [
            f"A score is the mean of {seeds} seeds, and its spread their standard deviation. Two "
            "are within noise if Student's t-test at 5% cannot tell them apart."
        ]
    if unequal := ", ".join(name.replace("_", " ") for name in result["unequal"]):
        said += [f"The layouts also differ in these, which may count for more: {unequal}."]
    if result["objective"] == "electra":
        said += ["Each layout has a generator of its own, so a weaker one faces easier fakes."]
    if edges := [r["layout"] for r in ranking if r["trials"] and not r["bracketed"]]:
        said += [f"The best rate was the lowest or highest tried for {' and '.join(edges)}."]
    if any(row["trials"] for row in ranking) and not result["tested"]:
        said += ["The rates were tuned on the held-out data of these scores, which flatters all."]
    return said


def _verdict(ranking: Sequence[Result], metric: str) -> str:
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


def budget_of(rung: Result, unit: str) -> str:
    """Returns the budget of one study of a ladder, such as "200 steps"."""
    return f"{rung['budget']:,} {unit.removesuffix('s') if rung['budget'] == 1 else unit}"


def ladder_title(result: Result) -> str:
    rungs = result["budgets"]
    budgets = " to ".join(dict.fromkeys(f"{rungs[at]['budget']:,}" for at in (0, -1)))
    return f"{study_title(rungs[-1])}, for {budgets} {result['unit']}"


def ladder_standings(result: Result) -> list[list[str]]:
    """Returns a ladder's table: a header, and the layouts as the greatest budget ranks them."""
    rungs = result["budgets"]
    head = ["layout", *(budget_of(rung, result["unit"]) for rung in rungs)]
    by_name = [{row["layout"]: row for row in rung["ranking"]} for rung in rungs]
    rows = [
        [name, *(_with_spread(rows[name]) for rows in by_name), _time_to_baseline(result, name)]
        for name in by_name[-1]
    ]
    return [[*head, "time to the baseline"], *rows]


def _with_spread(row: Result) -> str:
    if row["score"] is None:
        return "diverged"
    spread = "" if row["spread"] is None else f" ± {row['spread']:.2g}"
    return format_number(row["score"]) + spread


def _time_to_baseline(result: Result, name: str) -> str:
    if not (found := result["time_to_baseline"].get(name)):
        return "not reached"
    bound = "at most " if found["at_most"] else ""
    return f"{bound}{found['seconds']:,.1f} s, {found['share']:.2f}×"


def ladder_remarks(result: Result) -> list[str]:
    """Returns where the baseline or a leader changes places, and the greatest budget's remarks."""
    rungs, unit, baseline = result["budgets"], result["unit"], result["baseline"]
    notable = {baseline, *(rung["ranking"][0]["layout"] for rung in rungs)}
    said = [] if result["finished"] else ["The ladder has not finished. Its command resumes it."]
    said += [
        f"{one['layout']} overtakes {one['overtakes']} at about {rounded(one['budget'])} {unit}"
        + ("." if one["beyond_noise"] else ", which may be noise.")
        for one in result["crossings"]
        if notable & {one["layout"], one["overtakes"]}
    ]
    if len(rungs) > 1 and not result["crossings"]:
        said.append("The ranking is the same at every budget.")
    verdict, *others = remarks(rungs[-1])
    metric, top = metric_of(rungs[-1]), budget_of(rungs[-1], unit)
    return [
        *said,
        f"At {top}, {verdict}",
        f"The last column is when a layout has the {metric} that {baseline} has at {top}, "
        "interpolated between budgets.",
        *others,
    ]


def rounded(value: float) -> str:
    """Returns a whole number, or two significant digits of a value below ten."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
