"""Scores loops, experts and folds at a small budget, on the Gutenberg books of `books`.

Each part is one `compare` with two seeds. It resumes when run again, and leaves a report.html in
its folder. A step has 8 × 256 tokens of a 4,096-token BPE.

In the part `time`, all 28 runs share two cores for 26 minutes, which is 1.9 minutes of a core each.
Each layout first has three trials of its learning rate, and all chose 0.016, the highest that they
tried. The shapes were picked in about 35 single runs on the tuning books, in which flat models had
depths of two to four and widths of 64 to 128. In `parameters` and `ablations`, models have about
1.23 million parameters and equal tokens. The whole study takes about an hour.
"""

import logging

import loopfold
from benchmarks.quality.books import held_out_books, token_store
from benchmarks.record import argument_parser, record

WIDE, LOCAL, LONG = "expert-width=96", "outer=convolution", "context=1024,batch-size=2"
FEW = "attention-experts=1,experts=4"
NARROW = "expert-width=32,ff-active=12,attention-experts=2,attention-active=2"
PARTS = {
    "ablations": {
        "steps": 300,
        "save_every": 300,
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
}
RECORDED = "score", "spread", "width", "parameters", "macs_per_token", "tokens", "learning_rate"


def by_layout(result):
    """Returns the figures of a `compare` for each layout. A score is in bits per byte."""
    return {row["layout"]: {key: row[key] for key in RECORDED} for row in result["ranking"]}


def main():
    arguments = argument_parser(__doc__, data=True, out="study", only=PARTS).parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    store = token_store(arguments.data, arguments.out)
    common = {"data": store, "width": 96, "seeds": 2, "workers": 2}
    for name in arguments.only:
        # The ablations choose options, so they are scored on the tuning books.
        test = () if name == "ablations" else held_out_books(arguments.data)
        result = loopfold.compare(out=arguments.out / name, test=test, **common | PARTS[name])
        record("study", {name: by_layout(result)}, arguments, threads=1)


if __name__ == "__main__":
    main()
