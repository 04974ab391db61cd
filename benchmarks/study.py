"""The study on Gutenberg books: which of loops, experts and folds pays on two cores.

Each part is one `compare`, resumes when run again, and leaves a report.html in its folder.
"""

import argparse
import gzip
import json
import logging
from pathlib import Path

import loopfold

WIDTH, TUNING_BOOKS = 96, 8
ABLATED = {"steps": 300}
TUNED = {"tune": 3, "tune_share": 0.2}
WIDE = "expert-width=96"
PARTS = {
    # Scored on the tuning books, since these chose the settings of the rest.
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
            "2x2e,expert-width=32,ff-active=12,attention-experts=2,attention-active=2",
        ],
    },
}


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
        test = () if name == "ablations" else arguments.gutenberg / "valid.jsonl.gz"
        result = loopfold.compare(out=arguments.out / name, test=test, **common | PARTS[name])
        print(result["summary"], flush=True)


if __name__ == "__main__":
    main()
