"""Scores SmolLM2-135M through our adapter for lm-eval and through the harness's own.

Both get the first 30 to 134 items of each task but CBT. That shows whether they agree, and is too
few to rank the model by. LAMBADA is by Paperno et al. (2016), BLiMP by Warstadt et al. (2020),
HellaSwag by Zellers et al. (2019), PIQA by Bisk et al. (2020) and ARC by Clark et al. (2018).
"""

from lm_eval.models.huggingface import HFLM

import loopfold
from benchmarks.measure import THREADS, set_up
from benchmarks.record import argument_parser, record
from benchmarks.speed.inputs import SMOLLM
from loopfold.language.zero_shot.tasks import load_tasks, score_tasks

LIMITS = {"lambada": 60, "blimp": 2, "hellaswag": 30, "piqa": 60, "arc_easy": 60}


def main():
    arguments = argument_parser(__doc__, data=True, only=LIMITS).parse_args()
    set_up()
    adapters = {
        "loopfold": loopfold.HarnessLM(loopfold.load(SMOLLM), quiet=True),
        "harness": HFLM(SMOLLM, device="cpu", dtype="float32", batch_size=8),
    }
    rows = {}
    for task, parts in load_tasks(arguments.only, arguments.data / "zeroshot").items():
        row = rows[task] = {}
        for name, adapter in adapters.items():
            row["items"], row[name] = score_tasks(adapter, parts, LIMITS[task])
    record("zero_shot", rows, arguments, THREADS)


if __name__ == "__main__":
    main()
