"""The study on Gutenberg books: which of loops, experts and folds pays on two cores.

Each part is one `compare`, resumes when run again, and leaves a report.html in its folder.

The folder holds train.jsonl.gz (178 books, 75.8 MB of text) and valid.jsonl.gz (8 other books, 2.1
MB), as records with a title and a text of up to about 24,000 characters, hard line wraps joined.
Another selection of books will give other scores. Eight books of the training file are held out as
the tuning books, of which an even sample of 65,536 tokens is scored. They score the ablations, the
trials and the choice of the default. The validation books choose nothing, and every token of them
is scored.

A step has 8 × 256 tokens of a 4,096-token BPE. At equal time, all 28 runs share the two cores for
26 minutes. Each layout first has three trials of its learning rate, and all chose 0.016, the
highest that they tried. The shapes were picked in about 35 single runs on the tuning books, in
which flat models had depths of two to four and widths of 64 to 128. At equal parameters, models
have about 1.23 million. The whole study takes under 85 minutes.
"""

import argparse
import gzip
import json
import logging
from pathlib import Path

import loopfold

WIDTH, TUNING_BOOKS = 96, 8
ABLATED = {"steps": 300, "save_every": 300}
WIDE, LOCAL, LONG = "expert-width=96", "outer=convolution", "context=1024,batch-size=2"
FEW = "attention-experts=1,experts=4"
NARROW = "expert-width=32,ff-active=12,attention-experts=2,attention-active=2"
PARTS = {
    "ablations": ABLATED
    | {
        "match": "parameters",
        "layouts": [
            "4",
            f"2x2e,{WIDE}",
            f"2x2e,{WIDE},norm-placement=pre",
            f"2x2e,{WIDE},norm-placement=post",
            f"1x4e,{WIDE}",
            f"4e,{WIDE},attention-experts=1",
            "2x2e,expert-width=32",
            f"2x2e,{NARROW}",
        ],
    },
    # In timed parts all runs go at once, so that the drift of a shared machine meets them alike.
    "time": {
        "minutes": 26,
        "workers": 28,
        "tune": 3,
        "tune_share": 0.09,
        "layouts": [
            *("2", "1x2", "4", "2x2", f"2e,{FEW}", "1x2e"),
            *(f"1-1,{LOCAL}", f"1-1,{LOCAL},width=128", f"1-1/4-1,{LOCAL}"),
            *(f"1e-1e,{LOCAL},{FEW}", f"1e-1e,{LOCAL},attention-experts=1,experts=2"),
            f"1e-1x2e/4-1e,{LOCAL},{FEW}",
            *(f"1-1,{LOCAL},{LONG}", f"1-1/4-1,{LOCAL},{LONG}"),
        ],
    },
    "parameters": {
        "match": "parameters",
        "steps": 400,
        "learning_rate": 0.016,  # which the trials of the timed part chose for every layout
        "save_every": 400,
        "layouts": ["4", "2x2", "1-2/2-1"],
    },
    # One seed at a longer budget, to choose the default of `train lm`.
    "default": {
        "minutes": 13,
        "width": 128,
        "seeds": 1,
        "workers": 4,
        "layouts": [
            "4",
            f"1-2,{LOCAL}",
            f"1-2,{LOCAL},learning-rate=0.016",
            f"1e-2e,{LOCAL},{FEW}",
        ],
    },
}
ON_TUNING_BOOKS = "ablations", "default"  # since these choose settings


def tokens(gutenberg, out):
    """A store of the training file, in which some whole books are held out for tuning."""
    if not (out / "tokens/store.json").exists():
        with gzip.open(gutenberg / "train.jsonl.gz", "rt", encoding="utf-8") as file:
            records = [(json.loads(line)["title"], line) for line in file]
        titles = sorted({title for title, _ in records})
        held_out = titles[:: len(titles) // TUNING_BOOKS][:TUNING_BOOKS]
        out.mkdir(parents=True, exist_ok=True)
        for name, wanted in (("train", False), ("tuning", True)):
            lines = (line for title, line in records if (title in held_out) == wanted)
            (out / f"{name}.jsonl").write_text("".join(lines), "utf-8")
        loopfold.prepare(data=out / "train.jsonl", valid=out / "tuning.jsonl", out=out / "tokens")
    return out / "tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    common = {"data": tokens(arguments.gutenberg, arguments.out), "width": WIDTH}
    common |= {"seeds": 2, "workers": 2}
    for name in arguments.parts:
        test = () if name in ON_TUNING_BOOKS else arguments.gutenberg / "valid.jsonl.gz"
        result = loopfold.compare(out=arguments.out / name, test=test, **common | PARTS[name])
        print(result["summary"], flush=True)


if __name__ == "__main__":
    main()
