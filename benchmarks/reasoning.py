"""One looped block against unshared blocks, on problems longer than any in training.

Both have the same parts, curriculum and minutes, on one thread each with two runs side by side.
The looped model has the default settings, which were chosen with seed 0 on other problems, and it
finds its own number of passes. The unshared one has two blocks more than the loop's written count.
It tries three learning rates, and then injection, with seed 0 for half the minutes or three at
most, and keeps what validates best. Scores are the median exact match on 1,000 fresh problems of
each length.

"Needed" is the fewest fixed passes that solve 99 of 100 problems of the greatest length.

Runs, scores and plots are kept in --out, so the same command goes on where it stopped.
"""

import argparse
import json
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import loopfold
from benchmarks.measure import side_by_side
from loopfold.nn.halting import Watching
from loopfold.reasoning.sources import Generated
from loopfold.reasoning.tasks import TASKS
from loopfold.report.text import table

RATES, FILE_ROWS, PROBLEMS = (0.0025, 0.005, 0.01), 20_000, 1000


class Case(NamedTuple):
    task: str
    max_length: int
    minutes: float
    lengths: tuple[int, ...]

    @property
    def seeds(self):
        return (1, 2, 3) if self.minutes <= 10 else (1,)


CASES = {
    "parity": Case("parity", 12, 3, (12, 24, 96)),
    "lookup": Case("lookup", 12, 3, (12, 24, 96)),
    "file": Case("file", 12, 3, (12, 24, 40)),
    "short-lookup": Case("lookup", 5, 1.5, (5, 10, 40)),
    "reversed-lookup": Case("reversed-lookup", 5, 2.5, (5, 10, 40)),
    "copy": Case("copy", 19, 1, (19, 30)),
    "addition": Case("addition", 19, 2, (19, 30)),
    "arithmetic": Case("arithmetic", 5, 20, (5, 7, 8)),
    "listops": Case("listops", 5, 60, (5, 7, 8)),
}


def digit_sum(length, rng):
    digits = rng.choices(range(10), k=length)
    return " ".join(map(str, digits)), str(sum(digits) % 5)


def write_rows(path):
    rng = Random(0)
    pairs = (digit_sum(1 + row % 12, rng) for row in range(FILE_ROWS))
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))


def train(case, out, **options):
    data = {"task": case.task, "max_length": case.max_length}
    data = {"data": out.parent / "rows.jsonl"} if case.task == "file" else data
    return loopfold.train_reasoning(out=out, quiet=True, **data, **options)


def trial(case, out, options):
    return train(case, out, minutes=min(case.minutes / 2, 3), **options)["error"]


def scored(case, out, options):
    if not (kept := out / "scores.json").exists():
        steps = train(case, out, minutes=case.minutes, **options)["steps"]
        task = digit_sum if case.task == "file" else case.task
        result = loopfold.evaluate(out, task=task, lengths=case.lengths, problems=PROBLEMS)
        needed = passes_needed(loopfold.load(out), task, case.lengths[-1])
        kept.write_text(json.dumps(result | {"steps": steps, "needed": needed}))
    return json.loads(kept.read_text())


@torch.no_grad()
def passes_needed(model, task, length):
    if not model.looped:
        return None
    problems, right = Generated(task).fresh(length, 100, 0, model.problems), []
    for numbers, ids, room in model.batches(problems):
        states, limit = [], model.limit(ids.shape[1]) // 2
        rule = {model.looped[-1]: Watching(states.append)}
        model.trunk(model.input(ids, None, None), loops=limit, halting=rule)
        by_pass = [model.answers(model.trunk.norm(state), room) for state in states]
        right += [[a[row] == problems[n].answer for a in by_pass] for row, n in enumerate(numbers)]
    shares = map(fmean, zip(*right, strict=False))
    return next((passes for passes, share in enumerate(shares, 1) if share >= 0.99), None)


def unshared_options(cases, out):
    def errors(grids):
        jobs = [
            (cases[name], out / "-".join([name, *map(str, options.values())]), options)
            for name, grid in grids.items()
            for options in grid
        ]
        found = iter(side_by_side(trial, jobs))
        return {name: [(next(found), one) for one in grid] for name, grid in grids.items()}

    def best(trials):
        return min(trials, key=lambda trial: trial[0])[1]

    def layout(case):
        return str(
            round(TASKS.get(case.task, TASKS["parity"]).passes_per_length * case.max_length) + 2
        )

    by_rate = errors(
        {n: [{"layout": layout(c), "learning_rate": r} for r in RATES] for n, c in cases.items()}
    )
    injected = errors(
        {name: [best(trials) | {"inject": "add"}] for name, trials in by_rate.items()}
    )
    return {name: best(by_rate[name] + injected[name]) for name in cases}


def medians(runs, lengths):
    return [median(run["accuracy_by_length"][str(n)] for run in runs) for n in lengths]


def summary(runs, lengths):
    by_length = medians(runs, lengths)
    needed = [run["needed"] for run in runs if run["needed"]]
    return [
        " ".join(f"{n}: {score:.3f}" for n, score in zip(lengths, by_length, strict=True)),
        min(run["accuracy_by_length"][str(lengths[-1])] for run in runs),
        median(run["passes_by_length"][str(lengths[-1])] for run in runs),
        median(needed) if needed else None,
        median(run["steps"] for run in runs),
    ]


def draw(scores, case, path):
    """`scores` has each model's runs."""
    figure = Figure((5.6, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(0, case.max_length, color="0.92")
    axes.text(case.max_length / 2, 0.03, "trained", ha="center", color="0.35", size=9)
    for (label, runs), style in zip(scores.items(), ("o-", "x--"), strict=True):
        axes.plot(case.lengths, medians(runs, case.lengths), style, label=label)
    axes.set(xlabel=f"{case.task}: length of a problem", ylabel="exact match", xticks=case.lengths)
    axes.set(xlim=(0, None), ylim=(0, 1.05))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--out", type=Path, default=Path("runs/reasoning"))
    arguments = parser.parse_args()
    cases, out = {name: CASES[name] for name in arguments.only}, arguments.out
    out.mkdir(parents=True, exist_ok=True)
    write_rows(out / "rows.jsonl")
    scores = {}
    for model in "looped", "unshared":
        options = unshared_options(cases, out) if model == "unshared" else {n: {} for n in cases}
        jobs = [
            (case, out / f"{name}-{model}-{seed}", options[name] | {"seed": seed})
            for name, case in cases.items()
            for seed in case.seeds
        ]
        found = iter(side_by_side(scored, jobs))
        runs = scores[model] = {name: [next(found) for _ in c.seeds] for name, c in cases.items()}
        rows = [
            [name, *summary(runs[name], case.lengths), str(options[name])]
            for name, case in cases.items()
        ]
        heading = [model, "exact match", "worst seed", "passes", "needed", "steps", "settings"]
        print(table([heading, *rows]), end="\n\n", flush=True)
    for name, case in cases.items():
        draw({model: runs[name] for model, runs in scores.items()}, case, out / f"{name}.png")


if __name__ == "__main__":
    main()
