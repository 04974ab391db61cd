"""Peak memory of a training step at 32 loops against 8, with a gradient window of 4.

The model is `2xNe` at width 256, on 4 × 1,024 tokens. Memory is the peak resident size above the
level just before the step, in a new process, with glibc set to return freed tensors at once.
"""

import os

import torch

import loopfold
from benchmarks.measure import THREADS, in_new_process, peak_and_seconds, training_step


def peak(loops, window):
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    stage = loopfold.StageConfig(loop=loopfold.Loop(inject="add", window=window))
    config = loopfold.ModelConfig(layout=f"2x{loops}e", width=256, vocab_size=256, stages=stage)
    step = training_step(loopfold.LanguageModel(config), torch.randint(256, (4, 1025)))
    return peak_and_seconds(step)[0]


def main():
    # Freed tensors go straight back to the system. Left to itself, glibc keeps a share of them
    # that varies by a quarter from run to run, whatever the loop count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for window in (4, None):
        few, many = (in_new_process(peak, loops, window) for loops in (8, 32))
        print(
            f"window {window}: {few:.0f} MB at 8 loops, {many:.0f} MB at 32, ratio {many / few:.2f}"
        )


if __name__ == "__main__":
    main()
