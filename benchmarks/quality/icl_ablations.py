"""Scores learners of linear functions in ten dimensions: looped against unshared, and ablations.

The rivals train for 2,000 steps at the same width, at three learning rates. The manual shows those
at 0.01. The long loop's count was chosen among 12, 20 and 28 by the validation prompts. The
ablations train for 1,000 steps, and each changes one thing from 8 loops. All have one seed.
"""

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.record import argument_parser, record

RIVALS = {
    "unshared": {"layout": "12"},
    "default loop": {},
    "long loop": {"loops": 28, "settle": 0, "draw_loops": False},
}
RATES = (0.005, 0.01, 0.02)
ABLATIONS = {
    **{f"{loops} loops": {"loops": loops} for loops in (2, 4, 8, 16)},
    **{f"inject {kind}": {"inject": kind} for kind in ("multiply", "none")},
    "free weights": {"symmetric": False},
    "no fixed point": {"damping": 0, "settle": 0, "draw_loops": False},
}
PARTS = {
    "rivals": {
        f"{name} at {rate}": {"steps": 2000, "learning_rate": rate} | options
        for name, options in RIVALS.items()
        for rate in RATES
    },
    "ablations": {name: {"steps": 1000, "loops": 8} | own for name, own in ABLATIONS.items()},
}


def measure(out, options):
    run = loopfold.train_icl(dims=10, out=out, quiet=True, **options)
    score = loopfold.evaluate(out, baselines="none", quiet=True)
    blocks = loopfold.load(out).trunk.stages[0].blocks
    return {
        "block_parameters": sum(weight.numel() for weight in blocks.parameters()),
        "seconds": run["seconds"],
        "validation_error": run["error"],
        "error_after_10": score["error_by_examples"][10],
        "error_after_20": score["error"],
        "error_at_100_loops": score.get("error_by_loops", [None])[-1],
    }


def main():
    arguments = argument_parser(__doc__, out="icl-ablations", only=PARTS).parse_args()
    runs = {name: options for part in arguments.only for name, options in PARTS[part].items()}
    rows = side_by_side(measure, [(arguments.out / name, own) for name, own in runs.items()])
    record("icl_ablations", dict(zip(runs, rows, strict=True)), arguments, threads=1)


if __name__ == "__main__":
    main()
