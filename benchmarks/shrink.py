"""`shrink` on five tasks, beside dropping blocks alone. Each run resumes, and is read if done.

Speed is against transformers, and scores are on rows that recovery never saw. Where the exact gain
reaches a case's goal, `shrink` keeps the layout, and the case says nothing about folds. The
published shrunk DistilBERT is from `--only sst2 --speedup 4 --minutes 6`, with and without
`--no-folds`. Recovery's defaults were chosen on sentences held out from SST-2's training file.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import loopfold
from benchmarks.imported import NER, SENTIMENT
from benchmarks.measure import set_up
from loopfold.data.files.rows import RowFile

BERT = "google-bert/bert-base-uncased"
IMDB_REVIEWS = 400  # of the test file, to judge by


def copy(source, path, columns, rows=None):
    """Some columns of a file's first rows."""
    file = RowFile(source)
    records = (dict(zip(file.names, row.cells, strict=True)) for row in islice(file, rows))
    lines = (json.dumps({name: record[name] for name in columns}) + "\n" for record in records)
    path.write_text("".join(lines))
    return path


def sst2(data, out):
    files = {"data": data / "SST-2/train.tsv.gz", "test": data / "SST-2/dev.tsv"}
    return {"model": SENTIMENT, **files, "speedup": 1.8, "minutes": 10}


def unlabelled(data, out):
    texts = copy(data / "SST-2/train.tsv.gz", out / "sentences.jsonl", ["sentence"])
    return sst2(data, out) | {"data": texts, "speedup": 1.5}


def imdb(data, out):
    test = copy(data / "imdb/test.jsonl.gz", out / "reviews.jsonl", ["text", "label"], IMDB_REVIEWS)
    return sst2(data, out) | {"data": data / "imdb/train.jsonl.gz", "test": test, "speedup": 2.5}


def bert(data, out):
    train = data / "SST-2/train.tsv.gz"
    loopfold.finetune(
        BERT, data=train, out=out / "tuned", steps=200, save_every=200, learning_rate=5e-5
    )
    return sst2(data, out) | {"model": out / "tuned", "speedup": 2}


def ner(data, out):
    files = {
        role: copy(data / f"wnut17/{name}.conll", out / f"wnut-{name}.jsonl", ["tokens"])
        for role, name in (("data", "train"), ("test", "test"))
    }
    return {"model": NER, **files, "speedup": 1.5, "minutes": 10}


CASES = {case.__name__: case for case in (sst2, unlabelled, imdb, bert, ner)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with SST-2, imdb and wnut17 in it")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--no-folds", action="store_true", help="the baseline that only drops")
    parser.add_argument("--minutes", type=float, help="in place of each case's own")
    parser.add_argument("--speedup", type=float, help="likewise")
    arguments = parser.parse_args()
    set_up()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        options = CASES[name](arguments.folder, arguments.out) | {"folds": not arguments.no_folds}
        options["minutes"] = arguments.minutes or options["minutes"]
        options["speedup"] = arguments.speedup or options["speedup"]
        name += f"-{options['speedup']:g}" + "-drops" * arguments.no_folds
        result = loopfold.shrink(out=arguments.out / name, **options)
        print(f"{name}, {result['seconds'] / 60:.1f} minutes:\n{result['summary']}\n", flush=True)


if __name__ == "__main__":
    main()
