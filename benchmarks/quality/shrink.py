"""Scores `shrink --int8` against the original in int8, and folds against dropped blocks alone.

Both sides run in ONNX Runtime on the same batches. The drop is from the float32 original, on rows
that `shrink` never saw. `--speedup` is over transformers, so each case first measures what int8
gains alone, and then asks for its own multiple of that. Each run resumes, and is read if done.
A classifier's control has the same minutes, and keeps the number of blocks whose speed is nearest
to the folded result's. The defaults of recovery and of int8 were chosen on the training files.

The cases `sst2` and `imdb` shrink DistilBERT, and `bert` a BERT after 200 steps of `finetune`. The
reranker orders 20 paragraphs for each question, and the embedder searches half of the paragraphs of
SQuAD's dev set. Folds in a tagger are unmeasured.

The search ranks layouts untrained, so another run may choose another, and the drop moves with it.
On SST-2 it times training phrases, which are shorter than the dev sentences and gain less from a
fold.
"""

import json
import math
from itertools import islice

import loopfold
from benchmarks.measure import THREADS, set_up
from benchmarks.record import argument_parser, record
from benchmarks.speed.inputs import CLASSIFIER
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
    return 1.7, {"model": CLASSIFIER, **files}


def imdb(data, out):
    test = written(
        out / "reviews.jsonl", islice(records(data / "imdb/test.jsonl.gz"), IMDB_REVIEWS)
    )
    return 2.5, {"model": CLASSIFIER, "data": data / "imdb/train.jsonl.gz", "test": test}


def bert(data, out):
    _, options = sst2(data, out)
    loopfold.finetune(
        BERT, data=options["data"], out=out / "tuned", steps=200, save_every=200, learning_rate=5e-5
    )
    return 2, options | {"model": out / "tuned"}


def squad(data, out, every):
    """Writes pairs to learn from, and from the other paragraphs one in `every` to judge by."""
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
    """Returns what int8 gains alone. A few training rows stand in for the test."""
    count = TIMED_PHRASES if options["data"].parent.name == "SST-2" else TIMED_ROWS
    few = written(out.with_suffix(".jsonl"), islice(records(options["data"]), count))
    model = options["model"]
    return loopfold.shrink(model, data=few, out=out, int8=True, speedup=1, minutes=1)["speedup"]


def blocks_for(model, speedup):
    """Returns the block count nearest to `speedup`. The last is free: it computes only CLS."""
    blocks = loopfold.load(model).config.shapes[0].blocks
    wanted = (blocks - 1) / speedup
    return 1 + min(range(1, blocks), key=lambda count: abs(math.log(count / wanted)))


def shrunk(out, **options):
    """Runs `shrink`, and returns its figures. The speed is against the original in int8."""
    result = loopfold.shrink(out=out, **options)
    print(f"{out.name}, {result['steps']} steps:\n{result['summary']}\n", flush=True)
    return {
        "minutes": options["minutes"],
        "speed": result["speedup"] / result["int8_gain"],
        **{key: result[key] for key in ("layout", "int8_gain", "drop", "drop_interval")},
        **{key: value for key, value in result.items() if key.startswith("original_")},
        "int8_drop": result["int8_alone"]["drop"],
    }


def main():
    parser = argument_parser(__doc__, data=True, out="shrink", only=CASES)
    parser.add_argument("--minutes", type=float, default=7, help="for a case, and for its control")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    set_up()
    out, rows = arguments.out, {}
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        multiple, options = CASES[name](arguments.data / "labelled", out)
        speedup = round(multiple * int8_gain(options, out / f"{name}-int8"), 2)
        options |= {"int8": True, "minutes": arguments.minutes, "precision": arguments.precision}
        row = rows[name] = {"search": shrunk(out / name, speedup=speedup, **options)}
        if name in CLASSIFIERS:
            blocks = blocks_for(options["model"], row["search"]["speed"])
            row["control"] = shrunk(out / f"{name}-drops", layout=str(blocks), **options)
        record("shrink", rows, arguments, THREADS)


if __name__ == "__main__":
    main()
