"""Funnel's question at a small size: flat, folded, and folded but deeper, for equal minutes.

Each has three minutes of `train mlm` at width 128 on the Gutenberg books, then 400 steps of
`finetune` on SST-2. The default learning rates were chosen on the folded layout, by held-out text
and held-out training rows.
"""

import argparse
from pathlib import Path

import loopfold
from benchmarks.measure import set_up, side_by_side
from loopfold.report.text import table

LAYOUTS = {"flat": "6", "folded": "2-2/2-2/4-1", "deeper": "3-4/2-4/4-1"}
WIDTH, TUNING_STEPS = 128, 400


def score(model, folder, out, seed):
    """The dev set is scored once. The run itself validates on held-out training rows."""
    options = {"steps": TUNING_STEPS, "save_every": TUNING_STEPS, "seed": seed, "quiet": True}
    loopfold.finetune(model, data=folder / "train.tsv.gz", out=out, **options)
    return loopfold.evaluate(out, data=folder / "dev.tsv", quiet=True)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to pretrain on")
    parser.add_argument("folder", type=Path, help="with SST-2's train.tsv.gz and dev.tsv in it")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/folds"))
    arguments = parser.parse_args()
    set_up()
    out = arguments.out
    loopfold.prepare(data=arguments.text, out=out / "tokens")
    shared = {"data": out / "tokens", "width": WIDTH, "minutes": arguments.minutes}
    runs = {
        name: loopfold.train_mlm(out=out / name, layout=layout, **shared)
        for name, layout in LAYOUTS.items()
    }
    jobs = [(out / name, arguments.folder, out / f"{name} 0", 0) for name in runs]
    rows = [
        [name, run["parameters"], run["tokens"], run["loss"], accuracy]
        for (name, run), accuracy in zip(runs.items(), side_by_side(score, jobs), strict=True)
    ]
    print(table([["", "parameters", "tokens", "masked loss", "SST-2"], *rows]))


if __name__ == "__main__":
    main()
