"""Checkpoints from the hub against transformers: speed on SST-2, and the same answers and tags.

Speed is from texts to logits on the 872 dev sentences. transformers runs on length-sorted batches
of 16, 32 or 64, whichever is fastest. Answers are compared on every 100th SQuAD dev question and
the 20 longest contexts, and tags on every fifth WNUT-17 dev sentence. transformers' answers and
tags are decoded from its logits by our rules, in separate code.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks.measure import race, set_up
from loopfold.data.tables.rows import RowFile
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks import any_task
from loopfold.encoders.tasks.columns import ColumnOverrides, find_columns
from loopfold.encoders.tasks.inference import served

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD, NER = "distilbert/distilbert-base-cased-distilled-squad", "dslim/bert-base-NER"
OTHERS = (
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
)


def peer(name, kind):
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def our_answers(name, rows):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return loopfold.predict(name, path, quiet=True)["predictions"]


def sentiment(folder):
    """Both sides go from texts to logits. transformers gets the best of three batch sizes."""
    path = folder / "SST-2" / "dev.tsv"
    (theirs, tokenizer), ours = (
        peer(SENTIMENT, "ForSequenceClassification"),
        loopfold.load(SENTIMENT),
    )
    file, head = RowFile(path), ours.config.encoder.head
    columns = find_columns(file, ColumnOverrides(), head, labelled=False)
    task, rows = (
        any_task(columns, head, PairTokenizer(ours.tokenizer_json, SENTIMENT, 512)),
        list(file),
    )

    def their_logits(size):
        ids = sorted(tokenizer([row.cells[0] for row in rows])["input_ids"], key=len)
        for first in range(0, len(ids), size):
            theirs(**tokenizer.pad({"input_ids": ids[first : first + size]}, return_tensors="pt"))

    runs = {size: lambda size=size: their_logits(size) for size in (16, 32, 64)}
    seconds = race(runs | {"ours": lambda: list(served(ours, task, rows))}, rounds=3, warm_up=0)
    print(
        f"SST-2: accuracy {loopfold.evaluate(SENTIMENT, data=path)['accuracy']:.4f}; "
        f"{ {name: round(value, 2) for name, value in seconds.items()} } s; "
        f"{min(map(seconds.get, runs)) / seconds['ours']:.2f}× as fast"
    )


def their_answer(model, tokenizer, row):
    """The best span of all windows, as in transformers' own evaluation script."""
    windows = tokenizer(
        *(row["question"].strip(), row["context"]),
        truncation="only_second",
        max_length=384,
        stride=128,
        padding=True,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        return_tensors="pt",
    )
    out, spans = model(windows["input_ids"], windows["attention_mask"]), []
    for number, offsets in enumerate(windows["offset_mapping"].tolist()):
        inside = [i for i, part in enumerate(windows.sequence_ids(number)) if part == 1]
        starts, ends = out.start_logits[number].tolist(), out.end_logits[number].tolist()
        spans += [
            (starts[i] + ends[j], offsets[i][0], offsets[j][1])
            for i in inside
            for j in range(i, min(i + 30, inside[-1] + 1))
        ]
    _, start, stop = max(spans)
    return row["context"][start:stop]


def answers(folder):
    file = RowFile(folder / "squad" / "dev-v1.1.json.gz")
    rows = [dict(zip(file.names, row.cells, strict=True)) for row in file]
    longest = {row["context"]: row for row in sorted(rows, key=lambda row: -len(row["context"]))}
    rows = rows[::100] + list(longest.values())[:20]
    model, tokenizer = peer(SQUAD, "ForQuestionAnswering")
    theirs = [their_answer(model, tokenizer, row) for row in rows]
    same = sum(a == b for a, b in zip(our_answers(SQUAD, rows), theirs, strict=True))
    print(f"SQuAD: {same} of {len(rows)} answers are the same")


def tags(folder):
    sentences = [row.cells[0] for row in RowFile(folder / "wnut17" / "dev.conll")][::5]
    (model, tokenizer), same, words = peer(NER, "ForTokenClassification"), 0, 0
    ours = our_answers(NER, [{"tokens": sentence} for sentence in sentences])
    for sentence, found in zip(sentences, ours, strict=True):
        encoded = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        best, owners = model(**encoded).logits[0].argmax(1).tolist(), encoded.word_ids()
        for word in set(owners) - {None}:
            same += found[word] == model.config.id2label[best[owners.index(word)]]
            words += 1
    print(f"NER: {same} of {words} tags are the same, in {len(sentences)} sentences")


def states(folder):
    """Through both tokenizers, on a padded batch of pairs."""
    pairs = [row.cells[3:] for row in RowFile(folder / "MRPC" / "dev.tsv")][:8]
    for name in OTHERS:
        (model, tokenizer), ours = peer(name, ""), loopfold.load(name)
        batch = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
        tokenizer, real = (
            PairTokenizer(ours.tokenizer_json, name, 512),
            batch["attention_mask"] == 1,
        )
        pieces = [tokenizer.join(*(text.ids for text in tokenizer.encode(p))) for p in pairs]
        same = [id_ for piece in pieces for id_ in piece.ids] == batch["input_ids"][real].tolist()
        hidden = ours.encode(batch["input_ids"], real, batch.get("token_type_ids")).hidden
        difference = (hidden - model(**batch).last_hidden_state)[real].abs().max()
        print(f"{name}: the same ids {same}; largest difference {difference:.1e}")


PARTS = {part.__name__: part for part in (sentiment, answers, tags, states)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with SST-2, MRPC, squad and wnut17 in it")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    set_up()
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        for name in arguments.only:
            PARTS[name](arguments.folder)


if __name__ == "__main__":
    main()
