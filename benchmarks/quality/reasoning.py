"""Scores one looped block against unshared blocks, on problems larger than any in training.

Both have the same parts, objective and minutes, on one thread each with two runs side by side. The
looped model has the default options, which were chosen on other problems, and it finds its own
number of passes. The unshared one has about as many blocks as a training problem needs passes. It
tries three learning rates, and then injection, with seed 0 for half the minutes or three at most,
and keeps what validates best. On arithmetic it chose the lowest rate. Equal minutes are not equal
steps: on ListOps the loop takes over twice as many.

Scores are the median exact match on the fresh problems of `eval`: 1,000 of each length, or those
that a task holds out if it has fewer, or 400,000 cells of large grids. The length is the depth of
nesting for arithmetic and ListOps, the number of givens for Sudoku, and the hops for pointer
chasing. The Neural Data Router's paper has 0.98 and 0.99 on arithmetic and ListOps, from tens of
times as many problems.

A case with a generator trains on a file of 20,000 of its rows, with no flag. No default was tuned
on flood fill, unmatched brackets or pointer chasing: they were written afterwards, and run once.

Runs, scores and the README's picture are kept in --out, so the same command goes on where it
stopped.
"""

import json
from collections.abc import Callable
from random import Random
from statistics import median
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.quality import problems
from benchmarks.record import argument_parser, record
from loopfold.reasoning.puzzles import maze
from loopfold.reasoning.tasks import prefix_sums

RATES, FILE_ROWS = (0.0025, 0.005, 0.01), 20_000
COLOURS = {"#": "#30363d", ".": "#ffffff", "o": "#f0883e", "S": "#2da44e", "G": "#0969da"}


class Case(NamedTuple):
    task: str | Callable  # a built-in task, or the generator of a file's rows
    minutes: float
    lengths: tuple[int, ...]  # to score at; the first is the longest in training
    unshared_blocks: int | None = None
    seeds: int = 3
    targets: tuple[float, ...] = ()  # at the last lengths
    shortest: int = 1  # in a file


CASES = {
    "parity": Case("parity", 3, (12, 24, 96), 14),
    "lookup": Case("lookup", 3, (12, 24, 96), 14),
    "file": Case(problems.digit_sum, 3, (12, 24, 40), 14),
    "short-lookup": Case("lookup", 1.5, (5, 10, 40), 7),
    "reversed-lookup": Case("reversed-lookup", 2.5, (5, 10, 40), 7),
    "copy": Case("copy", 1, (19, 30), 4),
    "addition": Case("addition", 2, (19, 30), 6),
    "arithmetic": Case("arithmetic", 20, (5, 7, 8), 12, seeds=1),
    "listops": Case("listops", 60, (5, 7, 8), 12, seeds=1),
    "maze": Case("maze", 2, (11, 31, 59), 24, targets=(0.99, 0.95)),
    "prefix-sums": Case(prefix_sums, 2, (12, 24, 96), 14, targets=(0.99,)),
    "sort": Case("sort", 5, (12, 24, 48), 14, seeds=1, targets=(0.9,)),
    "small-sudoku": Case(problems.small_sudoku, 1, (6,), targets=(0.99,), shortest=6),
    "sudoku": Case("sudoku", 20, (30,), seeds=1, targets=(0.95,)),
    "flood-fill": Case(problems.flood_fill, 3, (12, 24, 48), seeds=1, shortest=4),
    "brackets": Case(problems.unmatched_brackets, 3, (12, 24, 48), seeds=1),
    "pointer-chasing": Case(problems.pointer_chasing, 3, (4, 8), seeds=1),
}


def file_of(case, folder):
    return folder / f"{case.task.__name__}.jsonl"


def write_rows(case, path):
    rng, lengths = Random(0), range(case.shortest, case.lengths[0] + 1)
    pairs = (case.task(lengths[row % len(lengths)], rng) for row in range(FILE_ROWS))
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))


def train(case, out, **options):
    if callable(case.task):
        options["data"] = file_of(case, out.parent)
    else:
        options |= {"task": case.task, "max_length": case.lengths[0]}
    return loopfold.train_reasoning(out=out, quiet=True, **options)


def trial(case, out, options):
    result = train(case, out, minutes=min(case.minutes / 2, 3), **options)
    return result["error"], result["loss"]


def scored(case, out, options):
    if not (kept := out / "scores.json").exists():
        steps = train(case, out, minutes=case.minutes, **options)["steps"]
        sweep = {"sweep": True, "max_loops": 192} if case.task == "sudoku" else {}
        result = loopfold.evaluate(out, task=case.task, lengths=case.lengths, quiet=True, **sweep)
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
    """Returns the medians over seeds, and each seed's scores. Passes are at the greatest length."""
    by_length = {str(n): [run["accuracy_by_length"][str(n)] for run in runs] for n in lengths}
    longest = str(lengths[-1])
    swept = {key: runs[0][key][longest] for key in runs[0].keys() & {"accuracy_by_passes"}}
    return {
        "exact_match": {length: median(scores) for length, scores in by_length.items()},
        "by_seed": by_length,
        "passes": median(run["passes_by_length"][longest] for run in runs),
        "steps": median(run["steps"] for run in runs),
        **swept,
    }


def measure(name, out):
    case, models = CASES[name], {"looped": {}}
    if callable(case.task):
        write_rows(case, file_of(case, out))
    if case.unshared_blocks:
        models["unshared"] = tuned_control(name, case, out)
    seeds = range(1, case.seeds + 1)
    jobs = [
        (case, out / f"{name}-{model}-{seed}", options | {"seed": seed})
        for model, options in models.items()
        for seed in seeds
    ]
    runs = iter(side_by_side(scored, jobs))
    row = {"trained_to": case.lengths[0], "minutes": case.minutes, "seeds": case.seeds}
    row["targets"] = dict(zip(case.lengths[::-1], case.targets[::-1], strict=False))
    for model, options in models.items():
        row[model] = options | summary([next(runs) for _ in seeds], case.lengths)
    return row


def draw_maze(model, path, size=31, frames=4):
    """Draws a maze of training's size, and the model's answer to a larger one pass by pass."""
    trained, (prompt, _) = model.problems.max_length, maze(size, Random(1))
    answers = model.by_pass(prompt)
    counts = np.linspace(1, answers.index(answers[-1]) + 1, frames + 1).round().astype(int)[1:]
    pictures = {f"trained on\n{trained} × {trained}": maze(trained, Random(1))[1]}
    pictures |= {f"{size} × {size}, pass {n}": answers[n - 1] for n in counts}
    figure = Figure((8.4, 2.2), layout="constrained")
    row = figure.subplots(1, len(pictures), width_ratios=[trained, *[size] * frames])
    for axes, (title, grid) in zip(row, pictures.items(), strict=True):
        axes.imshow([[to_rgb(COLOURS[cell]) for cell in line] for line in grid.split()])
        axes.set_title(title, size=9)
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def main():
    arguments = argument_parser(__doc__, out="reasoning", only=CASES).parse_args()
    out, rows = arguments.out, {}
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        rows[name] = measure(name, out)
        record("reasoning", rows, arguments, threads=1)
    if "maze" in rows:
        draw_maze(loopfold.load(out / "maze-looped-1"), out / "maze.png")


if __name__ == "__main__":
    main()
