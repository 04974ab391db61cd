"""Numbers and tables for a terminal.

A layout as text: a line for each stage and fold, and a bar as long as the stage's sequence.
"""

import io
import sys
from collections.abc import Sequence
from itertools import groupby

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
