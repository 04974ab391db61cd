"""The Gutenberg books that the language benchmarks train on.

DATA/lm/gutenberg holds train.jsonl.gz (178 books, 75.8 MB of text) and valid.jsonl.gz (8 other
books, 2.1 MB). A record has a title and a text of up to about 24,000 characters, with hard line
wraps joined. Another selection of books gives other scores. These were transcribed by Project
Gutenberg's volunteers, and selected from Shibamouli Lahiri's Gutenberg Dataset (2014).

Eight books of the training file are held out as the tuning books. An even sample of 65,536 of
their tokens scores ablations and trials of the learning rate. The books of valid.jsonl.gz are the
test books: they choose nothing, and every token of them is scored.
"""

import gzip
import json

import loopfold

TUNING_BOOKS = 8


def held_out_books(data):
    """Returns the path of the test books."""
    return data / "lm/gutenberg/valid.jsonl.gz"


def token_store(data, out):
    """Returns a store of the training books, which it makes once, beside their two JSONL files."""
    if not (out / "tokens/store.json").exists():
        with gzip.open(data / "lm/gutenberg/train.jsonl.gz", "rt", encoding="utf-8") as file:
            records = [(json.loads(line)["title"], line) for line in file]
        titles = sorted({title for title, _ in records})
        held_out = titles[:: len(titles) // TUNING_BOOKS][:TUNING_BOOKS]
        out.mkdir(parents=True, exist_ok=True)
        for name, wanted in (("train", False), ("tuning", True)):
            lines = (line for title, line in records if (title in held_out) == wanted)
            (out / f"{name}.jsonl").write_text("".join(lines), "utf-8")
        loopfold.prepare(data=out / "train.jsonl", valid=out / "tuning.jsonl", out=out / "tokens")
    return out / "tokens"
