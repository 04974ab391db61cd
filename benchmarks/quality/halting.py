"""Scores a language model that learns when to stop looping, against fixed counts of passes.

Two models of width 128 train on the Gutenberg books, for 30 minutes of one core each, with the
default recipe and one seed: one with a gate and up to four passes, and one with two passes and no
gate, which therefore reads more tokens. Every token of the test books is scored. The mean passes
are those of the first 4,096.
"""

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.quality.books import held_out_books, token_store
from benchmarks.record import argument_parser, record

THRESHOLDS = 0.25, 0.5, 0.75
MODELS = {"gated": {"layout": "1-1x4", "halting_gate": True}, "ungated": {"layout": "1-1x2"}}


def measure(name, store, arguments):
    folder, model = arguments.out / name, MODELS[name]
    shared = {"width": 128, "outer": "convolution", "minutes": arguments.minutes, "quiet": True}
    run = loopfold.train_lm(data=store, out=folder, **model, **shared)

    def score(**depth):
        found = loopfold.evaluate(folder, data=held_out_books(arguments.data), quiet=True, **depth)
        passes = found.get("mean_passes", depth["loops"])
        return {"passes": passes, "bits_per_byte": found["bits_per_byte"]}

    row = {"layout": model["layout"], "minutes": arguments.minutes, "tokens": run["tokens"]}
    if name == "ungated":
        return row | {"fixed": [score(loops=2)]}
    return row | {
        "fixed": [score(loops=count) for count in range(1, 5)],
        "gate": [{"threshold": one} | score(loops="auto", threshold=one) for one in THRESHOLDS],
    }


def main():
    parser = argument_parser(__doc__, data=True, out="halting")
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    store = token_store(arguments.data, arguments.out)
    rows = side_by_side(measure, [(name, store, arguments) for name in MODELS])
    record("halting", dict(zip(MODELS, rows, strict=True)), arguments, threads=1)


if __name__ == "__main__":
    main()
