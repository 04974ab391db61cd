"""Scores the table learner beside a linear model and gradient boosting, on the same folds."""

import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler

from loopfold.config.options import Result
from loopfold.errors import require
from loopfold.progress import progress
from loopfold.tabular.ensemble import own_order
from loopfold.tabular.features import for_estimator
from loopfold.tabular.mechanisms import Array
from loopfold.tabular.scores import OURS, class_scores, number_scores

log = logging.getLogger(__name__)

FOLDS, FEWEST_ROWS, MOST_SCORED = 5, 10, 10_000
MOST_INDICATORS = 2000  # of the linear model, for all coded columns together


def baselines(classifies: bool, rows: int, seed: int = 0, coded: int = 0) -> dict[str, Any]:
    """Each takes the last `coded` columns as categories, in the way that suits it."""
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
    one_hot = OneHotEncoder(handle_unknown="ignore", max_categories=MOST_INDICATORS // coded + 2)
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


def cross_validate(
    estimator: Any, x: Array, y: np.ndarray, groups: np.ndarray, coded: int, seed: int, quiet: bool
) -> Result:
    """Rows with the same number in `groups` stay in one fold."""
    different = len(np.unique(groups))
    require(
        different >= FEWEST_ROWS,
        f"{different} different rows are too few to cross-validate; give {FEWEST_ROWS}, or some "
        "to predict",
    )
    classifies = is_classifier(estimator)
    if classifies:
        classes, y = np.unique(y, return_inverse=True)
    require(np.ptp(y) > 0, "the target is the same in every row, so there is nothing to score")
    require(
        np.abs(y).max() < 1e150, "the target is too large to score; divide it by a power of ten"
    )
    x, y = x.clip(-1e150, 1e150), y.astype(float)
    order = own_order(x, y)
    x, y, groups = x[order], y[order], groups[order]
    y = y.astype(int) if classifies else y
    # Rows are dealt out in the order of the target, which stratifies classes and numbers alike.
    shuffled = np.random.default_rng(seed).permutation(len(y))
    dealt = shuffled[np.argsort(y[shuffled], kind="stable")]
    fold = (pd.factorize(groups[dealt])[0] % FOLDS)[np.argsort(dealt)]
    scored = np.sort(shuffled[:MOST_SCORED])
    ours = make_pipeline(FunctionTransformer(for_estimator, kw_args={"coded": coded}), estimator)
    models = {OURS: ours} | baselines(classifies, len(y), seed, coded)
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
    method = f"{FOLDS}-fold cross-validation on {len(scored):,} rows"
    method += ", with the copies of a row in one fold:" if different < len(y) else ":"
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
        if not len(asked):
            continue
        filled = np.where(np.isnan(x[known]).all(0), 0, x)  # boosting refuses an empty column
        if not classifies:
            predicted[asked] = clone(model).fit(filled[known], y[known]).predict(filled[asked])
        elif len(classes := np.unique(y[known])) == 1:
            predicted[asked, classes[0]] = 1
        else:
            fitted = clone(model).fit(filled[known], y[known])
            predicted[np.ix_(asked, classes)] = fitted.predict_proba(filled[asked])
    return predicted[scored]
