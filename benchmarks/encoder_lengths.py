"""Time and peak memory of one row through the classifiers of `benchmarks.folds`, by its length."""

import os

import torch

import loopfold
from benchmarks.folds import LAYOUTS, WIDTH
from benchmarks.measure import THREADS, in_new_process, peak_and_seconds, race, set_up
from loopfold.config.cost import cost
from loopfold.report.text import table

LENGTHS = (128, 512, 1024, 2048, 4096)


def passes(layout, length):
    """A forward pass, and a forward and backward pass."""
    head = loopfold.Head(task="classify", labels=("no", "yes"), activation="tanh")
    config = loopfold.ModelConfig(
        layout=layout.removesuffix("-1"),
        width=WIDTH,
        vocab_size=4096,
        context=length,
        encoder=loopfold.EncoderConfig(head=head),
    )
    model, ids = loopfold.Encoder(config), torch.randint(4096, (1, length))
    infer = torch.no_grad()(lambda size=length: model(ids[:, :size]))
    return cost(config), infer, lambda size=length: model(ids[:, :size]).logits.sum().backward()


def peaks(layout):
    torch.set_num_threads(THREADS)
    found = []
    for length in LENGTHS:
        _, *works = passes(layout, length)
        works[1](16)  # so that code and gradients are in memory already
        found.append([peak_and_seconds(work)[0] for work in works])
    return found


def main():
    # glibc then returns every tensor when it is freed, so no measurement reuses another's memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"
    memory = {name: in_new_process(peaks, layout) for name, layout in LAYOUTS.items()}
    set_up()
    rows = [["", "length", "MACs a token", "forward ms", "MB", "with backward ms", "MB"]]
    for index, length in enumerate(LENGTHS):
        built = {name: passes(layout, length) for name, layout in LAYOUTS.items()}
        works = {(name, mode): own[1 + mode] for name, own in built.items() for mode in (0, 1)}
        seconds = race(works, rounds=5 if length < 2048 else 3, warm_up=1)
        for name, (counted, *_) in built.items():
            figures = [(1000 * seconds[name, mode], memory[name][index][mode]) for mode in (0, 1)]
            rows.append([name, length, counted.macs_per_token, *figures[0], *figures[1]])
    print(table(rows))


if __name__ == "__main__":
    main()
