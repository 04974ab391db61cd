"""Scores `shrink --int8`, with its default limit, against the original in int8.

Each run has one core, and its minutes count only its time on that core. It resumes, and is read if
done. Afterwards both models are timed alone, in ONNX Runtime on the same batches. The drop is from
the float32 original, on rows that neither the search nor recovery saw. As for any user, a model
that loses too much on those rows gives way to a slower one.

The cases `sst2` and `imdb` shrink DistilBERT, and `bert` a BERT after 200 steps of `finetune`. The
tagger is scored on WNUT-17, whose kinds of entity are mapped to its own four. The reranker orders
20 paragraphs for each question, and the embedder searches half of the paragraphs of SQuAD's dev
set. The search and recovery were designed in trials on these models and their training files. The
mildest fallback was added after `bert` had lost too much on its dev set with all the others.
"""

import json
import re
import time
from itertools import islice
from unittest import mock

import loopfold
from benchmarks.measure import THREADS, set_up, side_by_side
from benchmarks.record import argument_parser, record
from benchmarks.speed.inputs import CLASSIFIER
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.int8_graph import GRAPH, Int8Graph
from loopfold.encoders.options import Shrink
from loopfold.encoders.pair_tokenizer import tokenizer_for
from loopfold.encoders.shrink.runtime import Shipped, Stopwatch
from loopfold.encoders.shrink.texts import split_texts
from loopfold.encoders.tasks.columns import task_name

BERT = "google-bert/bert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"
ENTITIES = {
    **{"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"},
    **{"product": "MISC", "creative-work": "MISC"},
}
IMDB_REVIEWS = 1000  # of the test file, to judge by
TIMING_SECONDS = 20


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


def shrunk(name, data, out, budget):
    """Runs `shrink`, and returns its options and its figures."""
    files, options, target = CASES[name]
    out.mkdir(parents=True, exist_ok=True)
    options = options | files(data, out) | budget | {"int8": True, "out": out / "small"}
    with mock.patch("loopfold.encoders.shrink.search.time", monotonic=time.process_time):
        result = loopfold.shrink(**options, quiet=True)
    print(f"{name}, {result['steps']} steps:\n{result['summary']}\n", flush=True)
    return options, {
        "minutes": options["minutes"],
        **{key: result[key] for key in ("layout", "widths", "drop", "drop_interval", "rejected")},
        **{key: value for key, value in result.items() if key.startswith("original_")},
        "int8_drop": result["int8_alone"]["drop"],
        "target": target,
    }


def speed(options):
    """Returns the saved model's speed over the original's in int8."""
    original, small = loopfold.load(options.model.path), loopfold.load(options.out)
    head = original.encoder_config.task_head()
    tokenizer = tokenizer_for(
        original.config, original.tokenizer_json, options.model, None, task_name(head)
    )
    texts = split_texts(options, head, tokenizer, may_retrieve=True)
    graph = options.out / GRAPH
    ours = Int8Graph(graph.read_bytes(), THREADS) if graph.exists() else small
    runs = {"ours": ours, "theirs": Shipped(original, int8=True).run}
    seconds = Stopwatch(texts.judged_task, texts.judged, original.device).race(runs, TIMING_SECONDS)
    return seconds["theirs"] / seconds["ours"]


def main():
    parser = argument_parser(__doc__, data=True, out="shrink", only=CASES)
    parser.add_argument("--minutes", type=float, default=20, help="for each case")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    budget = {"minutes": arguments.minutes, "precision": arguments.precision}
    data, out = arguments.data / "labelled", arguments.out
    found = side_by_side(shrunk, [(name, data, out / name, budget) for name in arguments.only])
    set_up()
    rows = {
        name: row | {"speed": speed(Shrink(**options))}
        for name, (options, row) in zip(arguments.only, found, strict=True)
    }
    record("shrink", rows, arguments, threads=1)


if __name__ == "__main__":
    main()
