"""A loop of your own: hyper-connections (Zhu et al., 2024). Run it, or give it as --plugin."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import loopfold


@dataclass(frozen=True, kw_only=True)
class Hyper(loopfold.LoopPart):
    """Several residual streams, which a pass reads, mixes and writes with learned weights."""

    kind: str = "hyper"
    streams: int = 4


@loopfold.register_part(Hyper)
class HyperConnections(loopfold.LoopModule):
    def __init__(self, width, config, scales):
        """These weights make a plain loop, so a pretrained model stays as it was."""
        super().__init__()
        self.reads = torch.nn.Parameter(torch.eye(config.streams)[0].clone())
        self.mixes = torch.nn.Parameter(torch.eye(config.streams))
        self.writes = torch.nn.Parameter(torch.ones(config.streams, 1))

    def start(self, state, entry):
        return torch.stack([state] * len(self.reads), 2)  # [batch, sequence, streams, width]

    def enter(self, streams, entry, scope):
        return self.reads @ streams

    def leave(self, streams, entered, result, scope):
        streams = self.mixes @ streams + self.writes * (result - entered)[:, :, None]
        return streams, {"spread": streams.detach().std(2).mean()}  # logged as hyper.spread

    def read(self, streams):
        return streams.mean(2)


if __name__ == "__main__":
    loopfold.check_laws(Hyper())

    out = Path(tempfile.mkdtemp())
    text = out / "text.txt"
    text.write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(2000)))
    layouts = ["1x3", "1x3,loop-part=hyper"]
    study = loopfold.compare(
        layouts, data=text, out=out / "study", width=32, context=32, steps=60, seeds=2
    )
    print(study["summary"])
