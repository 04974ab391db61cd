"""SmolLM2-135M through our adapter and through the harness's own, on the same items.

These are the first 30 to 134 items of each task but CBT, too few to rank the model by. The
harness's adapter runs at the faster of the batch sizes 8 and 32.
"""

import argparse
import time
from pathlib import Path

from lm_eval.models.huggingface import HFLM

import loopfold
from benchmarks.measure import set_up
from benchmarks.speed.inputs import SMOLLM
from loopfold.language.zero_shot.tasks import load_tasks, score_tasks

LIMITS = {"lambada": 60, "blimp": 2, "hellaswag": 30, "piqa": 60, "arc_easy": 60}
BATCH_SIZES = (8, 32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder for each task")
    folder = parser.parse_args().folder
    set_up()
    models = {"loopfold": loopfold.HarnessLM(loopfold.load(SMOLLM), quiet=True)}
    for size in BATCH_SIZES:
        models[f"harness, batch {size}"] = HFLM(
            SMOLLM, device="cpu", dtype="float32", batch_size=size
        )
    for task, parts in load_tasks(list(LIMITS), folder).items():
        for name, model in models.items():
            began = time.perf_counter()
            items, metrics = score_tasks(model, parts, LIMITS[task])
            took, scores = time.perf_counter() - began, {k: round(v, 4) for k, v in metrics.items()}
            print(f"{task}, {items} items, {name}: {scores}, {took:.1f} s", flush=True)


if __name__ == "__main__":
    main()
