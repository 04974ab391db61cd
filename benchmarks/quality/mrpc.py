"""Fine-tunes DistilBERT on MRPC, with `finetune` and with a plain transformers loop.

Both have one epoch in batches of 16 at 3e-5. They run once, one after the other, and are timed from
loading to the score. `finetune` validates only its last step, so that the dev set chooses nothing.
It saves its model, and the plain loop does not.
"""

import csv
import math
import tempfile
import time

import torch
import transformers

import loopfold
from benchmarks.measure import THREADS, set_up
from benchmarks.record import argument_parser, record

MODEL = "distilbert/distilbert-base-uncased"
BATCH, RATE, LENGTH = 16, 3e-5, 128  # the first two are finetune's defaults for this file


def ours(folder, epochs):
    with tempfile.TemporaryDirectory() as out:
        files = {"data": folder / "train.tsv", "valid": folder / "dev.tsv"}
        options = {"epochs": epochs, "max_length": LENGTH, "save_every": 10**6}
        return loopfold.finetune(MODEL, out=out, **files, **options)["accuracy"]


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]


def theirs(folder, epochs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    train, dev = read_rows(folder / "train.tsv"), read_rows(folder / "dev.tsv")

    def batch(rows):
        labels, _, _, *texts = map(list, zip(*rows, strict=True))
        inputs = tokenizer(*texts, truncation=True, max_length=LENGTH, padding=True)
        return {
            key: torch.tensor(value) for key, value in inputs.items() if key != "token_type_ids"
        }, torch.tensor(list(map(int, labels)))

    steps = math.ceil(epochs * len(train) / BATCH)
    order = torch.cat([torch.randperm(len(train)) for _ in range(math.ceil(epochs) + 1)]).tolist()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.99), 1e-6, 0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for step in range(steps):
        inputs, labels = batch([train[i] for i in order[step * BATCH : (step + 1) * BATCH]])
        model(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        batches = [batch(dev[first : first + BATCH]) for first in range(0, len(dev), BATCH)]
        right = sum((model.eval()(**x).logits.argmax(1) == y).sum() for x, y in batches)
    return int(right) / len(dev)


def main():
    parser = argument_parser(__doc__, data=True)
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    rows = {}
    for name, side in ("loopfold", ours), ("transformers", theirs):
        set_up()
        began = time.perf_counter()
        accuracy = side(arguments.data / "labelled/MRPC", arguments.epochs)
        rows[name] = {"accuracy": accuracy, "seconds": time.perf_counter() - began}
    record("mrpc", rows, arguments, THREADS)


if __name__ == "__main__":
    main()
