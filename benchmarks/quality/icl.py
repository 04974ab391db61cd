"""Scores the default in-context learner beside unshared blocks and classical methods.

Each run gives `train icl` only the task, 20 dimensions, a seed and five minutes of one core. It is
scored on the 1,280 prompts of `eval`, at its own loop count and at 100 passes. The defaults were
tuned on other prompts, but two changed after first runs of this benchmark: the rate was lowered
when a run on trees diverged, and long loops were added when the linear error rose at 100 passes.

The unshared control has the same parts, as many blocks as the loop has passes, and as much time. A
looped run goes beside it, so that both have one machine. The control has a whole run at each of two
rates, and the validation prompts choose. Shorter runs would mislead: they favour 0.012, at which
whole runs diverge. The paper's errors are read from its plots, to about 0.02, and are of 500,000
steps.
"""

from typing import NamedTuple

import torch

import loopfold
from benchmarks.measure import side_by_side
from benchmarks.record import argument_parser, record
from loopfold.icl.baselines import BASELINES, errors_at, greedy_tree
from loopfold.icl.evaluate import SEED
from loopfold.icl.functions import find_task
from loopfold.icl.options import PROMPTS

DIMS, DEPTH, RATES = 20, "24", (0.003, 0.006)


def step(xs):
    """A class that is not built in: a step at a random place in a hidden coordinate, with noise."""
    prompts, points, dims = xs.shape
    hidden = xs.gather(2, torch.randint(dims, (prompts, 1, 1)).expand(-1, points, 1))[..., 0]
    low, high, place = torch.randn(3, prompts, 1)
    return torch.where(hidden > 0.5 * place, high, low) + 0.2 * torch.randn(prompts, points)


class Case(NamedTuple):
    task: object
    examples: int  # after which the error is reported
    paper: float | None
    target: float | None  # None stands for the best classical method
    seeds: int = 1
    options: tuple = ()


CASES = {
    "decision-tree": Case("decision-tree", 100, 0.03, 0.015, seeds=5),
    "sparse-linear": Case("sparse-linear", 10, 0.03, 0.015),
    "linear": Case("linear", 40, 0, 0.0013),
    "relu-network": Case("relu-network", 100, 0.18, 0.17),
    "noisy step": Case(step, 40, None, None),
    "trees without waves": Case("decision-tree", 100, 0.03, None, options=(("frequencies", 0),)),
}
CONTROLLED = list(CASES)[:4]


def prompts_of(case, examples):
    task = find_task(case.task, DIMS)
    xs, ys = task.prompts(PROMPTS, examples + 1, SEED)
    return xs[:, : case.examples + 1], ys[:, : case.examples + 1], task.variance()


def train(case, out, minutes, **options):
    options |= dict(case.options)
    return loopfold.train_icl(task=case.task, minutes=minutes, out=out, quiet=True, **options)


def errors_of(case, out):
    """Returns a run's error at its own depth, and at 100 passes if it has a loop."""
    model = loopfold.load(out)
    xs, ys, variance = prompts_of(case, model.prompt.examples)
    errors = (model.by_pass(xs, ys, 100)[..., -1] - ys[:, -1]).square().mean(1) / variance
    if not model.ends_in_loop:
        return {"error": float(errors[0])}
    own = model.config.shapes[-1].loops
    return {"error": float(errors[own - 1]), "error_at_100_passes": float(errors[-1])}


def classical(case, examples):
    """Returns the errors of the baselines that `eval` has for a task, and of some for a step."""
    xs, ys, variance = prompts_of(case, examples)
    fits = {
        name: one.fit
        for name, one in BASELINES.items()
        if not one.tasks or case.task in one.tasks or (case.task is step and name == "xgboost")
    }
    if case.task is step:
        fits["stump"] = greedy_tree(1)
    fits.pop("network", None)  # It is slow, and the kernel method is better.
    return {
        name: float(errors_at(fit, xs, ys, case.examples).mean() / variance)
        for name, fit in fits.items()
    }


def looped(name, seed, out, minutes):
    case, out = CASES[name], out / f"{name}-{seed}"
    row = {"steps": train(case, out, minutes, seed=seed)["steps"], **errors_of(case, out)}
    if seed == 0 and not case.options:
        row["baselines"] = classical(case, loopfold.load(out).prompt.examples)
    return row | {"examples": case.examples, "paper": case.paper, "target": case.target}


def unshared(name, _, out, minutes):
    case, out = CASES[name], out / f"{name}-unshared"
    runs = {
        rate: train(case, out / str(rate), minutes, layout=DEPTH, learning_rate=rate)
        for rate in RATES
    }
    tried = {str(rate): run["error"] for rate, run in runs.items()}
    rate = min(runs, key=lambda rate: runs[rate]["error"])
    errors = errors_of(case, out / str(rate))
    steps = train(case, out / "looped", minutes)["steps"]
    beside = {"steps": steps, **errors_of(case, out / "looped")}
    return {"steps": runs[rate]["steps"], "rate": rate, "trials": tried, **errors, "looped": beside}


def measure(function, *arguments):
    row = function(*arguments) | {"minutes": arguments[-1]}
    print(function.__name__, *arguments[:2], row, flush=True)
    return row


def main():
    parser = argument_parser(__doc__, out="icl", only=[*CASES, "unshared"])
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    jobs = {}
    for seed in range(max(case.seeds for case in CASES.values())):
        names = (name for name in CASES if name in arguments.only and seed < CASES[name].seeds)
        jobs |= {f"{name}, seed {seed}": (looped, name, seed) for name in names}
    if "unshared" in arguments.only:
        jobs |= {f"{name}, unshared": (unshared, name, 0) for name in CONTROLLED}
    rest = arguments.out, arguments.minutes
    rows = side_by_side(measure, [(*job, *rest) for job in jobs.values()])
    record("icl", dict(zip(jobs, rows, strict=True)), arguments, threads=1)


if __name__ == "__main__":
    main()
