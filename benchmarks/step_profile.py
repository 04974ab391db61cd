"""Where a whole training step of a language model spends its time, optimiser and loss included."""

import argparse
import re
from collections import Counter

import torch
from torch.profiler import profile

import loopfold
from benchmarks.measure import RandomTokens, race, set_up
from loopfold.config.recipe import Recipe
from loopfold.hardware import Hardware
from loopfold.training.step import Updater

STEPS = 3
KINDS = {  # an operator belongs to the first whose pattern it matches
    "matrix products": r"::(b?mm|addmm|baddbmm)$|loopfold.*(matmul|experts)|_Relayed",
    "attention": r"_Causal|scaled_dot_product",
    "loss": r"_CrossEntropy|log_softmax|nll_loss",
    "routing": r"topk|softmax|sigmoid",
    "norms and positions": r"_Norm|layer_norm",
    "all else": "",
}


def measure(config, rows, operators):
    updater = Updater(
        RandomTokens(loopfold.LanguageModel(config)),
        Recipe(batch_size=rows),
        Hardware.choose("cpu"),
        rows,
    )
    (seconds,) = race({"step": lambda: updater.step(0, 1e-3)}, 10, warm_up=10).values()
    with profile() as found:
        for _ in range(STEPS):
            updater.step(0, 1e-3)
    own = Counter({event.key: event.self_cpu_time_total for event in found.key_averages()})
    kinds = Counter(dict.fromkeys(KINDS, 0))
    for name, time in own.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += time
    shares = ", ".join(f"{kind} {time / own.total():.0%}" for kind, time in kinds.items())
    print(f"{config.layout} at width {config.width}: {1000 * seconds:.0f} ms a step; {shares}")
    for name, time in own.most_common(operators):
        print(f"  {time / STEPS / 1000:7.1f} ms  {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["4", "2x2e", "1-2x4e/2-1"])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--operators", type=int, default=0, help="list this many of the slowest")
    arguments = parser.parse_args()
    set_up()
    torch.ones(1 << 28)  # or the profiler's records would push tensors onto untouched pages
    for layout in arguments.layouts:
        config = loopfold.ModelConfig(
            layout=layout, width=arguments.width, vocab_size=4096, context=256
        )
        measure(config, Recipe().batch_size, arguments.operators)


if __name__ == "__main__":
    main()
