"""The looped paper's experiment on real tables: train on all but one, and test on that one.

Our learners have width 64 and train for 300 steps of 32 prompts. The paper's have width 256 and
train for 100,000 steps.

Its tables have the OpenML ids 720 (abalone), 725 (bank8FM), 737 (space_ga), 803 (delta_ailerons),
807 (kin8nm), 816 (puma8NH), 819 (delta_elevators), 847 (wind), 871 (pollen) and 42192 (compas).
Ours were rebuilt from their originals, and so may differ: numeric columns only, with a label of 1
where the target is at or above its mean. Pollen's label is noise.
"""

import argparse
from pathlib import Path
from statistics import mean

import loopfold
from benchmarks.measure import side_by_side
from loopfold.icl.openml import find_tables
from loopfold.report.text import table

SIZE = {"width": 64, "batch_size": 32}
MODELS = {"standard": {"layout": "12"}, "looped": {}}


def run(folder, held_out, out, options):
    loopfold.train_icl(data=folder, hold_out=held_out, out=out, quiet=True, **options)
    return loopfold.evaluate(out, quiet=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of CSV files, each with a label of two classes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/openml"))
    arguments = parser.parse_args()
    names = [path.name for path in find_tables([arguments.folder])]
    shared = SIZE | {"steps": arguments.steps, "save_every": arguments.steps}
    jobs = [
        (arguments.folder, name, arguments.out / name / model, shared | options)
        for name in names
        for model, options in MODELS.items()
    ]
    results, rows = iter(side_by_side(run, jobs)), []
    for name in names:
        scores = [next(results) for _ in MODELS]
        rows.append(
            [name, *(score["accuracy"] for score in scores), scores[0]["logistic_regression"]]
        )
    means = ["mean", *map(mean, list(zip(*rows, strict=True))[1:])]
    print(table([["held out", *MODELS, "logistic regression"], *rows, means]))


if __name__ == "__main__":
    main()
