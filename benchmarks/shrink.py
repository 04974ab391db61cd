"""`shrink --int8` against the original in int8, and folds against dropped blocks alone.

Both sides run in ONNX Runtime on the same batches. The drop is from the float32 original, on rows
that `shrink` never saw. `--speedup` is over transformers, so each case first measures what int8
gains alone, and then asks for its own multiple of that. Each run resumes, and is read if done.
A classifier's control keeps the number of blocks whose speed is nearest to the folded result's.
The defaults of recovery and of int8 were chosen on rows from the training files.
"""

import argparse
import json
import math
from itertools import islice
from pathlib import Path

import loopfold
from benchmarks.imported import SENTIMENT
from benchmarks.measure import set_up
from loopfold.data.tables.rows import RowFile

BERT = "google-bert/bert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
IMDB_REVIEWS = 1000  # of the test file, to judge by
TIMED_ROWS, TIMED_PHRASES = 400, 3000  # SST-2's rows are short


def records(source):
    file = RowFile(source)
    return (dict(zip(file.names, row.cells, strict=True)) for row in file)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sst2(data, out):
    files = {"data": data / "SST-2/train.tsv.gz", "test": data / "SST-2/dev.tsv"}
    return 1.7, {"model": SENTIMENT, **files}


def imdb(data, out):
    test = written(
        out / "reviews.jsonl", islice(records(data / "imdb/test.jsonl.gz"), IMDB_REVIEWS)
    )
    return 2.5, {"model": SENTIMENT, "data": data / "imdb/train.jsonl.gz", "test": test}


def bert(data, out):
    _, options = sst2(data, out)
    loopfold.finetune(
        BERT, data=options["data"], out=out / "tuned", steps=200, save_every=200, learning_rate=5e-5
    )
    return 2, options | {"model": out / "tuned"}


def squad(data, out, every):
    """Its paragraphs take turns to be learned from and judged by. `every` thins the judged ones."""
    numbers, parts = {}, ([], [])
    for row in records(data / "squad/dev-v1.1.json.gz"):
        number = numbers.setdefault(row["context"], len(numbers))
        parts[number % 2].append({"query": row["question"], "passage": row["context"]})
    return {
        "data": written(out / "pairs.jsonl", parts[0]),
        "test": written(out / f"pairs-{every}.jsonl", parts[1][::every]),
    }


def reranker(data, out):
    return 1.5, {"model": RERANKER, **squad(data, out, every=16)}


def embedder(data, out):
    return 1.5, {"model": EMBEDDER, **squad(data, out, every=1)}


CASES = {case.__name__: case for case in (sst2, imdb, bert, reranker, embedder)}
CLASSIFIERS = "sst2", "imdb", "bert"


def int8_gain(options, out):
    """Only the speed is wanted, so a few of the rows to learn from stand in for the test."""
    count = TIMED_PHRASES if options["data"].parent.name == "SST-2" else TIMED_ROWS
    few = written(out.with_suffix(".jsonl"), islice(records(options["data"]), count))
    model = options["model"]
    return loopfold.shrink(model, data=few, out=out, int8=True, speedup=1, minutes=1)["speedup"]


def blocks_for(model, speedup):
    """The last block computes only CLS, so the others make the time."""
    blocks = loopfold.load(model).config.shapes[0].blocks
    wanted = (blocks - 1) / speedup
    return 1 + min(range(1, blocks), key=lambda count: abs(math.log(count / wanted)))


def shrunk(out, **options):
    result = loopfold.shrink(out=out, **options)
    print(f"{out.name}, {result['steps']} steps:\n{result['summary']}\n", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with SST-2, imdb and squad in it")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--control", action="store_true", help="for classifiers, also drops alone")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    set_up()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        multiple, options = CASES[name](arguments.folder, arguments.out)
        speedup = round(multiple * int8_gain(options, arguments.out / f"{name}-int8"), 2)
        options |= {"int8": True, "minutes": arguments.minutes, "precision": arguments.precision}
        result = shrunk(arguments.out / name, speedup=speedup, **options)
        if arguments.control and name in CLASSIFIERS:
            blocks = blocks_for(options["model"], result["speedup"] / result["int8_gain"])
            shrunk(arguments.out / f"{name}-drops", layout=str(blocks), **options)


if __name__ == "__main__":
    main()
