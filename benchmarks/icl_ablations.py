"""Linear functions in ten dimensions: looped against standard, and one change at a time.

The rivals train for 2,000 steps at the same width, at three learning rates. The published rows are
those at 0.01. The long loop's count was chosen among 12, 20 and 28 by the validation prompts. The
ablations train for 1,000 steps, change one thing from 8 loops, and are scored after 20 examples.
"""

import argparse
from pathlib import Path

import loopfold
from benchmarks.measure import side_by_side
from loopfold.report.text import table

RIVALS = {
    "standard": {"layout": "12"},
    "looped": {},
    "long loop": {"loops": 28, "settle": 0, "draw_loops": False},
}
RATES = (0.005, 0.01, 0.02)
ABLATIONS = {
    "b = 8": {},
    **{f"b = {loops}": {"loops": loops} for loops in (2, 4, 16)},
    **{f"inject {kind}": {"inject": kind} for kind in ("multiply", "none")},
    "free weights": {"symmetric": False},
    "no fixed point": {"damping": 0, "settle": 0, "draw_loops": False},
}


def run(out, options):
    """The run's own validation error, its layout, and its errors on the evaluation prompts."""
    trained = loopfold.train_icl(dims=10, out=out, quiet=True, **options)
    score = loopfold.evaluate(out, baselines="none", quiet=True)
    blocks = loopfold.load(out).trunk.stages[0].blocks
    far = score.get("error_by_loops", [None])[-1]
    size = sum(weight.numel() for weight in blocks.parameters())
    return (
        trained["error"],
        trained["layout"],
        size,
        score["error_by_examples"][10],
        score["error"],
        far,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/icl-ablations"))
    out = parser.parse_args().out
    jobs = {
        f"{name} at {rate}": {"steps": 2000, "learning_rate": rate} | options
        for name, options in RIVALS.items()
        for rate in RATES
    }
    jobs |= {name: {"steps": 1000, "loops": 8} | options for name, options in ABLATIONS.items()}
    results = side_by_side(run, [(out / name, options) for name, options in jobs.items()])
    header = ["", "validation", "layout", "block parameters", "k = 10", "k = 20", "at 100 loops"]
    print(table([header, *([name, *found] for name, found in zip(jobs, results, strict=True))]))


if __name__ == "__main__":
    main()
