"""These functions are what a user would write without loopfold.

Each also runs as a command, so that its imports count:

python -m benchmarks.speed.peers NAME ARGUMENTS_AS_JSON
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from loopfold.launch import keep_freed_memory

SHAPE = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 4096}


def import_torch():
    import torch  # noqa: F401


def load(model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(
        model, dtype="float32"
    ), AutoTokenizer.from_pretrained(model)


def prepare(data):
    import numpy as np
    from tokenizers.implementations import ByteLevelBPETokenizer

    tokenizer, lines = ByteLevelBPETokenizer(), Path(data).read_text("utf-8").splitlines(True)
    pieces = ["".join(lines[first : first + 100]) for first in range(0, len(lines), 100)]
    tokenizer.train_from_iterator(pieces, SHAPE["vocab_size"], show_progress=False)
    ids = np.concatenate([one.ids for one in tokenizer._tokenizer.encode_batch_fast(pieces)])
    with tempfile.TemporaryFile() as file:
        ids.astype(np.uint16).tofile(file)
    return ids


def _fit(model, batches, held_out):
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    for batch in batches:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for batch in held_out:
            model.eval()(**batch)
        model.save_pretrained(folder)


def _pretrain(model, data, steps, rows, length, masked):
    """A hundredth of the text is held out, and scored once."""
    import torch

    windows = torch.from_numpy(prepare(data)).long().unfold(0, length, length)

    def batch(ids):
        hidden = torch.rand(ids.shape) < 0.15
        if masked:
            return {"input_ids": ids.masked_fill(hidden, 0), "labels": ids.where(hidden, -100)}
        return {"input_ids": ids, "labels": ids}

    drawn = (windows[torch.randint(len(windows), (rows,))] for _ in range(steps))
    _fit(model, map(batch, drawn), map(batch, windows[::100].split(rows)))


def train_lm(data, steps):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SHAPE, intermediate_size=344, use_cache=False)  # as many MACs as ours
    _pretrain(LlamaForCausalLM(config), data, steps, 8, 256, masked=False)


def train_mlm(data, steps):
    from transformers import BertConfig, BertForMaskedLM

    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(**SHAPE, intermediate_size=512, **dropouts)
    _pretrain(BertForMaskedLM(config), data, steps, 16, 128, masked=True)


def _classifier(model, data):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with Path(data).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tokenizer = AutoTokenizer.from_pretrained(model)

    def batches(rows, size):
        for some in (rows[first : first + size] for first in range(0, len(rows), size)):
            batch = tokenizer([row["text"] for row in some], padding=True, return_tensors="pt")
            yield {
                **batch,
                "labels": batch["input_ids"].new_tensor([int(r["label"]) for r in some]),
            }

    return AutoModelForSequenceClassification.from_pretrained(model), rows, batches


def finetune(model, data):
    model, rows, batches = _classifier(model, data)
    _fit(model, batches(rows[len(rows) // 10 :], 16), batches(rows[: len(rows) // 10], 32))


def predict(model, data):
    import torch

    model, rows, batches = _classifier(model, data)
    with torch.no_grad():
        for batch in batches(sorted(rows, key=lambda row: len(row["text"])), 32):
            model(**batch).logits.argmax(1).tolist()


def evaluate(model, data, context):
    import torch

    model, tokenizer = load(model)
    ids = tokenizer(Path(data).read_text("utf-8"), return_tensors="pt").input_ids
    with torch.no_grad():
        for window in ids.split(context, 1):
            model(window, labels=window, use_cache=False)


def generate(model, prompts, tokens):
    model, tokenizer = load(model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    tokenizer.batch_decode(model.generate(**batch, max_new_tokens=tokens, do_sample=False))


def table(data):
    import pandas as pd
    from sklearn.ensemble import RandomForestClassifier

    frame = pd.read_csv(data)
    known, new = frame[frame.y.notna()], frame[frame.y.isna()].drop(columns="y")
    forest = RandomForestClassifier(n_jobs=2).fit(known.drop(columns="y"), known.y)
    new.assign(y=forest.predict(new)).to_csv()


if __name__ == "__main__":
    keep_freed_memory()
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
