"""B4-4-4: inference against transformers' Funnel, and a training step against our own L12.

Inference is a classifier with the same random weights on both sides, on 1, 4 and 8 sequences of 512
tokens. A training step is forward, backward, clipping and AdamW on 2,048 tokens, with dropout.
"""

import tempfile
from dataclasses import replace

import torch
import torch.nn.functional as F
import transformers

import loopfold
from benchmarks.measure import race, set_up

TOKENS = 2048  # in a batch
HEAD = loopfold.Head(task="classify", labels=("no", "yes"), activation="tanh", dropout=0.1)


@torch.no_grad()
def inference():
    theirs = transformers.FunnelForSequenceClassification(transformers.FunnelConfig()).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = loopfold.load(folder)
    for rows in (1, 4, 8):
        compare(theirs, ours, torch.randint(5, 30_000, (rows, 512)))


def compare(theirs, ours, ids):
    mask = torch.ones_like(ids)
    difference = (ours(ids, mask).logits - theirs(ids, mask)[0]).abs().max()
    seconds = race(
        {"theirs": lambda: theirs(ids, mask), "ours": lambda: ours(ids, mask)}, rounds=3, warm_up=0
    )
    print(
        f"{len(ids)} rows: transformers {seconds['theirs']:.2f} s, ours {seconds['ours']:.2f} s, "
        f"{seconds['theirs'] / seconds['ours']:.2f}× as fast; largest difference {difference:.1e}"
    )


def stepper(name):
    config = loopfold.preset(name)
    model = loopfold.Encoder(replace(config, encoder=replace(config.encoder, head=HEAD))).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(ids):
        F.cross_entropy(model(ids).logits, ids[:, 1] % 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def training():
    steps = {name: stepper(name) for name in ("L12", "B4-4-4")}
    for length in (128, 512):
        ids = torch.randint(30_000, (TOKENS // length, length))
        runs = {name: lambda step=step, ids=ids: step(ids) for name, step in steps.items()}
        flat, folded = race(runs, rounds=3, warm_up=int(length == 128)).values()
        print(f"step at {length}: L12 {flat:.2f} s, B4-4-4 {folded:.2f} s, {folded / flat:.2f}×")


if __name__ == "__main__":
    set_up()
    inference()
    training()
