"""Funnel's question at a small size: flat, folded, and folded but deeper, for equal minutes."""

import argparse
from pathlib import Path
from statistics import mean

import loopfold
from benchmarks.measure import set_up, side_by_side
from loopfold.report.text import table

LAYOUTS = {"flat": "6", "folded": "2-2/2-2/4-1", "deeper": "3-4/2-4/4-1"}
WIDTH, SEEDS, TUNING_STEPS = 128, 2, 400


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
    plans = {
        name: {"layout": layout, "minutes": arguments.minutes} for name, layout in LAYOUTS.items()
    }
    plans["flat, not pretrained"] = {"layout": LAYOUTS["flat"], "steps": 1}
    runs = {
        name: loopfold.train_mlm(data=out / "tokens", out=out / name, width=WIDTH, **plan)
        for name, plan in plans.items()
    }
    jobs = [
        (out / name, arguments.folder, out / f"{name} {seed}", seed)
        for name in runs
        for seed in range(SEEDS)
    ]
    scores, rows = iter(side_by_side(score, jobs)), []
    for name, run in runs.items():
        own = [next(scores) for _ in range(SEEDS)]
        rows.append([name, run["parameters"], run["tokens"], run["loss"], mean(own), *own])
    print(table([["", "parameters", "tokens", "masked loss", "SST-2", *range(SEEDS)], *rows]))


if __name__ == "__main__":
    main()
