"""Asks Funnel's question at a small size: is a flat, a folded or a deeper folded encoder best?

Each has three minutes of `train mlm` at width 128 on the Gutenberg books, then 400 steps of
`finetune` on SST-2, with one seed. The default learning rates were chosen on the folded layout, by
held-out text and held-out training rows. The accuracy has a standard error of about 1.5 points.
"""

import loopfold
from benchmarks.measure import THREADS, set_up
from benchmarks.record import argument_parser, record

LAYOUTS = {"flat": "6", "folded": "2-2/2-2/4-1", "deeper": "3-4/2-4/4-1"}
WIDTH, TUNING_STEPS = 128, 400


def measure(name, arguments):
    """The dev set is scored once. Fine-tuning validates on held-out training rows."""
    out, sst2 = arguments.out, arguments.data / "labelled/SST-2"
    shape = {"layout": LAYOUTS[name], "width": WIDTH}
    run = loopfold.train_mlm(
        data=out / "tokens", minutes=arguments.minutes, out=out / name, **shape
    )
    tuned, budget = out / f"{name}-tuned", {"steps": TUNING_STEPS, "save_every": TUNING_STEPS}
    loopfold.finetune(out / name, data=sst2 / "train.tsv.gz", out=tuned, **budget)
    return shape | {
        "minutes": arguments.minutes,
        "parameters": run["parameters"],
        "tokens": run["tokens"],
        "masked_loss": run["loss"],
        "accuracy": loopfold.evaluate(tuned, data=sst2 / "dev.tsv")["accuracy"],
    }


def main():
    parser = argument_parser(__doc__, data=True, out="funnel")
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args()
    set_up()
    books = arguments.data / "lm/gutenberg/train.jsonl.gz"
    loopfold.prepare(data=books, out=arguments.out / "tokens")
    record("funnel", {name: measure(name, arguments) for name in LAYOUTS}, arguments, THREADS)


if __name__ == "__main__":
    main()
