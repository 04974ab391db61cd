"""Scores the table learner beside a linear model and gradient boosting, on the same folds."""

import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.tabular.ensemble import in_own_order
from loopfold.tabular.mechanisms import Array
from loopfold.tabular.scores import OURS, class_scores, number_scores

log = logging.getLogger(__name__)

FOLDS, FEWEST_ROWS, MOST_SCORED = 5, 10, 10_000


def baselines(classifies: bool, rows: int, seed: int = 0) -> dict[str, Any]:
    leaf = min(20, max(1, rows // 10))  # with the default of 20, few rows grow no tree at all
    if classifies:
        name, linear = "logistic regression", LogisticRegression(max_iter=1000)
    else:
        name, linear = "ridge regression", RidgeCV(np.logspace(-3, 4, 15))
    boosting = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    return {
        name: make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), linear),
        "gradient boosting": boosting(
            min_samples_leaf=leaf, early_stopping=False, random_state=seed
        ),
    }


def cross_validate(estimator: Any, x: Array, y: np.ndarray, seed: int, quiet: bool) -> Result:
    require(
        len(y) >= FEWEST_ROWS,
        f"{len(y)} rows are too few to cross-validate; give {FEWEST_ROWS}, or some to predict",
    )
    classifies = is_classifier(estimator)
    if classifies:
        classes, y = np.unique(y, return_inverse=True)
    require(np.ptp(y) > 0, "the target is the same in every row, so there is nothing to score")
    require(
        np.abs(y).max() < 1e150, "the target is too large to score; divide it by a power of ten"
    )
    x, y = in_own_order(x.clip(-1e150, 1e150), y.astype(float))
    y = y.astype(int) if classifies else y
    # Rows are dealt out in the order of the target, which stratifies classes and numbers alike.
    shuffled = np.random.default_rng(seed).permutation(len(y))
    dealt = shuffled[np.argsort(y[shuffled], kind="stable")]
    fold = np.argsort(dealt) % FOLDS
    scored = np.sort(shuffled[:MOST_SCORED])
    models = {OURS: estimator} | baselines(classifies, len(y), seed)
    predicted, seconds = {}, {}
    with progress("cross-validating", quiet) as report, warnings.catch_warnings(action="ignore"):
        for done, (name, model) in enumerate(models.items()):
            began = time.monotonic()
            predicted[name] = _held_out(
                model,
                x,
                y,
                fold,
                scored,
                report=lambda part: report((done + part) / len(models), name),  # noqa: B023
            )
            seconds[name] = time.monotonic() - began
    if classifies:
        result = class_scores(predicted, y[scored], seconds, classes.tolist(), np.bincount(y))
    else:
        result = number_scores(predicted, y[scored], seconds)
    method = f"{FOLDS}-fold cross-validation on {len(scored):,} rows:"
    return result | {"rows": len(scored), "summary": f"{method}\n\n{result['summary']}"}


def _held_out(
    model: Any,
    x: Array,
    y: np.ndarray,
    fold: np.ndarray,
    scored: np.ndarray,
    report: Callable[[float], None],
) -> Array:
    """Each scored row's prediction, or its probabilities, by a model that has not seen it.

    cross_val_predict cannot score only some rows, and fails on a fold with a single class.
    """
    classifies = is_classifier(model)
    predicted = np.zeros((len(y), y.max() + 1) if classifies else len(y))
    for number in range(FOLDS):
        report(number / FOLDS)
        known, asked = fold != number, scored[fold[scored] == number]
        filled = np.where(np.isnan(x[known]).all(0), 0, x)  # boosting refuses an empty column
        if not classifies:
            predicted[asked] = clone(model).fit(filled[known], y[known]).predict(filled[asked])
        elif len(classes := np.unique(y[known])) == 1:
            predicted[asked, classes[0]] = 1
        else:
            fitted = clone(model).fit(filled[known], y[known])
            predicted[np.ix_(asked, classes)] = fitted.predict_proba(filled[asked])
    return predicted[scored]
