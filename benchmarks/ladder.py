"""Where experts and folds pay, as the budget grows. Each part is one `compare --budgets`.

The books are those of `benchmarks.study`. A run has 1, 4 or 16 minutes of one core, and a width
derived for that budget. Learning rates are bracketed on the tuning books, and every token of the
validation books is scored. The first layout of a part is its baseline. A part resumes when run
again, and leaves a report.html in its folder.
"""

import argparse
import logging
from pathlib import Path

import loopfold
from benchmarks.study import tokens

LOCAL = "outer=convolution"
SPARSE = f"1e-2e,{LOCAL},attention=dense,recipe.quick_experts=true"
ROWS = {length: f"context={length},batch-size={4096 // length}" for length in (256, 2048)}
PARTS = {
    "experts": {
        "batch_size": 16,
        "layouts": [
            f"1-2,{LOCAL}",
            f"{SPARSE},experts=16,ff-active=2,expert-width=64",
            f"{SPARSE},experts=32,ff-active=4,expert-width=32",
            # The controls: every expert active, and a dense block with as small an MLP.
            f"{SPARSE},experts=2,ff-active=2,expert-width=64",
            f"1-2,{LOCAL},feed_forward.hidden=128",
        ],
    },
    # The flat model runs at both row lengths, so that it has the better one.
    "folds": {
        "tokenizer": "bytes",
        "layouts": [
            *(f"1-2-1,{LOCAL},{rows}" for rows in ROWS.values()),
            f"1-4/4-1,{LOCAL},{ROWS[2048]}",
        ],
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--budgets", nargs="+", type=float, default=[1, 4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    out, test = arguments.out, arguments.gutenberg / "valid.jsonl.gz"
    store = tokens(arguments.gutenberg, out)
    common = {"budgets": arguments.budgets, "seeds": arguments.seeds, "tune": 3, "workers": 2}
    for name in arguments.parts:
        text = {"data": out / "train.jsonl", "valid": out / "tuning.jsonl"}
        data = text if "tokenizer" in PARTS[name] else {"data": store}
        result = loopfold.compare(out=out / name, test=test, **data, **common, **PARTS[name])
        print(result["summary"], flush=True)


if __name__ == "__main__":
    main()
