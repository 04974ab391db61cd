"""A layout as text: a line for each stage and fold, and a bar as long as the stage's sequence."""

from itertools import groupby

from loopfold.config.model import ModelConfig
from loopfold.config.parts import Convolution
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
                skip = " + skip" * (stride in strides_seen)
                lines.append(f"▲ unpool by {ratio}{skip}".center(BAR).rstrip())
        strides_seen.add(shape.stride)

        passes = sum(isinstance(step, Visit) for step in steps) // shape.blocks
        kind = "expert" if shape.experts else "dense"
        notes = [f"{shape.blocks} {kind} block{'s' * (shape.blocks > 1)}"]
        notes[0] += f" × {passes} loop{'s' * (passes > 1)}" * shape.looped
        notes += ["convolution"] * isinstance(config.stages[stage].attention, Convolution)
        notes += ["each repeated in turn"] * (config.stages[stage].loop.order == "aabbcc")
        notes += ["input injected"] * any(isinstance(step, Inject) for step in steps)
        notes += [f"shared with stage {config.owner(stage)}"] * (config.owner(stage) != stage)
        notes += [f"1/{shape.stride} of the tokens"] * (shape.stride > 1)
        bar = ("▒" if shape.experts else "█") * max(1, BAR // shape.stride)
        lines.append(f"{bar.center(BAR)}  {', '.join(notes)}")
    return "\n".join(lines)
