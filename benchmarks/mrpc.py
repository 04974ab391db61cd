"""DistilBERT on MRPC: `finetune` against a plain transformers loop with the same recipe.

That is one epoch in batches of 16 at 3e-5. The two run once, one after the other, and are timed
from loading to the last score. `finetune` validates and saves ten times, while the plain loop
scores once and saves nothing.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks.measure import set_up
from loopfold.data.tables.rows import RowFile

MODEL = "distilbert/distilbert-base-uncased"
BATCH, RATE, LENGTH = 16, 3e-5, 128  # the first two are finetune's defaults for this file


def ours(folder, epochs):
    with tempfile.TemporaryDirectory() as out:
        files = {"data": folder / "train.tsv", "valid": folder / "dev.tsv"}
        return loopfold.finetune(MODEL, **files, out=out, epochs=epochs, max_length=LENGTH)[
            "accuracy"
        ]


def theirs(folder, epochs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    train, dev = (
        [row.cells for row in RowFile(folder / name)] for name in ("train.tsv", "dev.tsv")
    )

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with MRPC's train.tsv and dev.tsv in it")
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    for side in (ours, theirs):
        set_up()
        began = time.perf_counter()
        accuracy = side(arguments.folder, arguments.epochs)
        print(f"{side.__name__}: {accuracy:.4f} in {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
