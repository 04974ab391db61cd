"""`loopfold eval`, for a learner that was trained on tables."""

from pathlib import Path
from statistics import mean

from torch import Tensor

from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.icl.baselines import logistic_regression
from loopfold.icl.learner import Learner
from loopfold.icl.openml import find_tables, held_out_prompts, read_split
from loopfold.icl.options import LearnerScoring
from loopfold.progress import progress
from loopfold.report.text import table
from loopfold.training.run_folder import RunFolder


def evaluate_on_tables(model: Learner, options: LearnerScoring) -> Result:
    """Accuracy on each table's test rows, beside logistic regression on the same prompts."""
    unused = "field", "task", "prompts", "baselines", "shifts", "max_loops", "out"
    options.refuse("a learner of tables", *unused)
    held_out = RunFolder(options.model).record.get("held_out", ())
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
            scores[str(path)] = (
                _accuracy(model.answer(xs, ys, options.loops)[0][:, -1], ys),
                _accuracy(logistic_regression(xs[:, :-1], ys[:, :-1], xs[:, -1]), ys),
            )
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
