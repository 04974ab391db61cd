"""Whether a looped block gains from norms or routers of its own for each visit.

The library has neither, so this grafts them on. Scores are on the study's tuning books.
"""

import argparse
import copy
import statistics
from pathlib import Path
from unittest import mock

from torch import nn

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.study import ABLATED, WIDTH, tokens
from loopfold.nn.layers import RMSNorm
from loopfold.nn.routing import Router
from loopfold.training.text_job import TextRun

KINDS = {"shared": (), "norms": RMSNorm, "routers": Router}
LOOPS, SEEDS = 2, 2


class PerVisit(nn.Module):
    def __init__(self, part, block):
        super().__init__()
        self.copies = nn.ModuleList(copy.deepcopy(part) for _ in range(LOOPS))
        block.register_forward_pre_hook(self.note_visit)

    def note_visit(self, block, arguments):
        self.number = min(arguments[1].number, LOOPS - 1)

    def forward(self, *arguments):
        return self.copies[self.number](*arguments)


def train(store, out, kind, seed):
    def new_model(run, config):
        model = loopfold.LanguageModel(config)
        for block in model.trunk.stages[0].blocks:
            for name, part in list(block.named_modules()):
                if isinstance(part, KINDS[kind]):
                    block.set_submodule(name, PerVisit(part, block))
        return model

    options = ABLATED | {"layout": f"2x{LOOPS}e", "width": WIDTH, "seed": seed}
    options |= {"experts": 7, "expert_width": WIDTH}
    with mock.patch.object(TextRun, "new_model", new_model):
        result = loopfold.train_lm(data=store, out=out / f"{kind}-{seed}", quiet=True, **options)
    return result["bits_per_byte"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS))
    arguments = parser.parse_args()
    store, out = tokens(arguments.gutenberg, arguments.out), arguments.out / "per-visit"
    for kind in arguments.kinds:
        scores = side_by_side(train, [(store, out, kind, seed) for seed in range(SEEDS)])
        print(f"{kind}: {statistics.fmean(scores):.4f} ± {statistics.stdev(scores):.4f}")


if __name__ == "__main__":
    main()
