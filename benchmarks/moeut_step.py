"""A MoEUT training step against its dense baseline's, on 4 × 1,024 tokens.

A step is forward, backward, clipping and AdamW. The baseline's dense layers run on our kernel too.
It needs 13 GB of memory.
"""

import argparse

import torch

import loopfold
from benchmarks.measure import race, set_up, training_step


def compare(size, rounds):
    windows = torch.randint(8000, (4, 1025))
    steps = {
        family: training_step(loopfold.LanguageModel(loopfold.preset(f"{family}-{size}")), windows)
        for family in ("moeut", "dense")
    }
    sparse, dense = race(steps, rounds).values()
    print(f"{size}: MoEUT {sparse:.2f} s, dense {dense:.2f} s, ratio {sparse / dense:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["44m", "244m"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    set_up()
    for size in arguments.sizes:
        compare(size, arguments.rounds)


if __name__ == "__main__":
    main()
