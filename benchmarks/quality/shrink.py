"""Scores `shrink --int8`, with its default limit, against the original in int8.

Both sides run in ONNX Runtime on the same batches. The drop is from the float32 original, on rows
that neither the search nor recovery saw. Each run resumes, and is read if done.

The cases `sst2` and `imdb` shrink DistilBERT, and `bert` a BERT after 200 steps of `finetune`. The
tagger is scored on WNUT-17, whose kinds of entity are mapped to its own four. The reranker orders
20 paragraphs for each question, and the embedder searches half of the paragraphs of SQuAD's dev
set. The search was designed in trials on SST-2 and on the embedder's other half.
"""

import json
import re
from itertools import islice

import loopfold
from benchmarks.measure import THREADS, set_up
from benchmarks.record import argument_parser, record
from benchmarks.speed.inputs import CLASSIFIER
from loopfold.data.tables.rows import RowFile

BERT = "google-bert/bert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"
ENTITIES = {
    **{"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"},
    **{"product": "MISC", "creative-work": "MISC"},
}
IMDB_REVIEWS = 1000  # of the test file, to judge by


def records(source):
    file = RowFile(source)
    return (dict(zip(file.names, row.cells, strict=True)) for row in file)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sst2(data, out):
    files = {"data": data / "SST-2/train.tsv.gz", "test": data / "SST-2/dev.tsv"}
    return {"model": CLASSIFIER, **files}


def imdb(data, out):
    test = written(
        out / "reviews.jsonl", islice(records(data / "imdb/test.jsonl.gz"), IMDB_REVIEWS)
    )
    return {"model": CLASSIFIER, "data": data / "imdb/train.jsonl.gz", "test": test}


def bert(data, out):
    options = sst2(data, out)
    loopfold.finetune(
        BERT, data=options["data"], out=out / "tuned", steps=200, save_every=200, learning_rate=5e-5
    )
    return options | {"model": out / "tuned"}


def tagger(data, out):
    text = (data / "wnut17/test.conll").read_text("utf-8")
    mapped = re.sub(r"(?<=\t[BI]-)[a-z-]+", lambda kind: ENTITIES[kind[0]], text)
    (out / "entities.conll").write_text(mapped, "utf-8")
    return {"model": TAGGER, "data": data / "wnut17/train.conll", "test": out / "entities.conll"}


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
    return {"model": RERANKER, **squad(data, out, every=16)}


def embedder(data, out):
    return {"model": EMBEDDER, **squad(data, out, every=1)}


CASES = {  # the model with its files, other options, and the target for the speed
    "sst2": (sst2, {}, 3),
    "sst2-seed-1": (sst2, {"seed": 1}, None),
    "imdb": (imdb, {}, 5),
    "imdb-no-folds": (imdb, {"folds": False}, None),
    "bert": (bert, {}, 4),
    "tagger": (tagger, {}, 2),
    "embedder": (embedder, {}, 2),
    "reranker": (reranker, {}, None),
}


def shrunk(out, **options):
    """Runs `shrink`, and returns its figures. The speed is against the original in int8."""
    result = loopfold.shrink(out=out, **options)
    print(f"{out.name}, {result['steps']} steps:\n{result['summary']}\n", flush=True)
    return {
        "minutes": options["minutes"],
        "speed": result["speedup"] / result["int8_alone"]["speedup"],
        **{key: result[key] for key in ("layout", "widths", "drop", "drop_interval", "rejected")},
        **{key: value for key, value in result.items() if key.startswith("original_")},
        "int8_drop": result["int8_alone"]["drop"],
    }


def main():
    parser = argument_parser(__doc__, data=True, out="shrink", only=CASES)
    parser.add_argument("--minutes", type=float, default=20, help="for each case")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    set_up()
    out, rows = arguments.out, {}
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        files, options, target = CASES[name]
        options = options | files(arguments.data / "labelled", out) | {"int8": True}
        options |= {"minutes": arguments.minutes, "precision": arguments.precision}
        rows[name] = shrunk(out / name, **options) | {"target": target}
        record("shrink", rows, arguments, THREADS)


if __name__ == "__main__":
    main()
