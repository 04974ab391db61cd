"""Models' held-out scores, beside those of giving every row the same answer."""

import warnings

import numpy as np
from scipy import stats
from sklearn import metrics

from loopfold.config.options import Result
from loopfold.report.text import table
from loopfold.tabular.mechanisms import Array

OURS, MAJORITY, MEAN = "looped learner", "majority baseline", "mean baseline"

Scores = dict[str, float | None]
_HEADINGS = {"r2": "R²", "auc": "AUC"}


def number_scores(predicted: dict[str, Array], y: Array, seconds: dict[str, float]) -> Result:
    """`predicted` has each model's [rows]."""
    predicted = predicted | {MEAN: np.full(len(y), y.mean())}
    errors = {name: np.abs(one - y) for name, one in predicted.items()}
    scores: dict[str, Scores] = {
        name: {"r2": metrics.r2_score(y, one), "mean_absolute_error": errors[name].mean()}
        for name, one in predicted.items()
    }
    losses = {name: one**2 for name, one in errors.items()}
    return _result(scores, MEAN, seconds, _advice(losses, MEAN, "squared error"))


def class_scores(
    predicted: dict[str, Array],
    y: np.ndarray,
    seconds: dict[str, float],
    classes: list[str],
    counts: np.ndarray,
) -> Result:
    """`predicted` has each model's [rows, classes]. `counts` are of all rows, scored or not."""
    scores: dict[str, Scores] = {}
    losses, recalls = {}, {}
    shares = np.tile(counts / counts.sum(), (len(y), 1))
    for name, chances in (predicted | {MAJORITY: shares}).items():
        right = chances.argmax(1) == y
        losses[name] = -np.log(chances[np.arange(len(y)), y].clip(1e-15))
        scores[name] = {
            "accuracy": right.mean(),
            "log_loss": losses[name].mean(),
            "auc": _auc(chances, y),
        }
        recalls[name] = [
            right[y == one].mean() if one in y else None for one in range(len(classes))
        ]
    rows = zip(classes, counts.tolist(), *(recalls[name] for name in predicted), strict=True)
    by_class = table([["recall of", "rows", *predicted], *rows])
    advice = _advice(losses, MAJORITY, "log loss")
    return _result(scores, MAJORITY, seconds, f"{by_class}\n\n{advice}") | {
        "class_counts": dict(zip(classes, counts.tolist(), strict=True)),
        "recall": dict(zip(classes, recalls[OURS], strict=True)),
    }


def _auc(chances: Array, y: np.ndarray) -> float | None:
    """The mean over classes of each against the rest. A sample may hold only one."""
    if len(present := np.unique(y)) == 1:
        return None
    present = present[1:] if chances.shape[1] == 2 else present
    return float(np.mean([metrics.roc_auc_score(y == one, chances[:, one]) for one in present]))


def _result(
    scores: dict[str, Scores], baseline: str, seconds: dict[str, float], remarks: str
) -> Result:
    heading = [_HEADINGS.get(name, name.replace("_", " ")) for name in scores[OURS]]
    rows = ([name, *row.values(), seconds.get(name)] for name, row in scores.items())
    drawn = table([["", *heading, "seconds"], *rows])
    return scores[OURS] | {
        "scores": {name: scores[name] | {"seconds": took} for name, took in seconds.items()},
        "baseline": scores[baseline],
        "summary": f"{drawn}\n\n{remarks}",
    }


def _advice(losses: dict[str, Array], baseline: str, measure: str) -> str:
    """`losses` has each model's for each row."""

    def is_ahead(one: str, other: str) -> bool:
        with warnings.catch_warnings(action="ignore"):  # about equal losses, whose p-value is NaN
            test = stats.ttest_rel(losses[other], losses[one])
        return bool(test.statistic > 0 and test.pvalue < 0.05)

    models = [name for name in losses if name != baseline]
    best, second = sorted(models, key=lambda name: losses[name].mean())[:2]
    other = second if best == OURS else OURS
    if not is_ahead(best, baseline):
        return f"By {measure}, no model is clearly better than the {baseline}."
    if not is_ahead(best, other):
        return f"By {measure}, {best} leads {other}, but by no more than chance would explain."
    return f"By {measure}, {best} is clearly ahead of {other}" + (
        "." if best == OURS else ", and is the better choice for this table."
    )
