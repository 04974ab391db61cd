"""Cross-validates the table learner beside a linear model, gradient boosting and a constant."""

import time
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler

from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.report.text import table
from loopfold.tabular.bases import Array
from loopfold.tabular.columns import Column, ColumnSpec, encode, for_estimator
from loopfold.tabular.ensemble import canonical_order
from loopfold.tabular.estimators import Estimator
from loopfold.tabular.options import Table

OURS, MAJORITY, MEAN = "looped learner", "majority baseline", "mean baseline"
_HEADINGS = {"r2": "R²", "auc": "AUC"}
FOLDS, MIN_ROWS, MAX_SCORED = 5, 10, 10_000
MAX_INDICATORS = 2000  # of the linear model, for all coded columns together
MAX_STEPS = 20  # a column of numbers or dates with more values is a measurement
SATURATED = 0.75  # the chance that a row of independently drawn cells is already in the table
MIN_GROUPS = 10

Scores = dict[str, float | None]


class Known(NamedTuple):
    """Holds the rows of a table that have a target."""

    x: Array  # [rows, features]
    y: np.ndarray  # [rows]: names of classes, or numbers
    weights: Array | None  # [rows]
    coded: int  # the last features, whose numbers stand for categories

    def order(self) -> np.ndarray:
        """Returns the rows that have weight, in an order that does not depend on the file's."""
        y = np.unique(self.y, return_inverse=True)[1] if self.y.dtype == object else self.y
        if self.weights is None:
            return canonical_order(self.x, y)
        order = canonical_order(self.x, y, self.weights)
        return order[self.weights[order] > 0]


def cross_validate(
    estimator: Estimator, known: Known, groups: np.ndarray, options: Table
) -> Result:
    """Returns all models' scores on the same folds. Rows of one group stay in one fold.

    Weights count both in fitting and in scoring.
    """
    order, coded = known.order(), known.coded
    x, y, groups = known.x[order].clip(-1e150, 1e150), known.y[order], groups[order]
    weights = np.ones(len(y)) if known.weights is None else known.weights[order]
    weights = weights / weights.mean()
    different = len(np.unique(groups))
    require(
        different >= MIN_ROWS,
        f"{different} different rows are too few to cross-validate; give {MIN_ROWS}, or some "
        "to predict",
    )
    classifies = is_classifier(estimator)
    if classifies:
        classes, y = np.unique(y, return_inverse=True)
    require(np.ptp(y) > 0, "the target is the same in every row, so there is nothing to score")
    require(
        np.abs(y).max() < 1e150, "the target is too large to score; divide it by a power of ten"
    )
    shuffled = np.random.default_rng(options.seed).permutation(len(y))
    fold = _stratified_folds(y, groups, shuffled)
    # Each fold costs a fit, so the scored rows of a large table come from as few as have enough.
    scored = np.sort(shuffled[np.argsort(fold[shuffled], kind="stable")][:MAX_SCORED])
    folds = fold[scored].max() + 1
    ours = make_pipeline(FunctionTransformer(for_estimator, kw_args={"coded": coded}), estimator)
    models = {OURS: ours} | baselines(classifies, len(y), options.seed, coded)
    predicted, seconds = {}, {}
    with progress("cross-validating", options.quiet) as report, catch_warnings(action="ignore"):
        for done, (name, model) in enumerate(models.items()):
            began = time.monotonic()
            held_out = np.zeros((len(y), len(classes)) if classifies else len(y))
            for number in range(folds):
                report((done + number / folds) / len(models), name)
                asked = scored[fold[scored] == number]
                held_out[asked] = _predict_fold(model, x, y, weights, fold != number, asked)
            predicted[name], seconds[name] = held_out[scored], time.monotonic() - began
    truth = y[scored], weights[scored]
    if classifies:
        shares = np.bincount(y, weights) / len(y)
        counts = dict(zip(classes.tolist(), np.bincount(y).tolist(), strict=True))
        result = _class_scores(predicted, *truth, seconds, counts, shares)
    else:
        result = _regression_scores(predicted, *truth, seconds)
    method = f"{FOLDS}-fold cross-validation on {len(scored):,}"
    method += " rows" if known.weights is None else " weighted rows"
    method += f" from {folds} of the folds" if folds < FOLDS else ""
    method += ", with the copies of a row in one fold:" if different < len(y) else ":"
    return result | {"rows": len(scored), "summary": f"{method}\n\n{result['summary']}"}


