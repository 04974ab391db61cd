"""A layout as text: a line for each stage and fold, and a bar as long as the stage's sequence."""

from itertools import groupby

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Inject, Loops, Pool, Unpool, Visit, schedule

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
