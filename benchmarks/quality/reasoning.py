"""Scores one looped block against unshared blocks, on problems longer than any in training.

Both have the same parts, curriculum and minutes, on one thread each with two runs side by side.
The looped model has the default options, which were chosen with seed 0 on other problems, and it
finds its own number of passes. The unshared one has two blocks more than the loop's written count.
It tries three learning rates, and then injection, with seed 0 for half the minutes or three at
most, and keeps what validates best. On arithmetic it chose the lowest rate. Equal minutes are not
equal steps: on ListOps the loop takes over twice as many.

Scores are the median exact match on 1,000 fresh problems of each length, or on those that a task
holds out, if it has fewer. A case of up to ten minutes has three seeds, and the others one. For
arithmetic and ListOps, the length is the depth of nesting. The Neural Data Router's paper has 0.98
and 0.99 on those, from tens of times as many problems. The case `file` learns digit sums modulo 5
from a file of 20,000 rows.

Runs, scores and plots are kept in --out, so the same command goes on where it stopped.
"""

import json
from random import Random
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.record import argument_parser, record

RATES, FILE_ROWS, PROBLEMS = (0.0025, 0.005, 0.01), 20_000, 1000


class Case(NamedTuple):
    task: str
    minutes: float
    lengths: tuple[int, ...]  # to score at; the first is the longest in training
    unshared_blocks: int

    @property
    def seeds(self):
        return (1, 2, 3) if self.minutes <= 10 else (1,)


CASES = {
    "parity": Case("parity", 3, (12, 24, 96), 14),
    "lookup": Case("lookup", 3, (12, 24, 96), 14),
    "file": Case("file", 3, (12, 24, 40), 14),
    "short-lookup": Case("lookup", 1.5, (5, 10, 40), 7),
    "reversed-lookup": Case("reversed-lookup", 2.5, (5, 10, 40), 7),
    "copy": Case("copy", 1, (19, 30), 4),
    "addition": Case("addition", 2, (19, 30), 6),
    "arithmetic": Case("arithmetic", 20, (5, 7, 8), 12),
    "listops": Case("listops", 60, (5, 7, 8), 12),
}


def digit_sum(length, rng):
    digits = rng.choices(range(10), k=length)
    return " ".join(map(str, digits)), str(sum(digits) % 5)


def write_rows(path):
    rng = Random(0)
    pairs = (digit_sum(1 + row % 12, rng) for row in range(FILE_ROWS))
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))


def train(case, out, **options):
    if case.task == "file":
        options["data"] = out.parent / "rows.jsonl"
    else:
        options |= {"task": case.task, "max_length": case.lengths[0]}
    return loopfold.train_reasoning(out=out, quiet=True, **options)


def trial(case, out, options):
    return train(case, out, minutes=min(case.minutes / 2, 3), **options)["error"]


def scored(case, out, options):
    if not (kept := out / "scores.json").exists():
        steps = train(case, out, minutes=case.minutes, **options)["steps"]
        task = digit_sum if case.task == "file" else case.task
        result = loopfold.evaluate(out, task=task, lengths=case.lengths, problems=PROBLEMS)
        kept.write_text(json.dumps(result | {"steps": steps}))
    return json.loads(kept.read_text())


def tuned_control(name, case, out):
    """Returns the options with which the unshared blocks validate best."""

    def trials(grid):
        jobs = [(case, out / "-".join([name, *map(str, one.values())]), one) for one in grid]
        return list(zip(side_by_side(trial, jobs), grid, strict=True))

    def best(trials):
        return min(trials, key=lambda trial: trial[0])[1]

    layout = str(case.unshared_blocks)
    by_rate = trials([{"layout": layout, "learning_rate": rate} for rate in RATES])
    return best(by_rate + trials([best(by_rate) | {"inject": "add"}]))


def summary(runs, lengths):
    """Returns the medians over seeds. The worst seed and the passes are at the greatest length."""
    by_length = {str(n): [run["accuracy_by_length"][str(n)] for run in runs] for n in lengths}
    longest = str(lengths[-1])
    return {
        "exact_match": {length: median(scores) for length, scores in by_length.items()},
        "worst_seed": min(by_length[longest]),
        "passes": median(run["passes_by_length"][longest] for run in runs),
        "steps": median(run["steps"] for run in runs),
    }


def measure(name, out):
    case = CASES[name]
    models = {"looped": {}, "unshared": tuned_control(name, case, out)}
    jobs = [
        (case, out / f"{name}-{model}-{seed}", options | {"seed": seed})
        for model, options in models.items()
        for seed in case.seeds
    ]
    runs = iter(side_by_side(scored, jobs))
    row = {"trained_to": case.lengths[0], "minutes": case.minutes, "seeds": len(case.seeds)}
    for model, options in models.items():
        row[model] = options | summary([next(runs) for _ in case.seeds], case.lengths)
    return row


def draw(row, case, path):
    """Plots exact match by length. The README shows the plot of parity."""
    figure = Figure((5.6, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(0, row["trained_to"], color="0.92")
    axes.text(row["trained_to"] / 2, 0.03, "trained", ha="center", color="0.35", size=9)
    for model, style in ("looped", "o-"), ("unshared", "x--"):
        axes.plot(case.lengths, list(row[model]["exact_match"].values()), style, label=model)
    axes.set(xlabel=f"{case.task}: length of a problem", ylabel="exact match", xticks=case.lengths)
    axes.set(xlim=(0, None), ylim=(0, 1.05))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=110)


def main():
    arguments = argument_parser(__doc__, out="reasoning", only=CASES).parse_args()
    out, rows = arguments.out, {}
    out.mkdir(parents=True, exist_ok=True)
    write_rows(out / "rows.jsonl")
    for name in arguments.only:
        rows[name] = measure(name, out)
        record("reasoning", rows, arguments, threads=1)
        draw(rows[name], CASES[name], out / f"{name}.png")


if __name__ == "__main__":
    main()