def _stratified_folds(y: np.ndarray, groups: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Returns each row's fold. Dealing in the target's order stratifies classes and numbers."""
    dealt = shuffled[np.argsort(y[shuffled], kind="stable")]
    return (pd.factorize(groups[dealt])[0] % FOLDS)[np.argsort(dealt)]


def _predict_fold(
    model: BaseEstimator,
    x: Array,
    y: np.ndarray,
    weights: Array,
    known: np.ndarray,
    asked: np.ndarray,
) -> Array:
    """Fits the `known` rows, and returns the predictions or probabilities of the `asked` ones.

    cross_val_predict cannot score only some rows, and fails on a fold with a single class.
    """
    x = np.where(np.isnan(x[known]).all(0), 0, x)  # boosting refuses an empty column
    if not is_classifier(model):
        return _fitted(model, x[known], y[known], weights[known]).predict(x[asked])
    chances = np.zeros((len(asked), y.max() + 1))
    if len(classes := np.unique(y[known])) == 1:
        chances[:, classes] = 1
    else:
        chances[:, classes] = _fitted(model, x[known], y[known], weights[known]).predict_proba(
            x[asked]
        )
    return chances


def _fitted(model: BaseEstimator, x: Array, y: np.ndarray, weights: Array) -> BaseEstimator:
    """Returns a fitted copy of a model. Of a pipeline, only the last step takes the weights."""
    step = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
    return clone(model).fit(x, y, **{f"{step}sample_weight": weights if np.ptp(weights) else None})


def baselines(
    classifies: bool, rows: int, seed: int = 0, coded: int = 0
) -> dict[str, BaseEstimator]:
    """Returns a linear model and boosting, which take the last `coded` columns as categories."""
    leaf = min(20, max(1, rows // 10))  # with the default of 20, few rows grow no tree at all
    if classifies:
        name, linear = "logistic regression", LogisticRegression(max_iter=1000)
    else:
        name, linear = "ridge regression", RidgeCV(np.logspace(-3, 4, 15))
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    boosting = kind(min_samples_leaf=leaf, early_stopping=False, random_state=seed)
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    if not coded:
        return {name: make_pipeline(scaled, linear), "gradient boosting": boosting}
    last = slice(-coded, None)
    one_hot = OneHotEncoder(handle_unknown="ignore", max_categories=MAX_INDICATORS // coded + 2)
    ordinal = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=boosting.max_bins
    )
    return {
        name: make_pipeline(make_column_transformer((one_hot, last), remainder=scaled), linear),
        "gradient boosting": make_pipeline(
            make_column_transformer((ordinal, last), remainder="passthrough"),
            boosting.set_params(categorical_features=list(range(coded))),
        ),
    }


def copy_groups(specs: dict[Column, ColumnSpec], rows: np.ndarray) -> np.ndarray:
    """Returns a group for each of the `rows`, which those with the same features share.

    In a table of a few categories, every combination recurs by chance, and will do so in new rows
    too. Those are no copies, and to hold out a whole combination would score another task.
    """
    codes = [_numbered(encode([column], [own])[rows]) for column, own in specs.items()]
    groups = _numbered(np.column_stack(codes))
    firsts = np.unique(groups, return_index=True)[1]
    is_measured = any(
        spec["kind"] != "categories" and own.max() >= MAX_STEPS
        for spec, own in zip(specs.values(), codes, strict=True)
    )
    chances = np.prod([np.bincount(own)[own[firsts]] / len(own) for own in codes], axis=0)
    are_categories = all(spec["kind"] == "categories" for spec in specs.values())
    is_saturated = chances.sum() >= SATURATED or (are_categories and len(firsts) < MIN_GROUPS)
    return np.arange(len(groups)) if is_saturated and not is_measured else groups


def _numbered(rows: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows from 0. A missing value equals a missing value."""
    return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(rows + 0.0), index=False))[0]


def _regression_scores(
    predicted: dict[str, Array], y: Array, weights: Array, seconds: dict[str, float]
) -> Result:
    """Scores each model's predictions [rows], beside those of the mean."""
    predicted = predicted | {MEAN: np.full(len(y), np.average(y, weights=weights))}
    errors = {name: np.abs(one - y) for name, one in predicted.items()}
    scores: dict[str, Scores] = {
        name: {
            "r2": float(metrics.r2_score(y, one, sample_weight=weights)),
            "mean_absolute_error": _mean(errors[name], weights),
        }
        for name, one in predicted.items()
    }
    losses = {name: weights * one**2 for name, one in errors.items()}
    return _result(scores, MEAN, seconds, _advice(losses, MEAN, "squared error"))


def _class_scores(
    predicted: dict[str, Array],
    y: np.ndarray,
    weights: Array,
    seconds: dict[str, float],
    counts: dict[str, int],
    shares: Array,
) -> Result:
    """Scores each model's probabilities [rows, classes].

    The classes' `counts`, and their `shares` of the weight, include unscored rows.
    """
    scores: dict[str, Scores] = {}
    losses, recalls = {}, {}
    for name, chances in (predicted | {MAJORITY: np.tile(shares, (len(y), 1))}).items():
        right = chances.argmax(1) == y
        losses[name] = -weights * np.log(chances[np.arange(len(y)), y].clip(1e-15))
        scores[name] = {
            "accuracy": _mean(right, weights),
            "log_loss": float(losses[name].sum() / weights.sum()),
            "auc": _auc(chances, y, weights),
        }
        recalls[name] = [
            _mean(right[y == one], weights[y == one]) if one in y else None
            for one in range(len(counts))
        ]
    rows = zip(counts, counts.values(), *(recalls[name] for name in predicted), strict=True)
    by_class = table([["recall of", "rows", *predicted], *rows])
    advice = _advice(losses, MAJORITY, "log loss")
    return _result(scores, MAJORITY, seconds, f"{by_class}\n\n{advice}") | {
        "class_counts": counts,
        "recall": dict(zip(counts, recalls[OURS], strict=True)),
    }


def _mean(values: np.ndarray, weights: Array) -> float:
    return float(np.average(values, weights=weights))


def _auc(chances: Array, y: np.ndarray, weights: Array) -> float | None:
    """Returns the mean one-vs-rest AUC, or None if the sample holds only one class."""
    if len(present := np.unique(y)) == 1:
        return None
    present = present[1:] if chances.shape[1] == 2 else present
    each = [metrics.roc_auc_score(y == c, chances[:, c], sample_weight=weights) for c in present]
    return float(np.mean(each))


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
    """Says which model is best, by a paired t-test on the rows' losses."""

    def is_ahead(one: str, other: str) -> bool:
        with catch_warnings(action="ignore"):  # about equal losses, whose p-value is NaN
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
