"""A language model that learns when to stop looping, against fixed counts of passes.

Two models of width 128 train on the Gutenberg books of `benchmarks.study`, for 30 minutes of one
core each, with the default recipe and one seed: one with a gate and up to four passes, and one
with two passes and no gate. Every token of the validation books is scored. The mean passes are
those of the first 4,096.
"""

import argparse
from pathlib import Path

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.study import tokens
from loopfold.report.text import table

MINUTES, THRESHOLDS = 30, (0.25, 0.5, 0.75)
MODELS = {"gated": {"layout": "1-1x4", "halting_gate": True}, "fixed": {"layout": "1-1x2"}}


def rows_of(name, gutenberg, out):
    shape = {"width": 128, "outer": "convolution", **MODELS[name]}
    data, folder = tokens(gutenberg, out), out / name
    run = loopfold.train_lm(data=data, minutes=MINUTES, out=folder, quiet=True, **shape)
    depths = [{"loops": 2}]
    if name == "gated":
        depths = [{"loops": count} for count in range(1, 5)]
        depths += [{"loops": "auto", "threshold": value} for value in THRESHOLDS]
    rows = []
    for depth in depths:
        found = loopfold.evaluate(folder, data=gutenberg / "valid.jsonl.gz", quiet=True, **depth)
        passes = found.get("mean_passes", depth["loops"])
        rows.append([name, run["tokens"], depth.get("threshold"), passes, found["bits_per_byte"]])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/halting"))
    arguments = parser.parse_args()
    tokens(arguments.gutenberg, arguments.out)
    jobs = [(name, arguments.gutenberg, arguments.out) for name in MODELS]
    rows = [row for found in side_by_side(rows_of, jobs) for row in found]
    print(table([["model", "tokens", "threshold", "passes", "bits per byte"], *rows]))


if __name__ == "__main__":
    main()
