"""`loopfold eval` scores an in-context learner here, beside the classical learners."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from loopfold.config.options import Result
from loopfold.config.schedule import LoopsOrAuto
from loopfold.errors import require
from loopfold.files import make_folder
from loopfold.icl.baselines import BASELINES, choose_baselines, errors_at, logistic_regression
from loopfold.icl.functions import SHIFTS, FunctionTask, find_task, is_built_in, shifted
from loopfold.icl.learner import Learner
from loopfold.icl.openml import find_tables, held_out_prompts, read_split
from loopfold.icl.options import PROMPTS, LearnerScoring
from loopfold.progress import ReportProgress, progress
from loopfold.report.charts import Curve, lines, save_png
from loopfold.report.text import table
from loopfold.training.run_folder import record_of

SEED, RESAMPLES = 2024, 1000
EVERY_COUNT_TO = 20  # examples
MAX_NUMBERS = 1 << 30  # in all the prompts
OURS, REFERENCE = "model", "least-squares"
ERROR = "normalised squared error"

Errors = dict[int, Tensor]  # each prompt's squared error, by the number of examples before it


def evaluate_learner(model: Learner, options: LearnerScoring) -> Result:
    """Scores and plots the error by examples and by loops, beside that of the baselines."""
    if model.prompt.binary:
        return _evaluate_on_tables(model, options)
    task, examples = _task(model, options), model.prompt.examples
    baselines, rows = choose_baselines(task.name, options.baselines), options.prompts or PROMPTS
    require(
        rows * (examples + 1) * task.dims <= MAX_NUMBERS,
        f"{rows:,} prompts of this size would not fit in memory; give fewer --prompts",
    )
    folder = options.plots_folder(options.model.path)
    make_folder(folder)
    xs, ys = task.prompts(rows, examples + 1, SEED)
    with progress("scoring", options.quiet) as report:
        counts = _scored_counts(model)
        ours, passes = _errors(model, xs, ys, counts, options.loops, report)
        finite = all(found.isfinite().all() for found in ours.values())
        require(finite, f"{options.model} predicts values that are not finite")
        errors = {OURS: ours}
        for name, baseline in baselines.items():
            errors[name] = {}
            for k in _spaced(examples, baseline.parts or examples):
                if 0 < k < min(examples, baseline.least * task.dims):
                    continue
                report(None, f"{name} at {k} examples")
                errors[name][k] = errors_at(baseline.fit, xs, ys, k)
        curves = {name: _curve(found, task) for name, found in errors.items()}
        by_loops = _sweep(model, task, xs, ys, options.max_loops, report)
        shifts = _shifts(model, task, rows, options, report) if options.shifts else {}

    ours_curve, trained = curves[OURS], model.config.shapes[-1].loops
    _plot(folder, f"{task.name}, d = {task.dims}", curves, by_loops, trained, shifts)
    tables = [_table("error after k examples", curves, _spaced(examples, 4))]
    result: Result = {"task": task.name, "layout": model.config.layout, "prompts": rows}
    if options.loops == "auto":
        result["mean_passes"] = float(passes[:, -1].mean())
    elif options.loops:
        result["loops"] = options.loops[0] if len(options.loops) == 1 else list(options.loops)
    if by_loops:
        shown = sorted({1, trained, 2 * trained, 5 * trained, len(by_loops.x)} & set(by_loops.x))
        tables.append(_table("error after n loops", {f"{OURS}, k = {examples}": by_loops}, shown))
        result["error_by_loops"] = by_loops.y
    if shifts:
        by_shift = {name: both[OURS] for name, both in shifts.items()}
        tables.append(_table("error on shifted prompts", by_shift, _spaced(examples, 4)[1:]))
        result["shifts"] = {name: _listed(both, examples) for name, both in shifts.items()}
    return result | {
        "table": "\n\n".join(tables),
        "error": curves[OURS].y[-1],
        "error_by_examples": _at(ours_curve, range(examples + 1)),
        "error_band": [
            _at(Curve(ours_curve.x, edge), range(examples + 1))
            for edge in (ours_curve.low, ours_curve.high)
        ],
        "baselines": _listed({name: curves[name] for name in baselines}, examples),
        "plots": str(folder),
    }


def _scored_counts(model: Learner) -> list[int]:
    """Returns the numbers of examples to score. With cells each takes a run, so some are left."""
    examples = model.prompt.examples
    if not model.config.has_cells:
        return list(range(examples + 1))
    first = range(min(examples, EVERY_COUNT_TO) + 1)
    return sorted({*first, *_spaced(examples, 4), *_spaced(examples, 10)})


def _errors(
    model: Learner,
    xs: Tensor,
    ys: Tensor,
    counts: list[int],
    loops: LoopsOrAuto,
    report: ReportProgress,
) -> tuple[Errors, Tensor]:
    """Returns the model's errors after these numbers of examples, and the last run's passes."""
    if not model.config.has_cells:
        predictions, passes = model.answer(xs, ys, loops)
        return {k: (predictions[:, k] - ys[:, k]).square() for k in counts}, passes
    errors = {}
    for k in counts:
        report(None, f"the model at {k} examples")
        predictions, passes = model.answer(xs[:, : k + 1], ys[:, : k + 1], loops)
        errors[k] = (predictions[:, 0] - ys[:, k]).square()
    return errors, passes


def _task(model: Learner, options: LearnerScoring) -> FunctionTask:
    options.refuse("a learner of functions", "data", "field", "encoding")
    require(
        options.task or is_built_in(model.prompt.task),  # a stored file never names code to run
        f"{options.model} was trained on a task of your own; give it again in --task",
    )
    return find_task(options.task or model.prompt.task or "", model.prompt.dims)


def _spaced(examples: int, parts: int) -> list[int]:
    return sorted({examples * part // parts for part in range(parts + 1)})


def _curve(errors: Errors, task: FunctionTask) -> Curve:
    """Returns the mean errors, in a band from the 5th to the 95th percentile of bootstrap means."""
    values = torch.stack(list(errors.values())).double().numpy() / task.variance()  # [x, prompts]
    with warnings.catch_warnings(action="ignore"):  # about a baseline that is exact
        low, high = stats.bootstrap(
            (values,),
            np.mean,
            n_resamples=RESAMPLES,
            batch=20,
            axis=1,
            confidence_level=0.9,
            method="percentile",
            random_state=SEED,
        ).confidence_interval
    return Curve(list(errors), values.mean(1).tolist(), low.tolist(), high.tolist())


def _sweep(
    model: Learner,
    task: FunctionTask,
    xs: Tensor,
    ys: Tensor,
    most: int | None,
    report: ReportProgress,
) -> Curve | None:
    """Returns the error at the last point after each pass, or None without a last loop."""
    if not model.ends_in_loop:
        require(most is None, f"--max-loops needs a last stage with x, not {model.config.layout!r}")
        return None
    most, parts = most or max(100, 5 * model.config.shapes[-1].loops), []
    for first in range(0, len(xs), 128):
        report(None, f"{most} loops on prompt {first:,} of {len(xs):,}")
        x, y = xs[first : first + 128], ys[first : first + 128]
        parts.append((model.by_pass(x, y, most)[..., -1] - y[:, -1]).square())
    return _curve(dict(enumerate(torch.cat(parts, 1), 1)), task)


def _shifts(
    model: Learner, task: FunctionTask, rows: int, options: LearnerScoring, report: ReportProgress
) -> dict[str, dict[str, Curve]]:
    curves = {}
    for name in SHIFTS:
        report(None, name)
        errors: dict[str, Errors] = {OURS: {}, REFERENCE: {}}
        for xs, ys, counts in shifted(name, task, rows, _spaced(model.prompt.examples, 8), SEED):
            errors[OURS] |= _errors(model, xs, ys, counts, options.loops, report)[0]
            for k in counts:
                errors[REFERENCE][k] = errors_at(BASELINES[REFERENCE].fit, xs, ys, k)
        if errors[OURS]:  # in one dimension no query is orthogonal
            curves[name] = {who: _curve(found, task) for who, found in errors.items()}
    return curves


def _at(curve: Curve, places: Iterable[float]) -> list[float | None]:
    return list(map(dict(zip(curve.x, curve.y, strict=True)).get, places))


def _listed(curves: Mapping[str, Curve], examples: int) -> dict[str, list[float | None]]:
    return {name: _at(curve, range(examples + 1)) for name, curve in curves.items()}


def _table(title: str, curves: Mapping[str, Curve], places: list[int]) -> str:
    return table([[title, *places], *([name, *_at(c, places)] for name, c in curves.items())])


def _plot(
    folder: Path,
    title: str,
    curves: Mapping[str, Curve],
    by_loops: Curve | None,
    trained: int,
    shifts: Mapping[str, Mapping[str, Curve]],
) -> None:
    labels = "examples seen", ERROR
    save_png(
        folder / "error-by-examples.png",
        lines(title, curves, *labels, "count", "first"),
        lines("the same, on a log scale", curves, *labels, "count", "first-log"),
    )
    if by_loops:
        title, mark = f"{title}, last point", ("trained", trained)
        chart = lines(title, {OURS: by_loops}, "loops", ERROR, "log", "first-log", mark)
        save_png(folder / "error-by-loops.png", chart)
    if shifts:
        grid = [lines(name, both, *labels, "count", "first") for name, both in shifts.items()]
        save_png(folder / "shifts.png", *grid)


def _evaluate_on_tables(model: Learner, options: LearnerScoring) -> Result:
    """Scores each table's test rows, beside logistic regression on the same prompts."""
    unused = "field", "task", "prompts", "baselines", "shifts", "max_loops", "out"
    options.refuse("a learner of tables", *unused)
    held_out = record_of(options.model).get("held_out", ())
    paths = options.data or tuple(map(Path, held_out))
    require(paths, f"{options.model} has no held-out table; name some in --data")
    prompt, scores = model.prompt, {}
    splits = {
        path: read_split(path, prompt.dims, prompt.examples, options.encoding)
        for path in find_tables(paths)
    }
    with progress("scoring", options.quiet) as report:
        for number, (path, split) in enumerate(splits.items()):
            report(number / len(splits), path.name)
            xs, ys = held_out_prompts(split.test, prompt.examples)
            log_odds = model.answer(xs, ys, options.loops)[0][:, -1]
            baseline = logistic_regression(xs[:, :-1], ys[:, :-1], xs[:, -1])
            scores[str(path)] = _accuracy(log_odds, ys), _accuracy(baseline, ys)
    ours, theirs = map(mean, zip(*scores.values(), strict=True))
    rows = [[Path(name).name, *both] for name, both in scores.items()]
    return {
        "table": table([["accuracy", "model", "logistic regression"], *rows]),
        "accuracy": ours,
        "logistic_regression": theirs,
        "accuracy_by_table": {name: both[0] for name, both in scores.items()},
    }


def _accuracy(log_odds: Tensor, ys: Tensor) -> float:
    return float(((log_odds > 0) == ys[:, -1]).double().mean())
