"""SmolLM2-135M looped, tied and upcycled, against training it unchanged for as long.

Each trains on the Gutenberg books of `benchmarks.study` with the default recipe and one seed, on
one core. "At the start" is the converted model before any training. Scores are bits per byte on the
first records of the validation books. Decoding is timed afterwards, on two cores and in turns.
"""

import argparse
import gzip
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

import loopfold
from benchmarks.measure import race, set_up, side_by_side
from benchmarks.study import tokens
from loopfold.report.text import table

MODEL, RECORDS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 8, 64
CONVERSIONS = {
    "unchanged": {},
    "looped": {"layout": "12-6x2-12"},
    "upcycled": {"layout": "20-10e"},
    "tied by the mean": {"layout": "12-3x2-12", "tie": "mean"},
    "tied, evenly spaced": {"layout": "12-3x2-12", "tie": "spaced"},
}


def row_of(name, out, minutes):
    options = {"init": MODEL, "quiet": True, **CONVERSIONS[name]}
    start = out / f"{name} at the start" if CONVERSIONS[name] else MODEL
    if CONVERSIONS[name] and not start.exists():
        loopfold.train_lm(out=start, steps=0, **options)
    files = {"data": out / "train.jsonl", "valid": out / "tuning.jsonl"}
    run = loopfold.train_lm(out=out / name, minutes=minutes, **files, **options)
    scores = (loopfold.evaluate(one, data=out / "test.jsonl") for one in (start, out / name))
    return [name, run["parameters"], run["tokens"], *(one["bits_per_byte"] for one in scores)]


def decoder(folder):
    model, prompt = loopfold.load(folder), torch.arange(100, 116)[None]
    model.config = replace(model.config, end_token=None)
    return lambda: model.generate(prompt, NEW_TOKENS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/conversion"))
    parser.add_argument("--only", nargs="+", choices=CONVERSIONS, default=CONVERSIONS)
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    names, out = arguments.only, arguments.out
    tokens(arguments.gutenberg, out)
    with gzip.open(arguments.gutenberg / "valid.jsonl.gz") as file:
        (out / "test.jsonl").write_bytes(b"".join(islice(file, RECORDS)))
    rows = side_by_side(row_of, [(name, out, arguments.minutes) for name in names])
    set_up()
    seconds = race({name: decoder(out / name) for name in names}, 3, warm_up=1)
    heading = ["model", "parameters", "tokens", "at the start", "trained", "tokens a second"]
    print(table([heading, *([*row, NEW_TOKENS / seconds[row[0]]] for row in rows)]))


if __name__ == "__main__":
    main()
